"""Just enough of S3 for adapters' archives and asynchronous calls. Every bucket exists, and nothing is kept."""

import hashlib
import shutil
import uuid
from pathlib import Path

from aiohttp import web

from mainstay.infra.local.errors import Invalid


class Objects:
    """The uploaded objects, in a folder. A file's name is a hash, so no key can lead outside it."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def path(self, uri: str) -> Path:
        """Return where the object at an s3:// address is, if it has been uploaded."""
        return self._folder / hashlib.sha256(uri.encode(errors="replace")).hexdigest()

    def write(self, uri: str, content: bytes) -> None:
        """Store an object. As in S3, it appears only once it is whole."""
        arriving = self._folder / uuid.uuid4().hex
        arriving.write_bytes(content)
        arriving.replace(self.path(uri))

    def get(self, request: web.Request) -> web.StreamResponse:
        """Serve GetObject and HeadObject."""
        if (path := self.path(_uri(request))).exists():
            return web.FileResponse(path)
        return _xml("Error", "<Code>NoSuchKey</Code><Message>The specified key does not exist.</Message>", status=404)

    def delete(self, request: web.Request) -> web.Response:
        self.path(_uri(request)).unlink(missing_ok=True)
        return web.Response(status=204)

    async def put(self, request: web.Request) -> web.Response:
        """Serve PutObject and UploadPart."""
        arriving = self._folder / uuid.uuid4().hex
        with arriving.open("wb") as file:
            async for data in request.content.iter_any():
                file.write(data)
        if "uploadId" in request.query:
            arriving.replace(self._part(request, request.query.get("partNumber", "")))
        else:
            arriving.replace(self.path(_uri(request)))
        return web.Response(headers={"ETag": f'"{arriving.name}"'})

    async def post(self, request: web.Request) -> web.Response:
        """Serve CreateMultipartUpload and CompleteMultipartUpload."""
        if "uploads" in request.query:
            return _xml("InitiateMultipartUploadResult", f"<UploadId>{uuid.uuid4().hex}</UploadId>")
        count = (await request.read()).count(b"<PartNumber>")
        parts = [self._part(request, str(number)) for number in range(1, count + 1)]
        if not all(part.exists() for part in parts):
            raise Invalid(f"The upload must have the parts 1 to {count}.")
        with self.path(_uri(request)).open("wb") as whole:
            for part in parts:
                with part.open("rb") as file:
                    shutil.copyfileobj(file, whole)
                part.unlink()
        return _xml("CompleteMultipartUploadResult", "")

    def _part(self, request: web.Request, number: str) -> Path:
        return self.path(f"{request.query['uploadId']} {number}")


def _uri(request: web.Request) -> str:
    return f"s3://{request.match_info['bucket']}/{request.match_info['key']}"


def _xml(tag: str, content: str, status: int = 200) -> web.Response:
    return web.Response(status=status, text=f"<{tag}>{content}</{tag}>", content_type="application/xml")
