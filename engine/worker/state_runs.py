"""Turns a batch's runs, which every rank gets as plain data, into the recurrent operators' metadata."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from mainstay.engine.device.transfers import upload
from mainstay.engine.layers.recurrent import NO_SLOT, StateMetadata


class Run(NamedTuple):
    """One sequence's tokens in a batch, with its drafts. Slots are rows of the state tensors."""

    tokens: int
    source: int = NO_SLOT
    targets: Sequence[tuple[int, int]] = ()  # a token's index in the run, and the slot for the state after it


def plan(runs: Sequence[Run], device: torch.device) -> StateMetadata:
    return StateMetadata(*(upload(field, device) for field in _fields(runs)))


class GraphRuns:
    """The metadata of the decode graphs: one buffer, of which a graph of any size reads the beginning."""

    def __init__(self, largest: int, device: torch.device) -> None:
        # The starts, the sources and the targets, each aligned as a tensor of its own would be.
        self._buffer = torch.zeros(3, largest + 1 + -(largest + 1) % 4, dtype=torch.int32, device=device)
        self.fill([], largest)

    def metadata(self, size: int) -> StateMetadata:
        starts, sources, targets = self._buffer
        return StateMetadata(starts[: size + 1], sources[:size], targets[:size])

    def fill(self, runs: Sequence[Run], size: int) -> None:
        """Pad the runs to `size` tokens, with runs that touch no slot, and then to `size` runs, with empty ones."""
        padded = [*runs, *[Run(1)] * (size - sum(run.tokens for run in runs))]
        padded += [Run(0)] * (size - len(padded))
        starts, sources, targets = _fields(padded)
        self._buffer[:, : size + 1] = upload([starts, [*sources, NO_SLOT], [*targets, NO_SLOT]], self._buffer.device)


def _fields(runs: Sequence[Run]) -> tuple[list[int], list[int], list[int]]:
    starts = [0]
    targets: list[int] = []
    for run in runs:
        targets += [NO_SLOT] * run.tokens
        for index, slot in run.targets:
            targets[starts[-1] + index] = slot
        starts.append(len(targets))
    return starts, [run.source for run in runs], targets
