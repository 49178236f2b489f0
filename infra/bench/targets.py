"""Where requests go: a URL or a SageMaker endpoint. Each yields a stream's events or raises `Failure`."""

import http.client
import ssl
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager, suppress
from functools import partial
from typing import Protocol
from urllib.parse import urlsplit

from botocore.exceptions import BotoCoreError, ClientError
from msgspec import json

from mainstay.infra.aws import errors
from mainstay.infra.aws.runtime import Runtime
from mainstay.infra.bench.apis import failure_in
from mainstay.infra.bench.trace import Failure
from mainstay.infra.errors import CommandError
from mainstay.infra.planning.spec import Json

_READ_BYTES = 1 << 16


class Target(Protocol):
    """A server that streams answers."""

    instances: int  # that share the load, as far as can be told

    def events(self, path: str, body: Json) -> Generator[Json, None, None]: ...

    def model(self) -> str | None:
        """Return the name that it serves its model under, if it tells."""


class Url:
    """A server at a URL. Each request has its own connection: a kept one that was just closed would fail it."""

    instances = 1

    def __init__(self, url: str, key: str | None = None, timeout_seconds: float = 300.0) -> None:
        parts = urlsplit(url)
        connection: Callable[..., http.client.HTTPConnection] = http.client.HTTPConnection
        if parts.scheme == "https":
            connection = partial(http.client.HTTPSConnection, context=ssl.create_default_context())
        self._connect = partial(connection, parts.netloc, timeout=timeout_seconds)
        self._base = parts.path
        self._headers = {"Content-Type": "application/json"} | ({"Authorization": f"Bearer {key}"} if key else {})
        self._timeout_seconds = timeout_seconds

    def model(self) -> str | None:
        with suppress(ValueError, LookupError, TypeError):
            try:
                with self._call("GET", "/v1/models") as response:
                    return str(json.decode(response.read())["data"][0]["id"])
            except Failure as failure:
                if failure.status is None:
                    raise
        return None

    def events(self, path: str, body: Json) -> Generator[Json, None, None]:
        with self._call("POST", path, json.encode(body)) as response:
            unread = b""
            while part := response.read1(_READ_BYTES):
                *lines, unread = (unread + part).split(b"\n")
                for line in lines:
                    name, _, data = line.partition(b":")
                    if name == b"error":  # older versions of llama.cpp
                        raise failure_in(_document(data))
                    if name == b"data" and data.strip() not in (b"", b"[DONE]"):
                        if not isinstance(event := _document(data), dict):
                            raise Failure(f"an event is not a JSON object: {event}")
                        yield event

    def post(self, path: str, body: Json, request_id: str) -> tuple[int, object]:
        """Return the status and the whole reply, decoded if it is JSON. Raises `Failure` only if there is none."""
        with self._exchange("POST", path, json.encode(body), {"x-request-id": request_id}) as response:
            return response.status, _document(response.read())

    @contextmanager
    def _call(self, method: str, path: str, body: bytes | None = None) -> Iterator[http.client.HTTPResponse]:
        with self._exchange(method, path, body, headers={}) as response:
            if response.status != 200:
                raise failure_in(_document(response.read(_READ_BYTES)), response.status)
            yield response

    @contextmanager
    def _exchange(
        self, method: str, path: str, body: bytes | None, headers: dict[str, str]
    ) -> Iterator[http.client.HTTPResponse]:
        try:
            with closing(self._connect()) as connection:
                connection.connect()
                # A server may answer a body that is too large, and hang up on the rest of it.
                with suppress(ConnectionError, ssl.SSLEOFError):
                    connection.request(method, self._base + path, body, self._headers | headers)
                with connection.getresponse() as response:
                    yield response
        except TimeoutError:
            raise Failure(f"nothing came for {self._timeout_seconds:g} s") from None
        except http.client.IncompleteRead:
            raise Failure("the stream was cut") from None
        except (OSError, http.client.HTTPException) as error:
            raise Failure(f"the connection failed: {error}") from None


class Endpoint:
    """A SageMaker endpoint. It has one route, and the server tells the APIs apart by the body."""

    def __init__(self, runtime: Runtime) -> None:
        if runtime.async_config:
            raise CommandError(
                "an asynchronous endpoint cannot stream, so its tokens cannot be timed: measure a real-time copy, from"
                " `mainstay deploy NEW --from-endpoint NAME --no-async`"
            )
        if not runtime.can_stream:
            raise CommandError("a serverless endpoint cannot stream, so its tokens cannot be timed")
        self._runtime = runtime
        self.instances = runtime.instances

    def model(self) -> str | None:
        return None

    def events(self, path: str, body: Json) -> Generator[Json, None, None]:
        try:
            yield from self._runtime.events(body)
        except CommandError as error:
            raise Failure(str(error), getattr(error.__cause__, "response", {}).get("OriginalStatusCode")) from None
        except (BotoCoreError, ClientError) as error:
            throttled = isinstance(error, ClientError) and errors.code(error) == "ThrottlingException"
            raise Failure(errors.explain(error), 429 if throttled else None) from None


def _document(data: bytes) -> object:
    try:
        return json.decode(data)
    except ValueError:
        return data.decode(errors="replace").strip()
