"""A mixture of experts on a GPU. No shape depends on the routing and the host never reads it, so a graph can hold it.

A choice is one of a token's top k, and has its own row in the experts' products. The rows of choices that fell on
another rank's experts are never written, and `combine` skips them.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from mainstay.engine.kernels.stacks import Stack
from mainstay.engine.kernels.tiles import Tile, tile_of
from mainstay.engine.kernels.triton.dequantize import dequantize_tile, pointers_of

ROUTE_BLOCK = 1024
COMBINE_BLOCK = 512
FEW_ROWS = 16  # the tile of rows while an expert has no more than this on average
MANY_ROWS = 64


@triton.jit(do_not_specialize=["count", "first_expert"], do_not_specialize_on_alignment=["expert_ids"])
def _route(
    expert_ids: tl.tensor,
    starts: tl.tensor,
    sorted_choices: tl.tensor,
    count: int,
    first_expert: int,
    BLOCK: tl.constexpr,
) -> None:
    """List one expert's choices, after those of all earlier experts. A last program only notes where they end."""
    expert = first_expert + tl.program_id(0)
    is_own = tl.program_id(0) < tl.num_programs(0) - 1
    start = tl.zeros((), tl.int32)
    for first in range(0, count, BLOCK):
        choice = first + tl.arange(0, BLOCK)
        chosen = tl.load(expert_ids + choice, choice < count, 0)
        start += tl.sum(((choice < count) & (chosen < expert)).to(tl.int32))
    tl.store(starts + tl.program_id(0), start)
    for first in range(0, count, BLOCK):
        choice = first + tl.arange(0, BLOCK)
        is_hit = (choice < count) & (tl.load(expert_ids + choice, choice < count, 0) == expert) & is_own
        hits = is_hit.to(tl.int32)
        tl.store(sorted_choices + start + tl.cumsum(hits, 0) - 1, choice, is_hit)
        start += tl.sum(hits)


@triton.jit(do_not_specialize=["choices_per_row"])
def _grouped_multiply(
    x: tl.tensor,
    weight: tl.tensor,
    orders: tl.tensor,
    biases: tl.tensor,
    experts: tl.tensor,
    starts: tl.tensor,
    sorted_choices: tl.tensor,
    out: tl.tensor,
    choices_per_row: int,
    INPUTS: tl.constexpr,
    COLUMNS: tl.constexpr,
    ENCODING: tl.constexpr,
    FIRST_OUTPUT: tl.constexpr,
    OUTPUTS: tl.constexpr,
    OUT_STRIDE: tl.constexpr,
    MATRICES: tl.constexpr,
    BLOCK_MATRICES: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_OUTPUTS: tl.constexpr,
    BLOCK: tl.constexpr,
    BY_BYTES: tl.constexpr,
) -> None:
    """Multiply one tile of one expert's choices by a block of its outputs. The tiles are numbered across experts."""
    tile = tl.program_id(1)
    each = tl.arange(0, BLOCK_MATRICES)
    each_start = starts + tl.load(experts + each, each < MATRICES, 0)
    counts = tl.load(each_start + 1, each < MATRICES, 0) - tl.load(each_start, each < MATRICES, 0)
    tiles = (counts + BLOCK_ROWS - 1) // BLOCK_ROWS
    is_earlier = tl.cumsum(tiles, 0) <= tile
    matrix = tl.sum(is_earlier.to(tl.int32))
    if matrix >= MATRICES:  # the grid has room for the worst routing
        return
    own_start = starts + tl.load(experts + matrix)
    own_tile = tile - tl.sum(tl.where(is_earlier, tiles, 0))
    place = tl.load(own_start) + own_tile * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    is_used = place < tl.load(own_start + 1)
    choice = tl.load(sorted_choices + place, is_used, 0)
    x_rows = x + (choice // choices_per_row).to(tl.int64)[None, :] * INPUTS

    output = tl.program_id(0) * BLOCK_OUTPUTS + tl.arange(0, BLOCK_OUTPUTS)
    weight_row = matrix.to(tl.int64) * OUTPUTS + tl.minimum(output, OUTPUTS - 1)
    acc = tl.zeros((BLOCK_OUTPUTS, BLOCK_ROWS), tl.float32)
    for start in range(0, COLUMNS, BLOCK):
        column = start + tl.arange(0, BLOCK)
        source = column
        is_input = column < COLUMNS
        if orders is not None:
            source = tl.load(orders + matrix * COLUMNS + column, is_input, -1)
            is_input = source >= 0
        inputs = tl.load(x_rows + source[:, None], is_input[:, None] & is_used[None, :], 0.0)
        if ENCODING is None:
            weights = tl.load(weight + weight_row[:, None] * COLUMNS + column[None, :], column[None, :] < COLUMNS, 0.0)
        else:
            weights = dequantize_tile(weight, weight_row, start, ENCODING, BLOCK, inputs.dtype, BY_BYTES)
        acc = tl.dot(weights.to(inputs.dtype), inputs, acc, input_precision="ieee")
    if biases is not None:
        acc += tl.load(biases + weight_row).to(tl.float32)[:, None]
    targets = out + choice.to(tl.int64)[None, :] * OUT_STRIDE + FIRST_OUTPUT + output[:, None]
    tl.store(targets, acc.to(out.dtype.element_ty), is_used[None, :] & (output[:, None] < OUTPUTS))


@triton.jit(
    do_not_specialize=["top_k", "first_expert", "end_expert"], do_not_specialize_on_alignment=["expert_ids", "weights"]
)
def _combine(
    products: tl.tensor,
    expert_ids: tl.tensor,
    weights: tl.tensor,
    out: tl.tensor,
    top_k: int,
    first_expert: int,
    end_expert: int,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Sum a token's rows in the order in which it chose them. Atomic adds would round differently in each run."""
    token = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    for place in range(top_k):
        choice = token * top_k + place
        expert = tl.load(expert_ids + choice)
        is_own = (expert >= first_expert) & (expert < end_expert)
        row = tl.load(products + choice * SIZE + column, is_own & (column < SIZE), 0.0)
        total += row.to(tl.float32) * tl.load(weights + choice)
    tl.store(out + token * SIZE + column, total.to(out.dtype.element_ty), column < SIZE)


class Routing(NamedTuple):
    """The tokens' choices of experts, and their order by expert."""

    expert_ids: Tensor  # int64 [tokens, top k]
    own: range
    starts: Tensor  # where each of this rank's experts starts in `sorted_choices`, and where the last one ends
    sorted_choices: Tensor


def route(expert_ids: Tensor, own: range) -> Routing:
    expert_ids = expert_ids.long().contiguous()
    starts = expert_ids.new_empty(len(own) + 1, dtype=torch.int32)
    sorted_choices = expert_ids.new_empty(expert_ids.numel(), dtype=torch.int32)
    _route[(len(starts),)](expert_ids, starts, sorted_choices, expert_ids.numel(), own.start, ROUTE_BLOCK)
    return Routing(expert_ids, own, starts, sorted_choices)


def multiply(x: Tensor, stacks: list[Stack], outputs: int, routing: Routing, by_token: bool) -> Tensor:
    """Return each choice's product with its expert's matrix. `x` has a row for each token, or else for each choice."""
    x = x.contiguous()
    choices = routing.expert_ids.numel()
    out = x.new_empty(choices, outputs)
    for stack in stacks:
        weight = stack.weight
        columns = weight.shape[1] if isinstance(weight, Tensor) else weight.columns
        tile = _tile(stack, x.dtype, has_many_rows=choices > FEW_ROWS * len(routing.own))
        matrices = len(stack.experts)
        most_tiles = min(choices, choices // tile.rows + matrices)
        _grouped_multiply[(triton.cdiv(len(stack.outputs), tile.outputs), most_tiles)](
            x,
            weight if isinstance(weight, Tensor) else pointers_of(weight),
            stack.orders,
            stack.biases,
            stack.expert_ids,
            routing.starts,
            routing.sorted_choices,
            out,
            choices_per_row=routing.expert_ids.shape[1] if by_token else 1,
            INPUTS=x.shape[1],
            COLUMNS=columns,
            ENCODING=None if isinstance(weight, Tensor) else weight.encoding,
            FIRST_OUTPUT=stack.outputs.start,
            OUTPUTS=len(stack.outputs),
            OUT_STRIDE=outputs,
            MATRICES=matrices,
            BLOCK_MATRICES=triton.next_power_of_2(matrices),
            BLOCK_ROWS=tile.rows,
            BLOCK_OUTPUTS=tile.outputs,
            BLOCK=tile.columns,
            BY_BYTES=tile.by_bytes,
            num_warps=tile.warps,
            num_stages=tile.stages,
        )
    return out


def combine(products: Tensor, weights: Tensor, routing: Routing) -> Tensor:
    """Return each token's weighted sum of its rows."""
    tokens, top_k = weights.shape
    size = products.shape[1]
    weights = weights.float().contiguous()
    out = products.new_empty(tokens, size)
    own = routing.own
    grid = (tokens, triton.cdiv(size, COMBINE_BLOCK))
    _combine[grid](products, routing.expert_ids, weights, out, top_k, own.start, own.stop, size, COMBINE_BLOCK)
    return out


def _tile(stack: Stack, dtype: torch.dtype, has_many_rows: bool) -> Tile:
    """Return the largest tile that fits a card's registers and shared memory."""
    weight = stack.weight
    capability = stack.hardware.capability
    rows = MANY_ROWS if has_many_rows and capability != 75 else FEW_ROWS
    if isinstance(weight, Tensor):
        return Tile(rows, outputs=64, columns=32 if capability == 75 else 64, warps=4, stages=4)
    tile = tile_of(rows, weight.kind, dtype, capability)
    if stack.orders is not None and capability != 75:  # each gathered input holds an address in registers
        return tile._replace(outputs=64, columns=64, warps=8)
    return tile
