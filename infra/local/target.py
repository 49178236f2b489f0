"""The call to the server that stands for the container, within SageMaker's limits."""

import math
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager

import aiohttp

from mainstay.infra.local.errors import MESSAGE_CHARACTERS, ModelError

PING_SECONDS = 2.0


async def read_to(limit: int, body: aiohttp.StreamReader) -> bytes:
    """Return all of the body, or more than `limit` bytes of it."""
    data = bytearray()
    while len(data) <= limit and (more := await body.readany()):
        data += more
    return bytes(data)


class Target:
    """An HTTP client of the server that stands for the container."""

    def __init__(self, url: str) -> None:
        self.url = url
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, force_close=True),
            cookie_jar=aiohttp.DummyCookieJar(),
            skip_auto_headers=("Accept", "Accept-Encoding", "Content-Type"),
            auto_decompress=False,
        )

    async def close(self) -> None:
        await self._session.close()

    async def is_ready(self) -> bool:
        try:
            async with self._session.get(
                f"{self.url}/ping", timeout=aiohttp.ClientTimeout(PING_SECONDS), allow_redirects=False
            ) as reply:
                return reply.status == 200
        except (TimeoutError, aiohttp.ClientError):
            return False

    @asynccontextmanager
    async def post(
        self, path: str, headers: Mapping[str, str], body: bytes, seconds: float, method: str = "POST"
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """Yield a successful reply, whose body can be read until `seconds` have passed. All else is a `ModelError`."""
        timeout = aiohttp.ClientTimeout(seconds, ceil_threshold=math.inf)
        try:
            async with self._session.request(
                method, self.url + path, headers=headers, data=body, timeout=timeout, allow_redirects=False
            ) as reply:
                if reply.status >= 300:
                    text = await read_to(4 * MESSAGE_CHARACTERS, reply.content)
                    raise ModelError(reply.status, text.decode(errors="replace"))
                yield reply
        except TimeoutError:
            message = f"Your invocation timed out after {seconds:g} s while waiting for a response from {self.url}."
            raise ModelError(0, message) from None
        except aiohttp.ClientError as error:
            raise ModelError(0, f"Could not get a response from {self.url}: {error}") from None
