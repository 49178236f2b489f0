"""JSON between `<tool_call>` tags: an object from Hermes, Qwen and Granite 4, and an array from SmolLM2."""

from dataclasses import replace
from functools import partial

from mainstay.handler.tools.readers import json_calls
from mainstay.handler.tools.tool_format import ToolFormat

OPEN = "<tool_call>"
CLOSE = "</tool_call>"

HERMES = ToolFormat(
    name="hermes",
    sign=OPEN,
    read=partial(json_calls.read_tagged, OPEN, CLOSE),
    markers=(OPEN, CLOSE),
    opening=OPEN,
    before=("\n",),
    between=("\n", CLOSE, "\n", OPEN, "\n"),
    after=("\n", CLOSE),
)
SMOLLM2 = replace(HERMES, name="smollm2", sign=rf"{OPEN}\[", before=("[",), between=(", ",), after=("]", CLOSE))
