"""Structured output: compiles grammars with llguidance, and follows each sequence through its own.

A matcher's state follows from the tokens alone, so a resumed request loses nothing.
"""

import weakref
from bisect import bisect_left
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from threading import Lock

import structlog
from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from mainstay.engine.core.sequence import GrammarMatcher
from mainstay.engine.protocol.config import EngineConfig
from mainstay.engine.protocol.messages import MAX_PARSER_ROW_ITEMS, Submit

log = structlog.get_logger(target="engine")

# Grammars of each size have a lane of their own, so that no number of them holds up a much smaller one.
LARGE_CHARACTERS = 10_000
_LANE_CHARACTERS = (LARGE_CHARACTERS, 30_000, 90_000, 270_000)  # the most for each lane but the last
_LANE_THREADS = (4, 2, 1, 1, 1)
KEPT_GRAMMARS = 4  # for each of a lane's threads


class LlguidanceMatcher:
    """One sequence's place in a compiled grammar."""

    def __init__(self, compiled: LLMatcher, request: Submit) -> None:
        self._matcher = compiled.deep_copy()
        self._length = request.prompt_length
        self.allowed(request.tokens)

    def allowed(self, tokens: list[int]) -> bytes:
        for token in tokens[self._length :]:  # one at a time, since each call keeps the interpreter's lock
            self._matcher.consume_token(token)
        self._length = len(tokens)
        return self._matcher.compute_bitmask()

    @property
    def error(self) -> str:
        return self._matcher.get_error().partition("\n")[0]


class _Lane:
    """The threads for grammars of about one size, and the grammars whose sequences ended last."""

    def __init__(self, threads: int) -> None:
        self.threads = ThreadPoolExecutor(threads, "grammar")
        self._kept: deque[_Grammar] = deque(maxlen=threads * KEPT_GRAMMARS)

    def keep(self, grammar: "_Grammar") -> None:
        """Hold a grammar for its request's next sequence. A finalizer calls this on any thread, so it takes no lock."""
        with suppress(ValueError):
            self._kept.remove(grammar)
        self._kept.append(grammar)


class _Grammar:
    """One HTTP request's grammar. It is compiled once, on one thread, for all of the request's sequences."""

    def __init__(self, tokenizer: LLTokenizer, text: str, lane: _Lane) -> None:
        self._tokenizer = tokenizer
        self._text = text
        self._lane = lane
        self._waiting: deque[tuple[Submit, Future[GrammarMatcher]]] = deque()
        self._working = False
        self._lock = Lock()
        self._matcher: LLMatcher | None = None

    @property
    def compiled(self) -> LLMatcher:
        if self._matcher is None:
            limits = LLParserLimits(max_items_in_row=MAX_PARSER_ROW_ITEMS, verbose_errors=False)
            self._matcher = LLMatcher(self._tokenizer, self._text, log_level=0, limits=limits)
            self._matcher.compute_bitmask()  # the first mask is the costly one
        return self._matcher

    def new_matcher(self, request: Submit) -> Future[GrammarMatcher]:
        future: Future[GrammarMatcher] = Future()
        with self._lock:
            self._waiting.append((request, future))
            if not self._working:
                self._working = True
                self._lane.threads.submit(self._make_matchers)
        return future

    def _make_matchers(self) -> None:
        while True:
            with self._lock:
                if not self._waiting:
                    self._working = False
                    return
                request, future = self._waiting.popleft()
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(self._make_matcher(request))
                except Exception as error:
                    future.set_exception(error)

    def _make_matcher(self, request: Submit) -> LlguidanceMatcher:
        """Make a matcher. The grammar stays compiled while that lives, and its lane keeps it for a while after."""
        matcher = LlguidanceMatcher(self.compiled, request)
        weakref.finalize(matcher, self._lane.keep, self)
        return matcher


class GrammarCompiler:
    """Makes matchers on other threads. Engines inherit it from the standby, so it starts none until it is used.

    HTTP requests share no grammar, since the time that one took to start would tell what another had sent.
    """

    def __init__(self, tokenizer: LLTokenizer) -> None:
        self._tokenizer = tokenizer
        self._lanes = list(map(_Lane, _LANE_THREADS))
        self._grammars = weakref.WeakValueDictionary[tuple[int, str], _Grammar]()

    def __call__(self, request: Submit) -> Future[GrammarMatcher]:
        lane = self._lanes[bisect_left(_LANE_CHARACTERS, len(request.grammar))]
        new = _Grammar(self._tokenizer, request.grammar, lane)
        return self._grammars.setdefault((request.group or request.key, request.grammar), new).new_matcher(request)


def compiler_for(config: EngineConfig) -> GrammarCompiler | None:
    """Return a compiler for the model's tokenizer, or None if llguidance cannot read that."""
    tokenizer_json = Path(config.tokenizer_file).read_text(encoding="utf-8")
    try:
        return GrammarCompiler(LLTokenizer(tokenizer_json, eos_token=sorted(config.eos_ids) or None))
    except ValueError as error:
        log.warning("Constraints will be refused: llguidance cannot read this tokenizer", reason=str(error))
        return None
