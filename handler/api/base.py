"""What a dialect provides, and the reading of bodies that all of them share."""

import re
from abc import ABC, abstractmethod
from typing import Any, ClassVar, TypeVar

import msgspec

from mainstay.engine.protocol.messages import Sampling
from mainstay.handler.errors import Invalid, Malformed, RequestError, SchemaError
from mainstay.handler.generation.context import Choice, RequestContext
from mainstay.handler.input.limits import decode_json
from mainstay.handler.input.request import GenerateRequest
from mainstay.handler.input.structured_output import Constraint
from mainstay.handler.output.processor import TokenOutput
from mainstay.handler.tools.grammar import Grammar

Json = dict[str, Any]
Shape = TypeVar("Shape")

_GZIP = b"\x1f\x8b"


class Dialect(ABC):
    """One instance serves one request."""

    span: str
    stream: bool
    keep_alive: ClassVar[bytes] = b""
    terminator: ClassVar[bytes] = b""
    refuses_inside_stream: ClassVar[bool] = False

    @abstractmethod
    def __init__(self, call: RequestContext, body: Json) -> None: ...

    @abstractmethod
    def asks(self) -> list[GenerateRequest]:
        """One for each prompt."""

    @abstractmethod
    def reply(self) -> Json | list[Json]:
        """The whole answer, once the call has stopped."""

    @abstractmethod
    def events(self, run: Choice, piece: TokenOutput) -> list[Json]:
        """What a stream says for one piece."""

    @staticmethod
    @abstractmethod
    def error(error: RequestError) -> tuple[Json, int]: ...


def parse(data: bytes) -> Json:
    if data.startswith(_GZIP):
        raise Malformed("the body must be JSON in UTF-8, and not compressed with gzip")
    try:
        body = decode_json(data.decode("utf-8-sig"))
    except (msgspec.DecodeError, UnicodeError) as error:
        raise Malformed(f"the body must be JSON in UTF-8: {error}") from error
    if not isinstance(body, dict):
        raise Invalid(f"the body must be a JSON object. Given: {type(body).__name__}")
    return body


def convert(body: Json, shape: type[Shape]) -> Shape:
    try:
        return msgspec.convert(body, shape)
    except msgspec.ValidationError as error:
        message = str(error).replace("`$.", "`")
        refusal = SchemaError(message)
        refusal.logged = SchemaError(re.sub(r"""(?<= value) ['"].*['"]""", "", message)).logged  # the caller's text
        raise refusal from error


def sampling(**given: float | None) -> Sampling:
    """Null means absent."""
    return msgspec.structs.replace(Sampling(), **{name: value for name, value in given.items() if value is not None})


def plain_grammar(constraint: Constraint | None) -> dict[str, Any]:
    """The fields of an `GenerateRequest` whose whole answer is constrained."""
    if constraint is None:
        return {}
    grammar = Grammar(lambda text: None)
    text = grammar.text(grammar.answer(constraint))
    return {"grammar": text, "grammar_field": constraint.field, "constraint": constraint}


def sse(event: Json) -> bytes:
    # Clients that split lines as Python does would end the event at any of these.
    data = msgspec.json.encode(event)
    for character in "" if data.isascii() else "\x85\u2028\u2029":
        data = data.replace(character.encode(), b"\\u%04x" % ord(character))
    return b"data: " + data + b"\n\n"
