"""Writes the one grammar that a request is held to, in llguidance's Lark: reasoning, then tool calls or content."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from mainstay.handler.input.structured_output import Constraint, json_rule, literal
from mainstay.handler.tools.formats import Placeholder, ToolFormat
from mainstay.handler.tools.json_calls import PYTHON_TAG
from mainstay.handler.tools.parser import END_THINK, THINK, Thinking


class GrammarBuilder:
    """Collects the rules of one grammar. Each method adds some and returns a rule's name, and `build` ends it."""

    def __init__(self, special_id: Callable[[str], int | None]) -> None:
        self._special_id = special_id
        self._rules = ["TEXT: /(?s:.*)/"]

    def build(self, body: str, thinking: Thinking = "no") -> str:
        """Return the grammar's text, in which `body` follows any reasoning."""
        if thinking != "no":
            reasoning = f"{self._up_to(END_THINK)} /\\n\\n?/?"
            body = f"{reasoning} {body}" if thinking == "begun" else f"({self._literal(THINK)} {reasoning})? {body}"
        return "\n".join([f"start: {body}", *self._rules])

    def rule(self, definition: str, options: str = "") -> str:
        name = f"rule_{len(self._rules)}"
        self._rules.append(f"{name}{options}: {definition}")
        return name

    def content(self, constraint: Constraint) -> str:
        if not constraint.one_lexeme:
            return self.rule(constraint.rule)
        self._rules.append(f"ANSWER: {constraint.rule}")
        return self.rule("ANSWER")

    def calls(
        self, format: ToolFormat, schemas: Mapping[str, Mapping[str, Any]], one_call: bool, marked: bool = False
    ) -> str:
        """Add a rule for tool calls. `marked` sets them apart from JSON content, even in a format with no opening."""
        opening = format.marker if marked else format.opening
        return self.rule(f"{self._literals([opening])} {self._after_opening(format, schemas, one_call)}")

    def text_or_calls(self, format: ToolFormat, schemas: Mapping[str, Mapping[str, Any]], one_call: bool) -> str:
        """Add a rule for any text, in which whatever the parser would take for a call is a valid one."""
        rest = self._after_opening(format, schemas, one_call)
        if format.opening:
            return self.rule(f"({self._up_to(format.opening)} {rest})* TEXT")
        tag = PYTHON_TAG.replace("|", "\\|")
        self._rules.append(f"PROSE: TEXT & ~/\\s*(\\{{|{tag}|{THINK})(?s:.*)/")
        return self.rule(f"PROSE | {self._literal(PYTHON_TAG)}? {rest}")

    def _after_opening(self, format: ToolFormat, schemas: Mapping[str, Mapping[str, Any]], one_call: bool) -> str:
        call = self.rule(" | ".join(self._call(format, name, schema) for name, schema in schemas.items()))
        more = "" if one_call else f"({self._literals(format.between)} {call})*"
        return self.rule(f"{self._literals(format.before)} {call} {more} {self._literals(format.after)}")

    def _call(self, format: ToolFormat, name: str, schema: Mapping[str, Any]) -> str:
        arguments = self.rule(json_rule("tools", {**schema, "type": "object"}))
        layout = zip(format.call, format.spell(name, ""), strict=True)
        return " ".join(arguments if item is Placeholder.ARGUMENTS else self._literal(text) for item, text in layout)

    def _up_to(self, marker: str) -> str:
        """Add a rule for text up to a marker. The parser sees text, so it counts as a token and when spelled out."""
        spelled = self.rule(f"TEXT {literal(marker)}", "[lazy]")
        return spelled if self._special_id(marker) is None else f"({spelled} | TEXT {self._literal(marker)})"

    def _literals(self, texts: Iterable[str]) -> str:
        return " ".join(self._literal(text) for text in texts if text)

    def _literal(self, text: str) -> str:
        token = self._special_id(text)
        return literal(text) if token is None else f"<[{token}]>"
