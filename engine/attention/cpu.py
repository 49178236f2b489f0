"""The back end on the compiled CPU kernel, which reads pages in place and keeps them in the weights' dtype."""

from array import array
from functools import cached_property

import torch
from torch import Tensor

from mainstay.engine.attention.base import AttentionLayer, Span
from mainstay.engine.attention.paged import Decodes, PagedAttention, PagedMetadata, Prefills
from mainstay.engine.device.hardware import Hardware
from mainstay.engine.device.transfers import upload
from mainstay.engine.kernels.cpu import library
from mainstay.engine.kernels.cpu import ops as compiled
from mainstay.engine.kernels.cpu.library import Code, Format
from mainstay.engine.kv_cache import fp8
from mainstay.engine.kv_cache.storage import KVCache
from mainstay.engine.layers.ops import PLAIN, HeadNorms, Operators
from mainstay.engine.layers.rotary import Angles
from mainstay.engine.protocol.model_config import ModelConfig

# A tile is one thread's work, and its queries share each block of the context while that is in the processor's cache.
_TILE_QUERIES = 96
_LARGEST_HEAD = 576  # as in csrc/attention.h
_CACHE_LAYER_FIELDS = 5
_NO_ROTATION = Angles(torch.empty(0), torch.empty(0))


class CpuAttention(PagedAttention):
    """One kernel for decode and prefill. `csrc/attention.h` gives the layout of a page."""

    name = "native"

    def __init__(self, cache: KVCache, hardware: Hardware, ops: Operators = PLAIN) -> None:
        """Bring the compiled norm and activation in the place of `ops`, so that a whole layer can be replayed."""
        assert cache.config.page_tokens == self.best_page_tokens
        super().__init__(cache, hardware, Operators(add_norm=compiled.add_norm, gated=compiled.gated))
        self._has_pairs = library.has_pairs()

    @classmethod
    def objection(cls, config: ModelConfig, hardware: Hardware) -> str | None:
        if not hardware.has_native:
            return "it needs an x86 CPU with AVX2, and a C++ compiler when Mainstay is installed"
        size = max((shape.head_size for shape in config.attention_shapes), default=0)
        if size > _LARGEST_HEAD:
            return f"it takes heads of up to {_LARGEST_HEAD}, and this model's are {size}"
        return fp8.objection(hardware)

    @staticmethod
    def cache_dtype(hardware: Hardware) -> torch.dtype:
        return hardware.dtype

    def plan(self, spans: list[Span]) -> PagedMetadata:
        return PagedMetadata(self.slot_mapping(spans), decodes=None, prefills=Prefills(spans, self.page_table(spans)))

    def store(self, k: Tensor, v: Tensor, layer: AttentionLayer, metadata: PagedMetadata) -> None:
        heads = k.contiguous() if layer.latent_size else torch.cat([k, v], 1)
        self._rotate_store(heads, _NO_ROTATION, None, layer, metadata)

    def forward_fused(
        self, qkv: Tensor, angles: Angles, norms: HeadNorms | None, layer: AttentionLayer, metadata: PagedMetadata
    ) -> Tensor:
        self._rotate_store(qkv, angles, norms, layer, metadata)
        # The queries were rotated in place, and lead each token's heads.
        return self.attend_to_cache(qkv, layer, metadata)

    def _rotate_store(
        self, qkv: Tensor, angles: Angles, norms: HeadNorms | None, layer: AttentionLayer, metadata: PagedMetadata
    ) -> None:
        tokens, all_heads, _ = qkv.shape
        query_heads = all_heads - len(self.cache.layers[layer.index]) * layer.kv_heads
        norm_weights, eps = norms or (None, 0.0)
        library.call(
            Code.ROTATE_STORE,
            qkv,
            angles.cos,
            angles.sin,
            norm_weights,
            *self._pages(layer),
            metadata.slots,
            tokens,
            query_heads,
            layer.kv_heads,
            layer.head_size,
            angles.cos.shape[-1],
            float(eps),
        )

    def read_pages(self, layer: AttentionLayer, pages: Tensor) -> tuple[Tensor, Tensor]:
        assert not layer.latent_size
        keys, values = (tensor.index_select(0, pages).float() for tensor in self.cache.layers[layer.index])
        count, tokens, kv_heads, size = keys.shape
        pair = 2 if self._format(size) is Format.BFLOAT16_PAIRS else 1
        keys = keys.view(count, kv_heads, size // pair, tokens, pair).permute(1, 0, 3, 2, 4)
        values = values.view(count, kv_heads, tokens // pair, size, pair).permute(1, 0, 2, 4, 3)
        return keys.reshape(kv_heads, -1, size).contiguous(), values.reshape(kv_heads, -1, size).contiguous()

    def checksums(self, slots: list[int]) -> Tensor:
        # Plain arrays: once a step has flushed the caches, each of torch's operators costs as much as this kernel.
        slot_array = array("i", slots)
        out = array("q", bytes(8 * len(slots)))
        layer_table, slot_address, out_address = (each.buffer_info()[0] for each in (self._layers, slot_array, out))
        layers = len(self._layers) // _CACHE_LAYER_FIELDS
        library.call(Code.CHECKSUM, layer_table, layers, slot_address, len(slots), out_address)
        return torch.frombuffer(out, dtype=torch.int64)

    @cached_property
    def _layers(self) -> "array[int]":
        """The checksum kernel's `CacheLayer` for each layer that has pages here."""
        fields = array("q")
        for keys, *values in filter(None, self.cache.layers):
            _, _, kv_heads, size = keys.shape
            fields.extend([keys.data_ptr(), values[0].data_ptr() if values else 0, kv_heads, size, self._format(size)])
        return fields

    def decode(self, q: Tensor, layer: AttentionLayer, decodes: Decodes) -> Tensor:
        if decodes.tiles is None:
            decodes.tiles = upload([(row, 1, row) for row in range(len(q))], self.hardware.device)
        return self._run(q, layer, decodes.page_table, decodes.tiles, decodes.context_lengths)

    def prefill(self, q: Tensor, layer: AttentionLayer, prefills: Prefills) -> Tensor:
        tile_tokens = max(_TILE_QUERIES * layer.kv_heads // layer.heads, 1)
        if tile_tokens not in prefills.tiles:
            prefills.tiles[tile_tokens] = upload(_tiles(prefills.spans, tile_tokens), self.hardware.device)
        return self._run(q, layer, prefills.page_table, prefills.tiles[tile_tokens], prefills.token_context_lengths)

    def _run(
        self, q: Tensor, layer: AttentionLayer, page_table: Tensor, tiles: Tensor, context_lengths: Tensor
    ) -> Tensor:
        out = library.empty(len(q), layer.heads * layer.value_size)
        library.call(
            Code.ATTENTION,
            q,
            q.stride(0),
            out,
            *self._pages(layer),
            page_table,
            page_table.stride(0),
            tiles,
            len(tiles),
            context_lengths,
            layer.heads,
            layer.kv_heads,
            layer.head_size,
            layer.window,
            float(layer.scale),
            float(layer.soft_cap),
            layer.sinks,
            layer.latent_size,
        )
        return out

    def _pages(self, layer: AttentionLayer) -> tuple[Tensor, Tensor | None, Format]:
        """Return a layer's keys, its values unless it has latents, and their format."""
        tensors = self.cache.layers[layer.index]
        return tensors[0], None if layer.latent_size else tensors[1], self._format(layer.head_size)

    def _format(self, head_size: int) -> Format:
        return library.format_of(self.hardware.dtype, pairs=self._has_pairs and head_size % 2 == 0)


def _tiles(spans: list[Span], tile_tokens: int) -> list[tuple[int, int, int]]:
    """Return each tile of queries as: its first token in q, its number of tokens, its row of the page table."""
    tiles = []
    first_token = 0
    for row, span in enumerate(spans):
        for offset in range(0, span.size, tile_tokens):
            tiles.append((first_token + offset, min(tile_tokens, span.size - offset), row))
        first_token += span.size
    return tiles
