"""The defaults that a server takes from LMI or vLLM, so that their callers notice no change."""

from collections.abc import Mapping
from typing import Any

from mainstay.container.config.other_servers.options import ASYNC_HANDLERS
from mainstay.container.config.other_servers.sources import Option, Server
from mainstay.container.config.values import switch
from mainstay.engine.protocol.errors import StartError

# The first versions of LMI that do so.
_CHAT_FILLS_THE_CONTEXT = 14
_ASYNC_BY_DEFAULT = 17

_ROLLING_BACK_ENDS = ("vllm", "lmi-dist", "scheduler", "trtllm")
_OF_BOTH = {"max_concurrent_requests": 1000, "max_batch_size": 256, "continue_final_message": False}


def of_server(server: Server, given: Mapping[str, Any], lmi_version: int) -> dict[str, Any]:
    """Return the server's defaults that are not Mainstay's. `given` has the settings that were given."""
    defaults: dict[str, Any] = _OF_BOTH | {"separate_reasoning": "reasoning_format" in given}
    if server == "vLLM":
        return defaults if "sharded" in given else defaults | {"num_shard": 1}
    if lmi_version < _CHAT_FILLS_THE_CONTEXT:
        defaults["default_max_new_tokens"] = 30
    return defaults | {"served_model_name": ("lmi",)}


def wire_format(options: Mapping[str, Option], lmi_version: int) -> str:
    """Return the format in which this version of LMI would answer, given its options by name."""
    async_mode = options.get("async_mode")
    entry_point = options.get("entrypoint")
    if (async_mode and is_true(async_mode)) or (entry_point and entry_point.text in ASYNC_HANDLERS):
        return "async"
    rolling_batch = options.get("rolling_batch")
    if not rolling_batch or rolling_batch.text.lower() == "auto":
        return "async" if lmi_version >= _ASYNC_BY_DEFAULT else "rolling"
    if rolling_batch.text.lower() in _ROLLING_BACK_ENDS:
        return "rolling"
    raise StartError(
        f"{rolling_batch.source} must be one of auto, {', '.join(_ROLLING_BACK_ENDS)}, unless async_mode is true: the"
        f" replies of dynamic batching are not served. Given: {rolling_batch.text!r}"
    )


def is_true(option: Option) -> bool:
    try:
        return switch(option.text)
    except ValueError as rule:
        raise StartError(f"{option.source} must be {rule}. Given: {option.text!r}") from None
