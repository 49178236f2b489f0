"""Estimates whether a model fits a machine's memory, and how long its download and startup may take."""

import math
from typing import NamedTuple

from mainstay.container.config.settings import Settings
from mainstay.engine.distributed import tensor_parallel
from mainstay.engine.kv_cache import capacity
from mainstay.engine.protocol.adapter import HELD_UNQUANTIZED, SHARE_OF_CACHE
from mainstay.engine.protocol.config import EngineConfig
from mainstay.engine.protocol.model_config import ModelConfig, Quantization
from mainstay.infra.errors import CommandError
from mainstay.infra.planning.instances import GIB, GPU_MACHINES, MIB, Machine

# The engine measures what a step needs. From here that can only be guessed: a tenth of each GPU.
GPU_SHARE = 0.9
CUDA_CONTEXT_BYTES = 512 * MIB
CPU_PROCESSES_BYTES = 1280 * MIB
# A pool that holds less than this starts, but serves nobody.
MIN_KV_CACHE_TOKENS = 1024
# SageMaker's limit, for the download and for the startup.
MAX_TIMEOUT_SECONDS = 3600
_BOUNDLESS_BYTES = 1 << 62


class Fit(NamedTuple):
    """A memory estimate. Bytes are for each GPU, or for the host where there is none."""

    weight_bytes: int
    usable_bytes: int
    pool_tokens: int  # the KV cache that the rest holds
    longest_context: int  # with sliding windows, one request can be longer than that


def estimate(
    config: ModelConfig, quantization: Quantization | None, machine: Machine, settings: Settings, shards: int
) -> Fit:
    value_bytes = 4 if settings.dtype == "float32" else 2
    rank_config = tensor_parallel.local(config, shards)
    if machine.gpus:
        usable = int(machine.gpu_bytes * GPU_SHARE * settings.cuda_memory_fraction) - CUDA_CONTEXT_BYTES
        weights = tensor_parallel.weight_bytes(
            rank_config, value_bytes, 1 if config.tied_embeddings else 2, quantization
        )
        usable -= _adapter_bytes(settings, max(usable - weights, 0))
    else:  # all ranks share the host's memory
        usable = machine.memory_bytes - CPU_PROCESSES_BYTES
        weights = tensor_parallel.host_bytes(config, shards, value_bytes, quantization)
    usable -= _image_bytes(config, machine, settings)
    free_bytes = (usable - weights) // (1 if machine.gpus else shards)
    cache = capacity.what_fits(
        rank_config.cache_shapes,
        settings.kv_cache_dtype or ("float32" if value_bytes == 4 else "float16"),
        free_bytes,
        _engine_config(config, settings),
        device="cuda" if machine.gpus else "cpu",
    )
    return Fit(weights, max(usable, 0), cache.pool_tokens, cache.longest_context)


def _image_bytes(config: ModelConfig, machine: Machine, settings: Settings) -> int:
    """Return what the vision tower takes to encode the largest image that a prompt can have."""
    if not config.vision:
        return 0
    limits = (settings.max_input_tokens, settings.max_total_tokens, settings.max_batch_total_tokens)
    tokens = min(limit or config.context_tokens for limit in limits)
    value_bytes = 2 if machine.gpus and settings.dtype != "float32" else 4
    return config.vision.activations_for(tokens) * value_bytes


def _adapter_bytes(settings: Settings, cache_bytes: int) -> int:
    """Return what a start needs of a GPU for adapters. The room for those that may come later gives way to limits."""
    if settings.lora_memory_mib:
        return settings.lora_memory_mib * MIB
    return int(SHARE_OF_CACHE * cache_bytes) if settings.lora_adapters else 0


def _engine_config(config: ModelConfig, settings: Settings) -> EngineConfig:
    """Return as much of the engine's config as decides the size of its KV cache."""
    return EngineConfig(
        config,
        weight_files=[],
        vocab_size=config.vocab_size,
        max_batch_size=settings.max_batch_size or settings.max_concurrent_requests,
        memory_bytes=_BOUNDLESS_BYTES,
        threads=1,
        max_input_tokens=settings.max_input_tokens,
        max_total_tokens=settings.max_total_tokens,
        pool_tokens=settings.max_batch_total_tokens,
        step_tokens=settings.max_batch_prefill_tokens,
    )


def _check_limits(config: ModelConfig, settings: Settings) -> None:
    """Raise if the token limits contradict each other, by running the engine's own check with unbounded memory."""
    capacity.size_kv_cache(
        _engine_config(config, settings),
        free_bytes=_BOUNDLESS_BYTES,
        token_bytes=1,
        page_tokens=1,
        device="cuda",
        device_name="",
        dtype="",
        attention="",
    )


def _tokens_needed(config: ModelConfig, settings: Settings) -> tuple[int, str]:
    """Return the least that the KV cache must hold, and why."""
    if settings.max_batch_total_tokens:
        return settings.max_batch_total_tokens, "MAX_BATCH_TOTAL_TOKENS asks for"
    if settings.max_total_tokens:
        return settings.max_total_tokens, "MAX_TOTAL_TOKENS asks for"
    if settings.max_input_tokens:
        return settings.max_input_tokens + 1, "MAX_INPUT_TOKENS asks for"
    return min(config.context_tokens, MIN_KV_CACHE_TOKENS), "a useful endpoint needs"


def _holds(fit: Fit, settings: Settings, tokens: int) -> bool:
    """Return whether the pool that was asked for fits, or else one request of that many tokens."""
    return tokens <= (fit.pool_tokens if settings.max_batch_total_tokens else fit.longest_context)


def check(config: ModelConfig, quantization: Quantization | None, machine: Machine, settings: Settings) -> str:
    """Return a sentence on how the model fits, or raise."""
    shards = tensor_parallel.count_ranks(config, settings.asked_shards, machine.gpus)
    _check_limits(config, settings)
    fit = estimate(config, quantization, machine, settings, shards)
    needed, reason = _tokens_needed(config, settings)
    per_gpu = f" on each of {shards} GPUs" if machine.gpus and shards > 1 else ""
    memory = (
        f"its weights take {fit.weight_bytes / GIB:.1f} of the {fit.usable_bytes / GIB:.1f} GiB usable{per_gpu},"
        f" which leaves about {fit.pool_tokens:,} tokens of KV cache"
    )
    if not _holds(fit, settings, needed):
        larger = _smallest_that_fit(config, quantization, settings, needed)
        advice = f"It would fit {' or '.join(larger)}" if larger else "No instance type would hold it"
        if quantization and quantization.is_undone_by_adapter:
            advice += f". {HELD_UNQUANTIZED}"
        if image_bytes := _image_bytes(config, machine, settings):
            advice += (
                f". {image_bytes / GIB:.1f} GiB are set aside to encode an image: shrink images with"
                " MAINSTAY_MM_PROCESSOR_KWARGS, or serve text alone with MAINSTAY_LANGUAGE_MODEL_ONLY=true"
            )
        raise CommandError(f"the model does not fit {machine.name}: {memory}, and {reason} {needed:,}. {advice}")
    idle = f" It uses only {shards} of the {machine.gpus} GPUs." if shards < machine.gpus else ""
    return f"The model fits {machine.name}: {memory}.{idle}"


def _smallest_that_fit(
    config: ModelConfig, quantization: Quantization | None, settings: Settings, tokens: int
) -> list[str]:
    """Return up to three instance types that hold the model and `tokens` of KV cache, each its family's smallest."""
    by_family: dict[str, str] = {}
    by_size = sorted(
        GPU_MACHINES.values(), key=lambda machine: (machine.gpus * machine.gpu_bytes, machine.memory_bytes)
    )
    for machine in by_size:
        if not tensor_parallel.can_split(config, machine.gpus):
            continue
        if _holds(estimate(config, quantization, machine, settings, machine.gpus), settings, tokens):
            by_family.setdefault(machine.name.split(".")[1], machine.name)
    return list(by_family.values())[:3]


def _timeout_seconds(size_bytes: int, mib_per_second: int) -> int:
    """Return a time-out in whole minutes, up to SageMaker's limit. Rates are low: too long only delays a failure."""
    seconds = 600 + size_bytes / (mib_per_second * MIB)
    return min(MAX_TIMEOUT_SECONDS, 60 * math.ceil(seconds / 60))


def download_seconds(size_bytes: int) -> int:
    return _timeout_seconds(size_bytes, mib_per_second=50)


def startup_seconds(size_bytes: int, container_fetches: bool) -> int:
    return _timeout_seconds(size_bytes, mib_per_second=25 if container_fetches else 100)
