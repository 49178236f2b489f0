"""The messages between an HTTP worker and the engine, and their framing.

Each `Submit` has a ticket, a number that rises on its connection. Events name the ticket, so those of an attempt
that was given up cannot be taken for those of the attempt that replaced it.
"""

from collections.abc import Sequence
from typing import Generic, TypeVar

import msgspec
from msgspec import Struct

from mainstay.engine.protocol.adapter import Adapter
from mainstay.engine.protocol.prompt_image import PromptImage

# For llguidance, in the handler's compile and the engine's. It is enough for the largest object that a schema may have,
# and keeps a mask to tens of milliseconds.
MAX_PARSER_ROW_ITEMS = 5000


class Capacity(Struct, frozen=True):
    """The kernels and limits that the first engine chooses. Replacements inherit them, so a request still fits."""

    device: str
    device_name: str
    dtype: str
    attention: str
    page_tokens: int
    pages: int  # that hold all layers; a sliding window lets long contexts fit in fewer
    step_tokens: int
    max_input_tokens: int
    max_total_tokens: int
    shards: int = 1
    fused_kernels: tuple[str, ...] = ()
    graph_rows: tuple[int, ...] = ()  # the batch sizes whose decodes are CUDA graphs
    graph_tokens: tuple[int, ...] = ()  # and the numbers of tokens whose mixed steps are
    transport: str | None = None  # between the ranks, if there are several
    degraded: tuple[str, ...] = ()  # the kernels and transports that have given way to slower ones
    keeps_memory: bool = False  # the weights and the KV cache outlive an engine
    has_spare: bool = False  # a second engine waits on that memory, ready to take over
    spare_bytes: int = 0  # of each GPU, left free for it
    allocator_bytes: int = 0  # of each GPU, the most that torch may take beside the kept memory
    state_slots: int = 0  # for the states of recurrent layers
    adapter_bytes: int = 0  # of each GPU, left free for LoRA adapters
    kv_cache_dtype: str | None = None  # if it is FP8

    @property
    def pool_tokens(self) -> int:
        return self.pages * self.page_tokens


class Sampling(Struct, frozen=True, omit_defaults=True):
    """Sampling parameters. The defaults change nothing, and temperature 0 is greedy."""

    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    typical_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    share_penalty: float = 0.0  # TGI's `frequency_penalty`: scaled by a token's share of the whole sequence
    seed: int = 0
    logprobs: bool = False
    top_tokens: int = 0
    raw_logprobs: bool = False  # the model's own, as OpenAI's are, and not those after penalties and filters


class Scope(Struct, frozen=True, array_like=True):
    """With whom a request shares the prefix cache: with those whose pages have the same salts."""

    tenant: bytes = b""  # salts all of them
    shared_tokens: int = 0  # the leading system message and tools
    own: bytes = b""  # also salts the pages that reach past those
    # No end user is named, so it may reuse the pages of an earlier anonymous conversation that its prompt continues.
    anonymous: bool = False


class Submit(Struct, tag=True, array_like=True):
    """Starts a sequence, or resumes one: then `tokens` goes on past the prompt."""

    ticket: int
    key: int  # the same on every attempt; a health probe has 0
    fingerprint: int  # the same for every repeat of the request
    tokens: list[int]
    prompt_length: int
    max_length: int
    stop_ids: frozenset[int] = frozenset()
    sampling: Sampling = Sampling()
    score_prompt: bool = False
    since: float = 0.0  # when it was first submitted, so that a resumed request keeps its place in line
    min_length: int = 0  # until it has this many tokens, none of `stop_ids` is chosen
    bias: dict[int, float] = {}
    grammar: str = ""  # in llguidance's Lark
    scope: Scope = Scope()
    group: int = 0  # the same for all sequences of one HTTP request, which share one request's priority; 0 is none
    adapter: Adapter | None = None
    images: tuple[PromptImage, ...] = ()  # in the order of their tokens
    samples: int = 1  # how many of the group's sequences have this prompt, and so this fingerprint
    # A resumed request also has these.
    salts: dict[int, bytes] = {}  # as `Started` gave them, so that it finds its own pages again
    computed: int = 0  # how many of its tokens the last engine is known to have computed
    last_token_at: float = 0.0  # on the monotonic clock; 0 before its first token
    prompt_logprobs: list[float] = []  # these two are what `Prefilled` has given so far
    prompt_top: list[Sequence[tuple[int, float]]] = []

    @property
    def prompt_id(self) -> bytes:
        """Return what the samples of one prompt in one HTTP request have in common."""
        return self.group.to_bytes(8) + self.fingerprint.to_bytes(8)


class Cancel(Struct, tag=True, array_like=True):
    """Aborts a sequence."""

    ticket: int


class Started(Struct, tag=True, array_like=True):
    """A sequence's first step has been launched."""

    ticket: int
    at: float  # on the monotonic clock, which all processes of a machine share
    cached_tokens: int  # whole pages, except after a heal or from another sample of its prompt
    salts: dict[int, bytes] = {}  # of its pages in the prefix cache


class Prefilled(Struct, tag=True, array_like=True):
    """A chunk of a long context has been computed, and more is to come."""

    ticket: int
    computed: int
    logprobs: list[float] = []  # the chunk's part of `PromptScores`, so that a resume need not start over for them
    top: list[Sequence[tuple[int, float]]] = []


class PromptScores(Struct, tag=True, array_like=True):
    """The logprobs of a prompt, for a sequence that asked for them."""

    ticket: int
    logprobs: list[float]  # of every prompt token but the first
    top: list[Sequence[tuple[int, float]]] = []


class Token(Struct, tag=True, array_like=True):
    """One generated token."""

    ticket: int
    position: int
    id: int
    logprob: float = 0.0
    top: Sequence[tuple[int, float]] = ()
    last: bool = False


class Failure(Struct, tag=True, array_like=True):
    """A sequence has ended with an error."""

    ticket: int
    message: str
    of_constraint: bool = False  # the request's own grammar is at fault, and not the server


class ActiveRequests(Struct, tag=True, array_like=True):
    """The engine's list of a connection's sequences, sent on connecting and each second.

    A ticket up to `received` that has not ended and is not `held` has been lost.
    """

    received: int
    held: list[int]
    starved: list[int]  # dropped, since the scheduler kept skipping them


Command = Submit | Cancel
Event = Started | Prefilled | PromptScores | Token | Failure | ActiveRequests

_HEADER_BYTES = 4
Message = TypeVar("Message")


def frame(messages: Sequence[Command | Event]) -> bytes:
    """Return the messages as one frame: a length, and then MessagePack."""
    body = msgspec.msgpack.encode(messages)
    return len(body).to_bytes(_HEADER_BYTES) + body


class Frames(Generic[Message]):
    """Turns a connection's bytes, however they are cut, back into messages."""

    def __init__(self, kind: type[list[Message]]) -> None:
        self._decoder = msgspec.msgpack.Decoder(kind)
        self._buffer = bytearray()

    def feed(self, data: bytes) -> list[Message]:
        self._buffer += data
        messages: list[Message] = []
        while len(self._buffer) >= (end := _HEADER_BYTES + int.from_bytes(self._buffer[:_HEADER_BYTES])):
            messages += self._decoder.decode(self._buffer[_HEADER_BYTES:end])
            del self._buffer[:end]
        return messages
