"""The input of `mainstay batch`: a file of records, on this machine or in S3."""

import hashlib
import io
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path
from typing import IO

import msgspec

from mainstay.handler.protocol import batch_lines
from mainstay.infra.aws.session import Aws
from mainstay.infra.aws.uploads import split_uri
from mainstay.infra.errors import CommandError

DIGEST_CHARACTERS = 16


class Records:
    """A copy of a file's records, so that it may change meanwhile. How it was saved leaves no trace in the copy."""

    def __init__(self, name: str, lines: Iterable[bytes], copy: IO[bytes]) -> None:
        self.count = 0
        self.largest_bytes = 0
        self._copy = copy
        digest = hashlib.sha256()
        has_an_object = False
        for record in batch_lines.filled(lines):
            if not self.count and not record.strip(b"[{ "):
                raise CommandError(f"{name} has JSON over several lines, and must have one record a line: see `jq -c`")
            has_an_object = has_an_object or _is_object(record)
            line = record + b"\n"
            copy.write(line)
            digest.update(line)
            self.count += 1
            self.largest_bytes = max(self.largest_bytes, len(line))
        if not self.count:
            raise CommandError(f"{name} has no records")
        if not has_an_object:
            raise CommandError(f"{name} must be JSON Lines in UTF-8, not compressed, and no line is a JSON object")
        self.digest = digest.hexdigest()[:DIGEST_CHARACTERS]

    def after(self, skipped: int) -> Iterator[bytes]:
        """Yield each later record's line. Only one such iterator may be in use."""
        self._copy.seek(0)
        return islice(self._copy, skipped, None)


@contextmanager
def read(place: str, aws: Aws | None) -> Iterator[Records]:
    """Yield the records at a path or an s3:// address."""
    with tempfile.TemporaryFile() as copy:
        # Latin-1 keeps the bytes as they are, for the server to judge, and text mode knows all three line ends.
        with _opened(place, aws) as file, io.TextIOWrapper(file, "latin-1") as text:
            records = Records(place, (line.encode("latin-1") for line in text), copy)
        yield records


@contextmanager
def _opened(place: str, aws: Aws | None) -> Iterator[IO[bytes]]:
    if not (aws and place.startswith("s3://")):
        with Path(place).expanduser().open("rb") as file:
            yield file
        return
    bucket, key = split_uri(place)
    if not aws.find("s3", "head_object", Bucket=bucket, Key=key):
        raise CommandError(f"there is no object {place}")
    with tempfile.TemporaryFile() as download:
        aws.client("s3").download_fileobj(bucket, key, download)
        download.seek(0)
        yield download


def _is_object(record: bytes) -> bool:
    with suppress(ValueError, RecursionError):
        return isinstance(msgspec.json.decode(record), dict)
    return False
