"""Plain functions for torch's CUDA attention operators: what their documentation says, with their code's demands."""

import torch


def flash(q, k, v, q_bounds, k_bounds, most_q, most_k, dropout, causal, debug, *, seqused_k, block_table, **more):
    """`_flash_attention_forward`, whose log-sum-exps are [head, token]."""
    assert k_bounds is not None
    assert {each.dtype for each in (q_bounds, k_bounds, seqused_k, block_table)} == {torch.int32}
    assert all(each.is_contiguous() for each in (q_bounds, k_bounds, seqused_k))
    assert all(each.stride(-1) == 1 for each in (q, k, v, block_table))
    assert (k.shape[1] % 256, len(block_table), len(seqused_k)) == (0, len(q_bounds) - 1, len(q_bounds) - 1)
    assert q_bounds.diff().max() <= most_q
    assert seqused_k.max() <= most_k <= block_table.shape[1] * k.shape[1]
    before, after = more["window_size_left"], 0 if causal else more["window_size_right"]
    results = []
    for own, pages, length in zip(q.split(q_bounds.diff().tolist()), block_table, seqused_k.tolist(), strict=True):
        keys, values = (each[pages].flatten(0, 1)[:length].transpose(0, 1) for each in (k, v))
        ahead = torch.arange(length) - torch.arange(length - len(own), length)[:, None]
        visible = ((ahead >= -before) | (before < 0)) & ((ahead <= after) | (after < 0))
        results.append(_attention(own.transpose(0, 1), keys, values, more["scale"], visible))
    out, log_sums = (torch.cat(parts, 1) for parts in zip(*results, strict=True))
    return out.transpose(0, 1), log_sums, *(torch.empty(0) for _ in range(3))


def cudnn(q, k, v, bias, with_log_sums, *, scale):
    """`_scaled_dot_product_cudnn_attention`, whose log-sum-exps are [batch, head, token, 1]."""
    assert (bias, with_log_sums) == (None, True)
    assert all(each.dim() == 4 and len(each) == 1 and each.stride(-1) == 1 for each in (q, k, v))
    out, log_sums = _attention(q[0], k[0], v[0], scale)
    nothing = torch.empty(0)
    return out[None], log_sums[None, ..., None], nothing, nothing, q.shape[2], k.shape[2], nothing, nothing, nothing


def _attention(q, keys, values, scale, visible=None):
    keys, values = (each.float().repeat_interleave(len(q) // len(keys), 0) for each in (keys, values))
    scores = q.float() * scale @ keys.mT
    if visible is not None:
        scores.masked_fill_(~visible, -torch.inf)
    return (scores.softmax(-1) @ values).to(q.dtype), scores.logsumexp(-1)
