"""Decides whether a server has a spare engine: a second one that waits, fully started, on the same kept memory.

On a GPU that saves a heal the context, the communicator and the graphs, which are most of its pause. It costs their
memory, which the KV cache would have had.
"""

from importlib import import_module

import structlog

from mainstay.engine.device.hardware import Hardware
from mainstay.engine.protocol.config import EngineConfig

log = structlog.get_logger(target="engine")

MAX_SHARE_OF_CACHE = 0.05


def is_wanted(config: EngineConfig, hardware: Hardware, keeps_memory: bool, cost_tokens: int, room_tokens: int) -> bool:
    """Return whether to have one, given its cost and the room for the KV cache without it, in that cache's tokens."""
    if config.spare_engine is False or (config.spare_engine is None and not hardware.is_gpu):
        return False
    reason = _what_forbids_it(config, hardware, keeps_memory)
    if reason is None and config.spare_engine is None:
        reason = _what_it_would_harm(config, cost_tokens, room_tokens)
    if reason:
        emit = log.warning if config.spare_engine else log.info
        emit("There is no spare engine", reason=reason)
    return reason is None


def _what_forbids_it(config: EngineConfig, hardware: Hardware, keeps_memory: bool) -> str | None:
    if not keeps_memory:
        return "it needs kept memory"
    if hardware.is_gpu:
        cuda = import_module("mainstay.engine.kept_memory.cuda")
        if not all(map(cuda.allows_second_context, range(config.shards))):  # each GPU has a mode of its own
            return "a GPU's compute mode allows only one process"
    return None


def _what_it_would_harm(config: EngineConfig, cost_tokens: int, room_tokens: int) -> str | None:
    # A cache whose size is given loses nothing, as long as it still fits.
    if not config.pool_tokens and cost_tokens >= MAX_SHARE_OF_CACHE * room_tokens:
        return f"it would cost {cost_tokens} of the KV cache's {room_tokens} tokens; --spare-engine true accepts that"
    if config.asked_tokens > room_tokens - cost_tokens:
        return f"it would leave the KV cache less than the {config.asked_tokens} tokens that were asked for"
    return None
