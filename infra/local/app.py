"""The runtime API's routes. Every error becomes HTTP here."""

import sys
import time
import uuid
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass

import aiohttp
from aiohttp import web
from aiohttp.typedefs import Handler

from mainstay.infra.local import frames, rules
from mainstay.infra.local.adapters import Adapters
from mainstay.infra.local.async_queue import AsyncQueue
from mainstay.infra.local.control import ControlPlane
from mainstay.infra.local.errors import ApiError, Invalid, ModelError
from mainstay.infra.local.objects import Objects
from mainstay.infra.local.target import Target, read_to


@dataclass(frozen=True)
class Runtime:
    """An emulator of the SageMaker runtime API, which forwards each call to `target`."""

    target: Target
    limits: rules.Limits
    endpoint: str | None
    part_bytes: int | None
    adapters: Adapters
    objects: Objects
    queue: AsyncQueue

    def app(self) -> web.Application:
        app = web.Application(middlewares=[_handle_and_log])
        app.on_response_prepare.append(_add_request_id)
        app.router.add_post("/endpoints/{name}/invocations", self._invoke)
        app.router.add_post("/endpoints/{name}/invocations-response-stream", self._invoke_streamed)
        app.router.add_post("/endpoints/{name}/async-invocations", self._invoke_async)
        for owner in ("/endpoints/{name}", "/endpoints/{name}/inference-components/{component}"):
            app.router.add_post(f"{owner}/openai/v1/chat/completions", self._chat)
        app.router.add_post("/", ControlPlane(self.adapters, self.endpoint).serve)
        for method in ("PUT", "HEAD"):
            app.router.add_route(method, "/{bucket}", _bucket)
        app.router.add_route("*", "/{bucket}/{key:.+}", self._s3)
        app.router.add_route("*", "/{path:.*}", _unknown)
        return app

    async def _invoke(self, request: web.Request) -> web.StreamResponse:
        body = await self._body(request)
        sent = rules.to_container(request.headers, rules.PLAIN)
        async with self._post(request, "/invocations", sent, body, self.limits.invocation_seconds) as reply:
            return web.Response(
                body=await self._whole(reply), headers=rules.to_caller(reply.headers, sent, streamed=False)
            )

    async def _invoke_streamed(self, request: web.Request) -> web.StreamResponse:
        body = await self._body(request)
        sent = rules.to_container(request.headers, rules.STREAMED)
        async with self._post(request, "/invocations", sent, body, self.limits.stream_seconds) as reply:
            response = web.StreamResponse(headers=rules.to_caller(reply.headers, sent, streamed=True))
            with suppress(ConnectionError):  # the caller has left
                await response.prepare(request)
                async for data in self._frames(reply):
                    await response.write(data)
            return response

    async def _invoke_async(self, request: web.Request) -> web.StreamResponse:
        rules.check_endpoint(request.match_info["name"], self.endpoint)
        return await self.queue.accept(request)

    async def _chat(self, request: web.Request) -> web.StreamResponse:
        """Serve SageMaker's OpenAI route, which has no frames, and where an error keeps its status."""
        body = await self._body(request)
        sent = rules.to_container(request.headers, rules.PLAIN)
        try:
            async with self._post(request, "/v1/chat/completions", sent, body, self.limits.stream_seconds) as reply:
                response = web.StreamResponse(headers=rules.to_caller(reply.headers, sent, streamed=False))
                try:
                    await response.prepare(request)
                    async for part in self._parts(reply):
                        await response.write(part)
                except (TimeoutError, aiohttp.ClientError, ConnectionError):
                    if request.transport:  # a clean end would pass for a whole answer
                        request.transport.close()
                return response
        except ModelError as error:
            details = {"message": error.body["Message"], "type": "server_error", "code": "model_error"}
            return web.json_response({"error": details}, status=error.original_status or error.status)

    async def _s3(self, request: web.Request) -> web.StreamResponse:
        is_plain = not request.query.keys() - {"x-id"} and request.match_info["bucket"] != "endpoints"
        if request.method in ("GET", "HEAD") and is_plain:
            return self.objects.get(request)
        if request.method == "DELETE" and is_plain:
            return self.objects.delete(request)
        if request.method == "PUT":
            return await self.objects.put(request)
        if request.method == "POST" and {"uploads", "uploadId"} & set(request.query):
            return await self.objects.post(request)
        return await _unknown(request)

    @asynccontextmanager
    async def _post(
        self, request: web.Request, path: str, sent: dict[str, str], body: bytes, seconds: float
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """Pass a call on to the server, with the adapter's headers if its component is one."""
        component = request.match_info.get("component") or sent.get("X-Amzn-SageMaker-Inference-Component")
        adapter = self.adapters.find(request.match_info["name"], component)
        headers = sent | adapter.headers if adapter else sent
        async with AsyncExitStack() as owner:
            try:
                reply = await owner.enter_async_context(self.target.post(path, headers, body, seconds))
            except ModelError as error:
                if not (adapter and error.original_status == 404):
                    raise
                await self.adapters.restore()  # the server has been started again, and the watch has not seen it yet
                reply = await owner.enter_async_context(self.target.post(path, headers, body, seconds))
            yield reply

    async def _body(self, request: web.Request) -> bytes:
        rules.check_endpoint(request.match_info["name"], self.endpoint)
        limit = self.limits.payload_bytes
        body = await read_to(limit, request.content)
        if len(body) > limit:
            raise Invalid(f"The body must be at most {limit} bytes. Given: {request.content_length or 'more'}")
        return body

    async def _whole(self, reply: aiohttp.ClientResponse) -> bytes:
        limit = self.limits.payload_bytes
        body = await read_to(limit, reply.content)
        if len(body) > limit:
            raise ModelError(0, f"The reply is over the limit of {limit} bytes.")
        return body

    async def _parts(self, reply: aiohttp.ClientResponse) -> AsyncIterator[bytes]:
        """Yield all that arrived, and only then raise any error that ended it."""
        cutter = rules.Cutter(self.part_bytes)
        failure = None
        try:
            async for data, _ in reply.content.iter_chunks():  # so that no part has two of the container's writes
                for part in filter(None, cutter.feed(data)):
                    yield part
        except (TimeoutError, aiohttp.ClientError) as error:
            failure = error
        for part in cutter.rest():
            yield part
        if failure:
            raise failure

    async def _frames(self, reply: aiohttp.ClientResponse) -> AsyncIterator[bytes]:
        try:
            async for part in self._parts(reply):
                yield frames.part(part)
        except TimeoutError:
            message = f"The model did not finish its response within {self.limits.stream_seconds:g} s."
            yield frames.stream_error("ModelInvocationTimeExceeded", message)
        except aiohttp.ClientError:
            yield frames.stream_error("StreamBroken", f"The connection to {self.target.url} was reset or closed.")


async def _bucket(_: web.Request) -> web.StreamResponse:
    """Serve CreateBucket and HeadBucket."""
    return web.Response()


async def _unknown(request: web.Request) -> web.StreamResponse:
    raise ApiError(
        404,
        "UnknownOperationException",
        f"`mainstay local` has no {request.method} {request.rel_url.raw_path}. It takes POST on /endpoints/NAME/ plus"
        " invocations, invocations-response-stream, async-invocations or openai/v1/chat/completions.",
    )


@web.middleware
async def _handle_and_log(request: web.Request, handler: Handler) -> web.StreamResponse:
    began = time.monotonic()
    note = ""
    try:
        response = await handler(request)
    except ApiError as error:
        response = web.json_response(error.body, status=error.status, headers={"x-amzn-ErrorType": error.code})
        note = f" {error.code}"
    elapsed_ms = (time.monotonic() - began) * 1000
    print(f"{request.method} {request.rel_url.raw_path!a} {response.status}{note} {elapsed_ms:.0f} ms", file=sys.stderr)
    return response


async def _add_request_id(_: web.Request, response: web.StreamResponse) -> None:
    response.headers["x-amzn-RequestId"] = str(uuid.uuid4())
