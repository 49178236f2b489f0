"""The calls of Qwen3-Coder, Qwen3.5 and Nemotron 3: `<function=NAME>`, and a `<parameter=KEY>` for each argument."""

from dataclasses import replace

from mainstay.handler.tools.cursor import Cursor, Scan
from mainstay.handler.tools.formats.hermes import CLOSE, HERMES, OPEN
from mainstay.handler.tools.output import ParsedOutput
from mainstay.handler.tools.readers import json_calls
from mainstay.handler.tools.readers.named_calls import NamedCall
from mainstay.handler.tools.readers.tagged_parameters import ParameterTags

_FUNCTION = "<function="
_CLOSINGS = ("</function>", CLOSE)

_PARAMETERS = ParameterTags(
    key_opening="<parameter=",
    key_closing=">",
    value_closing="</parameter>",
    call_closings=_CLOSINGS,
    on_own_lines=True,
)
_CALL = NamedCall(
    before_name=(_FUNCTION,), after_name=(">",), read_arguments=_PARAMETERS.read, after_arguments=_CLOSINGS
)


def _read(cursor: Cursor, output: ParsedOutput) -> Scan[None]:
    yield from cursor.accept(OPEN)
    yield from cursor.skip_spaces()
    if (yield from cursor.sees(_FUNCTION)):
        yield from _CALL.read(cursor, output)
    elif (yield from json_calls.read_calls(cursor, output)):  # a call that was held to its schema
        yield from json_calls.close(cursor, CLOSE)


QWEN3_CODER = replace(HERMES, name="qwen3-coder", sign=rf"{OPEN}(\s|\\n)*{_FUNCTION}", read=_read, json_arguments=False)
