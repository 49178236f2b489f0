"""What OpenAI's chat and completions dialects share, with the extensions that vLLM made common."""

import time
from abc import abstractmethod
from dataclasses import replace
from functools import cached_property
from typing import Any, ClassVar, Literal, TypeVar

from msgspec import UNSET, Struct, UnsetType, structs

from mainstay import VERSION
from mainstay.engine.protocol.messages import Sampling
from mainstay.handler.api import parameter_aliases
from mainstay.handler.api.base import Dialect, Reply
from mainstay.handler.api.body import Json, convert
from mainstay.handler.api.common_parameters import CommonParameters, sampling_from
from mainstay.handler.errors import Invalid, RequestError, TooLong, Unsupported
from mainstay.handler.generation.choice import Choice
from mainstay.handler.generation.context import RequestContext
from mainstay.handler.input.request import GenerateRequest
from mainstay.handler.input.validation import require
from mainstay.handler.observability.timing import Timings
from mainstay.handler.output.processor import TokenOutput
from mainstay.handler.worker_state import WorkerState

OpenAIFinishReason = Literal["stop", "length", "tool_calls", "function_call"]

_FINGERPRINT = f"mainstay-{VERSION}"  # TGI's own client requires one


class StreamOptions(Struct):
    """Whether a stream reports usage: in a last chunk, or also in every chunk."""

    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class OpenAIBody(CommonParameters, kw_only=True):
    """The fields that a chat body and a completions body share."""

    model: str | None = None  # `handler.adapters.choosing` reads it, for all dialects
    max_tokens: int | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    truncate_prompt_tokens: int | None = None
    n: int | None = None


Body = TypeVar("Body", bound=OpenAIBody)


def parse_body(body: Json, body_type: type[Body]) -> Body:
    return convert(parameter_aliases.gather(body, body_type.__struct_fields__), body_type)


class PromptTokensDetails(Reply):
    """How much of the prompt the prefix cache held."""

    cached_tokens: int


class Usage(Reply):
    """A request's token counts. A prompt counts once, however many choices it has."""

    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: PromptTokensDetails


class Envelope(Reply):
    """What surrounds the choices, in a whole reply and in a stream's chunk. Only a last chunk has `timings`."""

    id: str
    object: str
    created: int
    model: str
    system_fingerprint: str
    choices: list[Any]
    usage: Usage | UnsetType = UNSET
    timings: Timings | UnsetType = UNSET


class ErrorDetails(Reply):
    """OpenAI's error object."""

    message: str
    type: str
    param: str | None
    code: int


class OpenAIErrorReply(Reply):
    """An error in OpenAI's format. `error_type` is where programs written for TGI look. It may end a stream."""

    error: ErrorDetails
    error_type: str
    timings: Timings | UnsetType = UNSET


class OpenAI(Dialect):
    """The base of both dialects: their parameters, usage, errors and SSE stream that ends in `[DONE]`."""

    error_reply_type = OpenAIErrorReply
    end_of_stream = b"data: [DONE]\n\n"
    id_prefix: ClassVar[str]

    def __init__(self, context: RequestContext, body: Json) -> None:
        super().__init__(context, body)
        self._stream_options = StreamOptions()
        self._stream_begun = False
        self._created = int(time.time())

    def wants_stream(self) -> bool:
        return parameter_aliases.wants_stream(self.body)

    def with_choices(self, request: GenerateRequest, body: OpenAIBody) -> GenerateRequest:
        """Return the request with its number of samples, and note how they are to be streamed."""
        samples = self.samples(body)
        if body.stream_options:
            if not self.stream:
                raise Invalid("`stream_options` needs `stream` to be true", "stream_options")
            self._stream_options = body.stream_options
        return replace(request, samples=samples)

    def samples(self, body: OpenAIBody) -> int:
        """Return how many choices to generate for each prompt."""
        samples = 1 if body.n is None else body.n
        if body.best_of not in (None, 1, samples):
            raise Unsupported("best_of", f"leave it out or send {samples}")
        return samples

    def opening_choices(self) -> list[Any]:
        """Return what a stream has before its first token. Each item becomes the only choice of a chunk."""
        return []

    @abstractmethod
    def chunk_choices(self, choice: Choice, output: TokenOutput) -> list[Any]:
        """Return what one token adds to the stream. Each item becomes the only choice of a chunk."""

    @abstractmethod
    def chunk(self, choices: list[Any]) -> Envelope: ...

    def events(self, choice: Choice, output: TokenOutput) -> list[Envelope]:
        options = self._stream_options
        opening = [] if self._stream_begun else self.opening_choices()
        self._stream_begun = True
        chunks = [self.chunk([chunk_choice]) for chunk_choice in opening + self.chunk_choices(choice, output)]
        if options.include_usage and options.continuous_usage_stats:
            usage = self.usage()
            before_any_token = structs.replace(usage, completion_tokens=0, total_tokens=usage.prompt_tokens)
            for index, chunk in enumerate(chunks):
                chunk.usage = before_any_token if index < len(opening) else usage
        if self.context.stopped:
            if options.include_usage:
                chunks.append(self.chunk([]))
                chunks[-1].usage = self.usage()
            chunks[-1].timings = self.context.timings()
        return chunks

    @cached_property
    def envelope_fields(self) -> dict[str, Any]:
        """The fields of an `Envelope` that stay the same for a whole request."""
        return {
            "id": f"{self.id_prefix}-{self.context.key:016x}",
            "created": self._created,
            "model": self.context.model,
            "system_fingerprint": _FINGERPRINT,
        }

    def usage(self) -> Usage:
        timings = self.context.timings()
        return Usage(
            prompt_tokens=timings.prompt_tokens,
            completion_tokens=timings.generated_tokens,
            total_tokens=timings.prompt_tokens + timings.generated_tokens,
            prompt_tokens_details=PromptTokensDetails(timings.cached_tokens),
        )

    @staticmethod
    def error(error: RequestError, timings: Timings | UnsetType = UNSET) -> tuple[OpenAIErrorReply, int]:
        status = 400 if error.status == 422 else error.status
        details = ErrorDetails(
            message=_context_length_message(error) if isinstance(error, TooLong) else str(error),
            type="invalid_request_error" if status in (400, 413) else error.error_type,
            param=error.param,
            code=status,
        )
        return OpenAIErrorReply(details, error.error_type, timings), status


def apply_parameters(
    context: RequestContext, request: GenerateRequest, body: OpenAIBody, top_logprobs: int | None
) -> GenerateRequest:
    """Return the request with a body's sampling, stops and truncation. `top_logprobs` is None for no logprobs."""
    require((body.top_k or 0) >= -1, "top_k", "must be positive, or 0 or -1 for no limit", body.top_k)
    truncate = body.truncate_prompt_tokens
    if truncate == -1:  # as many as fit
        capacity = context.capacity
        room = capacity.max_total_tokens - (request.max_new_tokens or 1)
        truncate = max(min(room, capacity.max_input_tokens), 1)
    request = body.apply_to(request)
    return replace(
        request,
        stop=tuple(filter(None, request.stop)),  # clients send "" for none
        truncate_field="truncate_prompt_tokens",
        truncate=truncate,
        sampling=_sampling(context.state, body, top_logprobs),
        seed=None if body.seed == -1 else body.seed,
        keep_stop=bool(body.include_stop_str_in_output),
    )


def _sampling(state: WorkerState, body: OpenAIBody, top_logprobs: int | None) -> Sampling:
    """Take each value from the request, or else from the checkpoint, or else as OpenAI does."""
    model_info = state.tokenizer.model_info
    follows_checkpoint = state.settings.checkpoint_sampling
    checkpoint = model_info.sampling if follows_checkpoint else {}
    all_unset = {body.do_sample, body.temperature, body.top_k, body.top_p, body.min_p, body.typical_p} == {None}
    greedy = body.do_sample is False or (all_unset and follows_checkpoint and model_info.greedy)

    def resolve(name: str, default: float) -> float:
        value: float | None = getattr(body, name)
        return checkpoint.get(name, default) if value is None else value

    top_p = resolve("top_p", 1.0)
    require(0 <= top_p <= 1, "top_p", "must be >= 0.0 and <= 1.0", top_p)
    keeps_only_the_best = top_p == 0
    return sampling_from(
        temperature=0.0 if greedy else resolve("temperature", 1.0),
        top_k=1 if keeps_only_the_best else max(int(resolve("top_k", 0)), 0),
        top_p=1.0 if keeps_only_the_best else top_p,
        min_p=resolve("min_p", 0.0),
        repetition_penalty=resolve("repetition_penalty", 1.0),
        typical_p=resolve("typical_p", 1.0),
        presence_penalty=body.presence_penalty,
        frequency_penalty=body.frequency_penalty,
        logprobs=top_logprobs is not None,
        top_tokens=top_logprobs,
        raw_logprobs=True,
    )


def finish_reason(choice: Choice) -> OpenAIFinishReason | None:
    processor = choice.processor
    if not processor.finish_reason:
        return None
    return "length" if processor.finish_reason == "length" or processor.cut_short else "stop"


def stop_reason(choice: Choice) -> str | int | None:
    """Return vLLM's `stop_reason`: the caller's stop string or stop token that ended the choice."""
    if matched := choice.processor.stop_strings.matched:
        return matched
    if choice.outputs and choice.outputs[-1].id in choice.request.params.stop_ids:
        return choice.outputs[-1].id
    return None


def _context_length_message(error: TooLong) -> str:
    if error.new_tokens:
        return (
            f"This model's maximum context length is {error.limit} tokens."
            f" The prompt has {error.prompt_tokens} tokens and asks for {error.new_tokens} more."
        )
    return (
        f"This model's maximum context length is {error.limit} tokens of input."
        f" The prompt has {error.prompt_tokens} tokens."
    )
