"""Kimi K3's turns: elements as in XML, with tokens for the angle brackets. An argument states its own type."""

import re

from mainstay.handler.tools.blocks import Block, Blocks
from mainstay.handler.tools.readers.named_calls import NamedCall, Section, Word
from mainstay.handler.tools.readers.tagged_parameters import ParameterTags
from mainstay.handler.tools.tool_format import Placeholder, ToolFormat

_OPEN = "<|open|>"
_CLOSE = "<|close|>"
_SEP = "<|sep|>"
_CALL = f'{_OPEN}call tool="'


def _start_tag(name: str) -> str:
    return f"{_OPEN}{name}{_SEP}"


def _end_tag(name: str) -> str:
    return f"{_CLOSE}{name}{_SEP}"


_NOT_STRINGS = ("number", "integer", "boolean", "null", "object", "array")
_PARAMETERS = ParameterTags(
    key_opening=f'{_OPEN}argument key="',
    key_closing='"',
    value_openings={f'type="string"{_SEP}': {"string"}} | {f'type="{type}"{_SEP}': set() for type in _NOT_STRINGS},
    value_closing=_end_tag("argument"),
    call_closings=(_end_tag("call"), _end_tag("tools")),
)
_NAMED_CALL = NamedCall(
    before_name=(_CALL,),
    name_pattern='(.*)"',
    after_name=("index=", Word(ends="<"), _SEP),
    read_arguments=_PARAMETERS.read,
    after_arguments=(_end_tag("call"),),
)
_BLOCKS = Blocks(
    reasoning=Block("reasoning", (_start_tag("think"),), _end_tag("think")),
    answer=Block("content", (_start_tag("response"),), _end_tag("response")),
    ending=_end_tag("message"),
    markers=(_OPEN, _CLOSE, _SEP),
)

KIMI_K3 = ToolFormat(
    name="kimi-k3",
    sign=re.escape(_start_tag("tools")),
    read=Section(_start_tag("tools"), _NAMED_CALL, _end_tag("tools")).read,
    json_arguments=False,
    markers=(),
    opening="",
    before=(_start_tag("tools"),),
    call=(_CALL, Placeholder.NAME, '" index="', Placeholder.NUMBER, '"', _SEP, Placeholder.ARGUMENTS, _end_tag("call")),
    between=(),
    after=(_end_tag("tools"),),
    framing=_BLOCKS.framing,
)
