"""The interface of an attention back end: `plan` once for each batch, then `forward` for each layer."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from math import gcd
from typing import Any, ClassVar, Generic, NamedTuple, Self, TypeVar

import numpy as np
import torch
from torch import Tensor

from mainstay.engine.device.hardware import Hardware
from mainstay.engine.device.transfers import upload
from mainstay.engine.kv_cache import fp8
from mainstay.engine.kv_cache.checksums import SlotChecksums
from mainstay.engine.kv_cache.spec import CacheSpec, spec_of
from mainstay.engine.kv_cache.storage import KVCache
from mainstay.engine.layers.ops import PLAIN, HeadNorms, Operators
from mainstay.engine.layers.rotary import Angles
from mainstay.engine.protocol.model_config import AttentionShape, ModelConfig

_WORD_BYTES = 4
_WORDS = {4: torch.int32, 2: torch.int16, 1: torch.int8}  # the narrow ones are for slots of an odd size


class Span(NamedTuple):
    """One sequence's tokens in a batch: those at the positions from `start` up to `end`."""

    start: int
    end: int  # which is also the length of its context
    pages: Sequence[int]  # the sequence's page table
    use_long_rope: bool = False
    rope_offset: int = 0  # added to its positions for RoPE alone; under M-RoPE an image has fewer than it has tokens

    @property
    def size(self) -> int:
        return self.end - self.start

    def within(self, window: int, page_tokens: int) -> "Span":
        """Return this span without the pages that lie before its first token's window, and renumbered to match."""
        passed_pages = max(self.start - window + 1, 0) // page_tokens if window else 0
        return self.after_pages(passed_pages, page_tokens)

    def after_pages(self, passed_pages: int, page_tokens: int) -> "Span":
        """Return this span without its first pages, and renumbered to match."""
        passed = passed_pages * page_tokens
        return Span(self.start - passed, self.end - passed, self.pages[passed_pages:])


@dataclass(frozen=True, slots=True)
class AttentionLayer:
    """What a back end needs to know of one attention layer."""

    index: int  # of its tensors in the KV cache
    heads: int
    kv_heads: int
    head_size: int
    scale: float
    window: int = 0  # the sliding window, counting the newest token; 0 is none
    soft_cap: float = 0.0  # on the scores; 0 is none
    sinks: Tensor | None = None  # float32 [heads]: a logit for each head, which joins its softmax and has no value
    latent_size: int = 0  # in latent attention (MLA), a value is this many leading numbers of its key; else 0

    @classmethod
    def of(cls, config: ModelConfig, index: int) -> Self:
        return cls(
            index=index,
            heads=config.heads,
            kv_heads=config.kv_heads,
            head_size=config.head_size,
            scale=float(config.scale),
            window=config.window(index),
            soft_cap=float(config.score_cap),
        )

    @property
    def value_size(self) -> int:
        return self.latent_size or self.head_size

    def cache_spec(self, dtype: str) -> CacheSpec:
        shape = AttentionShape(self.heads, self.kv_heads, self.head_size, self.window, latent_size=self.latent_size)
        return spec_of(shape, dtype)


@dataclass
class AttentionMetadata:
    """What all layers share of one batch. Each back end adds its own fields."""

    slots: Tensor  # where each token goes in the KV cache: page * page_tokens + offset (vLLM's slot mapping)
    # Given a layer's queries and its causal output, this rewrites the rows of tokens that also see later ones.
    two_way: Callable[[Tensor, Tensor, AttentionLayer], None] | None = field(default=None, kw_only=True)


Metadata = TypeVar("Metadata", bound=AttentionMetadata)


class AttentionBackend(ABC, Generic[Metadata]):
    """Causal attention over a KV cache that it is handed. It chooses the order of the values within a page.

    It never reads a page that lies wholly before the window of a span's first token, so such a page may be freed.
    """

    name: ClassVar[str]
    best_page_tokens: ClassVar[int] = 32
    is_custom: ClassVar[bool] = False  # it has kernels that are not torch's own
    copied_block_tokens: ClassVar[int] = 0  # it reads pages in place, but for a long prefix, in copies of this size

    def __init__(self, cache: KVCache, hardware: Hardware, ops: Operators = PLAIN) -> None:
        self.cache = cache
        self.hardware = hardware
        self.ops = ops
        self.page_tokens = cache.config.page_tokens

    @classmethod
    def objection(cls, config: ModelConfig, hardware: Hardware) -> str | None:
        """Return why this back end cannot serve that model on that hardware, or None if it can."""
        return None

    @classmethod
    def scratch_bytes(cls, config: ModelConfig) -> int:
        """Return the most memory that copied blocks take, in a step or in the self-check. No profile shows it."""
        return 0

    @staticmethod
    def cache_dtype(hardware: Hardware) -> torch.dtype:
        return hardware.kv_cache_dtype or hardware.activations

    def copies_context(self, soft_cap: float) -> bool:
        """Return whether a step copies its contexts out of their pages, and so needs more memory as they grow."""
        return True

    @abstractmethod
    def plan(self, spans: list[Span]) -> Metadata:
        """Return a batch's metadata. It is fastest with the decodes first, from the shortest context to the longest."""

    def forward(self, q: Tensor, k: Tensor, v: Tensor, layer: AttentionLayer, metadata: Metadata) -> Tensor:
        """Write k and v to the KV cache, and return the attention's output as [tokens, heads * value size].

        q is [tokens, heads, head size], and k and v are [tokens, KV heads, head size], with any strides. RoPE has been
        applied. A latent layer ignores v.
        """
        self.store(k, v, layer, metadata)
        return self.attend_to_cache(q.contiguous(), layer, metadata)

    def forward_fused(
        self, qkv: Tensor, angles: Angles, norms: HeadNorms | None, layer: AttentionLayer, metadata: Metadata
    ) -> Tensor:
        """Do as `forward` does, but apply QK-norm and RoPE in the kernel that writes to the cache.

        `qkv` is [tokens, the heads of q and k and v, head size]. It may be changed.
        """
        keys, values = self.by_slot[layer.index]
        q = self.ops.rotate_store(qkv, angles, norms, keys, values, metadata.slots)
        return self.attend_to_cache(q, layer, metadata)

    def attend_to_cache(self, q: Tensor, layer: AttentionLayer, metadata: Metadata) -> Tensor:
        """Do as `attend` does, but let the tokens of an image see each other where the model has them do so."""
        out = self.attend(q, layer, metadata)
        if metadata.two_way:
            metadata.two_way(q, out, layer)
        return out

    def store(self, k: Tensor, v: Tensor, layer: AttentionLayer, metadata: Metadata) -> None:
        for cached, new in zip(self.by_slot[layer.index], (k, v), strict=False):  # a latent layer caches only keys
            fp8.write(cached, metadata.slots, new)

    @abstractmethod
    def attend(self, q: Tensor, layer: AttentionLayer, metadata: Metadata) -> Tensor:
        """Return the attention's output, once all of the batch's keys and values are in the cache."""

    def read_pages(self, layer: AttentionLayer, pages: Tensor) -> tuple[Tensor, Tensor]:
        """Return a copy of the keys and of the values in these pages, each [KV heads, tokens, head size].

        A latent layer's keys are returned as both.
        """
        dtype = self.hardware.activations
        tensors = self.cache.layers[layer.index]
        copies = [fp8.read(tensor, pages, dtype).flatten(0, 1).transpose(0, 1) for tensor in tensors]
        return copies[0], copies[-1]

    def checksums(self, slots: list[int]) -> Tensor:
        """Return an int64 checksum of what each slot holds in all layers. It must not depend on any other slot.

        Each is below 2^47, so that the sum over the ranks is exact in the float64 that carries it to the host.
        """
        if not self.cache.stacks:
            return torch.zeros(len(slots), dtype=torch.int64, device=self.hardware.device)
        return self._slot_checksums(self.read_words, upload(slots, self.hardware.device))

    def read_words(self, slots: Tensor) -> Tensor:
        """Return a copy of what these slots hold in all layers, as integers [slot, word]. The cache is not empty."""
        # Whole rows of one matrix: a GPU would split any other indexing of so large a tensor into many launches.
        parts = [
            rows.index_select(0, (slots[:, None] + first_rows).flatten()).view(len(slots), -1)
            for rows, first_rows in self._word_rows
        ]
        return parts[0] if len(parts) == 1 else torch.cat(parts, 1)

    @cached_property
    def _word_rows(self) -> list[tuple[Tensor, Tensor]]:
        """Each stack of the cache as rows of words, one for each slot of each tensor, with each tensor's first row."""
        matrices = []
        for stack in self.cache.stacks:
            rows = stack.flatten(0, 2).flatten(1)
            rows = rows.view(_WORDS[gcd(rows[0].nbytes, _WORD_BYTES)])
            matrices.append((rows, torch.arange(0, len(rows), len(rows) // len(stack), device=rows.device)))
        return matrices

    @cached_property
    def _slot_checksums(self) -> SlotChecksums:
        words = sum(rows.shape[1] * len(first_rows) for rows, first_rows in self._word_rows)
        return SlotChecksums(words * _WORD_BYTES, self.hardware.device)

    @cached_property
    def by_slot(self) -> list[list[Tensor]]:
        """Each layer's keys and values, as [slot, KV head, head size]."""
        return [[tensor.flatten(0, 1) for tensor in layer] for layer in self.cache.layers]

    def slots_of(self, spans: list[Span]) -> list[int]:
        """Return the cache slot of each of the spans' tokens."""
        size = self.page_tokens
        return [
            span.pages[position // size] * size + position % size
            for span in spans
            for position in range(span.start, span.end)
        ]

    def slot_mapping(self, spans: list[Span]) -> Tensor:
        return upload(self.slots_of(spans), self.hardware.device)

    def page_table(self, spans: list[Span]) -> Tensor:
        """Return the spans' pages as [span, page], padded with zeros (vLLM's block table)."""
        longest = max(span.end for span in spans)
        width = -(-longest // self.page_tokens)
        table = np.zeros((len(spans), width), np.int32)
        for row, span in zip(table, spans, strict=True):
            row[: len(span.pages)] = span.pages[:width]
        return upload(table, self.hardware.device)


def latent_objection(config: ModelConfig) -> str | None:
    """Return the objection of a back end that cannot read latents, or None if the model has none."""
    has_latents = any(shape.latent_size for shape in config.attention_shapes)
    return "it has no latent attention (MLA), which this model needs" if has_latents else None


class PlannedAttention(NamedTuple):
    """The back end that holds a layer's pages, with its plan for the batch."""

    back_end: AttentionBackend[Any]
    metadata: AttentionMetadata
