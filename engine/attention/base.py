"""The one interface that the decoder sees. A back end owns the KV pool's memory and chooses its layout."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cached_property
from typing import ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor

from mainstay.engine.device.hardware import Hardware
from mainstay.engine.device.transfers import upload
from mainstay.engine.layers.ops import PLAIN, HeadNorms, Operators
from mainstay.engine.layers.rotary import Angles
from mainstay.engine.protocol.model_config import ModelConfig

# (layer, [tokens, query and key and value heads, head size], angles, norms). Norms and rotates, stores the keys and
# values, and returns [tokens, heads * head size].
Attend = Callable[[int, Tensor, Angles, HeadNorms | None], Tensor]
# (layer, [tokens, heads, head size]) to the same result, for some of a step's tokens, once all are stored.
AttendPart = Callable[[int, Tensor], Tensor]


class Span(NamedTuple):
    """One sequence's tokens in a step, and the pages of all its tokens so far."""

    start: int
    end: int
    pages: list[int]
    long: bool = False  # the sequence takes longrope's long frequencies

    @property
    def positions(self) -> range:
        """As `rotary.angles` takes them."""
        return range(~self.start, ~self.end, -1) if self.long else range(self.start, self.end)

    @property
    def size(self) -> int:
        return self.end - self.start


class AttentionBackend(ABC):
    name: ClassVar[str]
    best_page_tokens: ClassVar[int] = 32
    is_custom: ClassVar[bool] = False  # it has kernels that are not torch's own
    copies_context = True  # so a step's memory grows with its contexts

    def __init__(
        self, shape: ModelConfig, hardware: Hardware, pages: int, page_tokens: int, operators: Operators = PLAIN
    ) -> None:
        self.shape = shape
        self.hardware = hardware
        self.operators = operators
        self.page_tokens = page_tokens
        self.spare_page = pages  # no request holds it: the rows that pad a step write here
        # Untouched host pages cost nothing, and no back end lets a slot that was never written reach its result.
        size = (2, shape.layers, pages + 1, page_tokens, shape.kv_heads, shape.head_size)
        self.memory = self.allocate(size, self.pool_dtype(hardware))

    def allocate(self, size: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return torch.empty(size, dtype=dtype, device=self.hardware.device)

    @classmethod
    def objection(cls, shape: ModelConfig, hardware: Hardware) -> str | None:
        """Why this back end cannot serve that model there."""
        return None

    @staticmethod
    def pool_dtype(hardware: Hardware) -> torch.dtype:
        return hardware.activations

    @classmethod
    def token_bytes(cls, shape: ModelConfig, hardware: Hardware) -> int:
        return 2 * shape.layers * shape.kv_heads * shape.head_size * cls.pool_dtype(hardware).itemsize

    @abstractmethod
    def parts(self, spans: list[Span]) -> list[tuple[int, AttendPart]]:
        """Divide a step into runs of spans that are attended together, each with its number of tokens."""

    def prepare(self, spans: list[Span]) -> Attend:
        """Do once for a step what all its layers share. Single tokens should come first, shortest context first."""
        slots = upload([slot for span in spans for slot in self.slots(span, span.start)], self.hardware.device)
        return self.join(slots, self.parts(spans))

    def join(self, slots: Tensor, parts: list[tuple[int, AttendPart]]) -> Attend:
        store, sizes = self.storer(slots), [tokens for tokens, _ in parts]

        def attend(layer: int, qkv: Tensor, angles: Angles, norms: HeadNorms | None) -> Tensor:
            q = store(layer, qkv, angles, norms)
            if len(parts) == 1:
                return parts[0][1](layer, q)
            return torch.cat([part(layer, own) for (_, part), own in zip(parts, q.split(sizes), strict=True)])

        return attend

    def storer(self, slots: Tensor) -> Attend:
        """Takes what `Attend` takes, and returns the rotated queries."""
        store = self.operators.rotate_store
        return lambda layer, qkv, angles, norms: store(qkv, angles, norms, *self.by_slot[layer], slots)

    def read(self, layer: int, pages: Tensor) -> tuple[Tensor, Tensor]:
        """Copy out the keys and values of these pages, each [KV heads, tokens, head size]."""
        keys, values = (each.index_select(0, pages).flatten(0, 1).transpose(0, 1) for each in self.by_page[layer])
        return keys, values

    @cached_property
    def by_page(self) -> list[tuple[Tensor, Tensor]]:
        """Each layer's keys and values, as [page, token, KV head, head size]."""
        return list(zip(*self.memory, strict=True))

    @cached_property
    def by_slot(self) -> list[tuple[Tensor, Tensor]]:
        return [(keys.flatten(0, 1), values.flatten(0, 1)) for keys, values in self.by_page]

    def clear(self, pages: list[int]) -> None:
        self.memory[:, :, pages] = 0

    def slots(self, span: Span, start: int) -> list[int]:
        size = self.page_tokens
        return [span.pages[position // size] * size + position % size for position in range(start, span.end)]

    def table(self, spans: list[Span]) -> Tensor:
        """[span, page], on the device. Rows that are shorter than the widest end in zeros."""
        width = -(-max(span.end for span in spans) // self.page_tokens)
        table = np.zeros((len(spans), width), np.int32)
        for row, span in zip(table, spans, strict=True):
            row[: len(span.pages)] = span.pages[:width]
        return upload(table, self.hardware.device)
