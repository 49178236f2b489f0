"""Our own Triton kernels."""

from functools import cached_property
from importlib import import_module
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from mainstay.engine.attention import dense
from mainstay.engine.attention.base import AttendPart, Span
from mainstay.engine.attention.paged import PagedAttention
from mainstay.engine.device.hardware import Hardware
from mainstay.engine.device.transfers import upload
from mainstay.engine.protocol.model_config import ModelConfig

MAX_HEAD_SIZE = 256
# Enough programs that a multiprocessor has another to run while one waits for memory.
PROGRAMS_PER_PROCESSOR = 4


class TritonAttention(PagedAttention):
    name = "triton"

    @classmethod
    def objection(cls, shape: ModelConfig, hardware: Hardware) -> str | None:
        if hardware.is_gpu and hardware.dtype == torch.float32:
            return "it needs float16 or bfloat16"
        if shape.head_size > MAX_HEAD_SIZE:
            return f"it takes heads of up to {MAX_HEAD_SIZE}, and this model's are {shape.head_size}"
        return hardware.triton_objection

    @cached_property
    def copies_context(self) -> bool:  # type: ignore[override]
        """Triton leaves a T4's tensor cores idle, so torch prefills there, unless it would need every score at once."""
        return 0 < self.hardware.capability < 80 and not self.shape.score_cap

    @cached_property
    def _kernels(self) -> Any:
        return import_module("mainstay.engine.kernels.triton.attention")

    @cached_property
    def _scorings(self) -> list[Any]:
        shape = self.shape
        return [self._kernels.Scoring(shape.scale, shape.score_cap, shape.window(each)) for each in range(shape.layers)]

    def decoder(self, table: Tensor, lengths: Tensor) -> AttendPart:
        kernels = self._kernels
        tiling = kernels.decode_tiling(self.hardware.capability, self.shape.head_size)
        wanted = PROGRAMS_PER_PROCESSOR * self.hardware.processors // (len(lengths) * self.shape.kv_heads)
        parts = min(max(wanted, 1), kernels.MAX_PARTS)

        def decode(layer: int, q: Tensor) -> Tensor:
            out: Tensor = kernels.decode(q, *self.by_page[layer], table, lengths, parts, self._scorings[layer], tiling)
            return out.flatten(1)

        return decode

    def prefills(self, spans: list[Span]) -> list[tuple[int, AttendPart]]:
        if self.copies_context:
            return [(span.size, dense.prefill(self, span)) for span in spans]
        tiling = self._kernels.prefill_tiling(self.hardware.capability, self.shape.head_size)
        firsts = list(accumulate((span.size for span in spans), initial=0))
        listed = [
            (row, firsts[row] + start - span.start, start, min(start + tiling.queries, span.end))
            for row, span in enumerate(spans)
            for start in range(span.start, span.end, tiling.queries)
        ]
        # The longest first, so that the card does not end on one of them alone.
        tiles = upload(sorted(listed, key=lambda tile: -tile[3]), self.hardware.device)
        table = self.table(spans)

        def prefill(layer: int, q: Tensor) -> Tensor:
            out: Tensor = self._kernels.prefill(q, *self.by_page[layer], table, tiles, self._scorings[layer], tiling)
            return out.flatten(1)

        return [(firsts[-1], prefill)]
