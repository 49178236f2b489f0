"""One rank's part of an adapter, as it lies on the device."""

from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor

from mainstay.engine.kernels.lora import Delta
from mainstay.engine.kernels.matmul import Matmul
from mainstay.engine.layers.base import Module
from mainstay.engine.lora.dora import Scaling


class EmbeddingChange(NamedTuple):
    """What an adapter does to this rank's rows of the embedding."""

    first_id: int
    last_row: int
    scale: float  # the model's own
    table: Tensor | None  # takes the base's place
    a: Tensor | None  # [rows, rank]
    b: Matmul | None
    scales: Tensor | None  # DoRA's

    def write(self, ids: Tensor, places: Tensor, factors: Tensor, addends: Tensor) -> None:
        """Set these places of both, so that each is adapted by embedded * factors + addends."""
        rows = (ids[places] - self.first_id).clamp(0, self.last_row)
        added = addends[places] if self.table is None else self.table[rows].to(addends.dtype)
        if self.a is not None and self.b is not None:
            added += self.b(self.a[rows].to(addends.dtype))
        if self.scales is not None:
            added *= self.scales
            factors[places] = self.scales.to(factors.dtype)
        if self.table is not None:
            factors.index_fill_(0, places.long(), 0)
        addends[places] = added * self.scale


@dataclass
class Resident:
    """All that a slot holds."""

    entries: Tensor  # int64 [targets, fields], for the kernels' table
    deltas: dict[Module, list[Delta]] = field(default_factory=dict)  # by linear layer
    replacements: dict[Module, Matmul] = field(default_factory=dict)  # likewise; only the LM head can have one
    embedding: EmbeddingChange | None = None
    scalings: list[Scaling] = field(default_factory=list)
