"""Checks `minProperties` on a finished output. A grammar counts an object's keys, but cannot tell that they differ."""

import json
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

from mainstay.handler.errors import ConstraintMissed
from mainstay.handler.input.request import GenerateRequest
from mainstay.handler.input.structured_output import largest_min_properties
from mainstay.handler.tools.output import Part, join_parts


def check_keys(request: GenerateRequest, parts: Iterable[Part]) -> None:
    """Raise `ConstraintMissed` if the content or a tool call reaches `minProperties` only by repeating a key."""
    joined = join_parts(parts)
    if request.constraint and request.constraint.schema:
        _check(joined.content, request.constraint.schema, request.constraint.field)
    schemas = request.tool_choice.enforced_schemas
    for name, arguments in joined.calls:
        if name in schemas:
            _check(arguments, schemas[name], "tools")


def _check(text: str, schema: Mapping[str, Any], field: str) -> None:
    min_properties = largest_min_properties(schema)

    def check_object(pairs: list[tuple[str, object]]) -> None:
        if len(dict(pairs)) < min(len(pairs), min_properties):
            message = f"The answer breaks `minProperties` in `{field}`: the model wrote one key twice"
            raise ConstraintMissed(message, field)

    if min_properties > 1:
        with suppress(ValueError, RecursionError):  # a call that was cut off is reported as such
            json.loads(text, object_pairs_hook=check_object, parse_int=str)
