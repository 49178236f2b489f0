"""Settles the size of the KV pool and the token limits that follow from it."""

import structlog

from mainstay.engine.protocol.config import EngineConfig
from mainstay.engine.protocol.errors import StartError
from mainstay.engine.protocol.messages import Capacity

log = structlog.get_logger(target="engine")

CPU_POOL_BYTES = 2 << 30
STEP_TOKENS = {"cpu": 256, "cuda": 4096}
# Up to about this many tokens a step is bound by reading the weights.
GUESSING_STEP_TOKENS = {"cpu": 16, "cuda": 64}


def step_tokens(settings: EngineConfig, device: str) -> int:
    return settings.step_tokens or STEP_TOKENS[device]


def settle(
    settings: EngineConfig,
    *,
    free_bytes: int,
    token_bytes: int,
    page_tokens: int,
    device: str,
    device_name: str,
    dtype: str,
    attention: str,
    fused_kernels: tuple[str, ...] = (),
    graph_rows: tuple[int, ...] = (),
) -> Capacity:
    context = settings.model_config.context_tokens
    if (settings.max_total_tokens or 0) > context:
        raise StartError(
            f"--max-total-tokens is {settings.max_total_tokens}, but the model's context is {context} tokens"
        )
    longest = settings.max_total_tokens or context
    fits = max(free_bytes, 0) // token_bytes // page_tokens * page_tokens
    if settings.pool_tokens:
        pool = settings.pool_tokens
    elif device == "cuda":
        pool = fits
    else:  # the host's memory is not ours alone
        pool = min(max(longest, CPU_POOL_BYTES // token_bytes), max(fits // 2, settings.max_total_tokens or 0))
    least = max(pool, settings.max_total_tokens or (settings.max_input_tokens or 1) + 1)
    if least > fits:
        larger = "more GPUs (--num-shard) or larger ones" if device == "cuda" else "a machine with more memory"
        lower = "lower --max-batch-total-tokens, --max-total-tokens and --max-input-tokens, or " * bool(fits)
        raise StartError(
            f"a KV pool of {least} tokens needs {least * token_bytes >> 20} MiB, but the weights and a step leave"
            f" {max(free_bytes, 0) >> 20} MiB, enough for {fits}: {lower}use {larger}"
        )
    total = settings.max_total_tokens or min(context, pool)
    if total > pool:
        raise StartError(f"--max-total-tokens is {total}, but the KV pool (--max-batch-total-tokens) holds {pool}")
    if (settings.max_input_tokens or 0) >= total:
        raise StartError(f"--max-input-tokens is {settings.max_input_tokens}, but must be below the total of {total}")
    if total < longest:
        log.warning("The context limit is lowered to what the KV pool holds", model_tokens=context, limit_tokens=total)
    return Capacity(
        device=device,
        device_name=device_name,
        dtype=dtype,
        attention=attention,
        page_tokens=page_tokens,
        pages=-(-pool // page_tokens),
        step_tokens=step_tokens(settings, device),
        max_input_tokens=settings.max_input_tokens or total - 1,
        max_total_tokens=total,
        shards=settings.shards,
        fused_kernels=fused_kernels,
        graph_rows=graph_rows,
    )
