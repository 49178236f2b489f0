"""The back end on our own Triton kernels."""

from collections.abc import Callable
from functools import cached_property, partial
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from mainstay.engine.attention import split_kv
from mainstay.engine.attention.base import AttentionLayer
from mainstay.engine.attention.fixed_plan import DECODES, FixedMetadata, FixedPlan
from mainstay.engine.attention.paged import Decodes, PagedAttention, PagedMetadata, Prefills
from mainstay.engine.attention.split_kv import Division, Divisions
from mainstay.engine.device.hardware import Hardware
from mainstay.engine.device.transfers import upload
from mainstay.engine.protocol.model_config import ModelConfig

MAX_HEAD_SIZE = 512
MAX_ROTARY_SIZE = 64  # what a key has after its latent
# Enough programs that a multiprocessor has another to run while one waits for memory.
_DECODE_PROGRAMS_PER_PROCESSOR = 4
_PREFILL_PROGRAMS_PER_PROCESSOR = 2
# The longest contexts that are never split. A prefill's parts cost more to write and to join.
_UNSPLIT_DECODE_TOKENS = 64
UNSPLIT_PREFILL_TOKENS = 256


class TritonAttention(PagedAttention):
    """Serves the cards and the models that FlashAttention does not, and builds where it is missing."""

    name = "triton"

    @classmethod
    def objection(cls, config: ModelConfig, hardware: Hardware) -> str | None:
        if hardware.is_gpu and hardware.dtype == torch.float32:
            return "it needs float16 or bfloat16"
        for shape in config.attention_shapes:
            size = shape.latent_size or shape.head_size
            if size > MAX_HEAD_SIZE:
                return f"it takes heads of up to {MAX_HEAD_SIZE}, and this model's are {size}"
            if (rest := shape.head_size - size) > MAX_ROTARY_SIZE:
                return f"it takes rotary keys of up to {MAX_ROTARY_SIZE} beside a latent, and this model's are {rest}"
        return hardware.triton_objection

    def copies_context(self, soft_cap: float) -> bool:
        """Return whether torch does the prefills, as on a T4, whose tensor cores Triton leaves idle.

        It does not under a soft cap or with sinks, for which it would have to write out every score.
        """
        return 0 < self.hardware.capability < 80 and not soft_cap

    def fixed_plan(self, max_tokens: int, max_rows: int, longest_context: int) -> FixedPlan | None:
        return None if self.copies_context(soft_cap=0.0) else FixedPlan(self, max_tokens, max_rows, longest_context)

    def attend(self, q: Tensor, layer: AttentionLayer, metadata: PagedMetadata) -> Tensor:
        if not isinstance(metadata, FixedMetadata):
            return super().attend(q, layer, metadata)
        out = q.new_zeros(len(q), layer.heads * layer.value_size)
        plan = metadata.plan
        tiles = partial(plan.tiles, tokens=len(q))
        self._decode_into(out, q, layer, plan.page_table, partial(tiles, DECODES), metadata.divisions)
        if len(q) > 1:
            self._prefill_into(out, q, layer, plan.page_table, tiles, metadata.divisions)
        return out

    def decode(self, q: Tensor, layer: AttentionLayer, decodes: Decodes) -> Tensor:
        out = q.new_empty(len(q), layer.heads * layer.value_size)
        tiles = partial(split_kv.decode_tiles, decodes.context_lengths)
        self._decode_into(out, q, layer, decodes.page_table, tiles, decodes.divisions)
        return out

    def prefill(self, q: Tensor, layer: AttentionLayer, prefills: Prefills) -> Tensor:
        if self.copies_context(layer.soft_cap) and layer.sinks is None:
            queries = q.split([span.size for span in prefills.spans])
            outs = [part.attend(own, layer, self) for part, own in zip(prefills.one_by_one, queries, strict=True)]
            return outs[0] if len(outs) == 1 else torch.cat(outs)

        def tiles(tile_tokens: int) -> Tensor:
            return upload(split_kv.tiles_of(prefills.spans, tile_tokens), self.hardware.device)

        out = q.new_empty(len(q), layer.heads * layer.value_size)
        self._prefill_into(out, q, layer, prefills.page_table, tiles, prefills.divisions)
        return out

    def _decode_into(
        self,
        out: Tensor,
        q: Tensor,
        layer: AttentionLayer,
        page_table: Tensor,
        tiles: Callable[[], Tensor],
        divisions: Divisions,
    ) -> None:
        tiling = self._kernels.decode_tiling(self.hardware.capability, layer.value_size)
        helpers = self._helpers(_DECODE_PROGRAMS_PER_PROCESSOR, layer, tiling)
        division = divisions.of(
            layer, is_decode=True, make=lambda: split_kv.divide(tiles(), layer.window, helpers, _UNSPLIT_DECODE_TOKENS)
        )
        self._kernels.decode(q, out, self._pages(layer, page_table), division, self._scoring(layer), tiling)

    def _prefill_into(
        self,
        out: Tensor,
        q: Tensor,
        layer: AttentionLayer,
        page_table: Tensor,
        tiles: Callable[[int], Tensor],
        divisions: Divisions,
    ) -> None:
        tiling = self._kernels.prefill_tiling(self.hardware.capability, layer.value_size)

        def divide() -> Division:
            tile_tokens = self._kernels.prefill_tile_tokens(layer.heads, layer.kv_heads, tiling)
            helpers = self._helpers(_PREFILL_PROGRAMS_PER_PROCESSOR, layer, tiling)
            return split_kv.divide(tiles(tile_tokens), layer.window, helpers, UNSPLIT_PREFILL_TOKENS)

        division = divisions.of(layer, is_decode=False, make=divide)
        self._kernels.prefill(q, out, self._pages(layer, page_table), division, self._scoring(layer), tiling)

    def _helpers(self, programs_per_processor: int, layer: AttentionLayer, tiling: Any) -> int:
        """Return how many helpers would fill the GPU by themselves."""
        tile_programs: int = self._kernels.tile_programs(layer.heads, layer.kv_heads, tiling)
        return programs_per_processor * self.hardware.processors // tile_programs

    @cached_property
    def _kernels(self) -> Any:
        return import_module("mainstay.engine.kernels.triton.attention")

    def _scoring(self, layer: AttentionLayer) -> Any:
        return self._kernels.Scoring(layer.scale, layer.soft_cap, layer.window, layer.sinks, layer.value_size)

    def _pages(self, layer: AttentionLayer, page_table: Tensor) -> Any:
        tensors = self.cache.layers[layer.index]
        values = None if layer.latent_size else tensors[1]
        return self._kernels.Pages(tensors[0], values, page_table, converts_e4m3=self.hardware.capability >= 89)
