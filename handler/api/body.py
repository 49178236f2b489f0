"""Reads a request's JSON body into a type, and makes a JSON response."""

import re
from typing import Any, TypeVar

import msgspec
from flask import Response, g, request
from gunicorn.http.errors import ParseException

from mainstay.handler.errors import Invalid, Malformed, SchemaError, TooLarge
from mainstay.handler.input.limits import decode_json

Json = dict[str, Any]
Body = TypeVar("Body")

_GZIP_MAGIC = b"\x1f\x8b"
_QUOTED_VALUE = re.compile(r"""(?<= value) ['"].*['"]""")


def read_body(limit: int, may_be_empty: bool = False) -> Json:
    """Read the body as JSON, whatever its content type: SageMaker's SDK and LangChain send JSON under other names."""
    data = read_bytes(limit)
    return {} if may_be_empty and not data else parse(data)


def read_bytes(limit: int) -> bytes:
    rule = f"the body must be <= {limit} bytes (PAYLOAD_LIMIT)"
    if (request.content_length or 0) > limit:
        raise TooLarge(f"{rule}. Given: {request.content_length}")
    try:
        if "body" not in g:  # the stream can be read only once
            g.body = request.stream.read(limit + 1)
    except (OSError, ParseException) as error:
        raise Malformed("the body's chunks are malformed, or so small that they double its size") from error
    data: bytes = g.body
    if len(data) > limit:
        raise TooLarge(rule)
    return data


def parse(data: bytes) -> Json:
    if data.startswith(_GZIP_MAGIC):
        raise Malformed("the body must be JSON in UTF-8, and not compressed with gzip")
    try:
        body = decode_json(data.decode("utf-8-sig"))
    except (msgspec.DecodeError, UnicodeError) as error:
        raise Malformed(f"the body must be JSON in UTF-8: {error}") from error
    if not isinstance(body, dict):
        raise Invalid(f"the body must be a JSON object. Given: {type(body).__name__}")
    return body


def convert(body: Json, body_type: type[Body], strict: bool = True) -> Body:
    """Return the body as `body_type`, or raise `SchemaError`. Unless `strict`, a number may come as a string."""
    try:
        return msgspec.convert(body, body_type, strict=strict)
    except msgspec.ValidationError as error:
        message = str(error).replace("`$.", "`")
        refusal = SchemaError(message)
        refusal.logged = SchemaError(_QUOTED_VALUE.sub("", message)).logged  # the caller's text stays out of the log
        raise refusal from error


def json_response(body: object, status: int = 200) -> Response:
    return Response(msgspec.json.encode(body), status, mimetype="application/json")
