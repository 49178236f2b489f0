"""Decides which adapter a request asks for, in the same way for every dialect and route.

Any caller may name an adapter from LORA_ADAPTERS. One that was registered is chosen only by SageMaker's header: IAM
guards each of those, and SageMaker lets no caller send that header.
"""

from collections.abc import Collection, Mapping
from typing import Any

from mainstay.handler.errors import Invalid, NotFound
from mainstay.handler.protocol.config import BASE_ALIAS

IDENTIFIER_HEADER = "x-amzn-sagemaker-adapter-identifier"
ALIAS_HEADER = "x-amzn-sagemaker-adapter-alias"  # what messages call the adapter
_BASE_ADAPTER_ID = "__base_model__"  # TGI's
_NAMES_SHOWN = 10


def choose(headers: Mapping[str, str], body: Mapping[str, Any], public: Collection[str], *base: str) -> str | None:
    """Return the name of the adapter, or None for the model that `base` names. `public` is from LORA_ADAPTERS."""
    asked = {}  # each name, by where it stood
    for path, value in _given(body, "adapter_id") + _given_as_on_lmi(body):
        if value == _BASE_ADAPTER_ID:
            continue
        if not isinstance(value, str) or value not in public:
            raise Invalid(f"`{path}` names no adapter from LORA_ADAPTERS{_listed(public)}. Given: {value!r}", path)
        asked[path] = value
    if identifier := headers.get(IDENTIFIER_HEADER):  # whatever `model` says, since clients must send some name
        asked["X-Amzn-SageMaker-Adapter-Identifier"] = identifier
    elif public:
        for path, value in _given(body, "model"):
            if value in (*base, BASE_ALIAS):
                continue
            if not isinstance(value, str) or value not in public:
                message = f"`{path}` must be {base[0]!r} or an adapter from LORA_ADAPTERS{_listed(public)}"
                raise NotFound(f"{message}. Given: {value!r}", path)
            asked[path] = value
    if len(set(asked.values())) > 1:
        first, *others = asked
        other = next(path for path in others if asked[path] != asked[first])
        raise Invalid(f"`{first}` and `{other}` name different adapters", first)
    return next(iter(asked.values()), None)


def not_registered(label: str) -> NotFound:
    return NotFound(f"The adapter {label!r} is not registered")


def _given(body: Mapping[str, Any], key: str) -> list[tuple[str, object]]:
    """Return the path and the value of a key, at the top level and in `parameters`. An empty one is not given."""
    parameters = body.get("parameters")
    values = {key: body.get(key), f"parameters.{key}": parameters.get(key) if isinstance(parameters, dict) else None}
    return [(path, value) for path, value in values.items() if value not in (None, "")]


def _given_as_on_lmi(body: Mapping[str, Any]) -> list[tuple[str, object]]:
    """Return what `adapters` names. It may be a list of one, and an empty name is the base model's."""
    given = _given(body, "adapters")
    named = [(path, value[0] if isinstance(value, list) and len(value) == 1 else value) for path, value in given]
    return [(path, value) for path, value in named if value not in (None, "", [])]


def _listed(public: Collection[str]) -> str:
    if not public:
        return ", which is not set"
    more = ", ..." if len(public) > _NAMES_SHOWN else ""
    return f" ({', '.join(list(public)[:_NAMES_SHOWN])}{more})"
