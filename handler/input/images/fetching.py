"""Downloads a request's images from the hosts and buckets that are listed, within limits of time and bytes.

An S3 object is fetched by a presigned URL, so that one client and one set of limits serve both.
"""

import asyncio
import threading
from collections.abc import Callable, Sequence
from contextlib import closing
from http import HTTPStatus
from typing import Any

import aiohttp
import boto3
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError
from yarl import URL

from mainstay import VERSION
from mainstay.handler.errors import Dropped
from mainstay.handler.input.images import limits
from mainstay.handler.input.images.allowlist import S3, Allowlist
from mainstay.handler.input.images.source import ImageSource
from mainstay.handler.input.lanes import POLL_SECONDS

_CONNECTIONS = 8  # of one request
_REDIRECTS = (301, 302, 303, 307, 308)
_HEADERS = {
    "User-Agent": f"mainstay/{VERSION}",
    "Accept": "image/png, image/jpeg, image/webp, image/gif, */*;q=0.1",
    "Accept-Encoding": "identity",
}
_NOT_LISTED = "that MAINSTAY_IMAGE_SOURCES does not list"


class Fetcher:
    """Fetches images for all the threads of a worker."""

    def __init__(self, entries: Sequence[str]) -> None:
        self._allowlist = Allowlist(entries)
        self._signer = _S3Signer()

    def check(self, source: ImageSource) -> None:
        """Refuse an image that may not be fetched."""
        if source.url.startswith(S3):
            if not self._allowlist.has_object(source.url):
                raise source.refusal(f"is in a bucket or folder {_NOT_LISTED}")
            return
        try:
            is_listed = self._allowlist.has_url(URL(source.url))
        except ValueError:
            raise source.refusal("has a URL that is not valid") from None
        if not is_listed:
            raise source.refusal(f"is at a host, port or scheme {_NOT_LISTED}")

    def fetch(self, sources: Sequence[ImageSource], should_abort: Callable[[], bool]) -> list[bytes]:
        """Return the files of images that `check` has passed. If `should_abort` is true or raises, all stops."""
        # `asyncio.run` would wait for a name's lookup, which cannot be cancelled.
        with closing(asyncio.new_event_loop()) as loop:
            return loop.run_until_complete(self._fetch_all(sources, should_abort))

    async def _fetch_all(self, sources: Sequence[ImageSource], should_abort: Callable[[], bool]) -> list[bytes]:
        session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=_CONNECTIONS),
            cookie_jar=aiohttp.DummyCookieJar(),
            headers=_HEADERS,
            auto_decompress=False,
        )
        async with session:
            downloads = _Downloads(session, self._allowlist, self._signer)
            tasks = [asyncio.create_task(downloads.file(source)) for source in sources]
            files = asyncio.gather(*tasks)
            try:
                while not files.done():
                    if should_abort():
                        raise Dropped
                    await asyncio.wait([files], timeout=POLL_SECONDS)
                return files.result()
            finally:
                for task in tasks:
                    task.cancel()
                await asyncio.gather(files, *tasks, return_exceptions=True)


class _S3Signer:
    """Presigns reads with the server's own credentials."""

    def __init__(self) -> None:
        self.regions: dict[str, str] = {}  # of the buckets that are not in the server's own
        self._clients: dict[str | None, Any] = {}
        self._lock = threading.Lock()

    def sign(self, bucket: str, key: str) -> URL:
        region = self.regions.get(bucket)
        with self._lock:
            if region not in self._clients:
                config = Config(signature_version="s3v4")
                self._clients[region] = boto3.Session().client("s3", region_name=region, config=config)
        url = self._clients[region].generate_presigned_url("get_object", {"Bucket": bucket, "Key": key})
        return URL(url, encoded=True)


class _Downloads:
    """The downloads of one request, which share a limit of bytes."""

    def __init__(self, session: aiohttp.ClientSession, allowlist: Allowlist, signer: _S3Signer) -> None:
        self._session = session
        self._allowlist = allowlist
        self._signer = signer
        self._total_bytes = 0

    async def file(self, source: ImageSource) -> bytes:
        """Return an image's file. Of a library's error only the type is told, since its text may have the URL."""
        get = self._get_object if source.url.startswith(S3) else self._get_url
        try:
            async with asyncio.timeout(limits.MAX_FETCH_SECONDS), await get(source) as response:
                return await self._read(source, response)
        except TimeoutError:
            raise source.refusal(f"was not fetched within {limits.MAX_FETCH_SECONDS:g} s") from None
        except (aiohttp.ClientError, BotoCoreError, ClientError, OSError, ValueError) as error:
            raise source.refusal(f"could not be fetched: {type(error).__name__}") from None

    async def _get_url(self, source: ImageSource) -> aiohttp.ClientResponse:
        url = URL(source.url)
        for _ in range(limits.MAX_REDIRECTS + 1):
            response = await self._session.get(url, allow_redirects=False)
            if response.status not in _REDIRECTS or "Location" not in response.headers:
                return response
            response.close()
            url = url.join(URL(response.headers["Location"]))
            if not self._allowlist.has_url(url):
                raise source.refusal(f"redirects to a host, port or scheme {_NOT_LISTED}")
        raise source.refusal(f"redirects more than {limits.MAX_REDIRECTS} times")

    async def _get_object(self, source: ImageSource) -> aiohttp.ClientResponse:
        bucket, _, key = source.url.removeprefix(S3).partition("/")

        async def get() -> aiohttp.ClientResponse:
            url = await asyncio.to_thread(self._signer.sign, bucket, key)  # which may wait for credentials
            return await self._session.get(url, allow_redirects=False)

        response = await get()
        region = response.headers.get("x-amz-bucket-region")
        if response.status == HTTPStatus.OK or not region:
            return response
        response.close()
        self._signer.regions[bucket] = region
        return await get()

    async def _read(self, source: ImageSource, response: aiohttp.ClientResponse) -> bytes:
        if response.status != HTTPStatus.OK:
            raise source.refusal(f"could not be fetched: its host answered {response.status}")
        size_rule = f"can have up to {limits.MAX_FETCHED_IMAGE_BYTES} bytes"
        if (response.content_length or 0) > limits.MAX_FETCHED_IMAGE_BYTES:
            raise source.refusal(f"{size_rule}. Given: {response.content_length}")
        data = bytearray()
        async for chunk in response.content.iter_any():
            data += chunk
            self._total_bytes += len(chunk)
            if len(data) > limits.MAX_FETCHED_IMAGE_BYTES:
                raise source.refusal(size_rule)
            if self._total_bytes > limits.MAX_FETCHED_BYTES:
                raise source.refusal(f"takes the request past the {limits.MAX_FETCHED_BYTES} bytes that it may fetch")
        return bytes(data)
