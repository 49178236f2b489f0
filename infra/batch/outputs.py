"""The output of `mainstay batch`: a file that grows by whole lines, or an object that appears when it is whole.

Line N answers record N, so the output itself says how far a run came. A mark says whose answers they are.
"""

import os
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import filelock
import msgspec
from msgspec import Struct, structs

from mainstay.handler.protocol import batch_lines
from mainstay.infra.aws.session import Aws
from mainstay.infra.aws.uploads import split_uri
from mainstay.infra.errors import CommandError

_BEGINNING_BYTES = 256
_METADATA_KEY = "mainstay-batch"
_ADVICE = "delete it, or name another OUTPUT"


@dataclass
class Tally:
    """What an output holds."""

    lines: int = 0
    errors: int = 0
    first_error: int | None = None  # its line's number

    def add(self, line: bytes) -> None:
        """Count one line, or raise `ValueError` if it is not JSON."""
        is_error = batch_lines.is_error(msgspec.json.decode(line))
        self.lines += 1
        if is_error:
            self.errors += 1
            self.first_error = self.first_error or self.lines


class Mark(Struct, frozen=True):
    """Whose answers an output holds: the digests of the records and of the model, if that is known."""

    records: str
    model: str | None
    beginning: bytes = b""  # of a file, by which another in its place is told from it
    tally: Tally | None = None  # of an object, so that it need not be read

    def require_same_run(self, found: "Mark | None", name: str) -> None:
        if not found:
            raise CommandError(f"{name} exists, and `mainstay batch` did not write it: {_ADVICE}")
        if found.records != self.records:
            raise CommandError(f"{name} holds the answers to another input: {_ADVICE}")
        if found.model and self.model and found.model != self.model:
            raise CommandError(f"{name} holds the answers of another model, or of other variables: {_ADVICE}")


class Output(Protocol):
    """Where the answers go."""

    tally: Tally

    def extend(self, lines: Iterable[bytes]) -> None:
        """Add the lines of all the records that have none yet."""


class File:
    """An output on this machine. Its mark is a hidden file beside it."""

    def __init__(self, path: Path, mark: Mark) -> None:
        self.tally = Tally()
        self._path = path
        self._mark = mark
        self._mark_path = _beside(path, "")
        self._whole_bytes = 0  # what follows them is a torn line
        if path.exists() and path.stat().st_size:
            self._read()

    def extend(self, lines: Iterable[bytes]) -> None:
        with self._path.open("ab") as file:
            file.truncate(self._whole_bytes)
            for line in lines:
                if not self.tally.lines:
                    self._write_mark(line)
                self.tally.add(line)
                file.write(line)
                file.flush()
            os.fsync(file.fileno())  # a job's own copy is deleted next

    def _read(self) -> None:
        found = _decoded(self._mark_path.read_bytes()) if self._mark_path.exists() else None
        with self._path.open("rb") as file:
            is_marked_file = found and found.beginning.startswith(file.readline(_BEGINNING_BYTES))
            self._mark.require_same_run(found if is_marked_file else None, str(self._path))
            file.seek(0)
            for line in file:
                if not line.endswith(b"\n"):
                    break
                try:
                    self.tally.add(line)
                except ValueError:
                    raise CommandError(
                        f"line {self.tally.lines + 1} of {self._path} is not JSON: delete it and all after it"
                    ) from None
                self._whole_bytes += len(line)

    def _write_mark(self, first_line: bytes) -> None:
        """Write the mark while the output is still empty. So a torn mark is never read."""
        with self._mark_path.open("wb") as file:
            file.write(msgspec.json.encode(structs.replace(self._mark, beginning=first_line[:_BEGINNING_BYTES])))
            file.flush()
            os.fsync(file.fileno())


class S3Object:
    """An output in S3. Its mark is in its metadata."""

    def __init__(self, aws: Aws, uri: str, mark: Mark) -> None:
        self._aws = aws
        self._uri = uri
        self._mark = mark
        self._bucket, self._key = split_uri(uri)
        if not aws.find("s3", "list_objects_v2", Bucket=self._bucket, Prefix=self._key, MaxKeys=1):
            raise CommandError(f"there is no bucket {self._bucket} for the output")
        self.tally = self._read()

    def extend(self, lines: Iterable[bytes]) -> None:
        with tempfile.TemporaryFile() as file:
            for line in lines:
                self.tally.add(line)
                file.write(line)
            file.seek(0)
            self._read()  # somebody may have put an object there during the job
            mark = msgspec.json.encode(structs.replace(self._mark, tally=self.tally)).decode()
            extra = {"ContentType": batch_lines.CONTENT_TYPE, "Metadata": {_METADATA_KEY: mark}}
            self._aws.client("s3").upload_fileobj(file, self._bucket, self._key, extra)

    def _read(self) -> Tally:
        if not (head := self._aws.find("s3", "head_object", Bucket=self._bucket, Key=self._key)):
            return Tally()
        metadata = {key.lower(): value for key, value in head["Metadata"].items()}
        found = _decoded(metadata.get(_METADATA_KEY, "").encode())
        self._mark.require_same_run(found, self._uri)
        return (found and found.tally) or Tally()


@contextmanager
def opened(place: str, mark: Mark, aws: Aws | None) -> Iterator[Output]:
    """Yield the output at a path or an s3:// address, or raise if it is not this run's. Nothing is changed yet."""
    if aws and place.startswith("s3://"):
        yield S3Object(aws, place, mark)
        return
    path = Path(place)
    if not path.parent.is_dir():
        raise CommandError(f"there is no folder {path.parent} for the output")
    if path.exists() and not path.is_file():
        raise CommandError(f"OUTPUT must be a plain file, and {path} is not")
    lock_path = _beside(path, ".lock")
    try:
        lock = filelock.FileLock(lock_path).acquire(timeout=0)
    except filelock.Timeout:
        raise CommandError(f"another `mainstay batch` is writing {path}") from None
    with lock:
        try:
            yield File(path, mark)
        finally:
            with suppress(OSError):
                lock_path.unlink()


def _beside(path: Path, suffix: str) -> Path:
    return path.with_name(f".{path.name}.mainstay{suffix}")


def _decoded(mark: bytes) -> Mark | None:
    try:
        return msgspec.json.decode(mark, type=Mark)
    except ValueError:
        return None
