"""A caller's JSON schema in the one form that the rest of this package knows."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from mainstay.handler.errors import BadConstraint
from mainstay.handler.input.schemas.patterns import Pattern

Keywords = dict[str, Any]
Node = Keywords | bool  # a schema, or a subschema

DEFINITIONS = "#/$defs/"
TYPES = ("null", "boolean", "number", "string", "array", "object")  # `integer` is part of `number`
COMBINATORS = ("allOf", "anyOf", "oneOf")
CONDITIONALS = ("not", "if", "then", "else")
DEPENDENCIES = ("dependencies", "dependentRequired", "dependentSchemas")


class Origin(NamedTuple):
    """Where in its request a schema stands."""

    field: str
    tool: str = ""

    @property
    def label(self) -> str:
        return f"the tool `{self.tool}`" if self.tool else f"`{self.field}`"

    def refusal(self, place: str, cause: str) -> BadConstraint:
        """Return the error for a fault at `place`, which is a JSON pointer into the caller's schema."""
        within = f" of {self.label}" if self.tool else ""
        return BadConstraint(self.field, f"{cause} (at `{place}`{within})")


@dataclass(frozen=True)
class Schema:
    """A schema that means what the caller's does, in the keywords of draft 2020-12 and `dependencies`.

    It has no annotations but `discriminator`, and each `$ref` is a key of `definitions`. So nothing is ever fetched.
    """

    origin: Origin
    root: Node
    definitions: dict[str, Node]
    patterns: dict[str, Pattern]  # by the caller's text
    places: dict[int, str]  # where the caller wrote each node, by its `id`

    def resolved(self, node: Node) -> Node:
        """Return what a node refers to, if it says no more than that and a type."""
        while isinstance(node, dict) and node.keys() - {"type"} == {"$ref"}:
            node = self.definitions[node["$ref"]]
        return node


def applied_in_place(node: Keywords) -> Iterator[Node]:
    """Yield the subschemas that apply to the same value as `node` does, other than through `$ref`."""
    for keyword in COMBINATORS:
        yield from node.get(keyword, ())
    yield from (node[keyword] for keyword in CONDITIONALS if keyword in node)
    for keyword in DEPENDENCIES:
        yield from (needed for needed in node.get(keyword, {}).values() if not isinstance(needed, list))
