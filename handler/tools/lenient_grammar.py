"""Writes the grammar for tools that are held to their schemas though the caller did not ask for it.

It lets the model write anything at all until it has named one of the tools in a call. So the spaces in a call, a marker
that is only quoted, an empty list of calls and a call of an unknown tool all stay as the model would write them.
"""

import json
from collections.abc import Callable, Iterable

from mainstay.handler.input.structured_output import literal
from mainstay.handler.tools.formats import harmony
from mainstay.handler.tools.grammar import GrammarBuilder, Schemas
from mainstay.handler.tools.parser import ParserConfig
from mainstay.handler.tools.tool_format import ToolFormat, object_layout

_SPACE = r"[ \t\r\n]{0,40}"
# From an opening, or from the end of the last call's arguments, up to the name.
_UP_TO_THE_NAME = r'/[ \t\r\n\[,;}]*\{[ \t\r\n]*"name"[ \t\r\n]*:[ \t\r\n]*"/'
_UP_TO_THE_ARGUMENTS = rf'/{_SPACE},{_SPACE}"(arguments|parameters)"{_SPACE}:{_SPACE}/'
_NO_ARGUMENTS = rf"/{_SPACE}\}}/"


def can_be_lenient(format: ToolFormat) -> bool:
    """Tell whether a format is harmony, or has JSON objects for calls that follow its opening, alone or in an array."""
    if format.framing:
        return format is harmony.HARMONY
    is_object = format.call in (object_layout("arguments"), object_layout("parameters"))
    return is_object and "".join(format.before).strip() in ("", "[")


def lenient_grammar(
    schemas: Schemas,
    format: ToolFormat,
    config: ParserConfig,
    special_id: Callable[[str], int | None],
    special_ids: Iterable[int],
) -> str:
    """Return the grammar of a turn. `special_ids` are the tokens that are no text to a grammar, and do not end it."""
    builder = GrammarBuilder(special_id, config.markers)
    if format.framing:
        call = harmony.lenient_call(builder, schemas)
        openings = format.framing.markers
    else:
        call = _object_call(builder, schemas)
        openings = format.openings if format.opening else (format.marker, config.reasoning.closing)
    stretches = [f"{builder.up_to(opening)} {call}*" for opening in openings]
    opening_ids = {special_id(opening) for opening in openings if opening in config.markers}
    if others := _ranges(id for id in special_ids if id not in opening_ids):
        stretches.append(f"TEXT <[{others}]>")
    first_calls = "" if format.opening else f"{call}*"
    return builder.build(f"{first_calls} ({' | '.join(stretches)})* TEXT")


def _object_call(builder: GrammarBuilder, schemas: Schemas) -> str:
    """Return the rule for a call that is a JSON object, up to the end of its arguments."""
    names = {name: json.dumps(name, ensure_ascii=False)[1:] for name in schemas}  # each with its closing quote
    named = []
    for name, schema in schemas.items():
        rest = f"{_UP_TO_THE_ARGUMENTS} {builder.arguments(schema)}"
        if not schema.get("required"):
            rest += f" | {_NO_ARGUMENTS}"
        named.append(f"{literal(names[name])} ({rest})")
    other_name = builder.lexeme(f'/[^"]*"/ & ~({" | ".join(map(literal, names.values()))})')
    return builder.rule(f"{builder.rule(_UP_TO_THE_NAME, '[lazy]')} ({' | '.join(named)} | {other_name})")


def _ranges(ids: Iterable[int]) -> str:
    """Return token ids as llguidance's list of ranges."""
    ranges: list[list[int]] = []
    for id in sorted(ids):
        if ranges and ranges[-1][1] == id - 1:
            ranges[-1][1] = id
        else:
            ranges.append([id, id])
    return ",".join(f"{first}-{last}" for first, last in ranges)
