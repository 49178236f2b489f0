"""The back end on FlashAttention 2, where the `flash-attn` extra is installed."""

from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

from mainstay.engine.attention.base import AttentionLayer, latent_objection
from mainstay.engine.attention.paged import Decodes, PagedAttention, Prefills
from mainstay.engine.device.hardware import Hardware
from mainstay.engine.kv_cache import fp8
from mainstay.engine.layers.ops import share_beside_sinks
from mainstay.engine.protocol.model_config import ModelConfig

PAGE_TOKENS = 256  # the smallest page that it takes


def objection(config: ModelConfig, hardware: Hardware) -> str | None:
    """Return why no build of FlashAttention 2 can serve that model on that hardware."""
    if hardware.capability < 80:
        return "it needs a GPU of compute capability 8.0 or more"
    if hardware.dtype == torch.float32:
        return "it needs float16 or bfloat16"
    for shape in config.attention_shapes:
        if shape.head_size > 256 or shape.head_size % 8:
            return f"it takes heads in multiples of 8 up to 256, and this model's are {shape.head_size}"
    return latent_objection(config) or fp8.objection(hardware)


def graph_contexts(rows: int) -> tuple[int, ...]:
    """Return the context lengths that get graphs of their own.

    A small batch needs its contexts split, and FlashAttention splits by the page table's width, not by their length.
    """
    return (2048, 16384) if rows <= 16 else ()


class FlashAttention(PagedAttention):
    """The kernels of the flash-attn package."""

    name = "flash-attn"
    best_page_tokens = PAGE_TOKENS

    @classmethod
    def objection(cls, config: ModelConfig, hardware: Hardware) -> str | None:
        # flash-attn-4 installs a `flash_attn` too, without these kernels.
        missing = None if find_spec("flash_attn_2_cuda") else "the flash-attn package is not installed"
        return objection(config, hardware) or missing

    def graph_contexts(self, rows: int) -> tuple[int, ...]:
        return graph_contexts(rows)

    def decode(self, q: Tensor, layer: AttentionLayer, decodes: Decodes) -> Tensor:
        from flash_attn import flash_attn_with_kvcache

        keys, values = self.cache.layers[layer.index]
        out, log_sums = flash_attn_with_kvcache(
            q[:, None],
            keys,
            values,
            cache_seqlens=decodes.context_lengths,
            block_table=decodes.page_table,
            return_softmax_lse=True,  # as [sequence, head, 1]
            **_scoring(layer),
        )
        return _with_sinks(out[:, 0], log_sums[..., 0], layer)

    def prefill(self, q: Tensor, layer: AttentionLayer, prefills: Prefills) -> Tensor:
        from flash_attn import flash_attn_varlen_func

        keys, values = self.cache.layers[layer.index]
        out, log_sums, _ = flash_attn_varlen_func(
            q,
            keys,
            values,
            cu_seqlens_q=prefills.query_starts,
            cu_seqlens_k=prefills.context_starts,
            max_seqlen_q=prefills.longest_query,
            max_seqlen_k=prefills.longest_context,
            block_table=prefills.page_table,
            return_attn_probs=True,  # with no dropout, this gives only the log-sum-exps, as [head, token]
            **_scoring(layer),
        )
        return _with_sinks(out, log_sums.T, layer)


def _with_sinks(out: Tensor, log_sums: Tensor, layer: AttentionLayer) -> Tensor:
    """Return the layer's output, from [token, head, head size] and [token, head] that know nothing of its sinks."""
    if layer.sinks is not None:
        out *= share_beside_sinks(log_sums, layer.sinks)[..., None]
    return out.flatten(1)


def _scoring(layer: AttentionLayer) -> dict[str, Any]:
    return {
        "softmax_scale": layer.scale,
        "causal": True,
        "window_size": (layer.window - 1, 0) if layer.window else (-1, -1),
        "softcap": layer.soft_cap,
    }
