"""A tiny model with any mix of cached layers, and the same model on one whole sequence with no cache at all."""

import torch
from torch.nn import functional

from mainstay.engine.attention.base import AttentionLayer
from mainstay.engine.models.base import Model
from mainstay.engine.protocol.model_config import AttentionShape, ModelConfig, RopeConfig, StateShape
from tests.engine.checkpoints import CPU, ONLY_RANK

HIDDEN = 32
VOCAB = 60
CONV = StateShape("causal_conv", (3, HIDDEN))
SCAN = StateShape("mamba2_scan", (2, 4, 16))
FULL = AttentionShape(2, 2, 16)
DECAY = torch.tensor([-0.02, -0.3])  # the first head remembers far back


def window(tokens, kv_heads=2):
    return AttentionShape(2, kv_heads, 16, tokens)


class HybridModel(Model):
    rank, hardware, layers = ONLY_RANK, CPU, ()

    def __init__(self, *shapes):
        self.config = ModelConfig(
            len(shapes), HIDDEN, HIDDEN, 2, 2, 16, VOCAB, 2048, 1e-5, RopeConfig(1e4), cached_layers=shapes
        )
        generator = torch.Generator().manual_seed(0)
        self.embedding, self.head = torch.randn(2, VOCAB, HIDDEN, generator=generator)
        self.weights = torch.randn(len(shapes), HIDDEN, 3 * HIDDEN, generator=generator) / HIDDEN**0.5

    def forward(self, batch):
        def attend(index, shape, q, k, v):
            layer = AttentionLayer(index, 2, shape.kv_heads, 16, 0.25, shape.window)
            back_end, metadata = batch.attention_of(layer)
            return back_end.forward(q, k, v, layer, metadata)

        def recur(index, shape, *inputs):
            states = batch.states
            return getattr(states.ops, shape.operator)(*inputs, states.tensors[index], states.metadata)

        hidden = self._run(batch.input_ids, attend, recur)
        return hidden if batch.output_indices is None else hidden[batch.output_indices]

    def logits(self, hidden):
        return hidden @ self.head.T

    def _run(self, ids, attend, recur):
        hidden = self.embedding[ids]
        for index, (shape, weight) in enumerate(zip(self.config.cache_shapes, self.weights, strict=True)):
            q, k, v = (functional.rms_norm(hidden, [HIDDEN]) @ weight).view(-1, 3, 2, 16).unbind(1)
            if shape == CONV:
                out = recur(index, shape, q.flatten(1), weight[:4, :HIDDEN] * 4, None, True)
            elif shape == SCAN:
                out = recur(index, shape, q, v[..., 0].sigmoid(), DECAY, k[:, :1, :4], k[:, 1:, :4])
            else:
                out = attend(index, shape, q, k[:, : shape.kv_heads], v[:, : shape.kv_heads])
            hidden = hidden + functional.rms_norm(out.flatten(1), [HIDDEN])
        return functional.rms_norm(hidden, [HIDDEN]) / 4

    def logprobs(self, ids):
        """Every position's, from sums over all the earlier tokens."""
        distances = torch.arange(len(ids))[:, None] - torch.arange(len(ids))

        def attend(index, shape, q, k, v):
            is_visible = (distances >= 0) & (distances < (shape.window or len(ids)))
            q, k, v = (each.transpose(0, 1) for each in (q, k, v))
            return (q @ k.mT / 4).masked_fill(~is_visible, -torch.inf).softmax(-1).matmul(v).transpose(0, 1)

        def recur(index, shape, x, *others):
            if shape == CONV:
                padded = functional.pad(x.T, (3, 0))
                return functional.silu(functional.conv1d(padded, others[0].T[:, None], groups=HIDDEN)).T
            dt, a, b, c = others
            decayed = (dt * a).double().cumsum(0).T
            decay = (decayed[:, :, None] - decayed[:, None]).masked_fill(distances < 0, -torch.inf).exp().float()
            return ((c[:, 0] @ b[:, 0].T * decay) @ (dt[..., None] * x).transpose(0, 1)).transpose(0, 1)

        return self.logits(self._run(torch.tensor(ids), attend, recur)).log_softmax(-1)
