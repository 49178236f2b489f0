"""The model's tokenizer, as transformers resolved it when the model was fetched."""

import re
import threading
from array import array
from collections.abc import Callable, Iterable
from functools import cached_property, partial
from itertools import accumulate, takewhile
from typing import NamedTuple

import tokenizers
from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from msgspec import Struct, json

from mainstay.engine.protocol.messages import MAX_PARSER_ROW_ITEMS
from mainstay.engine.protocol.model_info import ModelInfo
from mainstay.handler.errors import Overloaded
from mainstay.handler.input.control_tokens import ControlSpans, ControlTokens, Span, any_of
from mainstay.handler.input.lanes import Lanes, Result

# Tokenizing takes some hundred bytes a character, so texts longer than this are queued.
LARGE_CHARACTERS = 100_000
CHARACTERS_A_TOKEN = 4
# `/tokenize` takes no concurrency slot, so nothing else keeps its calls from holding every thread while they wait.
MAX_LARGE_TOKENIZE_CALLS = 16
MAX_SMALL_TOKENIZE_CALLS = 2  # more at once would end no sooner, and would keep the GIL from `/ping` and the streams
MAX_CAUSE_CHARACTERS = 500

_NO_SPAN = (0, 0)


class TokenSpan(Struct, gc=False):
    """A token, and the part of the text that it came from. Offsets count UTF-8 bytes, as TGI's do."""

    id: int
    text: str
    start: int = 0
    stop: int = 0


class CompiledGrammar(NamedTuple):
    """Why a grammar did not compile, or else a test of whether it accepts a whole text."""

    error: str
    accepts: Callable[[str], bool]


class Tokenizer:
    """Encodes, decodes and compiles grammars for all the threads of a worker, and queues the large jobs."""

    def __init__(self, backend: tokenizers.Tokenizer, model_info: ModelInfo) -> None:
        # A tokenizer file may ask for either, and a prompt is never cut or padded unasked.
        backend.no_truncation()
        backend.no_padding()
        added_tokens = backend.get_added_tokens_decoder()
        self.model_info = model_info
        self.vocab_size = model_info.vocab_size
        self.control_tokens = ControlTokens(backend, model_info)
        self.special_ids = frozenset(id for id, token in added_tokens.items() if token.special)
        self.added_texts: dict[int, str] = {id: token.content for id, token in added_tokens.items()}
        self._added_ids = {text: id for id, text in self.added_texts.items()}
        self._backend = backend
        self._text_lanes = Lanes(LARGE_CHARACTERS)
        self._small_tokenize_calls = threading.Semaphore(MAX_SMALL_TOKENIZE_CALLS)
        self._large_tokenize_calls = threading.Semaphore(MAX_LARGE_TOKENIZE_CALLS)

    def encode(
        self,
        text: str,
        add_special_tokens: bool = True,
        truncate: int | None = None,
        should_abort: Callable[[], bool] | None = lambda: False,
        controls: ControlSpans | None = None,
    ) -> list[int]:
        """Return a text's ids. Truncation keeps its end, and the tokens that the tokenizer puts first, such as BOS."""
        work = partial(self._encode, text, add_special_tokens, truncate, controls)
        return self.run_queued(work, len(text), should_abort)

    def decode(self, ids: list[int]) -> str:
        text: str = self._backend.decode(ids, skip_special_tokens=False)
        return text

    def decode_queued(self, ids: list[int]) -> str:
        """Decode a caller's ids, which may be many, without the GIL."""
        work = partial(self._backend.decode_batch, [ids], skip_special_tokens=False)
        texts: list[str] = self.run_queued(work, len(ids) * CHARACTERS_A_TOKEN)
        return texts[0]

    def token_id(self, piece: str) -> int | None:
        """Return the id of a token, given as the vocabulary spells it."""
        id: int | None = self._backend.token_to_id(piece)
        return id

    def token_piece(self, id: int) -> str:
        """Return a token as the vocabulary spells it."""
        return self._backend.id_to_token(id) or ""

    def token_bytes(self, id: int) -> bytes:
        """Return a token's own bytes, which may be part of a character."""
        return self._llguidance.decode_bytes([id]) if self._llguidance else self.decode([id]).encode()

    def token_text(self, id: int) -> str:
        return self.token_bytes(id).decode(errors="replace")

    def token_spans(
        self, inputs: str | list[int], add_special_tokens: bool = True, controls: ControlSpans | None = None
    ) -> bytes:
        """Return a prompt's list of `TokenSpan`, encoded as JSON."""
        work = partial(self._token_spans, inputs, add_special_tokens, controls)
        characters = len(inputs) if isinstance(inputs, str) else len(inputs) * CHARACTERS_A_TOKEN
        return self.run_queued(work, characters)

    def run_queued(
        self, work: Callable[[], Result], characters: int, should_abort: Callable[[], bool] | None = None
    ) -> Result:
        """Do work on a text, queued by its size. A request with no slot gives no `should_abort`, and may get 429."""
        if should_abort:
            return self._text_lanes.run(work, characters, should_abort)
        if characters <= LARGE_CHARACTERS:
            with self._small_tokenize_calls:
                return work()
        if not self._large_tokenize_calls.acquire(blocking=False):
            raise Overloaded("Too many long texts are being tokenized")
        try:
            return self._text_lanes.run(work, characters, should_abort=lambda: False)
        finally:
            self._large_tokenize_calls.release()

    @cached_property
    def grammar_end_ids(self) -> frozenset[int]:
        """The tokens that a grammar allows at its end."""
        return frozenset(self._llguidance.eos_tokens if self._llguidance else ())

    def special_id(self, text: str) -> int | None:
        """Return the id of a token that a grammar can name only by id. llguidance has more such than the tokenizer."""
        id = self._added_ids.get(text)
        if id is None or (self._llguidance and not self._llguidance.is_special_token(id)):
            return None
        return id

    def spells_special_token(self, text: str) -> bool:
        """Tell whether a text has in it one of the tokens that a grammar can name only by id."""
        return bool(self._any_special_token.search(text))

    @property
    def follows_grammars(self) -> bool:
        return self._llguidance is not None

    @cached_property
    def textless_ids(self) -> frozenset[int]:
        """The tokens that a grammar can name only by id, other than those that end it."""
        ids = {id for text in self._added_ids if (id := self.special_id(text)) is not None}
        return frozenset(ids - self.grammar_end_ids)

    def compile_grammar(self, grammar: str) -> CompiledGrammar:
        """Compile a grammar as the engine will. That can take long, so the caller queues a large one."""
        tokenizer = self._llguidance
        assert tokenizer, "see `follows_grammars`"
        matcher = _compile(tokenizer, grammar)

        def accepts(text: str) -> bool:
            copy = matcher.deep_copy()
            tokens = tokenizer.tokenize_bytes(text.encode(), parse_special=True)
            return all(map(copy.consume_token, tokens)) and copy.is_accepting()

        return CompiledGrammar(_grammar_error_cause(matcher.get_error()), accepts)

    @cached_property
    def _any_special_token(self) -> re.Pattern[str]:
        return re.compile(any_of([text for text in self._added_ids if self.special_id(text) is not None]))

    @cached_property
    def _llguidance(self) -> LLTokenizer | None:
        try:
            return LLTokenizer(self._backend.to_str(), eos_token=sorted(self.model_info.eos_ids) or None)
        except ValueError:  # it knows only tokens that stand for bytes; the engine logs this
            return None

    def _encode(
        self, text: str, add_special_tokens: bool, truncate: int | None, controls: ControlSpans | None
    ) -> list[int]:
        # A batch call releases the GIL, so a long prompt stalls no stream. This one keeps no offsets.
        [encoding] = self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        ids: list[int] = encoding.ids
        if controls is not None and not self.control_tokens.are_only_real(ids, controls):
            ids, _ = self._encode_with_real_controls(text, controls, encoding)
        added_tokens = _count_leading(encoding.special_tokens_mask) if add_special_tokens else 0
        if _is_written_too(ids, added_tokens):
            ids = ids[added_tokens:]
        if truncate is None or len(ids) <= truncate:
            return ids
        head_tokens = min(added_tokens, truncate - 1)
        tail_tokens = truncate - head_tokens
        return ids[:head_tokens] + ids[-tail_tokens:]

    def _encode_with_real_controls(
        self, text: str, controls: ControlSpans, plain: tokenizers.Encoding
    ) -> tuple[list[int], list[Span]]:
        """Encode a text again with only its real control tokens, between the tokens that were added to `plain`."""
        ids, spans = self.control_tokens.encode(text, controls)
        plain_ids = plain.ids
        is_added = plain.special_tokens_mask
        head = plain_ids[: _count_leading(is_added)]
        tail = plain_ids[len(plain_ids) - _count_leading(reversed(is_added)) :]
        return head + ids + tail, [_NO_SPAN] * len(head) + spans + [_NO_SPAN] * len(tail)

    def _token_spans(self, inputs: str | list[int], add_special_tokens: bool, controls: ControlSpans | None) -> bytes:
        if not isinstance(inputs, str):  # ids come from no text, so like BOS they cover none of it
            by_id = {id: TokenSpan(id, self.decode([id])) for id in set(inputs)}
            return json.encode([by_id[id] for id in inputs])
        [encoding] = self._backend.encode_batch([inputs], add_special_tokens=add_special_tokens)
        ids = encoding.ids
        spans = encoding.offsets
        if controls is not None and not self.control_tokens.are_only_real(ids, controls):
            ids, spans = self._encode_with_real_controls(inputs, controls, encoding)
        added_tokens = _count_leading(encoding.special_tokens_mask)
        if _is_written_too(ids, added_tokens):
            ids = ids[added_tokens:]
            spans = spans[added_tokens:]
        byte_at = array("I", accumulate((len(character.encode()) for character in inputs), initial=0))
        tokens = zip(ids, spans, strict=True)
        return json.encode(
            [TokenSpan(id, inputs[start:stop], byte_at[start], byte_at[stop]) for id, (start, stop) in tokens]
        )


def _compile(tokenizer: LLTokenizer, grammar: str) -> LLMatcher:
    """Compile a grammar and compute its first mask. llguidance releases the GIL meanwhile."""
    limits = LLParserLimits(max_items_in_row=MAX_PARSER_ROW_ITEMS, verbose_errors=False)
    matcher = LLMatcher(tokenizer, grammar, log_level=0, limits=limits)
    matcher.compute_bitmask()
    return matcher


def _grammar_error_cause(error: str) -> str:
    """Return llguidance's error without its quotation of the grammar, which is ours and not the caller's."""
    lines = [line.strip() for line in error.splitlines() if not re.match(r"\s*\d*\s*\||\s*\^+$", line)]
    cause = re.sub(r"^at \d+\(\d+\): (failed to compile JSON schema: )?", "", " ".join(filter(None, lines)))
    return cause[:MAX_CAUSE_CHARACTERS]


def _is_written_too(ids: list[int], added_tokens: int) -> bool:
    """Tell whether a text began with the tokens that the tokenizer put before it. A second BOS harms the answer."""
    return added_tokens > 0 and ids[:added_tokens] == ids[added_tokens : 2 * added_tokens]


def _count_leading(mask: Iterable[int]) -> int:
    return len(list(takewhile(bool, mask)))
