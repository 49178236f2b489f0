"""Attention by the compiled CPU kernel, which reads pages in place and keeps them in the weights' own precision."""

import math
from functools import cached_property

import torch
from torch import Tensor

from mainstay.engine.attention.base import Attend, AttendPart, Span
from mainstay.engine.attention.paged import PagedAttention
from mainstay.engine.device.hardware import Hardware
from mainstay.engine.device.transfers import upload
from mainstay.engine.kernels.cpu import library, memory
from mainstay.engine.kernels.cpu import ops as compiled
from mainstay.engine.kernels.cpu.library import Code
from mainstay.engine.layers.ops import PLAIN, HeadNorms, Operators
from mainstay.engine.layers.rotary import Angles
from mainstay.engine.protocol.model_config import ModelConfig

# A run's queries share each block of the context while it is in the cache, and a run is one thread's work.
_RUN_QUERIES = 96


class CpuAttention(PagedAttention):
    name = "native"

    def __init__(
        self, shape: ModelConfig, hardware: Hardware, pages: int, page_tokens: int, operators: Operators = PLAIN
    ) -> None:
        assert page_tokens == self.best_page_tokens
        super().__init__(shape, hardware, pages, page_tokens, Operators(compiled.add_norm, compiled.gated))

    @classmethod
    def objection(cls, shape: ModelConfig, hardware: Hardware) -> str | None:
        if not hardware.has_native:
            return "it needs an x86 CPU with AVX2, and a C++ compiler when Mainstay is installed"
        return f"its heads are of at most {library.DEPTH}" if shape.head_size > library.DEPTH else None

    @staticmethod
    def pool_dtype(hardware: Hardware) -> torch.dtype:
        return hardware.dtype

    def allocate(self, size: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return memory.region(math.prod(size) * dtype.itemsize).view(dtype).view(size)

    @cached_property
    def _pools(self) -> list[tuple[int, int, int]]:
        """For each layer, where its keys and values are, and their format."""
        form = library.format_of(self.hardware.dtype, library.has_pairs())
        return [(keys.data_ptr(), values.data_ptr(), form) for keys, values in self.by_page]

    def storer(self, slots: Tensor) -> Attend:
        sizes = len(slots), self.shape.heads, self.shape.kv_heads, self.shape.head_size

        def store(layer: int, qkv: Tensor, angles: Angles, norms: HeadNorms | None) -> Tensor:
            weights, eps = norms or (None, 0)
            pool, rotated = self._pools[layer], angles.cos.shape[-1]
            library.call(Code.ROTATE_STORE, qkv, *angles, weights, *pool, slots, *sizes, rotated, float(eps))
            return qkv  # the kernel finds the queries at the start of each token

        return store

    def decoder(self, table: Tensor, lengths: Tensor) -> AttendPart:
        return self._part(table, [(row, 1, row) for row in range(len(lengths))], lengths)

    def prefills(self, spans: list[Span]) -> list[tuple[int, AttendPart]]:
        most = max(_RUN_QUERIES * self.shape.kv_heads // self.shape.heads, 1)
        runs, lengths = [], list[int]()
        for row, span in enumerate(spans):
            runs += [(len(lengths) + at, min(most, span.size - at), row) for at in range(0, span.size, most)]
            lengths += range(span.start + 1, span.end + 1)
        return [(len(lengths), self._part(self.table(spans), runs, upload(lengths, self.hardware.device)))]

    def parts(self, spans: list[Span]) -> list[tuple[int, AttendPart]]:
        return self.prefills(spans)

    def _part(self, table: Tensor, runs: list[tuple[int, int, int]], lengths: Tensor) -> AttendPart:
        shape, listed = self.shape, upload(runs, self.hardware.device)
        sizes, scores = (shape.heads, shape.kv_heads, shape.head_size), (float(shape.scale), float(shape.score_cap))

        def attend(layer: int, q: Tensor) -> Tensor:
            out = library.empty(len(lengths), shape.heads * shape.head_size)
            work = table, table.stride(0), listed, len(runs), lengths
            pool, window = self._pools[layer], shape.window(layer)
            library.call(Code.ATTENTION, q, q.stride(0), out, *pool, *work, *sizes, window, *scores)
            return out

        return attend
