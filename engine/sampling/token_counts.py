"""Keeps on the device how often each token has occurred in each penalized sequence.

A step adds only a sequence's newest tokens, so its cost does not grow with the context. The table is a cache: a
sequence that has no slot in it is counted again from its tokens. So nothing is lost by a preemption or a heal.
"""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from mainstay.engine.core.sequence import CountedTokens, Sequence
from mainstay.engine.device.hardware import Hardware
from mainstay.engine.device.transfers import upload
from mainstay.engine.sampling.row import Row

# A cell has two flags, and above them the token's count in the completion. Under `share_penalty` the prompt counts too.
IN_PROMPT = 1
IN_COMPLETION = 2
COUNT_SHIFT = 2
_ONCE = 1 << COUNT_SHIFT
_CELL = torch.int32

# There is a slot for each row of the largest batch, unless that takes more than both of these.
_ALWAYS_AFFORDED_SLOTS = 256
_SHARE_OF_A_GPU = 0.01


def slot_count(max_batch_size: int, vocab_size: int, hardware: Hardware) -> int:
    afforded = int(hardware.memory_bytes * _SHARE_OF_A_GPU) // (vocab_size * _CELL.itemsize)
    return min(max_batch_size, max(afforded, _ALWAYS_AFFORDED_SLOTS))


def table_bytes(max_batch_size: int, vocab_size: int, hardware: Hardware) -> int:
    return slot_count(max_batch_size, vocab_size, hardware) * vocab_size * _CELL.itemsize


class TokenCounts:
    """A table of cells, by slot and token id. A sequence keeps its slot until another needs it."""

    def __init__(self, slots: int, vocab_size: int, device: torch.device) -> None:
        self.table = torch.empty(slots, vocab_size, dtype=_CELL, device=device)
        self._cells = self.table.view(-1)
        self._vocab_size = vocab_size
        self._owners: list[CountedTokens | None] = [None] * slots

    def update(self, rows: list[Row], step_rows: list[Row]) -> list[int]:
        """Bring these rows' counts up to date, and return their slots, which are valid until the next call.

        `step_rows` are all the rows of the step, of which these are some.
        """
        spare_slots = self._spare_slots(rows, step_rows)
        slots = []
        new_cells = []
        new_lengths: dict[CountedTokens, int] = {}
        for row in rows:
            sequence = row.sequence
            counted = sequence.counted
            if counted is None or self._owners[counted.slot] is not counted:
                counted = self._count_prompt(sequence, next(spare_slots))
            slots.append(counted.slot)
            if counted not in new_lengths:
                new_lengths[counted] = len(sequence.tokens)
                for token in sequence.tokens[counted.length :]:
                    new_cells.append(counted.slot * self._vocab_size + token)
        self._add(new_cells)
        for counted, length in new_lengths.items():  # only now, since the device may have been out of memory
            counted.length = length
        if drafted := [index for index, row in enumerate(rows) if row.drafts]:
            copies = self._copy_with_drafts([(slots[index], rows[index].drafts) for index in drafted], spare_slots)
            for index, slot in zip(drafted, copies, strict=True):
                slots[index] = slot
        return slots

    def _spare_slots(self, rows: list[Row], step_rows: list[Row]) -> Iterator[int]:
        """Yield the slots that these rows do not hold: first those that the rest of the step does not hold either."""
        held = self._slots_held_by(rows)
        held_in_step = self._slots_held_by(step_rows)
        for slot in sorted(range(len(self._owners)), key=held_in_step.__contains__):
            if slot not in held:
                self._owners[slot] = None
                yield slot

    def _slots_held_by(self, rows: list[Row]) -> set[int]:
        all_counted = (row.sequence.counted for row in rows)
        return {counted.slot for counted in all_counted if counted and self._owners[counted.slot] is counted}

    def _count_prompt(self, sequence: Sequence, slot: int) -> CountedTokens:
        request = sequence.request
        prompt = np.array(sequence.tokens[: request.prompt_length], np.int64)
        ids = upload(prompt, self.table.device, torch.int64)
        cells = self.table[slot].zero_().index_fill_(0, ids, IN_PROMPT)
        if request.sampling.share_penalty:
            _count_once_more(cells, ids)
        counted = sequence.counted = self._owners[slot] = CountedTokens(slot, len(prompt))
        return counted

    def _copy_with_drafts(self, drafts: list[tuple[int, tuple[int, ...]]], spare_slots: Iterator[int]) -> list[int]:
        """Copy each of these slots to a spare one, and add its drafts there. So a rejected draft leaves no trace."""
        copies = [next(spare_slots) for _ in drafts]
        sources, targets = upload([[slot for slot, _ in drafts], copies], self.table.device, torch.int64)
        self.table[targets] = self.table[sources]
        tokens_by_copy = zip(copies, (tokens for _, tokens in drafts), strict=True)
        self._add([slot * self._vocab_size + token for slot, tokens in tokens_by_copy for token in tokens])
        return copies

    def _add(self, cells: list[int]) -> None:
        """Count one token of a completion in each of these cells, which may repeat."""
        if cells:
            index = upload(np.array(cells), self.table.device, torch.int64)
            self._cells[index] |= IN_COMPLETION
            _count_once_more(self._cells, index)


def _count_once_more(cells: Tensor, index: Tensor) -> None:
    cells.index_add_(0, index, torch.full_like(index, _ONCE, dtype=_CELL))
