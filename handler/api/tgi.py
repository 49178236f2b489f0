"""TGI's own dialect: `inputs` and `parameters` in, `generated_text` out."""

from operator import attrgetter
from typing import Any, ClassVar

from msgspec import UNSET, UnsetType

from mainstay.engine.protocol.messages import Sampling
from mainstay.handler.api import parameter_aliases
from mainstay.handler.api.base import Dialect, Reply
from mainstay.handler.api.body import Json, convert
from mainstay.handler.api.cache_keys import CacheKeys
from mainstay.handler.api.common_parameters import CommonParameters, sampling_from
from mainstay.handler.api.routes import GenerationRoute
from mainstay.handler.errors import Invalid, SchemaError
from mainstay.handler.generation.choice import Choice
from mainstay.handler.generation.context import RequestContext
from mainstay.handler.input.images.markdown import extract_images
from mainstay.handler.input.request import GenerateRequest
from mainstay.handler.input.tokenizer import Tokenizer
from mainstay.handler.input.validation import require
from mainstay.handler.observability.timing import Timings
from mainstay.handler.output.processor import FinishReason, TokenOutput


class Parameters(CommonParameters):
    """TGI's generation parameters."""

    max_new_tokens: int | UnsetType | None = UNSET  # an explicit null asks for all the room that is left
    return_full_text: bool | None = None
    truncate: int | None = None
    details: bool | None = None
    decoder_input_details: bool | None = None
    top_n_tokens: int | None = None

    @property
    def effective_temperature(self) -> float:
        """The temperature, or 0 for greedy. Any sampling parameter turns sampling on, whatever `do_sample` says."""
        has_warper = any(value not in (None, 1) for value in (self.temperature, self.top_p, self.typical_p))
        if not (self.do_sample or self.top_k or self.min_p or has_warper):
            return 0.0
        return 1.0 if self.temperature is None else self.temperature

    @property
    def wants_details(self) -> bool:
        return bool(self.details or self.decoder_input_details)


class GenerateBody(CacheKeys):
    """A request in TGI's format."""

    inputs: str | list[int]
    parameters: Parameters | None = None
    stream: bool | None = None


class PrefillToken(Reply):
    """A token of the prompt. The first has no logprob."""

    id: int
    text: str
    logprob: float | None


class Token(PrefillToken):
    """A generated token, or one of the likeliest at its position."""

    special: bool


class BestOfSequence(Reply):
    """A sample of `best_of` that was not the best."""

    generated_text: str
    finish_reason: FinishReason
    generated_tokens: int
    seed: int | None
    prefill: list[PrefillToken]
    tokens: list[Token]
    top_tokens: list[list[Token]] | UnsetType = UNSET


class Details(Reply):
    """What `details` adds to an unstreamed reply."""

    finish_reason: FinishReason
    generated_tokens: int
    seed: int | None
    prefill: list[PrefillToken]
    tokens: list[Token]
    top_tokens: list[list[Token]] | UnsetType = UNSET
    best_of_sequences: list[BestOfSequence] | UnsetType = UNSET


class Generated(Reply):
    """An unstreamed reply."""

    generated_text: str
    details: Details | UnsetType = UNSET


class StreamDetails(Reply):
    """What `details` adds to a stream's last event."""

    finish_reason: FinishReason
    generated_tokens: int
    seed: int | None
    input_length: int


class TokenEvent(Reply):
    """One token of a stream. Only the last has `generated_text`, `details` and `timings`."""

    index: int
    token: Token
    generated_text: str | None
    details: StreamDetails | None
    top_tokens: list[Token] | UnsetType = UNSET
    timings: Timings | UnsetType = UNSET


class Generate(Dialect):
    """`/generate`, which never streams."""

    body_type = GenerateBody
    reply_type: ClassVar[Any] = Generated
    keep_alive = b":\n\n"
    refuses_inside_stream = True

    def __init__(self, context: RequestContext, body: Json) -> None:
        super().__init__(context, body)
        self.span_name = "generate_stream" if self.stream else "generate"

    def wants_stream(self) -> bool:
        return False

    def requests(self) -> list[GenerateRequest]:
        body = _parse_body(self.body)
        parameters = self._parameters = body.parameters or Parameters()
        samples = self._best_of()
        if self.stream and parameters.decoder_input_details:
            raise Invalid("`decoder_input_details` == true is not supported when streaming tokens")
        top_k = parameters.top_k
        require(top_k is None or top_k > 0, "top_k", "must be strictly positive", top_k)
        require((parameters.seed or 0) >= 0, "seed", "must be >= 0", parameters.seed)
        limit = parameters.max_new_tokens
        self._inputs = body.inputs
        prompt, image_sources = extract_images(body.inputs, self._tokenizer.model_info.image_placeholder, "inputs")
        request = GenerateRequest(
            prompt=prompt,
            image_sources=image_sources,
            prompt_field="inputs",
            limit_field="max_new_tokens",
            truncate=parameters.truncate,
            max_new_tokens=None if limit is UNSET else limit,
            default_new_tokens=self.context.state.settings.default_max_new_tokens if limit is UNSET else None,
            sampling=self._sampling(logprobs=self.stream or parameters.wants_details or samples > 1),
            seed=parameters.seed,
            add_special_tokens=parameters.add_special_tokens is not False,
            keep_stop=parameters.include_stop_str_in_output is not False,
            score_prompt=bool(parameters.decoder_input_details),
            samples=samples,
        )
        return [parameters.apply_to(request).constrained_by(parameters.constraint())]

    def _best_of(self) -> int:
        parameters = self._parameters
        samples = 1 if parameters.best_of is None else parameters.best_of
        limit = self.context.state.settings.max_best_of
        if samples == 1:
            return 1
        if self.stream:
            raise Invalid("`best_of` != 1 is not supported when streaming tokens")
        if limit == 1:
            raise Invalid("`best_of` != 1 is not allowed for this endpoint")
        require(0 < samples <= limit, "best_of", f"must be > 0 and <= {limit}", samples)
        if not parameters.effective_temperature:
            raise Invalid("you must use sampling when `best_of` is > 1")
        if parameters.seed is not None:
            raise Invalid("`seed` must not be set when `best_of` > 1")
        return samples

    def _sampling(self, logprobs: bool) -> Sampling:
        parameters = self._parameters
        return sampling_from(
            temperature=parameters.effective_temperature,
            top_k=parameters.top_k,
            top_p=parameters.top_p,
            typical_p=parameters.typical_p,
            min_p=parameters.min_p,
            repetition_penalty=parameters.repetition_penalty,
            presence_penalty=parameters.presence_penalty,
            share_penalty=parameters.frequency_penalty,
            logprobs=logprobs,
            top_tokens=parameters.top_n_tokens,
        )

    def reply(self) -> object:
        best, *others = sorted(self.context.choices, key=attrgetter("mean_logprob"), reverse=True)
        if not self._parameters.wants_details:
            return Generated(self._generated_text(best))
        details = Details(**self._detail_fields(best))
        if others:
            details.best_of_sequences = [
                BestOfSequence(self._generated_text(choice), **self._detail_fields(choice)) for choice in others
            ]
        return Generated(self._generated_text(best), details)

    def events(self, choice: Choice, output: TokenOutput) -> list[TokenEvent]:
        generated_tokens = len(choice.outputs)
        event = TokenEvent(index=generated_tokens, token=self._token(output), generated_text=None, details=None)
        if self._parameters.top_n_tokens:
            event.top_tokens = self._top_tokens(output)
        if output.finish_reason:
            event.generated_text = self._generated_text(choice)
            event.timings = self.context.timings()
            if self._parameters.wants_details:
                event.details = StreamDetails(
                    finish_reason=_finish_reason(choice),
                    generated_tokens=generated_tokens,
                    seed=choice.request.seed,
                    input_length=len(choice.request.prompt_ids),
                )
        return [event]

    @property
    def _tokenizer(self) -> Tokenizer:
        return self.context.state.tokenizer

    def _returns_full_text(self) -> bool:
        return bool(self._parameters.return_full_text)

    def _generated_text(self, choice: Choice) -> str:
        if not self._returns_full_text():
            return choice.processor.text
        prompt = self._inputs
        prompt_text = prompt if isinstance(prompt, str) else self._tokenizer.decode(prompt)
        return prompt_text + choice.processor.text

    def _detail_fields(self, choice: Choice) -> dict[str, Any]:
        """Return the fields that `Details` and `BestOfSequence` share."""
        return {
            "finish_reason": _finish_reason(choice),
            "generated_tokens": len(choice.outputs),
            "seed": choice.request.seed,
            "prefill": self._prefill(choice) if self._parameters.decoder_input_details else [],
            "tokens": list(map(self._token, choice.outputs)),
            "top_tokens": list(map(self._top_tokens, choice.outputs)) if self._parameters.top_n_tokens else UNSET,
        }

    def _token(self, output: TokenOutput) -> Token:
        text = self._tokenizer.decode([output.id]) if output.special else output.text
        return Token(output.id, text, output.logprob, output.special)

    def _top_tokens(self, output: TokenOutput) -> list[Token]:
        tokenizer = self._tokenizer
        return [Token(id, tokenizer.decode([id]), logprob, id in tokenizer.special_ids) for id, logprob in output.top]

    def _prefill(self, choice: Choice) -> list[PrefillToken]:
        scores = choice.tracked.prompt_scores
        logprobs = [None, *scores.logprobs] if scores else [None]
        scored = zip(choice.request.prompt_ids, logprobs, strict=True)
        return [PrefillToken(id, self._tokenizer.decode([id]), logprob) for id, logprob in scored]


class GenerateStream(Generate):
    """`/generate_stream`, which always streams."""

    reply_type = None
    event_types = (TokenEvent,)

    def wants_stream(self) -> bool:
        return True


class Pipeline(Generate):
    """`/` and `/invocations`, which answer as the Hub's text-generation pipeline does."""

    prompt_key = "inputs"
    reply_type = list[Generated]
    event_types = (TokenEvent,)

    def wants_stream(self) -> bool:
        return parameter_aliases.wants_stream(self.body)

    def reply(self) -> object:
        return [super().reply()]

    def end_of_reply(self) -> bytes:
        """Leave the line break out for LlamaIndex, which streams an unstreamed reply and fails on one.

        Its requests are known by their form: they accept JSON, always have a temperature, and never have `stream`.
        """
        headers = self.context.headers
        accepts_json = headers.get("x-amzn-sagemaker-accept", headers.get("accept")) == "application/json"
        has_its_keys = self.body.keys() == {"inputs", "parameters"} and self._parameters.temperature is not None
        is_llama_index = accepts_json and has_its_keys and self._returns_full_text()
        return b"" if is_llama_index else super().end_of_reply()

    def _returns_full_text(self) -> bool:
        if self._parameters.return_full_text is None:
            return self._tokenizer.model_info.pipeline_tag in (None, "text-generation")
        return self._parameters.return_full_text


def check_inputs(body: Json) -> None:
    """Refuse the `inputs` that other servers take and TGI does not, and say what to send instead."""
    inputs = body.get("inputs")
    first = inputs[0] if isinstance(inputs, list) and inputs else None
    is_dialogs = isinstance(first, list) and first and isinstance(first[0], dict)
    rule = "`inputs` must be one string or a list of token ids"
    if isinstance(first, dict) or is_dialogs:
        raise SchemaError(f"{rule}; send a conversation as `messages`", "inputs")
    if isinstance(first, str | list):
        raise SchemaError(f"{rule}; send a list of prompts as `prompt`, or each in a request of its own", "inputs")


def _parse_body(body: Json) -> GenerateBody:
    """Return the body with all of its parameters in `parameters`, under TGI's names."""
    check_inputs(body)
    parameters = parameter_aliases.gather(body, Parameters.__struct_fields__)
    if body.get("parameters") is None:
        parameters.setdefault("do_sample", True)
    elif "max_new_tokens" in body["parameters"]:  # `gather` drops a null, and this one has a meaning
        parameters.setdefault("max_new_tokens", None)
    return convert(body | {"parameters": parameters}, GenerateBody)


def _finish_reason(choice: Choice) -> FinishReason:
    assert choice.processor.finish_reason
    # A stop token that cuts a constrained output short is not the model's own end.
    return "stop_sequence" if choice.processor.cut_short else choice.processor.finish_reason


ROUTES = [
    GenerationRoute("/", "Generate, as the Hub's pipeline does", Pipeline),
    GenerationRoute("/generate", "Generate", Generate),
    GenerationRoute("/generate_stream", "Generate, an event a token", GenerateStream),
]
