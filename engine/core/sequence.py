"""A request as the engine holds it, and its part of one step."""

from array import array
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from mainstay.engine.core.ngram_proposer import NgramProposer
from mainstay.engine.protocol.messages import Submit
from mainstay.engine.protocol.prompt_image import PromptImage

TopLogprobs = tuple[tuple[int, float], ...]  # token ids and their logprobs, best first


class Priority(NamedTuple):
    """A sequence's place in the queue. The lower goes first, and no two are equal."""

    siblings_ahead: int = 0  # the unfinished sequences of the same HTTP request (`n` > 1) that are ahead of it
    submitted_at: float = 0.0
    arrival: int = 0


class GrammarMatcher(Protocol):
    """Follows a sequence through its grammar, for structured output."""

    def allowed(self, tokens: list[int]) -> bytes:
        """Return a bitmask of the tokens that may come after these."""

    @property
    def error(self) -> str: ...


class Features(Protocol):
    """What the vision tower has made of an image: a row for each of its tokens."""

    @property
    def nbytes(self) -> int: ...


class KeptTail(NamedTuple):
    """A sequence's last page, as an earlier engine left it: partly filled, and so its own alone."""

    names: list[bytes]  # one for each page table; they are in the prefix cache until the sequence starts
    page_index: int
    tokens: int


@dataclass(slots=True)
class PageTable:
    """A sequence's pages for some of the layers, by position."""

    number: int  # among the model's tables
    pages: "array[int]"  # not a list, since every step copies it for the device and for the other ranks
    first: int = 0  # the entries before this one have left the window, and the sequence no longer holds their pages


class StateWrite(NamedTuple):
    """The slot to which a step writes a sequence's recurrent state, as it is after this many tokens."""

    tokens: int
    slot: int
    is_snapshot: bool


@dataclass(slots=True)
class RecurrentState:
    """The state slots that a running sequence holds."""

    slot: int | None = None  # has the state after its computed tokens; before the first there is none
    planned: list[StateWrite] = field(default_factory=list)  # by the step that is being launched
    in_flight: list[StateWrite] = field(default_factory=list)
    snapshot: int | None = None  # the latest that has landed
    keeps_snapshot: bool = False  # another request is likely to start from that one
    wanted: set[int] = field(default_factory=set)  # the lengths, still ahead, at which the same is likely

    def slots(self) -> list[int]:
        """Return a slot once for each reference to it."""
        own = [slot for slot in (self.slot, self.snapshot) if slot is not None]
        return own + [write.slot for write in self.planned + self.in_flight]


@dataclass(slots=True)
class PrefixState:
    """What the prefix cache knows of one sequence."""

    salts: dict[int, bytes] = field(default_factory=dict)  # by the index of the page at which each begins
    hashes: list[bytes] = field(default_factory=list)  # of its first full pages
    cached_pages: int = 0  # how many of its pages are in the prefix cache
    kept_tail: KeptTail | None = None
    fork_point: int = 0  # the leading tokens that only one sample of its prompt need compute


@dataclass(eq=False, slots=True)
class CountedTokens:
    """The slot in which the sampler has counted a sequence's first tokens, for its penalties. It may be taken back."""

    slot: int
    length: int


@dataclass(eq=False, slots=True)
class Sequence:
    """One generation: a prompt and the tokens that have followed it so far."""

    request: Submit
    tokens: list[int]
    client: int = 0

    # The scheduler's.
    priority: Priority = Priority()  # noqa: RUF009
    computed: int = 0  # the tokens that are in the KV cache, counting the step in flight
    in_flight: "ScheduledChunk | None" = None

    # The KV cache manager's.
    tables: list[PageTable] = field(default_factory=list)  # it has none unless it is running
    room: int = 0  # the tokens that all of them have pages for
    state: RecurrentState | None = None  # while it runs, if the model has recurrent layers
    prefix: PrefixState = field(default_factory=PrefixState)
    use_long_rope: bool = False  # its cached keys were rotated by LongRoPE's long frequencies

    # The quarantine's.
    suspect_key: int = 0  # the key of the suspect that it is, or repeats
    suspect_until: int = 0  # in tokens
    cohort: int = 0  # if it has one, it runs only with others of that

    # The engine loop's.
    started: bool = False
    had_nan: bool = False
    prompt_logprobs: list[float] = field(default_factory=list)
    prompt_top: list[TopLogprobs] = field(default_factory=list)

    # The image queue's.
    features: dict[bytes, Features] = field(default_factory=dict)  # by an image's digest

    # The adapter slots'.
    adapter_slot: int | None = None

    # The speculator's.
    proposer: NgramProposer = field(default_factory=NgramProposer)
    draft_tokens: tuple[int, ...] = ()  # proposed to follow its last token, and verified in the same step

    # The sampler's.
    grammar: GrammarMatcher | None = None
    bias: "tuple[array[int], array[float]] | None" = None  # the request's logit bias, converted once
    counted: CountedTokens | None = None

    @property
    def length(self) -> int:
        """Return its tokens to compute: those that it has, and one that is being sampled, unless that is its last."""
        length = len(self.tokens)
        if self.in_flight is not None and self.in_flight.end >= length:
            length += 1
        return length if length < self.request.max_length else self.request.max_length - 1

    @property
    def reach(self) -> int:
        """Return how far it can be computed now: to its length, or to its next image that has no features."""
        for image in self.request.images:
            if image.end > self.computed and image.digest not in self.features:
                return max(image.start, self.computed)
        return self.length

    @property
    def is_before_fork(self) -> bool:
        """Return whether it has yet to land the tokens that the other samples of its prompt can start from."""
        landed = self.in_flight.start if self.in_flight else self.computed
        return landed < self.prefix.fork_point

    @property
    def next_image(self) -> PromptImage | None:
        """Return its first image that has tokens yet to compute."""
        return next((image for image in self.request.images if image.end > self.computed), None)

    @property
    def is_running(self) -> bool:
        return bool(self.tables)

    @property
    def unscored(self) -> range:
        """Return the positions whose logits are still needed for the prompt's logprobs."""
        end = self.request.prompt_length - 1 if self.request.score_prompt else 0
        return range(len(self.prompt_logprobs), end)

    @property
    def skippable_tokens(self) -> int:
        """Return how many leading tokens may come from the prefix cache. One whose logits are needed may not."""
        if self.had_nan:  # a cached page may have been the cause
            return 0
        return self.unscored.start if self.unscored else len(self.tokens) - 1


class ScheduledChunk(NamedTuple):
    """One sequence's part of a step: its tokens from `start` up to `end`. A decode has one."""

    sequence: Sequence
    start: int
    end: int

    @property
    def size(self) -> int:
        return self.end - self.start

    @property
    def samples(self) -> bool:
        """Return whether it reaches the sequence's last token, so that the next one is sampled."""
        return self.end >= len(self.sequence.tokens)
