"""The parts that a model's text is parsed into. A stream sends them as they come, and a whole reply joins them."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any, Literal, NamedTuple

import msgspec

from mainstay.handler.input.limits import decode_json
from mainstay.handler.tools.cursor import SPACES

PartKind = Literal["reasoning", "content", "name", "arguments"]


class Part(NamedTuple):
    """A stretch of reasoning, of content, or of a tool call's name or arguments."""

    kind: PartKind
    text: str
    call_index: int = 0  # of the tool call that a name or arguments belong to


class JoinedParts(NamedTuple):
    """A whole output, by kind."""

    reasoning: str
    content: str
    calls: list[tuple[str, str]]  # each one's name, and its arguments as JSON


def join_parts(parts: Iterable[Part]) -> JoinedParts:
    texts: defaultdict[tuple[PartKind, int], list[str]] = defaultdict(list)
    for part in parts:
        texts[part.kind, part.call_index].append(part.text)

    def joined(kind: PartKind, call_index: int = 0) -> str:
        return "".join(texts[kind, call_index])

    call_indexes = [index for kind, index in texts if kind == "name"]
    calls = [(joined("name", index), joined("arguments", index)) for index in call_indexes]
    return JoinedParts(joined("reasoning"), joined("content"), calls)


class ParsedOutput:
    """Collects the parts that the parser finds, and counts the tool calls."""

    def __init__(self, schemas: Mapping[str, Mapping[str, Any]], one_call: bool) -> None:
        self.schemas = schemas  # of each tool's arguments, by its name
        self.calls_begun = 0
        self.calls_completed = 0  # the arguments of these parse
        self.natural_end = False  # the model ended the text, and no limit or stop string did
        self._one_call = one_call
        self._has_ended_a_call = False
        self._arguments: list[str] = []  # of the last call that was begun
        self._parts: list[tuple[PartKind, list[str], int]] = []
        self._held_spaces: list[str] = []

    @property
    def at_call_limit(self) -> bool:
        """Whether the only call that is allowed has ended. All that follows it is dropped."""
        return self._one_call and self._has_ended_a_call

    def add(self, kind: PartKind, text: str) -> None:
        if not text or self.at_call_limit:
            return
        if kind == "name" or not self._parts or self._parts[-1][0] != kind:
            call_index = self.calls_begun - 1 if kind in ("name", "arguments") else 0
            self._parts.append((kind, [], call_index))
        _, texts, _ = self._parts[-1]
        texts.append(text)

    def add_holding_spaces(self, kind: PartKind, text: str) -> None:
        """Add text, but hold back its trailing spaces. Those that only set a call or reasoning apart are syntax."""
        if stripped := text.rstrip(SPACES):
            self.add(kind, "".join(self._held_spaces) + stripped)
            self._held_spaces.clear()
        self._held_spaces.append(text[len(stripped) :])

    def release_spaces(self, keep: bool) -> None:
        if keep:
            self.add("content", "".join(self._held_spaces))
        self._held_spaces.clear()

    def begin_call(self, name: str) -> None:
        self.release_spaces(keep=False)
        if not self.at_call_limit:
            self.calls_begun += 1
            self._arguments.clear()
            self.add("name", name)

    def add_arguments(self, text: str) -> None:
        self._arguments.append(text)
        self.add("arguments", text)

    def end_call(self) -> None:
        """End a call. If its arguments do not parse, it counts as one that was cut off."""
        if self.at_call_limit:
            return
        self._has_ended_a_call = True
        with suppress(msgspec.DecodeError):
            decode_json("".join(self._arguments))
            self.calls_completed += 1

    def drain(self) -> list[Part]:
        """Return the parts that were added since the last time."""
        parts = [Part(kind, "".join(texts), call_index) for kind, texts, call_index in self._parts]
        self._parts.clear()
        return parts
