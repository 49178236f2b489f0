"""Checks `minProperties` on a finished answer. A grammar counts an object's keys, but cannot tell that they differ."""

import json
from collections.abc import Iterable
from contextlib import suppress
from functools import partial

from mainstay.handler.errors import ConstraintMissed
from mainstay.handler.input.request import GenerateRequest
from mainstay.handler.input.structured_output import fewest_keys
from mainstay.handler.tools.output import Part


def check_keys(ask: GenerateRequest, parts: Iterable[Part]) -> None:
    texts: dict[tuple[str, int], list[str]] = {}
    for part in parts:
        texts.setdefault((part.kind, part.call), []).append(part.text)
    for (kind, call), text in texts.items():
        if kind == "content" and ask.constraint and ask.constraint.schema:
            _check("".join(text), fewest_keys(ask.constraint.schema), ask.constraint.field)
        elif kind == "arguments" and (name := "".join(texts["name", call])) in ask.held_tools:
            _check("".join(text), fewest_keys(ask.reading.schemas[name]), "tools")


def _check(text: str, fewest: int, field: str) -> None:
    if fewest > 1:
        with suppress(ValueError, RecursionError):  # a call that was cut off is reported as such
            json.loads(text, object_pairs_hook=partial(_count, fewest, field), parse_int=str)


def _count(fewest: int, field: str, pairs: list[tuple[str, object]]) -> None:
    if len(dict(pairs)) < min(len(pairs), fewest):
        raise ConstraintMissed(f"The answer breaks `minProperties` in `{field}`: the model wrote one key twice", field)
