"""What OpenAI's two formats share, with the extensions that vLLM made common."""

import re
import time
from abc import abstractmethod
from typing import Any, ClassVar

from msgspec import Struct

from handler import constraints
from handler.answer import Piece
from handler.call import Call, Run
from handler.constraints import Constraint, ResponseFormat, Schema, StructuredOutputs
from handler.dialects.base import Dialect, Json, refuse_unsupported, sampling, stop_strings
from handler.dialects.names import Names, cache_salt, end_user
from handler.errors import Invalid, RequestError, TooLong
from handler.request import Ask
from handler.validation import require
from handler.version import VERSION

_FINGERPRINT = f"mainstay-{VERSION}"  # TGI's own client requires one
_UNSUPPORTED: dict[str, tuple[object, ...]] = {
    "prompt_logprobs": (),
    "bad_words": ([],),
    "allowed_token_ids": (),
    "use_beam_search": (False,),
    "return_token_ids": (False,),
    "truncation_side": ("left",),
}
MAX_BIAS = 100.0


class StreamOptions(Struct):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class Common(Names, kw_only=True):
    model: str | None = None  # one model is served, under any name: TGI's callers send "tgi", SageMaker's ""
    max_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    typical_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    seed: int | None = None
    stop: str | list[str] | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    ignore_eos: bool | None = None
    ignore_eos_token: bool | None = None
    include_stop_str_in_output: bool | None = None
    skip_special_tokens: bool | None = None
    add_special_tokens: bool | None = None
    truncate_prompt_tokens: int | None = None
    n: int | None = None
    logit_bias: dict[str, float] | None = None
    min_tokens: int | None = None
    stop_token_ids: list[int] | None = None
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    guided_json: Schema | None = None
    guided_regex: str | None = None
    guided_choice: list[str] | None = None
    guided_grammar: str | None = None

    def constraint(self) -> Constraint | None:
        older = StructuredOutputs(self.guided_json, self.guided_regex, self.guided_choice, grammar=self.guided_grammar)
        return constraints.only(
            constraints.from_format("response_format", self.response_format)
            + constraints.from_structured("structured_outputs.", self.structured_outputs)
            + constraints.from_structured("guided_", older)
        )


def _bias(given: dict[str, float]) -> dict[int, float]:
    if not all(re.fullmatch(r"-?[0-9]{1,10}", id) for id in given):
        raise Invalid("`logit_bias` must have token ids as its keys", "logit_bias")
    return {int(id): min(max(amount, -MAX_BIAS), MAX_BIAS) for id, amount in given.items()}


class OpenAI(Dialect):
    terminator = b"data: [DONE]\n\n"
    id_prefix: ClassVar[str]
    reply_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, call: Call, body: Json) -> None:
        self.stream = body.get("stream") is True
        self.call = call
        self.body = body
        self._options = StreamOptions()
        self._opened = False
        self._created = int(time.time())

    @abstractmethod
    def whole(self, run: Run) -> Json:
        """The fields of a choice that hold the answer."""

    @abstractmethod
    def deltas(self, run: Run, piece: Piece) -> list[Json]:
        """The fields of a choice that hold one piece, for each chunk that it makes."""

    def opening(self) -> list[Json]:
        """The same for the chunks that come before a choice's first piece."""
        return []

    def finish_reason(self, run: Run) -> str:
        return "length" if run.answer.finish == "length" else "stop"

    def common_ask(self, given: Common, logprobs: int | None, **particular: Any) -> Ask:
        """`logprobs` is how many of the best tokens to give beside the chosen one."""
        samples = 1 if given.n is None else given.n
        refuse_unsupported(self.body, _UNSUPPORTED | {"best_of": (samples, 1)})
        if given.stream_options and not self.stream:
            raise Invalid("`stream_options` needs `stream` to be true", "stream_options")
        self._options = given.stream_options or self._options
        require((given.top_k or 0) >= -1, "top_k", "must be positive, or 0 or -1 for no limit", given.top_k)
        truncate = given.truncate_prompt_tokens
        if truncate == -1:  # as many as fit
            capacity = self.call.capacity
            room = capacity.max_total_tokens - (particular["max_new_tokens"] or 1)
            truncate = max(min(room, capacity.max_input_tokens), 1)
        return Ask(
            truncate_field="truncate_prompt_tokens",
            truncate=truncate,
            sampling=sampling(
                temperature=1.0 if given.temperature is None else given.temperature,
                top_k=max(given.top_k or 0, 0),
                top_p=given.top_p,
                typical_p=given.typical_p,
                min_p=given.min_p,
                repetition_penalty=given.repetition_penalty,
                presence_penalty=given.presence_penalty,
                frequency_penalty=given.frequency_penalty,
                logprobs=logprobs is not None,
                top_tokens=logprobs,
                raw_logprobs=True,
            ),
            samples=samples,
            bias=_bias(given.logit_bias or {}),
            min_new_tokens=given.min_tokens or 0,
            stop_ids=frozenset(given.stop_token_ids or ()),
            seed=None if given.seed == -1 else given.seed,
            ignore_eos=bool(given.ignore_eos or given.ignore_eos_token),
            stop=stop_strings(given.stop),
            keep_stop=bool(given.include_stop_str_in_output),
            show_special_tokens=given.skip_special_tokens is False,
            user=end_user(given),
            cache_salt=cache_salt(given),
            **particular,
        )

    def reply(self) -> Json:
        choices = [self._choice(run, self.whole(run), last=True) for run in self.call.runs]
        return self._envelope(self.reply_object, choices) | {"usage": self._usage()}

    def events(self, run: Run, piece: Piece) -> list[Json]:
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

    def _choice(self, run: Run, fields: Json, last: bool) -> Json:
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
