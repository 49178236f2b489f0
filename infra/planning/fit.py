"""Whether a model fits a machine, and how long it may take to get there."""

import math
from typing import NamedTuple

from mainstay.container.config.settings import Settings
from mainstay.engine.distributed import tensor_parallel
from mainstay.engine.kv_cache import capacity
from mainstay.engine.protocol.config import EngineConfig
from mainstay.engine.protocol.model_config import ModelConfig, Quantization
from mainstay.infra.errors import CommandError
from mainstay.infra.planning.instances import GIB, GPU_MACHINES, MIB, Machine

# The engine measures what a step needs. From here that can only be guessed: a tenth of each GPU.
GPU_SHARE = 0.9
CUDA_CONTEXT_BYTES = 512 * MIB
CPU_PROCESSES_BYTES = 1280 * MIB
# A pool that holds less than this starts, but serves nobody.
LEAST_TOKENS = 1024
_BOUNDLESS_BYTES = 1 << 62


class Fit(NamedTuple):
    weight_bytes: int  # this and the next are for each GPU, or for the host where there is none
    usable_bytes: int
    pool_tokens: int


def estimate(shape: ModelConfig, form: Quantization | None, machine: Machine, settings: Settings, shards: int) -> Fit:
    value_bytes = 4 if settings.dtype == "float32" else 2
    own = tensor_parallel.local(shape, shards)
    token_bytes = 2 * own.layers * own.kv_heads * own.head_size * value_bytes
    if machine.gpus:
        usable = int(machine.gpu_bytes * GPU_SHARE * settings.cuda_memory_fraction) - CUDA_CONTEXT_BYTES
        weights = tensor_parallel.weight_bytes(own, value_bytes, 1 if shape.tied_embeddings else 2, form)
    else:  # all ranks share the host's memory
        usable = machine.memory_bytes - CPU_PROCESSES_BYTES
        weights = tensor_parallel.host_bytes(shape, shards, value_bytes, form)
        token_bytes *= shards
    return Fit(weights, max(usable, 0), max(usable - weights, 0) // token_bytes)


def _check_limits(shape: ModelConfig, settings: Settings) -> None:
    """Have the engine settle the token limits as if memory were no object. It raises for those that contradict."""
    limits = EngineConfig(
        shape,
        weight_files=[],
        token_ids=shape.vocab_size,
        max_rows=1,
        memory_bytes=_BOUNDLESS_BYTES,
        threads=1,
        max_input_tokens=settings.max_input_tokens,
        max_total_tokens=settings.max_total_tokens,
        pool_tokens=settings.max_batch_total_tokens,
    )
    capacity.settle(
        limits,
        free_bytes=_BOUNDLESS_BYTES,
        token_bytes=1,
        page_tokens=1,
        device="cuda",
        device_name="",
        dtype="",
        attention="",
    )


def _tokens_needed(shape: ModelConfig, settings: Settings) -> tuple[int, str]:
    """Return the least that the KV pool must hold, and why."""
    if settings.max_batch_total_tokens:
        return settings.max_batch_total_tokens, "MAX_BATCH_TOTAL_TOKENS asks for"
    if settings.max_total_tokens:
        return settings.max_total_tokens, "MAX_TOTAL_TOKENS asks for"
    if settings.max_input_tokens:
        return settings.max_input_tokens + 1, "MAX_INPUT_TOKENS asks for"
    return min(shape.context_tokens, LEAST_TOKENS), "a useful endpoint needs"


def check(shape: ModelConfig, form: Quantization | None, machine: Machine, settings: Settings) -> str:
    """Say how the model fits, or raise."""
    shards = tensor_parallel.count_ranks(shape, settings.asked_shards, machine.gpus)
    _check_limits(shape, settings)
    fit, (needed, asker) = estimate(shape, form, machine, settings, shards), _tokens_needed(shape, settings)
    each = f" on each of {shards} GPUs" if machine.gpus and shards > 1 else ""
    found = (
        f"its weights take {fit.weight_bytes / GIB:.1f} of the {fit.usable_bytes / GIB:.1f} GiB usable{each},"
        f" which leaves about {fit.pool_tokens:,} tokens of KV cache"
    )
    if fit.pool_tokens < needed:
        larger = _smallest_that_fit(shape, form, settings, needed)
        advice = f"It would fit {' or '.join(larger)}" if larger else "No instance type would hold it"
        raise CommandError(f"the model does not fit {machine.name}: {found}, and {asker} {needed:,}. {advice}")
    idle = f" It uses only {shards} of the {machine.gpus} GPUs." if shards < machine.gpus else ""
    return f"The model fits {machine.name}: {found}.{idle}"


def _smallest_that_fit(shape: ModelConfig, form: Quantization | None, settings: Settings, tokens: int) -> list[str]:
    by_family: dict[str, str] = {}
    for each in sorted(GPU_MACHINES.values(), key=lambda each: (each.gpus * each.gpu_bytes, each.memory_bytes)):
        if (
            tensor_parallel.can_split(shape, each.gpus)
            and estimate(shape, form, each, settings, each.gpus).pool_tokens >= tokens
        ):
            by_family.setdefault(each.name.split(".")[1], each.name)
    return list(by_family.values())[:3]


def _seconds(base: int, size_bytes: int, mib_a_second: int) -> int:
    """In whole minutes, up to SageMaker's limit. The rates are low: too long only delays a failure."""
    return min(3600, 60 * math.ceil((base + size_bytes / (mib_a_second * MIB)) / 60))


def download_seconds(size_bytes: int) -> int:
    return _seconds(600, size_bytes, 50)


def startup_seconds(size_bytes: int, container_fetches: bool) -> int:
    return _seconds(600, size_bytes, 25 if container_fetches else 100)
