"""Writes the one grammar that a request is held to, in llguidance's Lark: a thought, then calls or an answer."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from mainstay.handler.input.structured_output import Constraint, json_rule, literal
from mainstay.handler.tools.formats import Format, Slot
from mainstay.handler.tools.json_calls import PYTHON_TAG
from mainstay.handler.tools.parser import END_THINK, THINK, Thinking


class Grammar:
    def __init__(self, special_id: Callable[[str], int | None]) -> None:
        self._special_id = special_id
        self._rules = ["TEXT: /(?s:.*)/"]

    def text(self, body: str, thinking: Thinking = "no") -> str:
        if thinking != "no":
            thought = f"{self._up_to(END_THINK)} /\\n\\n?/?"
            body = f"{thought} {body}" if thinking == "begun" else f"({self._literal(THINK)} {thought})? {body}"
        return "\n".join([f"start: {body}", *self._rules])

    def rule(self, definition: str, options: str = "") -> str:
        name = f"rule_{len(self._rules)}"
        self._rules.append(f"{name}{options}: {definition}")
        return name

    def answer(self, constraint: Constraint) -> str:
        if not constraint.one_lexeme:
            return self.rule(constraint.rule)
        self._rules.append(f"ANSWER: {constraint.rule}")
        return self.rule("ANSWER")

    def calls(self, format: Format, schemas: Mapping[str, Mapping[str, Any]], one: bool, marked: bool = False) -> str:
        """`marked` sets them apart from an answer in JSON, even in the format that need not."""
        opening = format.marker if marked else format.opening
        return self.rule(f"{self._literals([opening])} {self._after_opening(format, schemas, one)}")

    def text_or_calls(self, format: Format, schemas: Mapping[str, Mapping[str, Any]], one: bool) -> str:
        """Any text, but whatever the reader would take for a call must be a sound one."""
        rest = self._after_opening(format, schemas, one)
        if format.opening:
            return self.rule(f"({self._up_to(format.opening)} {rest})* TEXT")
        tag = PYTHON_TAG.replace("|", "\\|")
        self._rules.append(f"PROSE: TEXT & ~/\\s*(\\{{|{tag}|{THINK})(?s:.*)/")
        return self.rule(f"PROSE | {self._literal(PYTHON_TAG)}? {rest}")

    def _after_opening(self, format: Format, schemas: Mapping[str, Mapping[str, Any]], one: bool) -> str:
        call = self.rule(" | ".join(self._call(format, name, schema) for name, schema in schemas.items()))
        more = "" if one else f"({self._literals(format.between)} {call})*"
        return self.rule(f"{self._literals(format.before)} {call} {more} {self._literals(format.after)}")

    def _call(self, format: Format, name: str, schema: Mapping[str, Any]) -> str:
        arguments = self.rule(json_rule("tools", {**schema, "type": "object"}))
        pieces = zip(format.call, format.spell(name, ""), strict=True)
        return " ".join(arguments if slot is Slot.ARGUMENTS else self._literal(text) for slot, text in pieces)

    def _up_to(self, marker: str) -> str:
        """The reader sees text, so a marker counts whether it is its own token or is spelled out."""
        spelled = self.rule(f"TEXT {literal(marker)}", "[lazy]")
        return spelled if self._special_id(marker) is None else f"({spelled} | TEXT {self._literal(marker)})"

    def _literals(self, texts: Iterable[str]) -> str:
        return " ".join(self._literal(text) for text in texts if text)

    def _literal(self, text: str) -> str:
        token = self._special_id(text)
        return literal(text) if token is None else f"<[{token}]>"
