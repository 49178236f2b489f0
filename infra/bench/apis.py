"""The APIs that can be loaded: the body of a request, and what each event of its answer means."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import ClassVar

from msgspec import Struct, convert

from mainstay.infra.bench.trace import Failure, Trace
from mainstay.infra.bench.workload import Request
from mainstay.infra.planning.spec import Json

# After a space, each is one token in any vocabulary that was made for English.
_TEXT = """
time year people way day man thing life child world school state family group country problem hand part place case week
company system program question work number night point home water room mother area money story fact month right study
book eye job word business side kind head house service friend father power hour game line end member law car city name
team idea body back face level office door health person art war history party result change morning reason girl food
"""
WORDS = _TEXT.split()
# The shared prefix stands for a system prompt, but behind SageMaker a raw prompt is reused only for a named user.
_USER = {"user": "mainstay-bench"}
_LIMITS = {"max_tokens", "max_completion_tokens"}
_SAMPLING = {"do_sample", "temperature", "top_k", "top_p", "typical_p"}
_STREAMED = {"stream": True, "stream_options": {"include_usage": True}}


def failure_in(document: object, status: int | None = None) -> Failure:
    """Return the failure that an error document describes, as TGI, OpenAI, vLLM or llama.cpp writes it."""
    fields = document if isinstance(document, dict) else {}
    error = fields.get("error") or fields.get("message") or fields.get("detail") or document
    if isinstance(error, dict):
        fields = fields | error
        error = error.get("message", error)
    # TGI refuses inside a stream whose status is 200.
    implied = 429 if fields.get("error_type") == "overloaded" or fields.get("code") == 429 else None
    heading = f"the server answered {status}" if status else "the stream ended with an error"
    return Failure(f"{heading}: {error}" if error else heading, status or implied)


@dataclass(frozen=True)
class Api(ABC):
    """How to ask a server for a stream, and how to read its events."""

    name: ClassVar[str]
    path: ClassVar[str]
    prompt_key: ClassVar[str]
    model: str | None = None
    temperature: float = 0.0
    top_p: float = 1.0
    extra: Json = field(default_factory=dict)

    @classmethod
    def body_of_text(cls, text: str) -> Json:
        return {cls.prompt_key: text}

    @abstractmethod
    def body(self, request: Request) -> Json:
        """Return the body for a made-up prompt, whose answer has a fixed length."""

    @abstractmethod
    def own_body(self, body: Json, output_tokens: int) -> Json:
        """Return a body of the user's as a stream. Where it is silent, it takes our sampling and token limit."""

    @abstractmethod
    def record(self, event: Json, now: float, trace: Trace) -> None: ...


class _Choice(Struct):
    text: str | None = None
    delta: Json = {}
    finish_reason: str | None = None


class _Usage(Struct):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None


class _Chunk(Struct):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None


class OpenAi(Api):
    """OpenAI's completions API, with the prompt as token ids."""

    name = "openai"
    path = "/v1/completions"
    prompt_key = "prompt"

    def body(self, request: Request) -> Json:
        return self.own_body({**self._prompt(request.prompt), "ignore_eos": True, **_USER}, request.output_tokens)

    def own_body(self, body: Json, output_tokens: int) -> Json:
        defaults: Json = {"temperature": self.temperature, "top_p": self.top_p}
        if self.model:
            defaults["model"] = self.model
        if _LIMITS.isdisjoint(body):
            defaults["max_tokens"] = output_tokens
        return defaults | body | self.extra | _STREAMED

    def _prompt(self, ids: list[int]) -> Json:
        return {"prompt": ids}

    def record(self, event: Json, now: float, trace: Trace) -> None:
        chunk = convert(event, _Chunk)
        for choice in chunk.choices or ():
            # llama.cpp closes with an event that holds no token.
            if choice.text or not choice.finish_reason or not trace.arrivals:
                trace.arrivals.append(now)
            trace.text += choice.text or ""
            trace.finished |= bool(choice.finish_reason)
        _record_usage(chunk, trace)


class Chat(OpenAi):
    """OpenAI's chat API. A made-up prompt is one user's message, with a word for each id."""

    name = "chat"
    path = "/v1/chat/completions"
    prompt_key = "messages"

    @classmethod
    def body_of_text(cls, text: str) -> Json:
        return {"messages": [{"role": "user", "content": text}]}

    def _prompt(self, ids: list[int]) -> Json:
        return self.body_of_text(_as_words(ids))

    def record(self, event: Json, now: float, trace: Trace) -> None:
        chunk = convert(event, _Chunk)
        for choice in chunk.choices or ():
            has_output = any(value for key, value in choice.delta.items() if key != "role")
            # The role's chunk may come before the prefill has begun, and the closing one after the last token.
            is_framing = choice.delta.get("role") or (choice.finish_reason and trace.arrivals)
            if has_output or not is_framing:
                trace.arrivals.append(now)
            trace.text += str(choice.delta.get("content") or "")
            trace.finished |= bool(choice.finish_reason)
        _record_usage(chunk, trace)


def _record_usage(chunk: _Chunk, trace: Trace) -> None:
    if chunk.usage:
        trace.prompt_tokens = chunk.usage.prompt_tokens
        trace.counted_tokens = chunk.usage.completion_tokens


def _as_words(ids: list[int]) -> str:
    return " ".join(WORDS[id % len(WORDS)] for id in ids)


class _Token(Struct):
    text: str


class _Details(Struct):
    generated_tokens: int
    input_length: int | None = None


class _Event(Struct):
    token: _Token
    generated_text: str | None = None
    details: _Details | None = None


class Tgi(Api):
    """TGI's API. It takes only text, so a word stands for each id, and `truncate` takes off what a tokenizer adds."""

    name = "tgi"
    path = "/generate_stream"
    prompt_key = "inputs"

    def body(self, request: Request) -> Json:
        parameters = {"truncate": len(request.prompt), "ignore_eos": True, "do_sample": bool(self.temperature)}
        body = {"inputs": _as_words(request.prompt), "parameters": parameters, **_USER}
        return self.own_body(body, request.output_tokens)

    def own_body(self, body: Json, output_tokens: int) -> Json:
        defaults: Json = {"max_new_tokens": output_tokens, "return_full_text": False}
        if self.temperature:  # TGI refuses a temperature of 0 and a top_p of 1
            defaults |= {"do_sample": True, "temperature": self.temperature}
            if self.top_p < 1:
                defaults["top_p"] = self.top_p
        parameters = defaults | (body.get("parameters") or {}) | {"details": True} | self.extra
        if _SAMPLING.isdisjoint(parameters):  # LMI's async format would sample
            parameters["do_sample"] = False
        return body | {"parameters": parameters, "stream": True}

    def record(self, event: Json, now: float, trace: Trace) -> None:
        chunk = convert(event, _Event)
        trace.arrivals.append(now)
        trace.text += chunk.token.text
        trace.finished = chunk.generated_text is not None
        if chunk.details:
            trace.prompt_tokens = chunk.details.input_length
            trace.counted_tokens = chunk.details.generated_tokens


APIS: dict[str, type[Api]] = {"chat": Chat, "openai": OpenAi, "tgi": Tgi}
