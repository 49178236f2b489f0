"""Groups a choice's parts into blocks: its reasoning, its stretches of content and its tool calls, in their order.

Responses calls these items, and Messages content blocks. A stream sends each change to them, and a whole reply the
blocks that the same changes leave.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import msgspec

from mainstay.handler.input.limits import decode_json
from mainstay.handler.output.content_tokens import ContentToken, ContentTokens
from mainstay.handler.output.processor import TokenOutput
from mainstay.handler.tools.output import Part


@dataclass(eq=False)
class Block:
    """A stretch of reasoning or of content, or one tool call, whose text is its arguments."""

    index: int
    kind: Literal["reasoning", "content", "call"]
    name: str = ""
    call_index: int = 0
    texts: list[str] = field(default_factory=list)
    tokens: list[ContentToken] = field(default_factory=list)  # those that spell content, where logprobs are wanted

    @property
    def text(self) -> str:
        return "".join(self.texts)

    @property
    def is_whole_call(self) -> bool:
        """Whether the arguments are whole JSON. If not, the call was cut off, and must not be run."""
        try:
            decode_json(self.text)
        except msgspec.DecodeError:
            return False
        return True


class Change(NamedTuple):
    """The start of a block, some more of its text, or its end."""

    kind: Literal["start", "delta", "stop"]
    block: Block
    text: str = ""
    tokens: Sequence[ContentToken] = ()


class Blocks:
    """The blocks of one choice so far. Only the last is open. With `content_tokens`, content comes with its tokens."""

    def __init__(self, content_tokens: ContentTokens | None = None) -> None:
        self.all: list[Block] = []
        self.reasoning_tokens = 0
        self._content_tokens = content_tokens
        self._unplaced: list[ContentToken] = []
        self._silent_tokens = 0  # since the last that gave a part

    def add(self, output: TokenOutput) -> list[Change]:
        """Take the next token, and return what it changes."""
        self._count(output)
        if self._content_tokens:
            self._unplaced += self._content_tokens.add(output)
        changes = [change for part in output.parts for change in self._add_part(part)]
        if output.finish_reason:
            if not self.all:  # callers read the first block's text without looking whether there is one
                changes += self._start(Block(0, "content"))
            changes += self._stop()
        return changes

    def _count(self, output: TokenOutput) -> None:
        self._silent_tokens += 1
        if any(part.kind == "reasoning" for part in output.parts):
            self.reasoning_tokens += self._silent_tokens
        if output.parts:
            self._silent_tokens = 0

    def _add_part(self, part: Part) -> list[Change]:
        if part.kind == "name":
            return self._start(Block(len(self.all), "call", part.text, part.call_index))
        if part.kind == "arguments" or (self.all and self.all[-1].kind == part.kind):
            return [self._delta(part.text)]
        return [*self._start(Block(len(self.all), part.kind)), self._delta(part.text)]

    def _start(self, block: Block) -> list[Change]:
        changes = self._stop() if self.all else []
        self.all.append(block)
        return [*changes, Change("start", block)]

    def _delta(self, text: str) -> Change:
        block = self.all[-1]
        tokens: list[ContentToken] = []
        if block.kind == "content":
            tokens, self._unplaced = self._unplaced, []
        block.texts.append(text)
        block.tokens += tokens
        return Change("delta", block, text, tokens)

    def _stop(self) -> list[Change]:
        block = self.all[-1]
        if block.kind == "content" and self._content_tokens:
            self._unplaced += self._content_tokens.flush()  # its last token may be only partly content
            if self._unplaced:
                return [self._delta(""), Change("stop", block)]
        return [Change("stop", block)]
