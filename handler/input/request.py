"""One typed request for every dialect. Only validation turns a `GenerateRequest` into a `ValidRequest`."""

from collections.abc import Callable
from dataclasses import dataclass, field

from mainstay.engine.protocol.messages import Sampling, Scope, Submit
from mainstay.handler.input.control_tokens import Controls
from mainstay.handler.input.structured_output import Constraint
from mainstay.handler.tools.parser import ParserConfig


@dataclass(frozen=True, kw_only=True)
class GenerateRequest:
    prompt: str | list[int]
    prompt_field: str
    limit_field: str
    truncate_field: str
    top_field: str = "top_n_tokens"
    grammar_field: str = ""
    controls: Controls | None = None  # of a chat prompt; in a raw one, all that spells a control token is one
    samples: int = 1
    add_special_tokens: bool = True
    truncate: int | None = None
    max_new_tokens: int | None = None
    default_new_tokens: int | None = None  # used, as far as there is room, where the caller set no limit
    sampling: Sampling = field(default_factory=Sampling)
    seed: int | None = None
    ignore_eos: bool = False
    stop: tuple[str, ...] = ()
    keep_stop: bool = False
    end_markers: tuple[str, ...] = ()  # texts that end the answer as an end token does
    show_special_tokens: bool = False
    join_added_tokens: bool = False  # with none of the spaces that some decoders put between them
    echo: bool = False
    score_prompt: bool = False
    prompt_only: bool = False  # the one token that the engine must generate is not wanted
    min_new_tokens: int = 0
    stop_ids: frozenset[int] = frozenset()
    bias: dict[int, float] = field(default_factory=dict)
    grammar: str = ""
    constraint: Constraint | None = None  # what `grammar` holds the answer's content to
    held_tools: frozenset[str] = frozenset()  # those whose calls it holds to their schemas
    reading: ParserConfig = field(default_factory=ParserConfig)
    user: str = ""  # the end user that the request names
    cache_salt: str = ""
    shared_text: str = ""  # a start of the prompt that only the template, leading system messages and tools made


@dataclass(frozen=True)
class ValidRequest:
    ask: GenerateRequest
    prompt_ids: list[int]
    max_new_tokens: int
    sampling: Sampling  # with its seed, drawn here if the caller gave none, so that a resume draws the same noise
    stop_ids: frozenset[int]
    fingerprint: int
    shared_tokens: int = 0  # how many of `prompt_ids` are the leading system message and tools
    accepts: Callable[[str], bool] | None = None  # whether a text is a whole answer, where a stop can cut one short

    @property
    def seed(self) -> int | None:
        return self.sampling.seed if self.sampling.temperature else None

    def submission(self, key: int, now: float, scope: Scope, group: int) -> Submit:
        ask, length = self.ask, len(self.prompt_ids)
        return Submit(
            ticket=0,
            key=key,
            fingerprint=self.fingerprint,
            tokens=list(self.prompt_ids),
            prompt_length=length,
            max_length=length + self.max_new_tokens,
            stop_ids=self.stop_ids,
            sampling=self.sampling,
            score_prompt=ask.score_prompt,
            since=now,
            min_length=length + ask.min_new_tokens,
            bias=ask.bias,
            grammar=ask.grammar,
            scope=scope,
            group=group,
        )
