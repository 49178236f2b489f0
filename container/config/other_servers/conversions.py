"""Turns the value of an LMI or vLLM option into the text of Mainstay's setting.

Each returns None for a value that has no effect here, and raises `ValueError` with the rule that was broken.
"""

import json
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from mainstay.container.config import values
from mainstay.container.config.settings import REASONING_FORMATS, TOOL_FORMATS

Conversion = Callable[[str], str | None]

_UNITS = {"": 1, "k": 10**3, "K": 2**10, "m": 10**6, "M": 2**20}
_AS_ROPE_PARAMETERS = ("rope_scaling", "rope_parameters")

# vLLM's parsers. With `auto` the chat template shows which of several formats it is.
TOOL_PARSERS = {name: name for name in TOOL_FORMATS} | {
    "cohere_command3": "auto",
    "cohere_command4": "auto",
    "deepseek_v3": "deepseek-v3",
    "deepseek_v31": "deepseek-v3.1",
    "deepseek_v32": "deepseek-v3.2",
    "deepseek_v4": "deepseek-v4",
    "gigachat3": "gigachat",
    "glm45": "glm",
    "glm47": "glm",
    "granite-20b-fc": "granite-20b",
    "granite4": "hermes",
    "hy_v3": "hy3",
    "internlm": "internlm2",
    "kimi_k2": "kimi-k2",
    "kimi_k3": "kimi-k3",
    "llama3_json": "llama3",
    "llama4_json": "llama3",
    "llama4_pythonic": "pythonic",
    "mimo": "qwen3-coder",
    "minimax": "minimax-m1",
    "minimax_m2": "minimax-m2",
    "mistral": "auto",
    "openai": "harmony",
    "phi4_mini_json": "functools",
    "qwen3_coder": "qwen3-coder",
    "qwen3_xml": "qwen3-coder",
    "seed_oss": "seed-oss",
}
_THINKERS = (
    "deepseek_r1 deepseek_v3 deepseek_v4 glm45 glm47 holo2 kimi_k2 mimo minimax_m2 nemotron_v3 olmo3 qwen3 step3"
)
REASONING_PARSERS = (
    {name: name for name in REASONING_FORMATS}
    | dict.fromkeys(_THINKERS.split(), "think")
    | dict.fromkeys(("cohere_command3", "cohere_command4", "granite", "inkling", "kimi_k3", "openai_gptoss"), "auto")
    | {"hunyuan_a13b": "hunyuan", "hy_v3": "hy3", "minimax_m3": "minimax-m3", "seed_oss": "seed-oss"}
)
# vLLM's `bitsandbytes` has 4 bits, where TGI's has 8. A checkpoint's own format is found without being named.
QUANTIZATIONS: dict[str, str | None] = {
    "awq": "awq",
    "awq_marlin": "awq",
    "bitsandbytes": "bitsandbytes-nf4",
    "bitsandbytes4": "bitsandbytes-nf4",
    "bitsandbytes8": "bitsandbytes",
    "compressed-tensors": "compressed-tensors",
    "fp8": "fp8",
    "gptq": "gptq",
    "gptq_marlin": "gptq",
} | dict.fromkeys(("fbgemm_fp8", "gguf", "modelopt", "modelopt_fp4", "moe_wna16", "mxfp4", "none"))


def by_table(table: Mapping[str, str | None]) -> Conversion:
    return lambda text: table[values.one_of(*table)(text)]


def if_true(text_of_setting: str) -> Conversion:
    return lambda text: text_of_setting if values.switch(text) else None


def opposite(text: str) -> str:
    return str(not values.switch(text))


def dtype(text: str) -> str:
    return "float32" if text.lower() == "float" else text


def gpus(text: str) -> str:
    return "0" if text.lower() == "max" else text


def tokens(text: str) -> str | None:
    """Convert a count such as 8192, 32k or 32K. `auto` and -1 ask for all that fits, which is the default."""
    if text.lower() in ("auto", "-1"):
        return None
    if not (count := re.fullmatch(r"([0-9]{1,10}(?:\.[0-9]+)?)([kKmM]?)", text)):
        raise ValueError("a number of tokens, such as 8192 or 32k")
    return str(round(float(count[1]) * _UNITS[count[2]]))


def _json(text: str) -> Any:
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    return None


def _object(text: str) -> dict[str, Any]:
    parsed: dict[str, Any] = json.loads(values.json_object(text))
    return parsed


def _items(text: str) -> list[Any]:
    """Return the values of a flag that takes several: a JSON array, or words or JSON objects with spaces between."""
    for candidate in (text, "[" + re.sub(r"\}\s+\{", "},{", text) + "]"):
        if isinstance(items := _json(candidate), list):
            return items
    return text.split()


def several(text: str) -> str | None:
    return ",".join(map(str, _items(text))) or None


def one_key(text: str) -> str:
    keys = _json(text)
    if isinstance(keys, list) and len(keys) != 1:
        raise ValueError("a single key")
    return str(keys[0]) if isinstance(keys, list) else text


def lora_modules(text: str) -> str | None:
    entries = []
    for item in _items(text):
        entry = f"{item.get('name', '')}={item.get('path', '')}" if isinstance(item, dict) else str(item)
        if not re.fullmatch(r"[^=,@]+=[^=,@]+", entry):
            raise ValueError('NAME=PATH or {"name": NAME, "path": PATH}, or a JSON array of those, with no , or @')
        entries.append(entry)
    return ",".join(entries) or None


def ngram_speculation(text: str) -> str | None:
    """Return the draft's length for n-gram speculation. No other kind would change an answer."""
    config = _object(text)
    is_ngram = "ngram" in f"{config.get('method')} {config.get('model')}"
    return str(config.get("num_speculative_tokens")) if is_ngram else None


def rope_theta(text: str) -> str:
    return json.dumps({"rope_theta": values.number(1, 1e15)(text)})


def rope_overrides(text: str) -> str | None:
    overrides = _object(text)
    parameters: dict[str, Any] = {}
    of_text_model = overrides.pop("text_config") if isinstance(overrides.get("text_config"), dict) else {}
    for key, value in (overrides | of_text_model).items():
        if key in _AS_ROPE_PARAMETERS and isinstance(value, dict):
            parameters |= value
        elif key == "rope_theta":
            parameters[key] = value
        else:
            raise ValueError("a JSON object with only rope_parameters, rope_scaling or rope_theta")
    return json.dumps(parameters) if parameters else None
