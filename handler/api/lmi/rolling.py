"""LMI's rolling-batch format, its default up to LMI 16. It takes `messages`, or else `inputs`."""

from dataclasses import replace
from operator import attrgetter
from typing import Any, ClassVar, Literal, cast

from msgspec import UNSET, Struct, UnsetType

from mainstay.handler.api import parameter_aliases
from mainstay.handler.api.base import Dialect, Reply
from mainstay.handler.api.body import Json
from mainstay.handler.api.lmi.base import Lmi, read_by_lmi
from mainstay.handler.api.lmi.inputs import Inputs, scored_prompt
from mainstay.handler.api.openai.base import OpenAI, OpenAIFinishReason
from mainstay.handler.api.openai.chat import Chat, ChatBody, ChatLogprobs, ChunkChoice
from mainstay.handler.errors import Invalid, RequestError
from mainstay.handler.generation.choice import Choice
from mainstay.handler.generation.context import RequestContext
from mainstay.handler.input.request import GenerateRequest
from mainstay.handler.input.validation import require
from mainstay.handler.observability.timing import Timings
from mainstay.handler.output.processor import FinishReason, TokenOutput
from mainstay.handler.protocol.config import LMI_FORMATTERS

# The first versions of LMI that do so.
_SAMPLES_FOR_A_TEMPERATURE = 14
_STREAMS_CHAT_AS_SSE = 26

_PASSED_OVER = ("max_tokens", "truncate")
# Here the checkpoint's generation_config.json has no say.
_SAMPLING = {"temperature": 1.0, "top_p": 1.0, "top_k": 0, "min_p": 0.0, "typical_p": 1.0, "repetition_penalty": 1.0}


class RollingToken(Reply):
    """A token of the prompt or of the answer. With TGI_COMPAT it has `logprob`, and otherwise `log_prob`."""

    id: int
    text: str
    log_prob: float | UnsetType | None = UNSET
    logprob: float | UnsetType | None = UNSET
    special_token: bool | UnsetType = UNSET  # this and the next are only for the token that stands for an error
    special: bool | UnsetType = UNSET


class RollingDetails(Reply):
    """What `details` adds. A stream's has no `tokens`, and only a sample that was not the best has `generated_text`."""

    finish_reason: FinishReason | Literal["error"]
    generated_tokens: int | None
    inputs: str | UnsetType | None = UNSET
    tokens: list[RollingToken] | UnsetType = UNSET
    prefill: list[RollingToken] | UnsetType = UNSET
    top_tokens: list[list[RollingToken]] | UnsetType = UNSET
    generated_text: str | UnsetType = UNSET
    best_of_sequences: "list[RollingDetails] | UnsetType" = UNSET


class RollingGenerated(Reply):
    """An unstreamed reply. With TGI_COMPAT it is the only item of a list."""

    generated_text: str
    details: RollingDetails | UnsetType = UNSET


class RollingLine(Reply):
    """One token of a stream. Only the last has more than `token`."""

    token: RollingToken
    generated_text: str | UnsetType = UNSET
    details: RollingDetails | UnsetType = UNSET
    error: str | UnsetType = UNSET
    code: int | UnsetType = UNSET
    timings: Timings | UnsetType = UNSET


def _formatter(context: RequestContext, body: Json) -> object:
    """Return the output formatter that a body gets. One that is named decides, whatever `stream` says."""
    settings = context.state.settings
    parameters = body.get("parameters")
    asked = parameters.get("output_formatter") if isinstance(parameters, dict) else None
    if named := asked or settings.lmi_output_formatter:
        return named
    if not parameter_aliases.wants_stream(body):
        return "json"
    return "sse" if settings.lmi_tgi_compat else "jsonlines"


class RollingInputs(Inputs):
    """Completes `inputs`. It is greedy unless the body has `do_sample` or a temperature."""

    lmi_format = "rolling"
    priority = 10
    reply_type: ClassVar[Any] = RollingGenerated | list[RollingGenerated]
    event_types = (RollingLine,)

    def wants_stream(self) -> bool:
        return _formatter(self.context, self.body) in ("jsonlines", "sse")

    @property
    def _tgi_compat(self) -> bool:
        return self.context.state.settings.lmi_tgi_compat

    def requests(self) -> list[GenerateRequest]:
        formatter = _formatter(self.context, self.body)
        require(formatter in LMI_FORMATTERS, "output_formatter", f"must be {' or '.join(LMI_FORMATTERS)}", formatter)
        self.read(self.body["inputs"], _PASSED_OVER)
        has_temperature = self.parameters.temperature is not None
        infers_sampling = self.context.state.settings.lmi_version >= _SAMPLES_FOR_A_TEMPERATURE
        self.set_defaults(
            do_sample=has_temperature and infers_sampling,
            details=self._tgi_compat,
            include_stop_str_in_output=True,
            **_SAMPLING,
        )
        parameters = self.parameters
        samples = max(1 if count is None else count for count in (parameters.n, parameters.best_of))
        if samples > 1 and self.stream:
            raise Invalid("`n` and `best_of` must be 1 on a stream")
        needs_logprobs = self.stream or parameters.details or samples > 1
        request = self.request(
            top_tokens=(parameters.top_n_tokens or 0) if needs_logprobs else None,
            score_prompt=bool(parameters.decoder_input_details),
            samples=samples,
        )
        return [replace(request, limit_is_ceiling=True)]  # the answer ends with the context

    def reply(self) -> RollingGenerated | list[RollingGenerated]:
        ranked = sorted(self.context.choices, key=attrgetter("mean_logprob"), reverse=True)
        best, *others = ranked[: self.parameters.n or None]
        generated = RollingGenerated(self.generated_text(best))
        if self.parameters.details or len(ranked) > 1:
            details = generated.details = self._details(best, inputs=self.prompt_text())
            if others:
                details.best_of_sequences = [
                    self._details(other, generated_text=self.generated_text(other)) for other in others
                ]
        return [generated] if self._tgi_compat else generated

    def events(self, choice: Choice, output: TokenOutput) -> list[RollingLine]:
        line = RollingLine(self._token(output.id, output.text, output.logprob))
        if output.finish_reason:
            line.generated_text = self.generated_text(choice)
            line.timings = self.context.timings()
            if self.parameters.details:
                line.details = self._details(choice, inputs=self.prompt_text())
        return [line]

    def failure_events(self, error: RequestError, timings: Timings) -> list[Struct]:
        """Return one line with both the token that LMI's guide describes, and the error object that LMI sends."""
        token = self._token(id=-1, text="", logprob=-1)
        setattr(token, "special" if self._tgi_compat else "special_token", True)
        details = RollingDetails("error", generated_tokens=None, inputs=None)
        _, status = self.error(error)
        return [RollingLine(token, generated_text="", details=details, error=str(error), code=status)]

    def _token(self, id: int, text: str, logprob: float | None) -> RollingToken:
        return RollingToken(id, text, logprob=logprob) if self._tgi_compat else RollingToken(id, text, log_prob=logprob)

    def _details(self, choice: Choice, **fields: Any) -> RollingDetails:
        assert choice.processor.finish_reason
        details = RollingDetails(choice.processor.finish_reason, len(choice.outputs), **fields)
        if not self.stream:
            details.tokens = [self._token(output.id, output.text, output.logprob) for output in choice.outputs]
        if self.parameters.decoder_input_details:
            scored = [(choice.request.prompt_ids[0], None), *scored_prompt(choice)]
            details.prefill = [self._token(id, self.token_text(id), logprob) for id, logprob in scored]
        if self.parameters.top_n_tokens:
            details.top_tokens = [
                [self._token(id, self.token_text(id), logprob) for id, logprob in output.top]
                for output in choice.outputs
            ]
        return details


class RollingInputsAsSse(RollingInputs):
    """The same, where the formatter is `sse`."""

    priority = 11
    stream_content_type = Dialect.stream_content_type
    frame = Dialect.frame

    @classmethod
    def recognizes(cls, context: RequestContext, body: Json) -> bool:
        return super().recognizes(context, body) and _formatter(context, body) == "sse"


class RollingChat(Lmi, Chat):
    """Answers `messages` as OpenAI does, but for its finish reasons and a stream's framing and logprobs."""

    lmi_format = "rolling"
    priority = 12

    def __init__(self, context: RequestContext, body: Json) -> None:
        super().__init__(context, read_by_lmi(body, ChatBody.__struct_fields__))

    def chunk_choices(self, choice: Choice, output: TokenOutput) -> list[ChunkChoice]:
        added = super().chunk_choices(choice, output)
        if logprobs := added[-1].logprobs:
            added[-1].logprobs = cast(ChatLogprobs, [logprobs])
        return added

    def _finish_reason(self, choice: Choice) -> OpenAIFinishReason | None:
        reason = super()._finish_reason(choice)
        return cast(OpenAIFinishReason, choice.processor.finish_reason) if reason == "stop" else reason


class RollingChatAsSse(RollingChat):
    """The same, as later versions of LMI stream it."""

    priority = 13
    stream_content_type = Dialect.stream_content_type
    end_of_stream = OpenAI.end_of_stream
    frame = Dialect.frame

    @classmethod
    def recognizes(cls, context: RequestContext, body: Json) -> bool:
        return super().recognizes(context, body) and context.state.settings.lmi_version >= _STREAMS_CHAT_AS_SSE


DIALECTS = [RollingChatAsSse, RollingChat, RollingInputsAsSse, RollingInputs]
