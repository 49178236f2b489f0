"""The two APIs that can be loaded: the body of a request, and what each event of its answer means."""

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
    model: str | None = None
    temperature: float = 0.0
    top_p: float = 1.0
    extra: Json = field(default_factory=dict)

    @abstractmethod
    def body(self, request: Request) -> Json: ...

    @abstractmethod
    def record(self, event: Json, now: float, trace: Trace) -> None: ...


class _Choice(Struct):
    text: str | None = None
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

    def body(self, request: Request) -> Json:
        return {
            **({"model": self.model} if self.model else {}),
            "prompt": request.prompt,
            "max_tokens": request.output_tokens,
            "temperature": self.temperature,
            "top_p": self.top_p,
            "ignore_eos": True,
            **_USER,
            **self.extra,
            "stream": True,
            "stream_options": {"include_usage": True},
        }

    def record(self, event: Json, now: float, trace: Trace) -> None:
        chunk = convert(event, _Chunk)
        for choice in chunk.choices or ():
            # llama.cpp closes with an event that holds no token.
            if choice.text or not choice.finish_reason or not trace.arrivals:
                trace.arrivals.append(now)
            trace.text += choice.text or ""
            trace.finished |= bool(choice.finish_reason)
        if chunk.usage:
            trace.prompt_tokens = chunk.usage.prompt_tokens
            trace.counted_tokens = chunk.usage.completion_tokens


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

    def body(self, request: Request) -> Json:
        parameters: Json = {"max_new_tokens": request.output_tokens, "truncate": len(request.prompt), "details": True}
        parameters |= {"return_full_text": False, "ignore_eos": True}
        if self.temperature:  # TGI refuses a temperature of 0 and a top_p of 1
            parameters |= {"do_sample": True, "temperature": self.temperature}
            if self.top_p < 1:
                parameters["top_p"] = self.top_p
        text = " ".join(WORDS[id % len(WORDS)] for id in request.prompt)
        return {"inputs": text, "parameters": parameters | self.extra, **_USER, "stream": True}

    def record(self, event: Json, now: float, trace: Trace) -> None:
        chunk = convert(event, _Event)
        trace.arrivals.append(now)
        trace.text += chunk.token.text
        trace.finished = chunk.generated_text is not None
        if chunk.details:
            trace.prompt_tokens = chunk.details.input_length
            trace.counted_tokens = chunk.details.generated_tokens


APIS: dict[str, type[Api]] = {"openai": OpenAi, "tgi": Tgi}
