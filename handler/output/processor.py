"""Turns a choice's tokens into text, and decides its finish reason. Every dialect reads the same outputs."""

from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

from mainstay.engine.protocol.messages import Token
from mainstay.handler.input.request import ValidChoice
from mainstay.handler.input.tokenizer import Tokenizer
from mainstay.handler.output.answer import AnswerFinder, Stretch
from mainstay.handler.output.detokenizer import Detokenizer
from mainstay.handler.output.repetition import REPEATED_TOKENS, LoopDetector, may_end_loops
from mainstay.handler.output.stop import StopStrings
from mainstay.handler.tools.output import Part, PartKind
from mainstay.handler.tools.parser import OutputParser

FinishReason = Literal["length", "eos_token", "stop_sequence"]


class TokenOutput(NamedTuple):
    """One generated token, and what it adds to the reply."""

    id: int
    text: str  # empty while a character or a possible stop string is incomplete
    special: bool
    logprob: float
    top: Sequence[tuple[int, float]]  # the likeliest ids at this position, with their logprobs
    finish_reason: FinishReason | None
    parts: Sequence[Part] = ()  # the text that can now be told to be reasoning, content or a tool call
    decoded: str = ""  # the token's own text, with nothing held back for a stop string or cut off by one
    parsed_characters: int = 0  # of all tokens' text so far, how much the parser is done with


class OutputProcessor:
    """Takes one choice's tokens through the detokenizer, the stop strings, the loop detector and the tool parser."""

    def __init__(self, request: ValidChoice, tokenizer: Tokenizer, end_loops: str) -> None:
        params = request.params
        self.outputs: list[TokenOutput] = []
        self.finish_reason: FinishReason | None = None
        self.cut_short = False  # a stop ended the output before it fitted its constraint
        self.loop_period = 0
        self.parser = OutputParser(params.parser_config)
        self.stop_strings = StopStrings(params.stop, params.keep_stop, params.end_markers)
        self._request = request
        self._tokenizer = tokenizer
        drops_first_space = params.begins_text and not params.constraint  # a grammar counts that space
        self._detokenizer = Detokenizer(tokenizer.decode, [] if drops_first_space else request.prompt_ids)
        self._marker_ids = set(map(tokenizer.special_id, params.parser_config.markers))  # the parser must see these
        self._answer_finder = AnswerFinder(params.parser_config) if params.stop else None
        self._loop_detector = LoopDetector()
        self._ends_loops = may_end_loops(end_loops, params.max_new_tokens is not None, params.ignore_eos)
        self._current_kind: PartKind | None = None

    @property
    def text(self) -> str:
        return "".join(output.text for output in self.outputs)

    @property
    def parts(self) -> Iterator[Part]:
        return (part for output in self.outputs for part in output.parts)

    @property
    def needs_check(self) -> bool:
        """Whether the output has ended as a whole one, and has something that a schema applies to."""
        parsed = self.parser.output
        params = self._request.params
        if self.finish_reason in (None, "length") or self.cut_short or parsed.calls_completed < parsed.calls_begun:
            return False
        return bool(self._request.schemas and (parsed.calls_completed or params.constraint))

    def add(self, token: Token) -> TokenOutput:
        if self._request.params.prompt_only:
            self.finish_reason = "length"
            return TokenOutput(token.id, text="", special=False, logprob=0.0, top=(), finish_reason="length")
        is_eos = token.id in self._request.stop_ids
        is_special = is_eos or token.id in self._tokenizer.special_ids
        decoded = "" if is_eos else self._decode(token.id, is_special)
        text = self._let_through(decoded)
        loop_period = self._loop_detector.add(token.id, text)
        if loop_period and not self.loop_period:
            self.loop_period = loop_period
        parts = self.parser.add(text)
        if parts:
            self._current_kind = parts[-1].kind

        finish_reason: FinishReason | None = None
        if is_eos or self.stop_strings.at_end_marker:
            finish_reason = "eos_token"
        elif self.stop_strings.matched or self.parser.output.at_call_limit:
            finish_reason = "stop_sequence"
        elif token.last or (loop_period and self._ends_loops and not self._may_repeat()):
            finish_reason = "length"
        if finish_reason:
            held_back = self._held_back()
            if self.stop_strings.matched:  # perhaps only now, in text that could have opened reasoning
                finish_reason = "stop_sequence"
            self.finish_reason = finish_reason
            text += held_back
            parts += self.parser.add(held_back)
            parts += self.parser.close(natural=finish_reason == "eos_token")

        parsed = self.parser.parsed_characters
        output = TokenOutput(
            token.id, text, is_special, token.logprob, token.top, finish_reason, parts, decoded, parsed
        )
        self.outputs.append(output)
        if finish_reason:
            self._check_constraint(token.id)
        return output

    def _decode(self, id: int, is_special: bool) -> str:
        """Return the text that a token adds. A hidden special token adds none, but may be named as a stop string."""
        params = self._request.params
        if is_special and not (params.show_special_tokens or id in self._marker_ids):
            self.stop_strings.add_hidden(self._tokenizer.decode([id]))
            return ""
        text = self._detokenizer.add(id)
        if params.join_added_tokens and self.outputs and self.outputs[-1].id in self._tokenizer.added_texts:
            text = self._tokenizer.added_texts.get(id, text)
        return text

    def _let_through(self, text: str) -> str:
        """Return the text that the stop strings and end markers now let through."""
        if self._answer_finder is None:
            return self.stop_strings.add(text)
        return self._match(self._answer_finder.add(text))

    def _held_back(self) -> str:
        undecided = self._match(self._answer_finder.close()) if self._answer_finder else ""
        return undecided + self.stop_strings.held_back()

    def _match(self, stretches: list[Stretch]) -> str:
        return "".join(self.stop_strings.add(stretch.text, stretch.is_answer) for stretch in stretches)

    def _may_repeat(self) -> bool:
        """Tell whether a cycle here may be what the caller asked for."""
        params = self._request.params
        if len(self.outputs) < params.min_new_tokens + REPEATED_TOKENS:  # it had no way to end when the cycle began
            return True
        if self._current_kind in ("name", "arguments") or self._loop_detector.in_table_or_code:
            return True
        if not params.grammar or self._current_kind == "reasoning":
            return False
        grammar_is_for_calls_only = params.parser_config.format and not params.parser_config.constrained
        return not (self._current_kind == "content" and grammar_is_for_calls_only)

    def _check_constraint(self, last_id: int) -> None:
        """Look for a stop inside the output, which a grammar cannot prevent."""
        request = self._request
        if self.finish_reason == "length" or not request.params.grammar:
            return
        at_stop_token = self.finish_reason == "eos_token" and last_id not in self._tokenizer.grammar_end_ids
        if (self.stop_strings.matched or at_stop_token) and request.accepts and not request.accepts(self.text):
            self.cut_short = True
