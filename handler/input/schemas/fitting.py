"""Finds the tightest loosening of a schema that llguidance compiles, or refuses one that no value fits."""

import json
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from mainstay.handler.input import limits
from mainstay.handler.input.schemas.budget import Budget
from mainstay.handler.input.schemas.loosening import Level, TooLarge, loosen
from mainstay.handler.input.schemas.schema import Keywords, Node, Origin, Schema

LEVELS = (
    Level(),
    Level(cautious=True),
    Level(cautious=True, depth=6),
    Level(cautious=True, depth=3),
    Level(cautious=True, depth=3, scalars=False),
    Level(cautious=True, depth=1, scalars=False),
    Level(cautious=True, depth=0, scalars=False),
)
_UNSATISFIABLE = "Unsatisfiable schema"


def tightest(schema: Schema, budget: Budget) -> Keywords:
    """Return the first loosening, untried, since nearly every schema compiles as that. Or raise `TooLarge`."""
    return loosen(schema, LEVELS[0], lambda probe: True, budget)


def fit(schema: Schema, compile_error: Callable[[Keywords], str], budget: Budget) -> Keywords:
    """Return the first loosening for which llguidance has no error."""
    probed: dict[str, bool] = {}

    def compiles(probe: Keywords) -> bool:
        text = json.dumps(probe)
        if text not in probed:
            budget.spend()
            error = compile_error(probe)
            probed[text] = not error or _UNSATISFIABLE in error  # a contradiction is kept, to be refused
        return probed[text]

    error = "it is too large"
    for level in LEVELS:
        with suppress(TooLarge):
            loosened = loosen(schema, level, compiles, budget)
            if not (error := compile_error(loosened)):
                return loosened
        # llguidance also fails on a definition that nothing fits, though only an optional property may refer to it.
        if _UNSATISFIABLE in error and level.cautious and "while processing" not in error:
            cause = re.sub("Regex is empty.*", "no string fits all of its rules", error)  # it quotes our translation
            raise schema.origin.refusal(_place_of_contradiction(schema, compile_error, budget), cause)
    raise schema.origin.refusal("#", error)


def _place_of_contradiction(schema: Schema, compile_error: Callable[[Keywords], str], budget: Budget) -> str:
    """Follow the required properties that nothing fits, and return the place of the innermost."""

    def fits_nothing(node: Node) -> bool:
        part = replace(schema, root=node, origin=Origin(schema.origin.field))
        with suppress(TooLarge):
            return _UNSATISFIABLE in compile_error(tightest(part, budget))
        return False

    place = "#"
    node = schema.resolved(schema.root)
    for _ in range(limits.MAX_SCHEMA_NESTING):
        if isinstance(node, bool):
            break
        place = schema.places[id(node)]
        required = (node.get("properties", {}).get(name, True) for name in node.get("required", ()))
        node = schema.resolved(next(filter(fits_nothing, required), True))
    return place
