"""Reads and constrains a turn that is a run of blocks: reasoning, content and calls, each between marks of its own."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple

from mainstay.handler.tools.cursor import SPACES, Cursor, Scan
from mainstay.handler.tools.grammar import AllowedOutput, GrammarBuilder
from mainstay.handler.tools.output import ParsedOutput, PartKind
from mainstay.handler.tools.parser import ParserConfig, read_rest_as_content
from mainstay.handler.tools.reasoning import Thinking
from mainstay.handler.tools.tool_format import Framing


class Block(NamedTuple):
    """The marks around one kind of text."""

    kind: PartKind
    header: tuple[str, ...]  # cut wherever a call's layout parts from it, so that a grammar can follow both
    closing: str

    @property
    def opening(self) -> str:
        return "".join(self.header).lstrip(SPACES)


@dataclass(frozen=True, kw_only=True)
class Blocks:
    """How a family frames a turn. Calls may come wherever a block may, and its `ToolFormat` reads them."""

    answer: Block
    reasoning: Block | None = None
    other_contents: tuple[Block, ...] = ()
    separator: str = ""  # between two blocks
    ending: str = ""  # between the last block and the end token
    markers: tuple[str, ...]  # all that may be special tokens, those of the calls too

    @property
    def framing(self) -> Framing:
        return Framing(
            markers=self.markers,
            reasoning_end=self.reasoning.closing + self.separator if self.reasoning else "",
            read=self._read_turn,
            start_rule=self._start_rule,
            syntax_tracker=partial(_SyntaxTracker, self),
            thinking_after=self._thinking_after,
        )

    @cached_property
    def by_opening(self) -> dict[str, Block]:
        return {block.opening: block for block in (self.reasoning, self.answer, *self.other_contents) if block}

    @cached_property
    def joints(self) -> tuple[str, ...]:
        """The marks that stand between one block's text and the next one's opening."""
        closings = [block.closing for block in self.by_opening.values()]
        return tuple(dict.fromkeys(filter(None, [*closings, self.separator, self.ending])))

    def opened_by_prompt(self, thinking: Thinking) -> Block | None:
        return {"begun": self.reasoning, "no": self.answer}.get(thinking)

    def _thinking_after(self, prompt: str) -> Thinking:
        if self.reasoning and prompt.endswith(self.reasoning.opening):
            return "begun"
        return "no" if prompt.endswith(self.answer.opening) else "maybe"

    def _read_turn(self, cursor: Cursor, output: ParsedOutput, config: ParserConfig) -> Scan[None]:
        kinds_read: set[PartKind] = set()
        block = self.opened_by_prompt(config.thinking)
        is_opened = True
        while (yield from cursor.peek()) or cursor.unclaimed:
            if block:
                if block.kind == "content" and config.constrained and not (yield from cursor.sees(block.closing)):
                    yield from read_rest_as_content(cursor, output)
                    return
                lead = "\n" if is_opened and block.kind in kinds_read else ""
                if (yield from self._read_text(cursor, output, block, lead)):
                    kinds_read.add(block.kind)
            yield from self._skip_joints(cursor)
            if (yield from self._ends_in(cursor, output, [*self.joints, *self.by_opening])):
                return
            block = self.by_opening.get((yield from cursor.accept(*self.by_opening)))
            is_opened = block is not None
            if is_opened:
                cursor.claim()
                continue
            calls_before = output.calls_begun
            if config.format:
                yield from config.format.read(cursor, output)
            if output.calls_begun == calls_before or cursor.unclaimed:  # text with no header is content
                block = self.answer

    def _skip_joints(self, cursor: Cursor) -> Scan[None]:
        """Take the marks between blocks. Those of plain text stay unclaimed, since a block's text may have them."""
        yield from cursor.skip_spaces()
        while (yield from cursor.accept(*self.joints)):
            if self.markers:
                cursor.claim()
            yield from cursor.skip_spaces()

    def _read_text(self, cursor: Cursor, output: ParsedOutput, block: Block, lead: str) -> Scan[bool]:
        """Read up to a block's closing, and return whether there was any text. If so, `lead` goes before it."""
        has_text = False
        while True:
            if text := cursor.claim():
                output.add(block.kind, text if has_text else lead + text)
                has_text = True
            if not (yield from cursor.peek()) or (yield from cursor.sees(block.closing)):
                return has_text
            if (yield from self._ends_in(cursor, output, [block.closing])) and (yield from cursor.sees(*self.markers)):
                return has_text
            cursor.take_run(block.closing[0])

    @staticmethod
    def _ends_in(cursor: Cursor, output: ParsedOutput, marks: Sequence[str]) -> Scan[bool]:
        """Tell whether the turn ends here, or a limit has cut it off inside one of the marks."""
        if not (yield from cursor.peek()):
            return True
        for mark in marks:
            if (yield from cursor.ends_within(mark)) and not output.natural_end:
                return True
        return False

    def _start_rule(self, builder: GrammarBuilder, allowed: AllowedOutput, config: ParserConfig) -> str:
        """Return the rule for a turn. Reasoning is free, and a constraint holds only the text of the answer."""

        def optional(expression: str) -> str:
            return f"({expression})?" if expression else ""

        separator = optional(builder.literals(self.separator))
        ending = optional(builder.literals(self.ending))

        def rest(block: Block) -> str:
            return f"{builder.up_to(block.closing)} {separator}"

        def whole(block: Block) -> str:
            return f"{builder.literals(*block.header)} {rest(block)}"

        opened = self.opened_by_prompt(config.thinking)
        header = builder.literals(*self.answer.header)
        calls = builder.calls(config.format, allowed.schemas, config.one_call) if config.format else ""
        if not (allowed.must_call or allowed.constraint):
            blocks = " | ".join(map(whole, self.by_opening.values()))
            last = " | ".join(filter(None, [f"{header} TEXT", calls and f"{calls} {ending}", ending]))
            turn = builder.rule(f"{rest(opened) if opened else separator} ({blocks})* ({last})?")
            return f"TEXT | {turn}" if opened is self.answer else turn

        answers = [builder.content(allowed.constraint)] if allowed.constraint else []
        if calls:  # some families write an empty answer before them
            answers.append(f"{builder.literals(self.answer.closing)} {separator} {calls} {ending}")
        answer = builder.rule(" | ".join(answers))
        if opened is self.answer:
            return answer
        thought = rest(opened) if opened else f"{separator} {optional(whole(self.reasoning) if self.reasoning else '')}"
        return f"{thought} ({header} {answer} | {calls} {ending})" if calls else f"{thought} {header} {answer}"


class _SyntaxTracker:
    """Follows a turn a token at a time, ahead of the parser, to tell marks and reasoning from answers."""

    def __init__(self, blocks: Blocks, config: ParserConfig) -> None:
        opened = blocks.opened_by_prompt(config.thinking)
        self._blocks = blocks
        self._marks = (*blocks.joints, *blocks.by_opening)
        self._in_reasoning = config.thinking == "begun"
        self._pending = None if opened else ""  # a mark as far as it has come; None in a block's text

    def __call__(self, token_text: str) -> bool:
        """Return whether the next token is syntax or reasoning."""
        is_marker = token_text in self._blocks.markers
        if self._pending is None and not is_marker:
            return self._in_reasoning
        text = ((self._pending or "") + token_text).lstrip(SPACES)
        self._pending = None
        while mark := next(filter(text.startswith, self._marks), ""):
            text = text.removeprefix(mark).lstrip(SPACES)
            block = self._blocks.by_opening.get(mark)
            self._in_reasoning = block is not None and block.kind == "reasoning"
            if block:
                return True
        if any(mark.startswith(text) for mark in self._marks):
            self._pending = text
        return self._pending is not None or is_marker or self._in_reasoning
