"""Decides how much of a GPU is set aside for adapters, which the KV cache would have had."""

from mainstay.engine.protocol.adapter import SHARE_OF_CACHE
from mainstay.engine.protocol.config import EngineConfig
from mainstay.engine.protocol.errors import StartError

# The share grows so that those of LORA_ADAPTERS fit, and one of this rank on every layer, up to a limit.
ORDINARY_RANK = 64
MAX_SHARE_OF_CACHE = 0.25
_ROUNDING_TOKENS = 512


def reserved_bytes(config: EngineConfig, unit_bytes: int, free_bytes: int, token_bytes: int) -> int:
    """Return the adapters' part of `free_bytes`. One of rank 1 on every layer takes `unit_bytes`."""
    if config.lora_bytes is not None:
        if config.lora_bytes >= free_bytes:
            raise StartError(
                f"--lora-memory-mib is {config.lora_bytes >> 20}, but the weights and a step leave only"
                f" {max(free_bytes, 0) >> 20} MiB for adapters and the KV cache"
            )
        return config.lora_bytes
    ordinary_bytes = min(ORDINARY_RANK, config.max_lora_rank) * unit_bytes
    saved_sizes = sorted(sum(size for _, size in each.files.values()) for each in config.start_adapters.values())
    listed_bytes = sum(saved_sizes[-config.max_loras :])
    wanted_bytes = min(max(SHARE_OF_CACHE * free_bytes, ordinary_bytes, listed_bytes), MAX_SHARE_OF_CACHE * free_bytes)
    # A limit that was asked for, and that fits without adapters, comes first. The cache is rounded to whole pages.
    unasked_bytes = free_bytes - config.asked_tokens * token_bytes
    if unasked_bytes >= 0:
        wanted_bytes = min(wanted_bytes, unasked_bytes - _ROUNDING_TOKENS * token_bytes)
    return max(int(wanted_bytes), 0)
