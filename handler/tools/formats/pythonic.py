"""A Python list of calls as the whole output: Llama 3.2 and 4, ToolACE, and Gemma 3 under a prompt that asks for it."""

from functools import partial

from mainstay.handler.tools.readers import bare_list, python_calls
from mainstay.handler.tools.tool_format import ToolFormat

_PYTHON_TAG = "<|python_tag|>"

PYTHONIC = ToolFormat(
    name="pythonic",
    sign=r"\[\w+\(\w+=",
    read=partial(bare_list.read, _PYTHON_TAG, python_calls.read_call),
    json_arguments=False,
    markers=(_PYTHON_TAG,),
    opening="",
    before=("[",),
    after=("]",),
    writer=python_calls.write,
    templates_garble_calls=True,  # they leave out quotes or commas, or quote every value
)
