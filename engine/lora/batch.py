"""Applies a batch's adapters, each to its own rows. Both classes are `BatchAdapters`."""

from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property

import torch
from torch import Tensor

from mainstay.engine.device.transfers import upload
from mainstay.engine.kernels import lora
from mainstay.engine.layers.base import Module
from mainstay.engine.lora.slots import DeviceSlots

RowSlots = Sequence[int | None]  # the slot of each row's adapter, or None for the base


class EagerAdapters:
    """The adapters of one batch. It launches nothing for a layer that none of them changes."""

    def __init__(self, slots: DeviceSlots, row_slots: RowSlots, output_slots: RowSlots = ()) -> None:
        self._slots = slots
        self._device = slots.model.hardware.device
        self._output_slots = output_slots
        self.rows_by_slot: defaultdict[int, list[int]] = defaultdict(list)
        for row, slot in enumerate(row_slots):
            if slot is not None:
                self.rows_by_slot[slot].append(row)
        self._residents = {slot: slots.residents[slot] for slot in self.rows_by_slot}
        self.changes_embedding = any(resident.embedding for resident in self._residents.values())

    def of_outputs(self) -> "EagerAdapters":
        return EagerAdapters(self._slots, self._output_slots)

    def adapt_product(self, linear: Module, x: Tensor, out: Tensor) -> None:
        is_changed = False
        for slot, resident in self._residents.items():
            is_changed |= linear in resident.deltas
            if replacement := resident.replacements.get(linear):
                out[self._rows[slot]] = replacement(x[self._rows[slot]])
        if not is_changed:
            return
        if kernel := self._slots.kernel:
            kernel.add_deltas(x, out, self._slots.tables[linear], self._tiles)
            return
        for slot, resident in self._residents.items():
            lora.add_deltas(x, out, resident.deltas.get(linear, ()), self._rows[slot])

    def adapt_embedding(self, table: Module, ids: Tensor, embedded: Tensor) -> Tensor:
        if not self.changes_embedding or table is not self._slots.model.embedding:
            return embedded
        factors, addends = torch.ones_like(embedded), torch.zeros_like(embedded)
        self.write_embedding_terms(ids, factors, addends)
        return embedded * factors + addends

    def write_embedding_terms(self, ids: Tensor, factors: Tensor, addends: Tensor) -> None:
        """Change these from ones and zeros, in the rows whose adapter changes the embedding."""
        for slot, resident in self._residents.items():
            if resident.embedding:
                resident.embedding.write(ids, self._rows[slot], factors, addends)

    @cached_property
    def _rows(self) -> dict[int, Tensor]:
        return {slot: upload(rows, self._device) for slot, rows in self.rows_by_slot.items()}

    @cached_property
    def _tiles(self) -> Tensor:
        assert self._slots.kernel
        return upload(lora.tiles_of(self.rows_by_slot, self._slots.kernel.tile_rows), self._device)


class GraphAdapters:
    """The adapters of whichever batch a graph is run on. They are in buffers, which `fill` rewrites."""

    def __init__(self, slots: DeviceSlots, largest: int) -> None:
        assert slots.kernel
        hardware = slots.model.hardware
        self._slots = slots
        self._kernel = slots.kernel
        tile_fields = lora.TILE_HEADER + slots.kernel.tile_rows
        self._tiles = torch.zeros(largest, tile_fields, dtype=torch.int32, device=hardware.device)
        width = slots.targets.embedding.outputs
        self._factors = torch.ones(largest, width, dtype=hardware.activations, device=hardware.device)
        self._addends = torch.zeros_like(self._factors)
        self._changes_embedding = False

    def fill(self, batch: EagerAdapters, ids: Tensor) -> None:
        tiles = lora.tiles_of(batch.rows_by_slot, self._kernel.tile_rows)
        self._tiles.zero_()
        self._tiles[: len(tiles)] = upload(tiles, self._tiles.device)
        if self._changes_embedding:
            self._factors.fill_(1)
            self._addends.zero_()
        self._changes_embedding = batch.changes_embedding
        batch.write_embedding_terms(ids, self._factors, self._addends)

    def of_outputs(self) -> "GraphAdapters":
        """Return itself, since a graph gives the hidden state of every row."""
        return self

    def adapt_product(self, linear: Module, x: Tensor, out: Tensor) -> None:
        if table := self._slots.tables.get(linear):
            self._kernel.add_deltas(x, out, table, self._tiles[: self._most_tiles(len(x))])

    def adapt_embedding(self, table: Module, ids: Tensor, embedded: Tensor) -> Tensor:
        if table is not self._slots.model.embedding:
            return embedded
        return embedded * self._factors[: len(ids)] + self._addends[: len(ids)]

    def _most_tiles(self, rows: int) -> int:
        return min(rows, rows // self._kernel.tile_rows + self._slots.limits.slots)
