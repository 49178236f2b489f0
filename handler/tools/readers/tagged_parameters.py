"""Parses arguments that are a run of tags, which look like XML and escape nothing, and writes them as JSON."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from mainstay.handler.tools.cursor import SPACES, Cursor, Scan
from mainstay.handler.tools.output import ParsedOutput
from mainstay.handler.tools.readers import json_calls
from mainstay.handler.tools.readers.value_types import converted, declared_keys, escaped, parameter_types, quoted


@dataclass(frozen=True, kw_only=True)
class ParameterTags:
    """The tags of a parameter, in order. Spaces may stand between parameters, and before a value's opening."""

    key_opening: str
    key_closing: str
    # Each with the types that it gives its value: any if empty, and those of the schema if None.
    value_openings: Mapping[str, set[str] | None] | None = None
    value_quotes: tuple[str, str] | None = None  # a value may stand between these, inside its tags
    value_closing: str
    call_closings: tuple[str, ...]
    # A value has lines of its own. Then a tag at the start of a line ends it, even without `value_closing`.
    on_own_lines: bool = False

    def read(self, cursor: Cursor, output: ParsedOutput, name: str) -> Scan[bool]:
        """Begin a call if its parameters come next, and return whether they ended."""
        if not (yield from cursor.sees(self.key_opening, *self.call_closings)):
            return (yield from json_calls.read_arguments(cursor, output, name))  # as a grammar has them written
        output.begin_call(name)
        cursor.claim()
        output.add_arguments("{")
        # The closing brace is never added to a call that was cut off, which would then look whole.
        complete = yield from self._read_parameters(cursor, output, output.schemas[name])
        if complete:
            output.add_arguments("}")
            output.end_call()
        return complete

    def _read_parameters(self, cursor: Cursor, output: ParsedOutput, schema: Mapping[str, Any]) -> Scan[bool]:
        unseen_keys = dict.fromkeys(declared_keys(schema))
        separator = ""
        while True:
            yield from cursor.skip_spaces()
            if (yield from cursor.sees(*self.call_closings)):
                cursor.claim()
                return True
            if not (yield from cursor.accept(self.key_opening)):
                return not (yield from cursor.peek()) and output.natural_end and bool(separator)
            key = yield from cursor.take_until(self.key_closing[0] + "\n")
            if not (yield from cursor.accept(self.key_closing)):
                return False
            types = parameter_types(schema, key)
            if self.value_openings:
                yield from cursor.skip_spaces()
                if not (opening := (yield from cursor.accept(*self.value_openings))):
                    return False
                if (stated := self.value_openings[opening]) is not None:
                    types = stated
            output.add_arguments(f"{separator}{quoted(key)}: ")
            separator = ", "
            unseen_keys.pop(key, None)
            complete = yield from self._read_value(
                cursor, output, {"string"} if types is None else types, [*unseen_keys]
            )
            cursor.claim()
            if not complete:
                return False

    def _read_value(self, cursor: Cursor, output: ParsedOutput, types: set[str], unseen_keys: list[str]) -> Scan[bool]:
        if self.value_quotes and (yield from cursor.accept(self.value_quotes[0])):
            in_quotes = replace(self, value_quotes=None, value_closing=self.value_quotes[1] + self.value_closing)
            return (yield from in_quotes._read_value(cursor, output, types, unseen_keys))
        if self.on_own_lines:
            yield from cursor.accept("\n")
        may_be_null = "null" in types and bool((yield from cursor.sees("null\n", "None\n", "null<", "None<")))
        if "string" in types and types <= {"string", "null"} and not may_be_null:
            output.add_arguments('"')
            complete = yield from self._scan_value(
                cursor, lambda text: output.add_arguments(escaped(text)), unseen_keys
            )
            if complete:
                output.add_arguments('"')
            return complete
        texts: list[str] = []
        complete = yield from self._scan_value(cursor, texts.append, unseen_keys)
        output.add_arguments(converted("".join(texts), types) if complete else "".join(texts))
        return complete

    def _scan_value(self, cursor: Cursor, emit: Callable[[str], None], unseen_keys: list[str]) -> Scan[bool]:
        """Emit a value, and return whether it ended. A tag may be quoted, so it counts only before more of a call."""
        closings = [self.value_closing]
        unclosed = []
        if self.on_own_lines:
            closings.insert(0, f"\n{self.value_closing}")
            unclosed.append("\n" + "\n".join(self.call_closings))
            unclosed += (f"\n{self.key_opening}{key}{self.key_closing}" for key in unseen_keys)
        while (yield from cursor.peek()):
            if (yield from cursor.sees(*unclosed)):
                return True
            if tag := (yield from cursor.accept(*closings)):
                gap = []
                while space := (yield from cursor.accept(*SPACES)):
                    gap.append(space)
                for follower in (self.key_opening, *self.call_closings):
                    if (yield from cursor.sees(follower)) or (yield from cursor.ends_within(follower)):
                        return True
                # A line break that ends the gap is the next tag's own, if that follows at once.
                closes = self.on_own_lines and gap[-1:] == ["\n"] and (yield from cursor.sees(self.value_closing))
                emit(tag + "".join(gap[:-1] if closes else gap))
            else:
                emit(cursor.take_run("\n" + self.value_closing[0]))
        return False
