"""Our calls into flash-attn. A plain function stands behind each of the two, and returns what that package does."""

import sys
from types import SimpleNamespace

import torch

from mainstay.engine.attention.flash import PAGE_TOKENS, FlashAttention
from mainstay.engine.device.hardware import Hardware
from tests.engine.attention.ragged import UNLIKE_LAYERS, assert_layers_equal_reference


def attend(q, k, v, pages, length, softmax_scale, causal, window_size, softcap):
    """Return one sequence's output as [token, head, size], and its log-sum-exps as [head, token]."""
    keys, values = (
        each[pages].flatten(0, 1)[:length].repeat_interleave(q.shape[1] // k.shape[2], 1) for each in (k, v)
    )
    scores = torch.einsum("qhd,khd->hqk", q, keys) * softmax_scale
    scores = softcap * (scores / softcap).tanh() if softcap else scores
    behind = torch.arange(length - len(q), length)[:, None] - torch.arange(length)
    scores[:, (behind < 0) & causal | (behind > window_size[0]) & (window_size[0] >= 0)] = -torch.inf
    return torch.einsum("hqk,khd->qhd", scores.softmax(-1), values), scores.logsumexp(-1)


def with_kvcache(q, k, v, cache_seqlens, block_table, return_softmax_lse, **scoring):
    assert return_softmax_lse
    rows = [attend(own, k, v, *context, **scoring) for own, *context in zip(q, block_table, cache_seqlens, strict=True)]
    return tuple(map(torch.stack, zip(*rows, strict=True)))


def varlen(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, block_table, return_attn_probs, **scoring):
    assert return_attn_probs
    assert max_seqlen_q > 1  # otherwise the order of the log-sum-exps would vary
    sequences = zip(q.split(cu_seqlens_q.diff().tolist()), block_table, cu_seqlens_k.diff(), strict=True)
    outs, log_sums = zip(*(attend(own, k, v, *context, **scoring) for own, *context in sequences), strict=True)
    return torch.cat(outs), torch.cat(log_sums, 1), None


def test_sinks_by_way_of_the_log_sum_exp_equal_the_reference(monkeypatch):
    package = SimpleNamespace(flash_attn_with_kvcache=with_kvcache, flash_attn_varlen_func=varlen)
    monkeypatch.setitem(sys.modules, "flash_attn", package)
    hardware = Hardware(torch.device("cpu"), torch.float32)
    assert_layers_equal_reference(FlashAttention, UNLIKE_LAYERS, hardware, [1, 5, 70], page=PAGE_TOKENS)
