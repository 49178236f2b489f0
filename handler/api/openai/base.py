"""What OpenAI's two formats share, with the extensions that vLLM made common."""

import time
from abc import abstractmethod
from typing import Any, ClassVar, TypeVar

from msgspec import Struct

from mainstay import VERSION
from mainstay.engine.protocol.messages import Sampling
from mainstay.handler.api import parameter_aliases
from mainstay.handler.api.base import Dialect, Json, convert, sampling
from mainstay.handler.api.common_parameters import CommonParameters
from mainstay.handler.errors import Invalid, RequestError, TooLong, Unsupported
from mainstay.handler.generation.context import Choice, RequestContext
from mainstay.handler.input.request import GenerateRequest
from mainstay.handler.input.validation import require
from mainstay.handler.output.processor import TokenOutput

_FINGERPRINT = f"mainstay-{VERSION}"  # TGI's own client requires one


class StreamOptions(Struct):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class Common(CommonParameters, kw_only=True):
    model: str | None = None  # one model is served, under any name: TGI's callers send "tgi", SageMaker's ""
    max_tokens: int | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    truncate_prompt_tokens: int | None = None
    n: int | None = None


Body = TypeVar("Body", bound=Common)


def read(body: Json, shape: type[Body]) -> Body:
    return convert(parameter_aliases.gather(body, shape.__struct_fields__), shape)


class OpenAI(Dialect):
    terminator = b"data: [DONE]\n\n"
    id_prefix: ClassVar[str]
    reply_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, call: RequestContext, body: Json) -> None:
        self.stream = parameter_aliases.streams(body)
        self.call = call
        self.body = body
        self._options = StreamOptions()
        self._opened = False
        self._created = int(time.time())

    @abstractmethod
    def whole(self, run: Choice) -> Json:
        """The fields of a choice that hold the answer."""

    @abstractmethod
    def deltas(self, run: Choice, piece: TokenOutput) -> list[Json]:
        """The fields of a choice that hold one piece, for each chunk that it makes."""

    def opening(self) -> list[Json]:
        """The same for the chunks that come before a choice's first piece."""
        return []

    def finish_reason(self, run: Choice) -> str:
        return "length" if run.answer.finish == "length" or run.answer.unfinished else "stop"

    def common_ask(self, given: Common, logprobs: int | None, **particular: Any) -> GenerateRequest:
        """`logprobs` is how many of the best tokens to give beside the chosen one."""
        samples = 1 if given.n is None else given.n
        if given.best_of not in (None, 1, samples):
            raise Unsupported("best_of", f"leave it out or send {samples}")
        if given.stream_options and not self.stream:
            raise Invalid("`stream_options` needs `stream` to be true", "stream_options")
        self._options = given.stream_options or self._options
        require((given.top_k or 0) >= -1, "top_k", "must be positive, or 0 or -1 for no limit", given.top_k)
        truncate = given.truncate_prompt_tokens
        if truncate == -1:  # as many as fit
            capacity = self.call.capacity
            room = capacity.max_total_tokens - (particular["max_new_tokens"] or 1)
            truncate = max(min(room, capacity.max_input_tokens), 1)
        return GenerateRequest(
            truncate_field="truncate_prompt_tokens",
            truncate=truncate,
            sampling=self._sampling(given, logprobs),
            samples=samples,
            seed=None if given.seed == -1 else given.seed,
            keep_stop=bool(given.include_stop_str_in_output),
            **given.ask_fields(),
            **particular,
        )

    def _sampling(self, given: Common, logprobs: int | None) -> Sampling:
        """Take each value from the request, or else from the checkpoint, or else as OpenAI does."""
        card, follows_card = self.call.service.vocabulary.card, self.call.service.settings.checkpoint_sampling
        checkpoint = card.sampling if follows_card else {}
        silent = {given.do_sample, given.temperature, given.top_k, given.top_p, given.min_p, given.typical_p} == {None}
        greedy = given.do_sample is False or (silent and follows_card and card.greedy)

        def chosen(name: str, otherwise: float) -> float:
            asked: float | None = getattr(given, name)
            return checkpoint.get(name, otherwise) if asked is None else asked

        return sampling(
            temperature=0.0 if greedy else chosen("temperature", 1.0),
            top_k=max(int(chosen("top_k", 0)), 0),
            top_p=chosen("top_p", 1.0),
            min_p=chosen("min_p", 0.0),
            repetition_penalty=chosen("repetition_penalty", 1.0),
            typical_p=chosen("typical_p", 1.0),
            presence_penalty=given.presence_penalty,
            frequency_penalty=given.frequency_penalty,
            logprobs=logprobs is not None,
            top_tokens=logprobs,
            raw_logprobs=True,
        )

    def reply(self) -> Json:
        choices = [self._choice(run, self.whole(run), last=True) for run in self.call.runs]
        return self._envelope(self.reply_object, choices) | {"usage": self._usage()}

    def events(self, run: Choice, piece: TokenOutput) -> list[Json]:
        # The SDK takes an index for a place in a list, so all choices are opened at once and in order.
        opening, self._opened = [] if self._opened else self.opening(), True
        choices = [self._choice(each, fields, last=False) for each in self.call.runs for fields in opening]
        *earlier, delta = self.deltas(run, piece)
        choices += [self._choice(run, fields, last=False) for fields in earlier]
        choices.append(self._choice(run, delta, last=piece.finish is not None))
        chunks = [self._envelope(self.chunk_object, [choice]) for choice in choices]
        if self._options.include_usage and self._options.continuous_usage_stats:
            chunks = [chunk | {"usage": self._usage()} for chunk in chunks]
        if self.call.stopped:
            if self._options.include_usage:
                chunks.append(self._envelope(self.chunk_object, []) | {"usage": self._usage()})
            chunks[-1]["timings"] = self.call.timings()
        return chunks

    @staticmethod
    def error(error: RequestError) -> tuple[Json, int]:
        status, message = 400 if error.status == 422 else error.status, str(error)
        if isinstance(error, TooLong):
            asked = f" and asks for {error.new_tokens} more" if error.new_tokens else ""
            message = (
                f"This model's maximum context length is {error.limit} tokens{'' if asked else ' of input'}."
                f" The prompt has {error.prompt_tokens} tokens{asked}."
            )
        kind = "invalid_request_error" if status in (400, 413) else error.error_type
        # `error_type` is where programs written for TGI look.
        details = {"message": message, "type": kind, "param": error.param, "code": status}
        return {"error": details, "error_type": error.error_type}, status

    def _choice(self, run: Choice, fields: Json, last: bool) -> Json:
        choice = {"index": run.index, "logprobs": None, **fields, "finish_reason": None, "stop_reason": None}
        if not last:
            return choice
        by_id = next((each.id for each in run.answer.pieces[-1:] if each.id in run.job.ask.stop_ids), None)
        return choice | {"finish_reason": self.finish_reason(run), "stop_reason": run.answer.stops.matched or by_id}

    def _envelope(self, kind: str, choices: list[Json]) -> Json:
        return {
            "id": f"{self.id_prefix}-{self.call.key:016x}",
            "object": kind,
            "created": self._created,
            "model": self.call.service.settings.model_id,
            "system_fingerprint": _FINGERPRINT,
            "choices": choices,
        }

    def _usage(self) -> Json:
        counts = self.call.timings()
        return {
            "prompt_tokens": counts.prompt_tokens,
            "completion_tokens": counts.generated_tokens,
            "total_tokens": counts.prompt_tokens + counts.generated_tokens,
            "prompt_tokens_details": {"cached_tokens": counts.cached_tokens},
        }
