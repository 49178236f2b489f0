"""`engine.kernels.lora`, compiled. It sums in a fixed order, so a row's result is the same in any batch."""

from torch import Tensor

from mainstay.engine.kernels.cpu import library
from mainstay.engine.kernels.cpu.library import Code
from mainstay.engine.kernels.lora import Kernel, Table


def add_deltas(x: Tensor, out: Tensor, table: Table, tiles: Tensor) -> None:
    x = x.contiguous()
    parts, slots, _ = table.entries.shape
    weight_format = library.format_of(table.dtype, pairs=False)
    library.call(
        Code.LORA, x, x.shape[1], out, out.stride(0), table.entries, parts, slots, weight_format, tiles, len(tiles)
    )


KERNEL = Kernel(add_deltas, tile_rows=12)  # as csrc/lora.h has it
