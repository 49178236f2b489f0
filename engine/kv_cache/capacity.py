"""Decides the size of the KV cache, and the token limits that follow from it."""

import structlog

from mainstay.engine.protocol.config import EngineConfig
from mainstay.engine.protocol.errors import StartError
from mainstay.engine.protocol.messages import Capacity

log = structlog.get_logger(target="engine")

CPU_POOL_BYTES = 2 << 30
STEP_TOKENS = {"cpu": 256, "cuda": 4096}


def step_tokens(config: EngineConfig, device: str) -> int:
    """Return the token budget of one step."""
    return config.step_tokens or STEP_TOKENS[device]


def check_context(max_total_tokens: int | None, context: int) -> None:
    """Refuse a token limit that is longer than the model's context."""
    if (max_total_tokens or 0) > context:
        raise StartError(f"--max-total-tokens is {max_total_tokens}, but the model's context is {context} tokens")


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
    fused_kernels: tuple[str, ...] = (),
    graph_rows: tuple[int, ...] = (),
) -> Capacity:
    """Return the limits of an engine that has `free_bytes` for its KV cache, or refuse settings that do not fit."""
    context = config.model_config.context_tokens
    check_context(config.max_total_tokens, context)
    pool_tokens = _pool_tokens(config, max(free_bytes, 0), token_bytes, page_tokens, device)
    total = config.max_total_tokens or min(context, pool_tokens)
    if total > pool_tokens:
        raise StartError(
            f"--max-total-tokens is {total}, but the KV pool (--max-batch-total-tokens) holds {pool_tokens}"
        )
    if (config.max_input_tokens or 0) >= total:
        raise StartError(f"--max-input-tokens is {config.max_input_tokens}, but must be below the total of {total}")
    if total < (config.max_total_tokens or context):
        log.warning("The context limit is lowered to what the KV pool holds", model_tokens=context, limit_tokens=total)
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
    )


def _pool_tokens(config: EngineConfig, free_bytes: int, token_bytes: int, page_tokens: int, device: str) -> int:
    fitting_tokens = free_bytes // token_bytes // page_tokens * page_tokens
    if config.pool_tokens:
        pool_tokens = config.pool_tokens
    elif device == "cuda":
        pool_tokens = fitting_tokens
    else:  # the host's memory is not ours alone
        longest_context = config.max_total_tokens or config.model_config.context_tokens
        wanted = max(longest_context, CPU_POOL_BYTES // token_bytes)
        allowed = max(fitting_tokens // 2, config.max_total_tokens or 0)
        pool_tokens = min(wanted, allowed)

    longest_request = config.max_total_tokens or (config.max_input_tokens or 1) + 1
    needed_tokens = max(pool_tokens, longest_request)
    if needed_tokens > fitting_tokens:
        remedy = "use more GPUs (--num-shard) or larger ones" if device == "cuda" else "use a machine with more memory"
        if fitting_tokens:
            remedy = f"lower --max-batch-total-tokens, --max-total-tokens and --max-input-tokens, or {remedy}"
        raise StartError(
            f"a KV pool of {needed_tokens} tokens needs {needed_tokens * token_bytes >> 20} MiB, but the weights and a"
            f" step leave {free_bytes >> 20} MiB, enough for {fitting_tokens}: {remedy}"
        )
    return pool_tokens
