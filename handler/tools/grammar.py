"""Writes the one grammar that a request is held to, in llguidance's Lark: reasoning, then tool calls or content."""

import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from mainstay.handler.input.structured_output import Constraint, json_rule, literal
from mainstay.handler.tools.any_order import ANY_ORDER, any_order_rule
from mainstay.handler.tools.parser import ParserConfig
from mainstay.handler.tools.tool_format import Placeholder, ToolFormat

Schemas = Mapping[str, Mapping[str, Any]]  # of each tool's arguments as llguidance takes them, by its name


class AllowedOutput(NamedTuple):
    """What may follow the reasoning. With no constraint and no forced call, any text may."""

    schemas: Schemas  # what calls are held to
    must_call: bool = False
    constraint: Constraint | None = None


def turn_grammar(allowed: AllowedOutput, config: ParserConfig, special_id: Callable[[str], int | None]) -> str:
    """Return the grammar of an assistant's turn, which a parser with this `config` will read."""
    builder = GrammarBuilder(special_id, config.markers)
    start_rule = config.framing.start_rule if config.framing else _start_rule
    return builder.build(start_rule(builder, allowed, config))


class GrammarBuilder:
    """Collects the rules of one grammar. Each method adds some and returns an expression, and `build` ends it."""

    def __init__(self, special_id: Callable[[str], int | None], markers: Iterable[str] = ()) -> None:
        self._special_ids = {marker: id for marker in markers if (id := special_id(marker)) is not None}
        self._any_special = re.compile(f"({'|'.join(map(re.escape, self._special_ids)) or '(?!)'})")
        self._rules = ["TEXT: /(?s:.*)/"]
        self._json_rules: dict[str, str] = {}  # their names, by their definitions

    def build(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._rules])

    def rule(self, definition: str, options: str = "") -> str:
        name = f"rule_{len(self._rules)}"
        self._rules.append(f"{name}{options}: {definition}")
        return name

    def parametric_rule(self, define: Callable[[str], str]) -> str:
        """Add a rule that has a 64-bit parameter. `define` is given its name, with which it may refer to itself."""
        name = f"rule_{len(self._rules)}"
        self._rules.append(f"{name}::_ : {define(name)}")
        return name

    def json(self, schema: Mapping[str, Any]) -> str:
        """Add a rule for the values that fit a schema, unless there is one."""
        definition = json_rule(schema)
        if definition not in self._json_rules:
            self._json_rules[definition] = self.rule(definition)
        return self._json_rules[definition]

    def arguments(self, schema: Mapping[str, Any]) -> str:
        schema = {**schema, "type": "object"}
        return any_order_rule(self, schema) if schema.pop(ANY_ORDER, False) else self.json(schema)

    def lexeme(self, definition: str) -> str:
        name = f"LEXEME_{len(self._rules)}"
        self._rules.append(f"{name}: {definition}")
        return name

    def content(self, constraint: Constraint) -> str:
        return self.rule(self.lexeme(constraint.rule) if constraint.one_lexeme else constraint.rule)

    def calls(self, format: ToolFormat, schemas: Schemas, one_call: bool) -> str:
        """Add a rule for tool calls, without the format's opening."""
        call = self.rule(" | ".join(self._call(format, name, schema) for name, schema in schemas.items()))
        more = "" if one_call else f"({self.literals(*format.between)} {call})*"
        return self.rule(f"{self.literals(*format.before)} {call} {more} {self.literals(*format.after)}")

    def up_to(self, mark: str) -> str:
        """Add a rule for text up to a mark. The parser sees text, so it counts with tokens and when spelled out."""
        spelled = self.rule(f"TEXT {literal(mark)}", "[lazy]")
        _, *from_first_token = self._any_special.split(mark)  # `TEXT` takes any text ahead of that token
        return f"({spelled} | TEXT {self.literals(*from_first_token)})" if from_first_token else spelled

    def literals(self, *texts: str) -> str:
        """Return an expression for these texts in a row, with the markers in them as tokens where they are special."""
        pieces = (piece for text in texts for piece in self._any_special.split(text) if piece)
        return " ".join(
            f"<[{self._special_ids[piece]}]>" if piece in self._special_ids else literal(piece) for piece in pieces
        )

    def _call(self, format: ToolFormat, name: str, schema: Mapping[str, Any]) -> str:
        rules: dict[str | Placeholder, str] = {
            Placeholder.ARGUMENTS: self.arguments(schema),
            Placeholder.NUMBER: "/[0-9]{1,5}/",
        }
        layout = zip(format.call, format.spell(name, ""), strict=True)
        return " ".join(rules.get(item) or self.literals(text) for item, text in layout)


def _start_rule(builder: GrammarBuilder, allowed: AllowedOutput, config: ParserConfig) -> str:
    """Return the rule for a turn that is a reasoning block, if any, and then its answer."""
    answer = _answer_rule(builder, allowed, config)
    reasoning = config.reasoning
    if config.thinking == "no":
        return answer
    gap = builder.lexeme(" | ".join(map(literal, reasoning.gaps)))
    thought = f"{builder.up_to(reasoning.closing)} {gap}?"
    if config.thinking == "begun":
        return f"{thought} {answer}"
    openings = (builder.literals(lead + reasoning.opening) for lead in ("", "\n"))  # GLM-4.5 begins with a line break
    return f"(({' | '.join(openings)}) {thought})? {answer}"


def _answer_rule(builder: GrammarBuilder, allowed: AllowedOutput, config: ParserConfig) -> str:
    format = config.format
    if format is None:
        return builder.content(allowed.constraint) if allowed.constraint else "TEXT"
    calls = builder.calls(format, allowed.schemas, config.one_call)
    if allowed.must_call:
        return builder.rule(f"{builder.literals(format.opening)} {calls}")
    marker = builder.literals(format.marker)
    if allowed.constraint:  # the marker sets calls apart from JSON content, even in a format with no opening
        return builder.rule(f"{builder.content(allowed.constraint)} | {marker} {calls}")
    # Any text, in which whatever the parser would take for a call is a valid one.
    if format.opening:
        text_and_opening = " | ".join(map(builder.up_to, format.openings))
        return builder.rule(f"(({text_and_opening}) {calls})* TEXT")
    first = (format.before or format.call)[0]
    call_beginning = first if isinstance(first, str) else "{"
    beginnings = " | ".join(map(literal, (call_beginning, format.marker, config.reasoning.opening)))
    prose = builder.lexeme(f"TEXT & ~(/\\s*/ ({beginnings}) TEXT)")
    return builder.rule(f"{prose} | {marker}? {calls}")
