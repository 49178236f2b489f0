"""The model's tokenizer, as transformers resolved it when the model was fetched."""

import re
import threading
from array import array
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from functools import cached_property, partial
from itertools import accumulate, takewhile

from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from msgspec import Struct, json
from tokenizers import Tokenizer

from handler.errors import Dropped, Overloaded
from handler.settings import ModelCard

# Tokenizing takes some hundred bytes a character, so texts longer than this take turns.
LARGE_CHARACTERS = 100_000
LARGE_IDS = LARGE_CHARACTERS // 4
WAITING_SECONDS = 0.25
# `/tokenize` takes no place, so nothing else keeps it from holding every thread while they wait.
MAX_LARGE_EXCERPTS = 16
MAX_CAUSE_CHARACTERS = 500


class Excerpt(Struct, gc=False):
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


class Vocabulary:
    def __init__(self, tokenizer: Tokenizer, card: ModelCard) -> None:
        # A tokenizer file may ask for either, and a prompt is never cut or padded unasked.
        tokenizer.no_truncation()
        tokenizer.no_padding()
        self._tokenizer = tokenizer
        self._large = ThreadPoolExecutor(1)  # one thread, because malloc keeps what each thread has freed
        self._large_excerpts = threading.Semaphore(MAX_LARGE_EXCERPTS)
        self.card = card
        added = tokenizer.get_added_tokens_decoder()
        self.special_ids = frozenset(id for id, token in added.items() if token.special)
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
    ) -> list[int]:
        """Truncation keeps the end of the text, and the tokens that the tokenizer puts first, such as BOS."""
        work = partial(self._encode, text, add_special_tokens, truncate)
        return self._in_turn(work, has_left) if len(text) > LARGE_CHARACTERS else work()

    def decode(self, ids: list[int]) -> str:
        text: str = self._tokenizer.decode(ids, skip_special_tokens=False)
        return text

    def excerpts(self, inputs: str | list[int], add_special_tokens: bool = True) -> bytes:
        """As JSON, each token with the part of the text that it came from. Offsets count UTF-8 bytes, as TGI's do."""
        work = partial(self._excerpts, inputs, add_special_tokens)
        if len(inputs) <= (LARGE_CHARACTERS if isinstance(inputs, str) else LARGE_IDS):
            return work()
        if not self._large_excerpts.acquire(blocking=False):
            raise Overloaded("Too many long texts are being tokenized")
        try:
            return self._large.submit(work).result()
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

    def objection_to(self, grammar: str) -> str:
        """Compiles it as the engine will. Other threads run meanwhile."""
        if not self._for_grammars:
            return "no constraint can be followed with this model's tokenizer"
        matcher = LLMatcher(self._for_grammars, grammar, log_level=0, limits=LLParserLimits(verbose_errors=False))
        matcher.compute_bitmask()
        return _cause(matcher.get_error())

    def _in_turn(self, work: Callable[[], list[int]], has_left: Callable[[], bool]) -> list[int]:
        turn = self._large.submit(work)
        while not wait([turn], WAITING_SECONDS).done:
            if has_left():
                turn.cancel()
                raise Dropped
        return turn.result()

    def _encode(self, text: str, add_special_tokens: bool, truncate: int | None) -> list[int]:
        # A batch call lets other threads run, so a long prompt stalls no stream. This one keeps no offsets.
        [encoding] = self._tokenizer.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        ids: list[int] = encoding.ids
        if truncate is None or len(ids) <= truncate:
            return ids
        added = min(len(list(takewhile(bool, encoding.special_tokens_mask))), truncate - 1)
        return ids[:added] + ids[added - truncate :]

    def _excerpts(self, inputs: str | list[int], add_special_tokens: bool) -> bytes:
        if not isinstance(inputs, str):  # ids come from no text, so like BOS they cover none of it
            known = {id: Excerpt(id, self.decode([id])) for id in set(inputs)}
            return json.encode([known[id] for id in inputs])
        [encoding] = self._tokenizer.encode_batch([inputs], add_special_tokens=add_special_tokens)
        byte_at = array("I", accumulate((len(character.encode()) for character in inputs), initial=0))
        tokens = zip(encoding.ids, encoding.offsets, strict=True)
        return json.encode(
            [Excerpt(id, inputs[start:stop], byte_at[start], byte_at[stop]) for id, (start, stop) in tokens]
        )
