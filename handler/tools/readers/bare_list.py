"""Parses a list of calls that is the whole output, with no marker to tell it from an answer."""

from collections.abc import Callable

from mainstay.handler.tools.cursor import Cursor, Scan
from mainstay.handler.tools.output import ParsedOutput
from mainstay.handler.tools.readers.json_calls import close


def read(
    marker: str, read_call: Callable[[Cursor, ParsedOutput], Scan[bool]], cursor: Cursor, output: ParsedOutput
) -> Scan[None]:
    """Read the list, which may follow `marker`. One that begins with no call is content, as is an empty one."""
    yield from cursor.skip_spaces()
    yield from cursor.accept(marker)
    yield from cursor.skip_spaces()
    if not (yield from cursor.accept("[")):
        return
    yield from cursor.skip_spaces()
    while (yield from read_call(cursor, output)):
        if not (yield from close(cursor, ",")):
            yield from close(cursor, "]")
            return
        yield from cursor.skip_spaces()
