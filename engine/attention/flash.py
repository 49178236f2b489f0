"""FlashAttention 2, where the `flash-attn` extra is installed."""

from importlib.util import find_spec
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from mainstay.engine.attention.base import AttendPart, Span
from mainstay.engine.attention.paged import PagedAttention
from mainstay.engine.device.hardware import Hardware
from mainstay.engine.device.transfers import upload
from mainstay.engine.protocol.model_config import ModelConfig

PAGE_TOKENS = 256  # the least that it takes


def objection(shape: ModelConfig, hardware: Hardware) -> str | None:
    """Return why no build of FlashAttention 2 can serve that model there."""
    if hardware.capability < 80:
        return "it needs a GPU of compute capability 8.0 or more"
    if hardware.dtype == torch.float32:
        return "it needs float16 or bfloat16"
    if shape.head_size > 256 or shape.head_size % 8:
        return f"it takes heads in multiples of 8 up to 256, and this model's are {shape.head_size}"
    return None


def graph_contexts(rows: int) -> tuple[int, ...]:
    """It splits a context by the table's width and not by its length, and a small batch needs the splitting."""
    return (2048, 16384) if rows <= 16 else ()


class FlashAttention(PagedAttention):
    name = "flash-attn"
    best_page_tokens = PAGE_TOKENS

    @classmethod
    def objection(cls, shape: ModelConfig, hardware: Hardware) -> str | None:
        # flash-attn-4 installs a `flash_attn` too, without these kernels.
        missing = None if find_spec("flash_attn_2_cuda") else "the flash-attn package is not installed"
        return objection(shape, hardware) or missing

    def graph_contexts(self, rows: int) -> tuple[int, ...]:
        return graph_contexts(rows)

    def decoder(self, table: Tensor, lengths: Tensor) -> AttendPart:
        from flash_attn import flash_attn_with_kvcache

        def decode(layer: int, q: Tensor) -> Tensor:
            out: Tensor = flash_attn_with_kvcache(
                q[:, None], *self.by_page[layer], cache_seqlens=lengths, block_table=table, **self._scoring(layer)
            )
            return out.flatten(1)

        return decode

    def prefills(self, spans: list[Span]) -> list[tuple[int, AttendPart]]:
        from flash_attn import flash_attn_varlen_func

        sizes, ends, table = [span.size for span in spans], [span.end for span in spans], self.table(spans)
        bounds = [upload(list(accumulate(each, initial=0)), self.hardware.device) for each in (sizes, ends)]

        def prefill(layer: int, q: Tensor) -> Tensor:
            out: Tensor = flash_attn_varlen_func(
                q, *self.by_page[layer], *bounds, max(sizes), max(ends), block_table=table, **self._scoring(layer)
            )
            return out.flatten(1)

        return [(sum(sizes), prefill)]

    def _scoring(self, layer: int) -> dict[str, Any]:
        window = self.shape.window(layer)
        return {
            "softmax_scale": self.shape.scale,
            "causal": True,
            "window_size": (window - 1, 0) if window else (-1, -1),
            "softcap": self.shape.score_cap,
        }
