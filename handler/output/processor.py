"""Builds an answer from tokens: its text, and why it ends. Every dialect reads the same pieces."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from mainstay.engine.protocol.messages import Token
from mainstay.handler.input.request import ValidRequest
from mainstay.handler.input.tokenizer import Vocabulary
from mainstay.handler.output.detokenizer import Detokenizer, StopStrings
from mainstay.handler.output.repeated_keys import check_keys
from mainstay.handler.output.repetition import REPEATED_TOKENS, LoopDetector, may_end
from mainstay.handler.tools.output import Kind, Part
from mainstay.handler.tools.parser import OutputParser

Finish = Literal["length", "eos_token", "stop_sequence"]


class TokenOutput(NamedTuple):
    id: int
    text: str  # what this token adds to the answer
    special: bool
    logprob: float
    top: Sequence[tuple[int, float]]
    finish: Finish | None
    parts: Sequence[Part] = ()  # the text that can now be told to be reasoning, content or a call


class OutputProcessor:
    def __init__(self, job: ValidRequest, vocabulary: Vocabulary, end_loops: str) -> None:
        ask = job.ask
        self.pieces: list[TokenOutput] = []
        self.finish: Finish | None = None
        self.unfinished = False  # a stop ended it before it fitted its constraint
        self.loop_period = 0
        self.reader = OutputParser(ask.reading)
        self._markers = set(map(vocabulary.special_id, ask.reading.markers))
        self.stops = StopStrings(ask.stop, ask.keep_stop, ask.end_markers)
        self._job = job
        self._vocabulary = vocabulary
        self._detokenizer = Detokenizer(vocabulary.decode, job.prompt_ids)
        self._loops = LoopDetector()
        self._writing: Kind | None = None
        self._ends_loops = may_end(end_loops, ask.max_new_tokens is not None, ask.ignore_eos)

    @property
    def text(self) -> str:
        return "".join(piece.text for piece in self.pieces)

    def add(self, token: Token) -> TokenOutput:
        if self._job.ask.prompt_only:
            self.finish = "length"
            return TokenOutput(token.id, "", False, 0.0, (), self.finish)
        eos = token.id in self._job.stop_ids
        special = eos or token.id in self._vocabulary.special_ids
        if eos:
            text = ""
        elif special and not (self._job.ask.show_special_tokens or token.id in self._markers):
            text = ""
            self.stops.add_hidden(self._vocabulary.decode([token.id]))
        else:
            text = self.stops.add(self._decode(token.id))
        period = self._loops.add(token.id, text)
        self.loop_period = self.loop_period or period or 0
        parts = self.reader.add(text)
        if parts:
            self._writing = parts[-1].kind
        finish: Finish | None = None
        if eos or self.stops.at_end_marker:
            finish = "eos_token"
        elif self.stops.matched or self.reader.output.full:
            finish = "stop_sequence"
        elif token.last or (period and self._ends_loops and not self._may_repeat()):
            finish = "length"
        if finish:
            rest, self.finish = self.stops.rest(), finish
            text += rest
            parts += self.reader.add(rest) + self.reader.close(natural=finish == "eos_token")
        self.pieces.append(TokenOutput(token.id, text, special, token.logprob, token.top, finish, parts))
        if finish:
            self._check_fit(token.id, finish)
        return self.pieces[-1]

    def _decode(self, id: int) -> str:
        """Return the text that a token adds."""
        text, added = self._detokenizer.add(id), self._vocabulary.added_texts
        if self._job.ask.join_added_tokens and self.pieces and self.pieces[-1].id in added:
            return added.get(id, text)
        return text

    def _may_repeat(self) -> bool:
        """Tell whether a cycle here may be what the caller asked for."""
        ask = self._job.ask
        if len(self.pieces) < ask.min_new_tokens + REPEATED_TOKENS:  # it had no way to end when the cycle began
            return True
        if self._writing in ("name", "arguments") or self._loops.in_table_or_code:
            return True
        beside_calls = self._writing == "content" and ask.reading.format and not ask.reading.constrained
        return bool(ask.grammar) and not (self._writing == "reasoning" or beside_calls)

    def _check_fit(self, last_id: int, finish: Finish) -> None:
        """Look for what a grammar cannot prevent: a stop inside the answer, and a key that is written twice."""
        job = self._job
        if finish == "length" or not job.ask.grammar:
            return
        stopped = self.stops.matched or (finish == "eos_token" and last_id not in self._vocabulary.grammar_end_ids)
        if stopped and job.accepts and not job.accepts(self.text):
            self.unfinished = True
        else:
            check_keys(job.ask, (part for piece in self.pieces for part in piece.parts))
