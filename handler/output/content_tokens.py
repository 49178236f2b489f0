"""Finds the tokens that spell a turn's content, for replies that give the content's logprobs.

Reasoning, tool calls, a stop string and the end token are no content. A token that is only partly content is cut.
"""

from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple

from mainstay.handler.input.tokenizer import Tokenizer
from mainstay.handler.output.detokenizer import CHARACTER_TOKENS, REPLACEMENT
from mainstay.handler.output.processor import TokenOutput


class ContentToken(NamedTuple):
    """A token, and those of its bytes that are in the content."""

    output: TokenOutput
    data: bytes


@dataclass
class _Run:
    """The fewest tokens in a row that make whole characters. That is nearly always one."""

    start: int  # in the turn's text
    text: str = ""
    content: str = ""  # the part of `text` that has turned out to be content
    tokens: list[ContentToken] = field(default_factory=list)

    @property
    def end(self) -> int:
        return self.start + len(self.text)

    @property
    def is_whole(self) -> bool:
        last_bytes = b"".join(token.data for token in self.tokens[-CHARACTER_TOKENS:])
        return not last_bytes.decode(errors="replace").endswith(REPLACEMENT)

    def cut_to_content(self) -> list[ContentToken]:
        if not self.content:
            return []
        content = self.content.encode()
        start = b"".join(token.data for token in self.tokens).find(content)
        if start < 0:  # the bytes are no UTF-8, or the decoder or the parser wrote a character of its own
            return self.tokens if REPLACEMENT in self.content else [self.tokens[-1]._replace(data=content)]
        cut = []
        for token in self.tokens:
            if data := token.data[max(start, 0) : max(start + len(content), 0)]:
                cut.append(token._replace(data=data))
            start -= len(token.data)
        return cut


class ContentTokens:
    """Follows one choice, and gives each token once it is known how much of it is content."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._runs: deque[_Run] = deque()  # those not yet given
        self._text_end = 0
        self._content_end = 0

    def add(self, output: TokenOutput) -> list[ContentToken]:
        if output.decoded or not output.special:
            self._append(output)
        for part in output.parts:
            if part.kind == "content" and self._runs:
                self._assign(part.text, output.parsed_characters)
        tokens = []
        while self._runs and (output.finish_reason or self._is_settled(self._runs[0])):
            tokens += self._runs.popleft().cut_to_content()
        return tokens

    def flush(self) -> list[ContentToken]:
        """Return the tokens of all content so far, when a call or reasoning follows it."""
        tokens = []
        while self._runs and self._runs[0].start < self._content_end:
            tokens += self._runs.popleft().cut_to_content()
        return tokens

    def _is_settled(self, run: _Run) -> bool:
        return run.end <= self._content_end and run.is_whole

    def _append(self, output: TokenOutput) -> None:
        if not self._runs or self._runs[-1].is_whole:
            self._runs.append(_Run(self._text_end))
        run = self._runs[-1]
        run.tokens.append(ContentToken(output, self._tokenizer.token_bytes(output.id)))
        run.text += output.decoded
        self._text_end = run.end

    def _assign(self, content: str, parsed_characters: int) -> None:
        """Share out new content among the runs. It is the latest such text that the parser has read."""
        first = self._runs[0].start
        parsed = "".join(run.text for run in self._runs)[: parsed_characters - first]
        earliest = max(self._content_end - first, 0)
        found = parsed.rfind(content, earliest)
        start = first + (found if found >= 0 else max(len(parsed) - len(content), earliest))
        for run in self._runs:
            run.content += content[max(run.start - start, 0) : max(run.end - start, 0)]
        self._runs[-1].content += content[self._text_end - start :]
        self._content_end = min(start + len(content), self._text_end)
