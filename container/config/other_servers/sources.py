"""Tells whose settings a container was given, and gathers them from its variables and its serving.properties."""

from collections.abc import Iterator, Mapping
from enum import IntEnum
from typing import Literal, NamedTuple

from mainstay.engine.protocol.errors import StartError

Server = Literal["LMI", "vLLM"]

PREFIXES: dict[Server, str] = {"LMI": "OPTION_", "vLLM": "SM_VLLM_"}
# Variables that count only beside a server's own, since other programs use such names too.
PLAIN_VARIABLES: dict[Server, dict[str, str]] = {
    "LMI": {
        "DJL_ENTRY_POINT": "entrypoint",
        "HF_REVISION": "revision",
        "HF_TASK": "task",
        "PIPELINE_PARALLEL_DEGREE": "pipeline_parallel_degree",
        "TENSOR_PARALLEL_DEGREE": "tensor_parallel_degree",
    },
    "vLLM": {"VLLM_API_KEY": "api_key"},
}
WEB_SERVER_OPTIONS = ("batch_size", "job_queue_size", "max_dynamic_batch_size", "max_request_size")
_VLLM_CODE = ("CUSTOM_FASTAPI_", "CUSTOM_PRE_PROCESS", "CUSTOM_POST_PROCESS", "CUSTOM_SCRIPT_FILENAME")


class Rank(IntEnum):
    """Where an option stands. The lowest wins."""

    FILE = 0
    VARIABLE = 1
    PLAIN_VARIABLE = 2


class Option(NamedTuple):
    """One setting of another server, as it was given."""

    name: str  # in the tables of `options.py`
    source: str  # the variable or the key
    text: str
    rank: Rank
    is_left_out: bool = False  # vLLM's image makes no flag of a variable that is `false`


def variables_of(server: Server, environment: Mapping[str, str]) -> list[str]:
    return sorted(name for name in environment if name.startswith(PREFIXES[server]))


def which_server(environment: Mapping[str, str], lmi_format: str | None, has_lmi_version: bool) -> Server | None:
    """Return the server that the variables were written for. A file alone names none."""
    if lmi_format in ("async", "rolling") or (has_lmi_version and lmi_format is None):
        return "LMI"
    of_lmi = variables_of("LMI", environment)
    of_vllm = variables_of("vLLM", environment)
    if of_lmi and of_vllm and lmi_format is None:
        raise StartError(
            f"{of_lmi[0]} is LMI's and {of_vllm[0]} is vLLM's, whose replies differ: remove the variables of one, or"
            " set MAINSTAY_LMI_FORMAT to LMI's format or to off"
        )
    if of_vllm:
        return "vLLM"
    return "LMI" if of_lmi or has_lmi_version else None


def gather(server: Server | None, environment: Mapping[str, str], properties: Mapping[str, str]) -> list[Option]:
    """Return the options, those that win first."""
    options = [_in_file(key, text) for key, text in properties.items()]
    if server:
        options += _in_variables(server, environment)
    return sorted(options, key=lambda option: option.rank)


def _in_file(key: str, text: str) -> Option:
    if key.lower().startswith("option."):
        return Option(key.lower().removeprefix("option.").replace("-", "_"), key, text, Rank.FILE)
    return _of_web_server(key, key, text, Rank.FILE)


def _of_web_server(name: str, source: str, text: str, rank: Rank) -> Option:
    """Return a setting of the program around the engine. Most have no effect, and those get no name."""
    return Option(name if name in WEB_SERVER_OPTIONS else "", source, text, rank)


def _in_variables(server: Server, environment: Mapping[str, str]) -> Iterator[Option]:
    prefix = PREFIXES[server]
    for variable, text in sorted(environment.items()):
        if variable.startswith(prefix):
            is_left_out = server == "vLLM" and text.lower() == "false"
            yield Option(variable.removeprefix(prefix).lower(), variable, text, Rank.VARIABLE, is_left_out)
        elif name := PLAIN_VARIABLES[server].get(variable):
            yield Option(name, variable, text, Rank.PLAIN_VARIABLE)
        elif server == "vLLM" and variable.startswith(_VLLM_CODE):
            yield Option(variable.lower(), variable, text, Rank.VARIABLE)
        elif variable.startswith("VLLM_") or (server == "LMI" and variable.startswith("SERVING_")):
            yield _of_web_server(variable.removeprefix("SERVING_").lower(), variable, text, Rank.PLAIN_VARIABLE)
