"""LMI's async format, its default since LMI 17. It takes `prompt`, `inputs` or `messages`, the first that is there."""

from typing import Any

from msgspec import UNSET, UnsetType

from mainstay.handler.api.base import Reply
from mainstay.handler.api.body import Json
from mainstay.handler.api.lmi.base import Lmi, LmiErrorReply, read_by_lmi
from mainstay.handler.api.lmi.inputs import Inputs, scored_prompt
from mainstay.handler.api.openai.base import OpenAIFinishReason, finish_reason, stop_reason
from mainstay.handler.api.openai.chat import Chat
from mainstay.handler.api.openai.completion import Completions
from mainstay.handler.errors import RequestError, TooLong
from mainstay.handler.generation.choice import Choice
from mainstay.handler.generation.context import RequestContext
from mainstay.handler.input.request import GenerateRequest
from mainstay.handler.observability.timing import Timings
from mainstay.handler.output.processor import TokenOutput

_PASSED_OVER = ("best_of", "num_beams", "top_n_tokens")


class AsyncToken(Reply):
    """A token of the prompt or of the answer."""

    id: int
    text: str
    logprob: float


class AsyncDetails(Reply):
    """What `details` adds to an unstreamed reply."""

    finish_reason: str | int | None  # the stop string or stop token that ended it, if one did
    generated_tokens: int
    seed: int | None
    prefill: list[AsyncToken]
    tokens: list[AsyncToken]


class AsyncGenerated(Reply):
    """An unstreamed reply."""

    generated_text: str
    details: AsyncDetails | UnsetType = UNSET


class AsyncStreamDetails(Reply):
    """What `details` adds to a choice's last line."""

    finish_reason: OpenAIFinishReason | None
    seed: int | None
    generated_tokens: int
    input_length: int


class AsyncLine(Reply):
    """One token of a stream. `index` is its choice's. Only the last has `generated_text`, `details` and `timings`."""

    index: int
    token: AsyncToken
    generated_text: str | None = None
    details: AsyncStreamDetails | None = None
    timings: Timings | UnsetType = UNSET


class Async(Lmi):
    """The base of this format's dialects. A blank line ends a stream."""

    lmi_format = "async"
    end_of_stream = b"\n"

    @staticmethod
    def error(error: RequestError, timings: Timings | UnsetType = UNSET) -> tuple[Any, int]:
        if isinstance(error, TooLong):  # there vLLM refuses it, and not LMI
            return LmiErrorReply(Chat.error(error)[0].error.message, 400), 400
        return Lmi.error(error)


class AsyncInputs(Async, Inputs):
    """Completes `inputs`. Where the body is silent, it samples as vLLM would."""

    priority = 12
    reply_type = AsyncGenerated
    event_types = (AsyncLine,)

    def requests(self) -> list[GenerateRequest]:
        inputs = self.body["inputs"]
        is_batch_of_one = isinstance(inputs, list) and len(inputs) == 1 and isinstance(inputs[0], str)
        overruled = ("max_new_tokens",) if self.given_parameters().get("max_tokens") is not None else ()
        self.read(inputs[0] if is_batch_of_one else inputs, passed_over=_PASSED_OVER + overruled)
        parameters = self.parameters
        request = self.request(
            top_tokens=0 if self.stream or parameters.details else None,
            score_prompt=bool(parameters.details and parameters.decoder_input_details and not self.stream),
            samples=parameters.n if self.stream and parameters.n is not None else 1,  # a reply shows only the first
        )
        return [request]

    def reply(self) -> AsyncGenerated:
        [choice] = self.context.choices
        if not self.parameters.details:
            return AsyncGenerated(self.generated_text(choice))
        details = AsyncDetails(
            finish_reason=stop_reason(choice),
            generated_tokens=len(choice.outputs),
            seed=self.parameters.seed,
            prefill=[AsyncToken(id, self.token_text(id), logprob) for id, logprob in scored_prompt(choice)],
            tokens=[AsyncToken(output.id, self.token_text(output.id), output.logprob) for output in choice.outputs],
        )
        return AsyncGenerated(self.generated_text(choice), details)

    def events(self, choice: Choice, output: TokenOutput) -> list[AsyncLine]:
        line = AsyncLine(choice.index, AsyncToken(output.id, output.text, output.logprob))
        if output.finish_reason:
            line.generated_text = self.generated_text(choice)
        if output.finish_reason and self.parameters.details:
            line.details = AsyncStreamDetails(
                finish_reason=finish_reason(choice),
                seed=self.parameters.seed,
                generated_tokens=len(choice.outputs),
                input_length=len(choice.request.prompt_ids),
            )
        if self.context.stopped:
            line.timings = self.context.timings()
        return [line]


class _AsyncOpenAI(Async):
    """OpenAI's bodies and replies. A stream has its chunks as bare lines, with no `data:` and no `[DONE]`."""

    def __init__(self, context: RequestContext, body: Json) -> None:
        super().__init__(context, read_by_lmi(body, self.body_type.__struct_fields__))


class AsyncCompletions(_AsyncOpenAI, Completions):
    """Completes `prompt`."""

    priority = 13


class AsyncChat(_AsyncOpenAI, Chat):
    """Answers `messages`."""

    priority = 11


DIALECTS = [AsyncCompletions, AsyncInputs, AsyncChat]
