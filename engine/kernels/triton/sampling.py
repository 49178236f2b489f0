"""The sampler's kernels: penalties, filters and the draw. `engine.sampling` has the reference for each.

One program filters a row, or draws from it, and sums in a fixed order. So a row's token does not depend on its batch.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from mainstay.engine.protocol.messages import Sampling
from mainstay.engine.sampling import draw as noise
from mainstay.engine.sampling import filters, token_counts
from mainstay.engine.sampling.penalties import Penalties

PENALTY_BLOCK = 2048
FILTER_BLOCK = 8192
FILTER_WARPS = 16
BLOCKS_AT_ONCE = 16  # of the draw's
DRAW_WARPS = 8

_IN_COMPLETION = tl.constexpr(token_counts.IN_COMPLETION)
_COUNT_SHIFT = tl.constexpr(token_counts.COUNT_SHIFT)
_KEY_LIMIT = tl.constexpr(1 << filters.KEY_BITS)
_PASSES = tl.constexpr(filters.KEY_BITS // 2)
_STRIDE = tl.constexpr(noise.STRIDE)
_FIRST_FACTOR = tl.constexpr(noise.FIRST_FACTOR)
_SECOND_FACTOR = tl.constexpr(noise.SECOND_FACTOR)
_MINUS_INFINITY = tl.constexpr(float("-inf"))


@triton.jit(do_not_specialize=["logits", "rows", "size"])
def _penalize(
    logits: tl.tensor,
    counts: tl.tensor,
    places: tl.tensor,
    amounts: tl.tensor,
    rows: int,
    size: int,
    BLOCK: tl.constexpr,
) -> None:
    index = tl.program_id(0)
    row = tl.load(places + index).to(tl.int64)
    slot = tl.load(places + rows + index).to(tl.int64)
    divisor = tl.load(amounts + 3 * index)
    per_count = tl.load(amounts + 3 * index + 1)
    presence = tl.load(amounts + 3 * index + 2)
    ids = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    cells = tl.load(counts + slot * size + ids, ids < size, 0)
    is_seen = cells != 0
    own = tl.load(logits + row * size + ids, is_seen, 0.0)
    subtracted = (cells >> _COUNT_SHIFT) * per_count + tl.where((cells & _IN_COMPLETION) != 0, presence, 0.0)
    tl.store(logits + row * size + ids, tl.where(own < 0, own * divisor, own / divisor) - subtracted, is_seen)


def penalize(logits: Tensor, counts: Tensor, penalties: Penalties) -> None:
    """Apply the penalties in place."""
    rows = len(penalties.amounts)
    size = logits.shape[1]
    _penalize[(rows, triton.cdiv(size, PENALTY_BLOCK))](logits, counts, *penalties, rows, size, PENALTY_BLOCK)


@triton.jit
def _keys(weights: tl.tensor, typical: tl.tensor | None) -> tl.tensor:
    """Return what ranks the tokens: their weight, or else its closeness to the `typical` weight."""
    if typical is not None:
        weights = tl.minimum(weights, typical) / tl.maximum(weights, typical)
    return weights


@triton.jit
def _highest_cutoff(
    row: tl.tensor, size: int, wanted: tl.tensor, typical: tl.tensor | None, BY_MASS: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tensor:
    """Return the highest key that keeps the `wanted` count or mass, and a token. Each pass finds two bits of it."""
    columns = tl.arange(0, BLOCK)
    wanted = tl.maximum(wanted, 1e-30)
    found = tl.full((), 0, tl.int32)
    unit = tl.full((), _KEY_LIMIT, tl.int32)
    for _ in range(_PASSES):
        unit = unit >> 2
        from_one = tl.zeros((BLOCK,), tl.float32)
        from_two = tl.zeros((BLOCK,), tl.float32)
        from_three = tl.zeros((BLOCK,), tl.float32)
        for start in range(0, size, BLOCK):
            weights = tl.load(row + start + columns, columns < size - start, 0.0)
            bits = _keys(weights, typical).to(tl.int32, bitcast=True)
            amounts = weights if BY_MASS else 1.0
            from_one += tl.where(bits >= found + unit, amounts, 0.0)
            from_two += tl.where(bits >= found + 2 * unit, amounts, 0.0)
            from_three += tl.where(bits >= found + 3 * unit, amounts, 0.0)
        digit = (tl.sum(from_one) >= wanted).to(tl.int32)
        digit += (tl.sum(from_two) >= wanted).to(tl.int32)
        digit += (tl.sum(from_three) >= wanted).to(tl.int32)
        found += digit * unit
    return found.to(tl.float32, bitcast=True)


@triton.jit
def _keep(row: tl.tensor, size: int, cutoff: tl.tensor, typical: tl.tensor | None, BLOCK: tl.constexpr) -> tl.tensor:
    """Set to 0 the weights whose key is below the cutoff, and return the mass that is left."""
    columns = tl.arange(0, BLOCK)
    masses = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, size, BLOCK):
        mask = columns < size - start
        weights = tl.load(row + start + columns, mask, 0.0)
        weights = tl.where(_keys(weights, typical) >= cutoff, weights, 0.0)
        tl.store(row + start + columns, weights, mask)
        masses += weights
    tl.debug_barrier()  # the next pass may read what another thread has written
    return tl.sum(masses)


@triton.jit
def _weigh(row: tl.tensor, size: int, temperature: tl.tensor, min_p: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    """Turn logits into weights, with 0 for those below `min_p`, and return their mass."""
    columns = tl.arange(0, BLOCK)
    bests = tl.full((BLOCK,), _MINUS_INFINITY, tl.float32)
    for start in range(0, size, BLOCK):
        bests = tl.maximum(bests, tl.load(row + start + columns, columns < size - start, _MINUS_INFINITY))
    best = tl.max(bests)
    masses = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, size, BLOCK):
        mask = columns < size - start
        weights = tl.exp((tl.load(row + start + columns, mask, _MINUS_INFINITY) - best) / temperature)
        weights = tl.where(weights >= min_p, weights, 0.0)
        tl.store(row + start + columns, weights, mask)
        masses += weights
    tl.debug_barrier()
    return tl.sum(masses)


@triton.jit
def _typical_weight(row: tl.tensor, size: int, mass: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    """Return the weight of a token whose surprise is the entropy."""
    columns = tl.arange(0, BLOCK)
    weighted_logs = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, size, BLOCK):
        weights = tl.load(row + start + columns, columns < size - start, 0.0)
        weighted_logs += weights * tl.log(tl.maximum(weights, 1e-30))
    return tl.exp(tl.sum(weighted_logs) / mass)


@triton.jit(do_not_specialize=["logits", "size"])
def _filter(logits: tl.tensor, settings: tl.tensor, size: int, BLOCK: tl.constexpr) -> None:
    index = tl.program_id(0)
    row = logits + index.to(tl.int64) * size
    own = settings + 5 * index
    mass = _weigh(row, size, tl.load(own), tl.load(own + 1), BLOCK)
    top_k = tl.load(own + 2)
    if top_k > 0:
        mass = _keep(row, size, _highest_cutoff(row, size, top_k, None, False, BLOCK), None, BLOCK)
    top_p = tl.load(own + 3)
    if top_p < 1:
        mass = _keep(row, size, _highest_cutoff(row, size, top_p * mass, None, True, BLOCK), None, BLOCK)
    typical_p = tl.load(own + 4)
    if typical_p < 1:
        typical = _typical_weight(row, size, mass, BLOCK)
        _keep(row, size, _highest_cutoff(row, size, typical_p * mass, typical, True, BLOCK), typical, BLOCK)


def filter_logits(logits: Tensor, params: list[Sampling]) -> Tensor:
    """Turn logits into filtered weights, in place."""
    rows, size = logits.shape
    _filter[(rows,)](logits, filters.settings(params, logits), size, FILTER_BLOCK, num_warps=FILTER_WARPS)
    return logits


@triton.jit
def _mix(x: tl.tensor) -> tl.tensor:
    x = (x ^ (x >> 30)) * _FIRST_FACTOR
    x = (x ^ (x >> 27)) * _SECOND_FACTOR
    return x ^ (x >> 31)


@triton.jit
def _hash(state: tl.tensor, index: tl.tensor) -> tl.tensor:
    return _mix(state + index.to(tl.int64).to(tl.uint64, bitcast=True) * _STRIDE)


@triton.jit
def _scores(weights: tl.tensor, state: tl.tensor, index: tl.tensor) -> tl.tensor:
    """Return the log of each weight, plus Gumbel noise."""
    uniform = ((_hash(state, index) & (2**52 - 1)).to(tl.float64) + 0.5) * 2.0**-52
    logs = tl.log(tl.where(weights > 0, weights, 1.0)).to(tl.float64)
    return tl.where(weights > 0, logs - tl.log(-tl.log(uniform)), _MINUS_INFINITY)


@triton.jit(do_not_specialize=["weights", "rows", "size"])
def _draw(
    weights: tl.tensor,
    keys: tl.tensor,
    block_sums: tl.tensor,
    ids: tl.tensor,
    rows: int,
    size: int,
    BLOCK: tl.constexpr,
    AT_ONCE: tl.constexpr,
) -> None:
    index = tl.program_id(0)
    row = weights + index.to(tl.int64) * size
    blocks = tl.cdiv(size, BLOCK)
    sums = block_sums + index * blocks
    columns = tl.arange(0, BLOCK)
    # The sums go through memory, so that one thread computes each block's noise. float64 is slow on most cards.
    for first in range(0, blocks, AT_ONCE):
        numbers = first + tl.arange(0, AT_ONCE)
        tile = numbers[:, None] * BLOCK + columns[None, :]
        tl.store(sums + numbers, tl.sum(tl.load(row + tile, tile < size, 0.0), 1), numbers < blocks)
    tl.debug_barrier()

    seed = tl.load(keys + index).to(tl.uint64, bitcast=True)
    state = _hash(_mix(seed), tl.load(keys + rows + index))
    best_scores = tl.full((BLOCK,), _MINUS_INFINITY, tl.float64)
    best_blocks = tl.zeros((BLOCK,), tl.int32)
    for first in range(0, blocks, BLOCK):
        candidates = first + columns
        scores = _scores(tl.load(sums + candidates, candidates < blocks, 0.0), state, -1 - candidates)
        best_blocks = tl.where(scores > best_scores, candidates, best_blocks)
        best_scores = tl.maximum(scores, best_scores)
    block = tl.min(tl.where(best_scores == tl.max(best_scores), best_blocks, blocks))

    inside = block * BLOCK + columns
    token_scores = _scores(tl.load(row + inside, inside < size, 0.0), state, inside)
    tl.store(ids + index, tl.min(tl.where(token_scores == tl.max(token_scores), inside, size)))


def draw(weights: Tensor, seeds: list[int], positions: list[int]) -> Tensor:
    """Return one id for each row, in proportion to its weights."""
    rows, size = weights.shape
    keys = noise.noise_keys(seeds, positions, weights.device)
    block_sums = weights.new_empty(rows, triton.cdiv(size, noise.BLOCK))
    ids = weights.new_empty(rows, dtype=torch.int64)
    _draw[(rows,)](weights, keys, block_sums, ids, rows, size, noise.BLOCK, BLOCKS_AT_ONCE, num_warps=DRAW_WARPS)
    return ids
