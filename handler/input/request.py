"""One typed request for every dialect. Only validation turns a `GenerateRequest` into a `ValidChoice`."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Self

from PIL.Image import Image

from mainstay.engine.protocol.adapter import Adapter
from mainstay.engine.protocol.messages import Sampling, Scope, Submit
from mainstay.handler.input.control_tokens import ControlSpans
from mainstay.handler.input.images.pixel_file import PixelFile
from mainstay.handler.input.images.source import ImageSource
from mainstay.handler.input.schemas.schema import Schema
from mainstay.handler.input.structured_output import Constraint
from mainstay.handler.input.tool_choice import NO_TOOLS, ToolChoice
from mainstay.handler.tools.parser import ParserConfig


@dataclass(frozen=True, kw_only=True)
class GenerateRequest:
    """One prompt and its generation parameters, as a dialect read them. They have not been validated."""

    # The prompt.
    prompt: str | list[int]
    controls: ControlSpans | None = None  # of a chat prompt; in a raw one, all that spells a control token is one
    add_special_tokens: bool = True
    truncate: int | None = None
    images: tuple[Image, ...] = ()  # upright and in 8-bit RGB; the prompt has one placeholder for each, in this order
    image_sources: tuple[ImageSource, ...] = ()  # what a dialect gives: `ImageLoader` makes `images` of them

    adapter: Adapter | None = None

    # What the dialect calls these parameters, for error messages.
    prompt_field: str
    limit_field: str = "max_tokens"
    truncate_field: str = "truncate"
    top_field: str = "top_n_tokens"

    # Sampling.
    samples: int = 1  # OpenAI's `n`, TGI's `best_of`
    sampling: Sampling = field(default_factory=Sampling)
    seed: int | None = None
    bias: dict[int, float] = field(default_factory=dict)

    # When the output ends.
    max_new_tokens: int | None = None
    limit_is_ceiling: bool = False  # `max_new_tokens` is lowered to the room that the context has, and not refused
    default_new_tokens: int | None = None  # used, as far as there is room, where the caller set no limit
    min_new_tokens: int = 0
    reasoning_budget: int | None = None  # after this many tokens, reasoning is closed and the answer begins
    ignore_eos: bool = False
    stop: tuple[str, ...] = ()
    stop_ids: frozenset[int] = frozenset()
    end_markers: tuple[str, ...] = ()  # texts that end the output as an EOS token does

    # What the reply shows.
    begins_text: bool = False  # as a new turn does, so the space that SentencePiece puts before a first word is dropped
    keep_stop: bool = False  # the stop string stays in the text
    show_special_tokens: bool = False
    join_added_tokens: bool = False  # with none of the spaces that some decoders put between them
    echo: bool = False
    score_prompt: bool = False  # the prompt's logprobs are wanted
    prompt_only: bool = False  # the one token that the engine must generate is not wanted

    # Structured output, tool calls and reasoning.
    grammar: str = ""  # validation writes it, from the next three
    constraint: Constraint | None = None  # what `grammar` holds the content to
    tool_choice: ToolChoice = NO_TOOLS
    parser_config: ParserConfig = field(default_factory=ParserConfig)

    # With whom the prefix cache is shared.
    user: str = ""  # the end user that the request names
    cache_salt: str = ""
    shared_text: str = ""  # a start of the prompt that only the template, leading system messages and tools made

    def constrained_by(self, constraint: Constraint | None) -> Self:
        """Return the request with its whole output held to a constraint. For a conversation, see `chat_request`."""
        return replace(self, constraint=constraint)


@dataclass(frozen=True)
class ValidChoice:
    """One sample of one prompt, tokenized and within every limit. The engine is given nothing else."""

    params: GenerateRequest
    prompt_ids: list[int]
    max_new_tokens: int
    sampling: Sampling  # with its seed, drawn here if the caller gave none, so that a resume draws the same noise
    stop_ids: frozenset[int]  # the caller's and the model's
    fingerprint: int  # the same for a caller's retry of the request
    shared_tokens: int = 0  # how many of `prompt_ids` are the leading system message and tools
    pixels: PixelFile | None = None  # the prompt's images; `params` no longer has them
    accepts: Callable[[str], bool] | None = None  # whether a text fits the grammar, where a stop can cut it short
    schemas: Mapping[str, Schema] = field(default_factory=dict)  # what the output is checked against at its end

    @property
    def seed(self) -> int | None:
        """The seed to report, which greedy decoding has none of."""
        return self.sampling.seed if self.sampling.temperature else None

    @property
    def max_length(self) -> int:
        return len(self.prompt_ids) + self.max_new_tokens

    def to_submit(self, key: int, now: float, scope: Scope, group: int) -> Submit:
        """Return the message for the engine. The request tracker sets its ticket."""
        prompt_length = len(self.prompt_ids)
        return Submit(
            ticket=0,
            key=key,
            fingerprint=self.fingerprint,
            tokens=list(self.prompt_ids),
            prompt_length=prompt_length,
            max_length=self.max_length,
            stop_ids=self.stop_ids,
            sampling=self.sampling,
            score_prompt=self.params.score_prompt,
            since=now,
            min_length=prompt_length + self.params.min_new_tokens,
            bias=self.params.bias,
            grammar=self.params.grammar,
            scope=scope,
            group=group,
            adapter=self.params.adapter,
            images=self.pixels.images if self.pixels else (),
            samples=self.params.samples,
        )
