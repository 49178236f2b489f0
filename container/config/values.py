"""Parsers for the text of one setting. Each raises `ValueError` with the rule that was broken."""

import ipaddress
import json
import math
import re
from collections.abc import Callable, Mapping
from contextlib import suppress

# What SageMaker gives an inference component in place of an empty variable.
EMPTY_PLACEHOLDER = "__MAEVE_EMPTY_STRING_PLACEHOLDER__"

_SWITCH = dict.fromkeys(("true", "1", "yes", "on"), True) | dict.fromkeys(("false", "0", "no", "off"), False)
_DTYPES = {"fp16": "float16", "half": "float16", "bf16": "bfloat16", "fp32": "float32"}
# TGI's names and vLLM's, each with torch's. vLLM's 16-bit ones only ask for no FP8.
_KV_CACHE_DTYPES = {
    "auto": None,
    "float16": None,
    "bfloat16": None,
    "fp8": "float8_e4m3fn",
    "fp8_e4m3": "float8_e4m3fn",
    "fp8_e4m3fn": "float8_e4m3fn",
    "fp8_e5m2": "float8_e5m2",
}


def set_variables(environment: Mapping[str, str]) -> dict[str, str]:
    """Return the variables that have a value. Consoles and templates leave some empty, or with spaces around them."""
    stripped = {name: text.strip() for name, text in environment.items()}
    return {name: text for name, text in stripped.items() if text not in ("", EMPTY_PLACEHOLDER)}


def switch(text: str) -> bool:
    if text.lower() not in _SWITCH:
        raise ValueError("true or false")
    return _SWITCH[text.lower()]


def integer(minimum: int, maximum: int = 2**31) -> Callable[[str], int]:
    def read(text: str) -> int:
        if not (re.fullmatch(r"[0-9]{1,10}", text) and minimum <= int(text) <= maximum):
            raise ValueError(f"a whole number from {minimum} to {maximum}")
        return int(text)

    return read


def number(minimum: float, maximum: float = 86400) -> Callable[[str], float]:
    def read(text: str) -> float:
        try:
            value = float(text)
        except ValueError:
            value = math.nan
        if not minimum <= value <= maximum:
            raise ValueError(f"a number from {minimum:g} to {maximum:g}")
        return value

    return read


def one_of(*choices: str) -> Callable[[str], str]:
    def read(text: str) -> str:
        if text.lower() not in choices:
            raise ValueError(f"one of {', '.join(choices)}")
        return text.lower()

    return read


def dtype(text: str) -> str | None:
    name = one_of("auto", "float16", "bfloat16", "float32")(_DTYPES.get(text.lower(), text))
    return None if name == "auto" else name


def kv_cache_dtype(text: str) -> str | None:
    return _KV_CACHE_DTYPES[one_of(*_KV_CACHE_DTYPES)(text)]


def quantization(text: str) -> str:
    at_load = ("eetq", "bitsandbytes", "bitsandbytes-nf4", "bitsandbytes-fp4", "fp8")
    return one_of("awq", "gptq", "marlin", "compressed-tensors", *at_load)(text.replace("_", "-"))


def shards(text: str) -> int | None:
    """Parse a number of GPUs. 0 counts as unset, since SageMaker's tools set it on an instance that has none."""
    return integer(0, 64)(text) or None


def batch_sizes(text: str) -> tuple[int, ...]:
    try:
        return tuple(sorted({integer(0, 16384)(part.strip()) for part in text.strip(",").split(",")} - {0}))
    except ValueError:
        raise ValueError("batch sizes with commas between them, such as 1,2,4,8, or 0 for none") from None


def address(text: str) -> str:
    try:
        return "127.0.0.1" if text == "localhost" else str(ipaddress.ip_address(text))
    except ValueError:
        raise ValueError("an IP address") from None


def origins(text: str) -> tuple[str, ...]:
    allowed = tuple(origin.rstrip("/") for origin in re.split(r"[,\s]+", text) if origin)
    if not allowed or not all(re.fullmatch(r"\*|[\w+.-]+://[\w.:-]+", origin) for origin in allowed):
        raise ValueError("origins such as https://example.com, with commas between them, or *")
    return allowed


def image_sources(text: str) -> tuple[str, ...]:
    entries = tuple(entry.rstrip("/") for entry in re.split(r"[,\s]+", text) if entry)
    host = r"(https?://)?((\*\.)?[\w-]+(\.[\w-]+)*|\[[0-9a-fA-F:]+\])(:(?P<port>[0-9]{1,5}))?"
    matches = [re.fullmatch(rf"{host}|s3://[\w.-]+(/[^*]+)?", entry) for entry in entries]
    if not matches or not all(match and int(match["port"] or 0) < 1 << 16 for match in matches):
        raise ValueError("hosts or buckets such as example.com, *.example.com or s3://bucket/folder, with commas")
    return entries


def names(text: str) -> tuple[str, ...]:
    return tuple(dict.fromkeys(filter(None, map(str.strip, text.split(",")))))


def json_object(text: str) -> str:
    with suppress(ValueError, RecursionError):
        if isinstance(json.loads(text), dict):
            return text
    raise ValueError("a JSON object")


def label(text: str) -> str:
    if not re.fullmatch(r"[\w .+-]{1,64}", text, re.ASCII):
        raise ValueError("up to 64 letters, digits, spaces or any of _.+-")
    return text


def endpoint_name(text: str) -> str:
    if not re.fullmatch(r"(?!-)[a-zA-Z0-9-]{1,63}(?<!-)", text):
        raise ValueError("up to 63 letters, digits and hyphens, with no hyphen first or last")
    return text


def level(text: str) -> str:
    """Parse a log level. TGI also takes a list with a level for each of its modules; only the general one applies."""
    general = [part.strip().lower() for part in text.split(",") if "=" not in part] or ["info"]
    name = {"trace": "debug", "warn": "warning"}.get(general[0], general[0])
    return one_of("debug", "info", "warning", "error")(name)


def batch_strategy(text: str) -> str:
    """Read a transform job's strategy, as SageMaker's variable or its API spells it."""
    strategy = re.sub(r"_?RECORD$", "_RECORD", text.upper())
    if strategy not in ("SINGLE_RECORD", "MULTI_RECORD"):
        raise ValueError("SINGLE_RECORD or MULTI_RECORD")
    return strategy
