"""What a model's text is sorted into. A stream sends these parts as they come, and a whole reply joins them."""

from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

from mainstay.handler.tools.cursor import SPACES

Kind = Literal["reasoning", "content", "name", "arguments"]


class Part(NamedTuple):
    kind: Kind
    text: str
    call: int = 0  # for a name or arguments, whose


class Output:
    def __init__(self, schemas: Mapping[str, Mapping[str, Any]], one_call: bool) -> None:
        self.schemas = schemas  # of each tool's arguments, by its name
        self.begun = 0
        self.completed = 0
        self.natural_end = False  # the model ended the text, and no limit or stop string did
        self._one_call = one_call
        self._parts: list[tuple[Kind, list[str], int]] = []
        self._spaces: list[str] = []

    @property
    def full(self) -> bool:
        return self._one_call and self.completed > 0

    def say(self, kind: Kind, text: str) -> None:
        """Spaces wait for the text after them: those that only set a call or a thought apart are part of its syntax."""
        if body := text.rstrip(SPACES):
            self.add(kind, "".join(self._spaces) + body)
            self._spaces.clear()
        self._spaces.append(text[len(body) :])

    def settle_spaces(self, keep: bool) -> None:
        if keep:
            self.add("content", "".join(self._spaces))
        self._spaces.clear()

    def begin_call(self, name: str) -> None:
        self.settle_spaces(keep=False)
        self.begun += not self.full
        self.add("name", name)

    def add_arguments(self, text: str) -> None:
        self.add("arguments", text)

    def end_call(self) -> None:
        self.completed += not self.full

    def add(self, kind: Kind, text: str) -> None:
        if not text or self.full:
            return
        if kind == "name" or not self._parts or self._parts[-1][0] != kind:
            self._parts.append((kind, [], self.begun - 1 if kind in ("name", "arguments") else 0))
        self._parts[-1][1].append(text)

    def drain(self) -> list[Part]:
        parts, self._parts = self._parts, []
        return [Part(kind, "".join(texts), call) for kind, texts, call in parts]
