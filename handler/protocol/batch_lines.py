"""The lines of a batch file and of its answers. The server and `mainstay batch` both read and write them here.

A record is a request's body, or a line of OpenAI's Batch API, which wraps a body and is answered in kind.
"""

import codecs
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import msgspec

from mainstay.handler.protocol.json_lines import one_line_json

Json = dict[str, Any]

CONTENT_TYPE = "application/jsonlines"
# Where a server with OpenAI's or TGI's routes takes a body, by the key that holds its prompt.
PATHS = {"inputs": "/", "messages": "/v1/chat/completions", "prompt": "/v1/completions"}

_STREAM_KEYS = ("stream", "stream_options")


class Record(NamedTuple):
    """One request of a batch."""

    body: Json
    is_wrapped: bool = False
    custom_id: Any = None
    url: Any = None

    @property
    def path(self) -> str | None:
        """The route that `url` names, if any. Azure's files leave out the `/v1`."""
        if self.url is None:
            return None
        path = "/" + str(self.url).strip("/")
        return f"/v1{path}" if path in ("/chat/completions", "/completions", "/responses") else path

    def line(self, reply: object, status: int, request_id: str, cause: str = "") -> bytes:
        """Return the line that answers it. `cause` is the message of a reply that is an error."""
        if self.is_wrapped:
            reply = {
                "id": f"batch_req_{request_id}",
                "custom_id": self.custom_id,
                "response": {"status_code": status, "request_id": request_id, "body": reply},
                "error": None if status == 200 and not cause else {"code": str(status), "message": cause},
            }
        return one_line_json(reply) + b"\n"


def filled(lines: Iterable[bytes]) -> Iterator[bytes]:
    """Yield the lines that are not blank, bare. A file that was joined from several may have a BOM on any line."""
    return filter(None, (line.removeprefix(codecs.BOM_UTF8).strip() for line in lines))


def split(data: bytes) -> list[bytes]:
    """Return the records of a body: its lines, or all of it if it is one JSON value over several lines."""
    data = data.removeprefix(codecs.BOM_UTF8)
    try:
        msgspec.json.decode(data, type=msgspec.Raw)
    except (ValueError, RecursionError):
        return list(filled(data.splitlines()))
    return [data]


def read(document: Json) -> Record:
    """Return the request in a line, less what asks for a stream. A body with a prompt may have any other keys."""
    body = document.get("body")
    if isinstance(body, dict) and document.keys() & {"custom_id", "url"} and not document.keys() & PATHS.keys():
        return Record(_unstreamed(body), True, document.get("custom_id"), document.get("url"))
    return Record(_unstreamed(document))


def is_error(answer: object) -> bool:
    """Tell whether a decoded line is an error. That of every dialect has the key `error`."""
    return isinstance(answer, dict) and bool(answer.get("error"))


def _unstreamed(body: Json) -> Json:
    kept = {key: value for key, value in body.items() if key not in _STREAM_KEYS}
    if isinstance(parameters := kept.get("parameters"), dict):
        kept["parameters"] = {key: value for key, value in parameters.items() if key not in _STREAM_KEYS}
    return kept
