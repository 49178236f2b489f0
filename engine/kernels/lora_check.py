"""The self-check of a LoRA kernel, on random adapters. That also compiles it, so no step waits for a compiler."""

from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor

from mainstay.engine.device.hardware import Hardware
from mainstay.engine.kernels import lora
from mainstay.engine.kernels.lora import Delta, Kernel, Table

# One slot has more than a tile of rows, and some rows have no adapter.
_ROWS_BY_SLOT = {2: range(1, 18), 0: (0, 19)}
_ROWS = 21
_RANKS = {2: 3, 0: 20}
_SLOTS = 3


@torch.inference_mode()
def results(
    kernel: Kernel, hardware: Hardware, inputs: int, part_sizes: Sequence[int], max_rank: int
) -> tuple[Tensor, Tensor]:
    """Return the kernel's result beside the reference's, for a linear layer whose parts have these many outputs."""
    generator = torch.Generator().manual_seed(0)

    def random(*size: int) -> Tensor:
        return torch.randn(size, generator=generator).to(hardware.device)

    def delta(rank: int, first: int, outputs: int, is_dora: bool) -> Delta:
        a = lora.padded(random(rank, inputs) / inputs**0.5).to(hardware.dtype)
        b = lora.padded(random(rank, outputs) / rank**0.5).to(hardware.dtype)
        return Delta(a, b, random(outputs) if is_dora else None, random(outputs) if is_dora else None, first, outputs)

    x = random(_ROWS, inputs).to(hardware.activations)
    actual = random(_ROWS, sum(part_sizes)).to(hardware.activations)
    expected = actual.clone()
    entries = torch.zeros(len(part_sizes), _SLOTS, lora.ENTRY_FIELDS, dtype=torch.int64)
    parts = list(enumerate(zip(accumulate(part_sizes, initial=0), part_sizes, strict=False)))
    deltas = {}  # kept alive, since the table has only their addresses
    for slot, rows in _ROWS_BY_SLOT.items():
        own_parts = parts if slot else parts[-1:]
        for part, (first, outputs) in own_parts:
            deltas[part, slot] = delta(min(_RANKS[slot], max_rank), first, outputs, is_dora=not slot)
            entries[part, slot] = torch.tensor(deltas[part, slot].entry())
            lora.add_deltas(x, expected, [deltas[part, slot]], torch.tensor(rows, device=hardware.device))

    tiles = lora.tiles_of(_ROWS_BY_SLOT, kernel.tile_rows)
    tiles.append([0] * len(tiles[0]))  # as a graph's padding
    table = Table(entries.to(hardware.device), hardware.dtype, max_rank, max(part_sizes))
    kernel.add_deltas(x, actual, table, torch.tensor(tiles, dtype=torch.int32, device=hardware.device))
    return actual, expected
