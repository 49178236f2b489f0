"""Checks a finished answer, and its calls, against the caller's schemas. The grammar may have held looser ones."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import partial

import msgspec

from mainstay.handler.errors import ConstraintMissed
from mainstay.handler.input import limits
from mainstay.handler.input.lanes import Lanes
from mainstay.handler.input.request_grammar import ANSWER
from mainstay.handler.input.schemas.budget import Budget, OverBudget
from mainstay.handler.input.schemas.checking import first_miss
from mainstay.handler.input.schemas.schema import Schema
from mainstay.handler.tools.output import Part, join_parts

# Nobody can tell beforehand how long a check takes. So it starts again with each of these allowances of CPU time, and
# with all but the first it waits for a thread that takes one check at a time.
MILLISECONDS = (20, 180, 2000)
_LANES = Lanes(max_unqueued_size=MILLISECONDS[0])


def check_output(schemas: Mapping[str, Schema], parts: Iterable[Part], should_abort: Callable[[], bool]) -> None:
    """Raise `ConstraintMissed` unless the calls, or else the content, are valid. This may block."""
    joined = join_parts(parts)
    texts = [(schemas[name], text) for name, text in joined.calls or [(ANSWER, joined.content)] if name in schemas]
    for milliseconds in MILLISECONDS:
        with suppress(OverBudget):
            return _LANES.run(partial(_check_all, texts, milliseconds / 1000), milliseconds, should_abort)
    schema, _ = texts[0]  # the first that is not done
    raise _missed(schema, "could not be checked", "the schema takes too long on it, or it is nested too deeply")


def _check_all(texts: list[tuple[Schema, str]], seconds: float) -> None:
    """Check the texts, and take each that is valid off the list."""
    budget = Budget(seconds)
    while texts:
        schema, text = texts[0]
        try:
            value = limits.decode_json(text)
        except msgspec.DecodeError as error:
            raise _missed(schema, "is not JSON", str(error)) from error
        if miss := first_miss(schema, value, budget):
            raise _missed(schema, f"breaks `{miss.keyword}`", f"at `{miss.path}`")
        texts.pop(0)


def _missed(schema: Schema, fault: str, detail: str) -> ConstraintMissed:
    origin = schema.origin
    subject = f"The call of {origin.label}" if origin.tool else f"The answer for {origin.label}"
    error = ConstraintMissed(f"{subject} {fault}: {detail}", origin.field)
    error.logged = f"The output for `{origin.field}` {fault}"  # the rest quotes the caller and the model
    return error
