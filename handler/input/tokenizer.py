"""The model's tokenizer, as transformers resolved it when the model was fetched."""

import re
import threading
from array import array
from collections.abc import Callable, Iterable
from functools import cached_property, partial
from itertools import accumulate, takewhile

from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from msgspec import Struct, json
from tokenizers import Encoding, Tokenizer

from mainstay.engine.protocol.messages import MAX_PARSER_ROW_ITEMS
from mainstay.engine.protocol.model_info import ModelInfo
from mainstay.handler.errors import BadConstraint, Overloaded
from mainstay.handler.input.control_tokens import Controls, ControlTokens, Span
from mainstay.handler.input.lanes import Lanes, Result

# Tokenizing takes some hundred bytes a character, so texts longer than this take turns.
LARGE_CHARACTERS = 100_000
LARGE_GRAMMAR_CHARACTERS = 10_000
CHARACTERS_A_TOKEN = 4
# `/tokenize` takes no place, so nothing else keeps it from holding every thread while they wait.
MAX_LARGE_EXCERPTS = 16
SMALL_EXCERPTS_AT_ONCE = 2  # more would end no sooner, and would keep the interpreter from `/ping` and the streams
MAX_CAUSE_CHARACTERS = 500


class TokenSpan(Struct, gc=False):
    id: int
    text: str
    start: int = 0
    stop: int = 0


def _cause(error: str) -> str:
    """llguidance also quotes the grammar around the place, which is ours and not the caller's."""
    lines = [line.strip() for line in error.splitlines() if not re.match(r"\s*\d*\s*\||\s*\^+$", line)]
    return re.sub(r"^at \d+\(\d+\): (failed to compile JSON schema: )?", "", " ".join(filter(None, lines)))[
        :MAX_CAUSE_CHARACTERS
    ]


def _compile(tokenizer: LLTokenizer, grammar: str) -> LLMatcher:
    """Other threads run meanwhile."""
    limits = LLParserLimits(max_items_in_row=MAX_PARSER_ROW_ITEMS, verbose_errors=False)
    matcher = LLMatcher(tokenizer, grammar, log_level=0, limits=limits)
    matcher.compute_bitmask()
    return matcher


def _leading(mask: Iterable[int]) -> int:
    return len(list(takewhile(bool, mask)))


class Vocabulary:
    def __init__(self, tokenizer: Tokenizer, card: ModelInfo) -> None:
        # A tokenizer file may ask for either, and a prompt is never cut or padded unasked.
        tokenizer.no_truncation()
        tokenizer.no_padding()
        self._tokenizer = tokenizer
        self._tokenizing = Lanes(LARGE_CHARACTERS)
        self._compiling = Lanes(LARGE_GRAMMAR_CHARACTERS)
        self._small_excerpts = threading.Semaphore(SMALL_EXCERPTS_AT_ONCE)
        self._large_excerpts = threading.Semaphore(MAX_LARGE_EXCERPTS)
        self.card = card
        self.control_tokens = ControlTokens(tokenizer, card)
        added = tokenizer.get_added_tokens_decoder()
        self.special_ids = frozenset(id for id, token in added.items() if token.special)
        self.added_texts: dict[int, str] = {id: token.content for id, token in added.items()}
        self._added: dict[str, int] = {token.content: id for id, token in added.items()}

    @cached_property
    def _for_grammars(self) -> LLTokenizer | None:
        try:
            return LLTokenizer(self._tokenizer.to_str(), eos_token=sorted(self.card.eos_ids) or None)
        except ValueError:  # it knows only tokens that stand for bytes; the engine logs this
            return None

    @cached_property
    def grammar_end_ids(self) -> frozenset[int]:
        return frozenset(self._for_grammars.eos_tokens if self._for_grammars else ())

    def encode(
        self,
        text: str,
        add_special_tokens: bool = True,
        truncate: int | None = None,
        has_left: Callable[[], bool] = lambda: False,
        controls: Controls | None = None,
    ) -> list[int]:
        """Truncation keeps the end of the text, and the tokens that the tokenizer puts first, such as BOS."""
        work = partial(self._encode, text, add_special_tokens, truncate, controls)
        return self.in_turn(work, len(text), has_left)

    def decode(self, ids: list[int]) -> str:
        text: str = self._tokenizer.decode(ids, skip_special_tokens=False)
        return text

    def excerpts(
        self, inputs: str | list[int], add_special_tokens: bool = True, controls: Controls | None = None
    ) -> bytes:
        """As JSON, each token with the part of the text that it came from. Offsets count UTF-8 bytes, as TGI's do."""
        work = partial(self._excerpts, inputs, add_special_tokens, controls)
        size = len(inputs) if isinstance(inputs, str) else len(inputs) * CHARACTERS_A_TOKEN
        return self.in_turn(work, size)

    def in_turn(self, work: Callable[[], Result], size: int, has_left: Callable[[], bool] | None = None) -> Result:
        """Do work on `size` characters of text. A request that holds no place gives no `has_left`, and may get 429."""
        if has_left:
            return self._tokenizing.run(work, size, has_left)
        if size <= LARGE_CHARACTERS:
            with self._small_excerpts:
                return work()
        if not self._large_excerpts.acquire(blocking=False):
            raise Overloaded("Too many long texts are being tokenized")
        try:
            return self._tokenizing.run(work, size, lambda: False)
        finally:
            self._large_excerpts.release()

    def raw(self, id: int) -> bytes:
        """A token's own bytes, which may be part of a character."""
        return self._for_grammars.decode_bytes([id]) if self._for_grammars else self.decode([id]).encode()

    def spelling(self, id: int) -> str:
        return self.raw(id).decode(errors="replace")

    def special_id(self, text: str) -> int | None:
        """Of a token that a grammar can only name by its id. llguidance counts more of them so than the tokenizer."""
        id = self._added.get(text)
        return id if id is not None and (not self._for_grammars or self._for_grammars.is_special_token(id)) else None

    def compile(self, grammar: str, field: str, has_left: Callable[[], bool]) -> Callable[[str], bool]:
        """Compile a grammar as the engine will, or refuse it. Return a test of whether it takes a text as a whole."""
        tokenizer = self._for_grammars
        if not tokenizer:
            raise BadConstraint(field, "no constraint can be followed with this model's tokenizer")
        matcher = self._compiling.run(partial(_compile, tokenizer, grammar), len(grammar), has_left)
        if error := matcher.get_error():
            raise BadConstraint(field, _cause(error))

        def accepts(text: str) -> bool:
            following = matcher.deep_copy()
            tokens = tokenizer.tokenize_bytes(text.encode(), parse_special=True)
            return all(map(following.consume_token, tokens)) and following.is_accepting()

        return accepts

    def _encode(
        self, text: str, add_special_tokens: bool, truncate: int | None, controls: Controls | None
    ) -> list[int]:
        # A batch call lets other threads run, so a long prompt stalls no stream. This one keeps no offsets.
        [encoding] = self._tokenizer.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        ids: list[int] = encoding.ids
        if controls is not None and not self.control_tokens.are_only_real(ids, controls):
            ids, _ = self._as_text(text, controls, encoding)
        if truncate is None or len(ids) <= truncate:
            return ids
        added = min(_leading(encoding.special_tokens_mask), truncate - 1)
        return ids[:added] + ids[added - truncate :]

    def _as_text(self, text: str, controls: Controls, plain: Encoding) -> tuple[list[int], list[Span]]:
        """Encode it again with only its real control tokens, between the tokens that were added to `plain`."""
        ids, spans = self.control_tokens.encode(text, controls)
        given, added = plain.ids, plain.special_tokens_mask
        first, last = given[: _leading(added)], given[len(given) - _leading(reversed(added)) :]
        return first + ids + last, [(0, 0)] * len(first) + spans + [(0, 0)] * len(last)

    def _excerpts(self, inputs: str | list[int], add_special_tokens: bool, controls: Controls | None) -> bytes:
        if not isinstance(inputs, str):  # ids come from no text, so like BOS they cover none of it
            known = {id: TokenSpan(id, self.decode([id])) for id in set(inputs)}
            return json.encode([known[id] for id in inputs])
        [encoding] = self._tokenizer.encode_batch([inputs], add_special_tokens=add_special_tokens)
        ids, spans = encoding.ids, encoding.offsets
        if controls is not None and not self.control_tokens.are_only_real(ids, controls):
            ids, spans = self._as_text(inputs, controls, encoding)
        byte_at = array("I", accumulate((len(character.encode()) for character in inputs), initial=0))
        tokens = zip(ids, spans, strict=True)
        return json.encode(
            [TokenSpan(id, inputs[start:stop], byte_at[start], byte_at[stop]) for id, (start, stop) in tokens]
        )
