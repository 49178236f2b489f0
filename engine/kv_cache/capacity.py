"""Decides the size of the KV cache, and the token limits that follow from it."""

from bisect import bisect_right
from collections.abc import Sequence
from typing import NamedTuple

import structlog
from msgspec import structs

from mainstay.engine.kv_cache import layout
from mainstay.engine.kv_cache.spec import spec_of
from mainstay.engine.kv_cache.state_slots import SLOTS_PER_SEQUENCE, most_running
from mainstay.engine.protocol.config import EngineConfig
from mainstay.engine.protocol.errors import StartError
from mainstay.engine.protocol.messages import Capacity
from mainstay.engine.protocol.model_config import AttentionShape, StateShape

log = structlog.get_logger(target="engine")

CPU_POOL_BYTES = 2 << 30
STEP_TOKENS = {"cpu": 256, "cuda": 4096}
# For a prompt that has the step to itself. A request that arrives meanwhile waits for the whole step.
CPU_GROWN_STEP_TOKENS = 512
CPU_STATE_BYTES = 4 << 30
# One sequence's, and the one that stands for no slot.
LEAST_STATE_SLOTS = SLOTS_PER_SEQUENCE + 1
# Even the smallest batch has use for this many, as snapshots and for its drafts.
_LEAST_WANTED_SLOTS = 32
# Pages cost a model without attention nothing. They only count its tokens, and name its snapshots.
_TOKENS_WITHOUT_ATTENTION = 1 << 20


class Fit(NamedTuple):
    """What some memory holds."""

    pool_tokens: int  # of requests of any lengths, together
    longest_context: int  # of one request; with sliding windows it can be more than that
    state_slots: int


class _Costs(NamedTuple):
    """What a model's cache takes."""

    token_bytes: int
    state_bytes: int
    windows: tuple[int, ...]  # of each page table, or 0
    page_tokens: int
    step_tokens: int

    def pool_tokens_for(self, context: int) -> int:
        """Return the smallest pool that holds one context of this length."""
        pages = sum(layout.most_pages(window, context, self.page_tokens, self.step_tokens) for window in self.windows)
        return min(context, -(-pages // len(self.windows)) * self.page_tokens)


def step_tokens(config: EngineConfig, device: str) -> int:
    """Return the token budget of one step."""
    return config.step_tokens or STEP_TOKENS[device]


def grown_step_tokens(config: EngineConfig, device: str) -> int:
    """Return the budget of a step that no stream is waiting on.

    One that the user has set is a limit. On a GPU, a larger step's memory would have to come out of the KV cache.
    """
    may_grow = device == "cpu" and not config.step_tokens
    return CPU_GROWN_STEP_TOKENS if may_grow else step_tokens(config, device)


def largest_step(config: EngineConfig, device: str) -> int:
    """Return the most tokens in a step that a GPU or a window must have room for. Some images cannot be divided."""
    return max(step_tokens(config, device), config.model_config.two_way_tokens)


def check_context(max_total_tokens: int | None, context: int) -> None:
    """Refuse a token limit that is longer than the model's context."""
    if (max_total_tokens or 0) > context:
        raise StartError(f"--max-total-tokens is {max_total_tokens}, but the model's context is {context} tokens")


def longest_context(pool_tokens: int, limit: int, page_tokens: int, windows: tuple[int, ...], step_tokens: int) -> int:
    """Return the longest context, up to `limit`, that a pool holds."""
    costs = _Costs(0, 0, windows, page_tokens, step_tokens)
    return bisect_right(range(1, limit + 1), pool_tokens, key=costs.pool_tokens_for)


def what_fits(
    shapes: Sequence[AttentionShape | StateShape],
    dtype: str,
    free_bytes: int,
    config: EngineConfig,
    device: str,
    page_tokens: int = 32,
) -> Fit:
    """Return the most that `free_bytes` hold of one rank's cache. It is all zeros if no request can run."""
    context = config.model_config.context_tokens
    cache = layout.arrange([spec_of(shape, dtype) for shape in shapes], 0, page_tokens, context)
    costs = _Costs(cache.token_bytes, cache.state_bytes, cache.windows, page_tokens, largest_step(config, device))
    return _fit(config, costs, max(free_bytes, 0), device)


def size_kv_cache(
    config: EngineConfig,
    *,
    free_bytes: int,
    token_bytes: int,
    page_tokens: int,
    device: str,
    device_name: str,
    dtype: str,
    attention: str,
    unpadded_token_bytes: int = 0,
    state_bytes: int = 0,
    windows: tuple[int, ...] = (0,),
    fused_kernels: tuple[str, ...] = (),
    graph_rows: tuple[int, ...] = (),
) -> Capacity:
    """Return the limits of an engine that has `free_bytes` for its KV cache, or refuse settings that do not fit.

    `token_bytes` counts the padding of page tables whose layers do not divide evenly; `unpadded_token_bytes` does not.
    """
    context = config.model_config.context_tokens
    check_context(config.max_total_tokens, context)
    costs = _Costs(token_bytes, state_bytes, windows, page_tokens, largest_step(config, device))
    free_bytes = max(free_bytes, 0)
    fit = _fit(config, costs, free_bytes, device)
    unpadded_fit = _fit(config, costs._replace(token_bytes=unpadded_token_bytes or token_bytes), free_bytes, device)
    limit = min(context, config.pool_tokens or context)
    if 0 < fit.pool_tokens < (config.pool_tokens or 0) <= unpadded_fit.pool_tokens:
        log.warning(
            "The KV pool is lowered to what fits with the padding of its page tables",
            asked_tokens=config.pool_tokens,
            pool_tokens=fit.pool_tokens,
        )
        config = structs.replace(config, pool_tokens=fit.pool_tokens)
    pool_tokens = _pool_tokens(config, costs, fit, free_bytes, device)
    longest = longest_context(pool_tokens, limit, page_tokens, windows, costs.step_tokens)
    total = config.max_total_tokens or longest
    if total > longest:
        raise StartError(
            f"--max-total-tokens is {total}, but the KV pool (--max-batch-total-tokens) holds {pool_tokens}"
        )
    if (config.max_input_tokens or 0) >= total:
        raise StartError(f"--max-input-tokens is {config.max_input_tokens}, but must be below the total of {total}")
    if total < (config.max_total_tokens or context):
        log.warning("The context limit is lowered to what the KV pool holds", model_tokens=context, limit_tokens=total)
    if state_bytes and (requests := most_running(fit.state_slots)) < config.max_batch_size:
        log.info("The state slots limit how many requests run at once", state_slots=fit.state_slots, requests=requests)
    return Capacity(
        device=device,
        device_name=device_name,
        dtype=dtype,
        attention=attention,
        page_tokens=page_tokens,
        pages=-(-pool_tokens // page_tokens),
        step_tokens=step_tokens(config, device),
        max_input_tokens=config.max_input_tokens or total - 1,
        max_total_tokens=total,
        shards=config.shards,
        fused_kernels=fused_kernels,
        graph_rows=graph_rows,
        state_slots=fit.state_slots,
    )


def _least_pool_tokens(config: EngineConfig, costs: _Costs) -> int:
    """Return the smallest pool that the settings allow."""
    longest_request = config.max_total_tokens or (config.max_input_tokens or 1) + 1
    return max(config.pool_tokens or 0, costs.pool_tokens_for(longest_request))


def _fit(config: EngineConfig, costs: _Costs, free_bytes: int, device: str) -> Fit:
    """Divide the memory between state slots and pages."""
    context = config.model_config.context_tokens
    if free_bytes < LEAST_STATE_SLOTS * costs.state_bytes:
        return Fit(0, 0, 0)
    state_slots = _state_slots(config, costs, free_bytes, device) if costs.state_bytes else 0
    if costs.token_bytes:
        page_bytes = free_bytes - (state_slots + 1) * costs.state_bytes
        pool_tokens = page_bytes // costs.token_bytes // costs.page_tokens * costs.page_tokens
    else:
        pool_tokens = max(config.pool_tokens or 0, config.max_total_tokens or 0, _TOKENS_WITHOUT_ATTENTION)
    longest = longest_context(pool_tokens, context, costs.page_tokens, costs.windows, costs.step_tokens)
    return Fit(pool_tokens, longest, state_slots)


def _state_slots(config: EngineConfig, costs: _Costs, free_bytes: int, device: str) -> int:
    """Return slots for a full batch and a snapshot more for each of its requests, or as many as get their share.

    The pages that the settings ask for come first. Unless the pool's size is given, they get at least half.
    """
    least_pages = -(-_least_pool_tokens(config, costs) // costs.page_tokens)
    allowed_bytes = free_bytes - least_pages * costs.page_tokens * costs.token_bytes
    if device != "cuda":  # the host's memory is not ours alone
        allowed_bytes = min(allowed_bytes, free_bytes // 3, CPU_STATE_BYTES)
    elif costs.token_bytes and not config.pool_tokens:
        allowed_bytes = min(allowed_bytes, free_bytes // 2)
    wanted = max((SLOTS_PER_SEQUENCE + 1) * config.max_batch_size, _LEAST_WANTED_SLOTS)
    return max(min(wanted, allowed_bytes // costs.state_bytes - 1), SLOTS_PER_SEQUENCE)


def _pool_tokens(config: EngineConfig, costs: _Costs, fit: Fit, free_bytes: int, device: str) -> int:
    if config.pool_tokens:
        pool_tokens = config.pool_tokens
    elif device == "cuda" or not costs.token_bytes:
        pool_tokens = fit.pool_tokens
    else:  # the host's memory is not ours alone
        for_longest = costs.pool_tokens_for(config.max_total_tokens or config.model_config.context_tokens)
        wanted = max(for_longest, CPU_POOL_BYTES // costs.token_bytes)
        allowed = max(fit.pool_tokens // 2, for_longest if config.max_total_tokens else 0)
        pool_tokens = min(wanted, allowed)

    needed_tokens = max(pool_tokens, _least_pool_tokens(config, costs))
    if needed_tokens > fit.pool_tokens:
        remedy = config.memory_remedy(on_gpu=device == "cuda")
        if fit.pool_tokens:
            remedy = f"lower --max-batch-total-tokens, --max-total-tokens and --max-input-tokens, or {remedy}"
        needed_bytes = needed_tokens * costs.token_bytes + LEAST_STATE_SLOTS * costs.state_bytes
        states = " with one request's recurrent states" if costs.state_bytes else ""
        raise StartError(
            f"a KV pool of {needed_tokens} tokens{states} needs {needed_bytes >> 20} MiB, but the weights and a"
            f" step leave {free_bytes >> 20} MiB, enough for {fit.pool_tokens}: {remedy}"
        )
    return pool_tokens
