"""Does for asynchronous calls what SageMaker does: queues each, calls the server, and puts the result into S3."""

import asyncio
import sys
import uuid
from collections.abc import Mapping
from dataclasses import dataclass

from aiohttp import web

from mainstay.infra.local import rules
from mainstay.infra.local.errors import Invalid, ModelError
from mainstay.infra.local.objects import Objects
from mainstay.infra.local.target import Target, read_to
from mainstay.infra.planning import asynchronous, names

BUCKET = "mainstay-local"
PING_EVERY_SECONDS = 0.5
_LARGEST_BODY_BYTES = 1 << 30
_DEFAULT_CALL_SECONDS = 900
_SHORTEST_WAIT_SECONDS = 60


@dataclass(frozen=True)
class _Call:
    """An accepted call."""

    headers: dict[str, str]  # for the server
    body: bytes | str  # or the address of an object that holds it
    output: str
    failure: str
    wait_seconds: int
    call_seconds: int


class AsyncQueue:
    """The calls that wait or run, oldest first. They also wait while the server is down, as for a first instance."""

    def __init__(self, target: Target, objects: Objects, concurrency: int) -> None:
        self._target = target
        self._objects = objects
        self._places = asyncio.Semaphore(concurrency)
        self._tasks: set[asyncio.Task[None]] = set()

    async def accept(self, request: web.Request) -> web.Response:
        """Serve InvokeEndpointAsync."""
        call = _parse(request, await read_to(asynchronous.INLINE_BYTES, request.content))
        task = asyncio.create_task(self._run(call))
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        locations = {"X-Amzn-SageMaker-OutputLocation": call.output, "X-Amzn-SageMaker-FailureLocation": call.failure}
        return web.json_response({"InferenceId": call.headers[rules.INFERENCE_ID]}, status=202, headers=locations)

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    async def _run(self, call: _Call) -> None:
        try:
            location, content = call.output, await self._answer(call)
        except ModelError as error:
            location, content = call.failure, str(error.body["OriginalMessage"]).encode()
        self._objects.write(location, content)
        print(f"{call.headers[rules.INFERENCE_ID]!a} has ended in {location}", file=sys.stderr)

    async def _answer(self, call: _Call) -> bytes:
        expiry = asyncio.get_running_loop().time() + call.wait_seconds
        async with self._places:
            while asyncio.get_running_loop().time() < expiry:
                if await self._target.is_ready():
                    return await self._invoke(call)
                await asyncio.sleep(PING_EVERY_SECONDS)
        raise ModelError(0, f"The request expired after {call.wait_seconds} s in the queue.")

    async def _invoke(self, call: _Call) -> bytes:
        body = call.body if isinstance(call.body, bytes) else await asyncio.to_thread(self._download, call.body)
        async with self._target.post("/invocations", call.headers, body, call.call_seconds) as reply:
            if reply.content_length is None:
                raise ModelError(0, 'The reply has no Content-Length. An asynchronous call cannot have "stream": true.')
            return await reply.read()

    def _download(self, uri: str) -> bytes:
        path = self._objects.path(uri)
        try:
            if path.stat().st_size > _LARGEST_BODY_BYTES:
                raise ModelError(0, f"{uri} is over the limit of {_LARGEST_BODY_BYTES} bytes.")
            return path.read_bytes()
        except FileNotFoundError:
            raise ModelError(0, f"{uri} has not been uploaded to this `mainstay local`.") from None


def _parse(request: web.Request, inline_body: bytes) -> _Call:
    options = rules.to_container(request.headers, rules.FOR_QUEUE)
    if bool(inline_body) == (rules.INPUT_LOCATION in options):
        raise Invalid("Give exactly one of Body and InputLocation.")
    if len(inline_body) > asynchronous.INLINE_BYTES:
        raise Invalid(f"The body must be at most {asynchronous.INLINE_BYTES} bytes. Upload a larger one to S3.")
    unique = str(uuid.uuid4())
    folder = f"s3://{BUCKET}/{names.async_prefix(request.match_info['name'])}"
    parts = (options.get(rules.PATH_EXTENSION, "").strip("/"), options.get(rules.FILENAME, f"{unique}.out"))
    longest_wait = asynchronous.LONGEST_WAIT_SECONDS
    return _Call(
        headers={rules.INFERENCE_ID: unique} | rules.to_container(request.headers, rules.QUEUED),
        body=inline_body or options[rules.INPUT_LOCATION],
        output=f"{folder}outputs/{'/'.join(filter(None, parts))}",
        failure=f"{folder}failures/{unique}-error.out",
        wait_seconds=_seconds(options, rules.TIME_TO_LIVE, longest_wait, _SHORTEST_WAIT_SECONDS, longest_wait),
        call_seconds=_seconds(options, rules.TIME_LIMIT, _DEFAULT_CALL_SECONDS, 1, asynchronous.LONGEST_CALL_SECONDS),
    )


def _seconds(options: Mapping[str, str], name: str, default: int, least: int, most: int) -> int:
    seconds = int(options.get(name, default))
    if not least <= seconds <= most:
        raise Invalid(f"{name} must be from {least} to {most}. Given: {seconds}")
    return seconds
