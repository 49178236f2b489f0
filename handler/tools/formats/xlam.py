"""xLAM's calls: a JSON array that is the whole output."""

from functools import partial

from mainstay.handler.tools.formats import hermes
from mainstay.handler.tools.readers import bare_list, json_calls
from mainstay.handler.tools.tool_format import ToolFormat

XLAM = ToolFormat(
    name="xlam",
    sign="",
    read=partial(bare_list.read, hermes.OPEN, partial(json_calls.read_object, needs_arguments=True)),
    markers=(hermes.OPEN,),
    opening="",
    before=("[",),
    after=("]",),
)
