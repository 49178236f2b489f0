"""Keeps every engine on the weights of the first start, whatever happens to their files afterwards.

The start records each file's checksums. A later reader takes the file at its path if that is unchanged, or else the
original that the supervisor still holds open, which outlives a rename or a deletion. If neither has the same bytes, it
refuses.
"""

import os
import resource
import sys
import zlib
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from pathlib import Path

from mainstay.engine.protocol.config import FileIdentity, Stamp
from mainstay.engine.protocol.errors import StartError

_CHUNK_BYTES = 64 << 20
_READ_BYTES = 1 << 20
_READING_THREADS = 8
_OPEN_FILES = Path("/proc/self/fd" if sys.platform == "linux" else "/dev/fd")  # a sandbox may have no /dev/fd


def record(file: str) -> FileIdentity:
    """Read a file once, to know it again."""
    try:
        stamp = _stamp(file)
        return FileIdentity(stamp, list(_checksums(file, stamp.size)))
    except OSError as error:
        raise StartError(f"{file} cannot be read: {error}") from error


def hold(files: Iterable[str]) -> list[int]:
    """Open the files for good, in this process and in all that it starts from now on. Return the descriptors."""
    descriptors = []
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 4  # the rest are for connections
    for file in list(files)[:most]:
        with suppress(OSError):  # the first load will say what is wrong with it
            descriptors.append(os.open(file, os.O_RDONLY))
            os.set_inheritable(descriptors[-1], True)
    return descriptors


class Originals:
    """Where the bytes that were recorded can be read now. `beat` is called all through a long comparison."""

    def __init__(self, identities: Mapping[str, FileIdentity], beat: Callable[[], object]) -> None:
        self._identities = identities
        self._beat = beat
        self._found = {file: self._find(file) for file in identities}

    def path(self, file: str) -> str:
        return self._found[file][0] if file in self._found else file

    def check_undisturbed(self) -> None:
        """Call this after the last read: a file that was written meanwhile may have given a mixture."""
        for file, (path, before) in self._found.items():
            with suppress(OSError):
                after = _stamp(path)
                # A new owner, mode or link moves only the time of change, but so does a copy that keeps its times.
                unwritten = after._replace(changed_ns=before.changed_ns) == before
                if after == before or (unwritten and self._has_same_bytes(path, after, file)):
                    continue
            raise StartError(f"the model's files changed while they were being loaded: {file}")

    def _find(self, file: str) -> tuple[str, Stamp]:
        recorded = self._identities[file].stamp
        for path in [file, *_held(recorded)]:
            with suppress(OSError):
                stamp = _stamp(path)
                if stamp == recorded or self._has_same_bytes(path, stamp, file):
                    return path, stamp
        raise StartError(
            f"the model's files have changed since the server started: {file} is gone or holds other weights."
            " Put it back, or restart the server to serve what is there now"
        )

    def _has_same_bytes(self, path: str, stamp: Stamp, file: str) -> bool:
        identity = self._identities[file]
        if stamp.size != identity.stamp.size:
            return False
        with closing(_checksums(path, stamp.size)) as checksums:
            for found, recorded in zip(checksums, identity.checksums, strict=True):
                self._beat()
                if found != recorded:
                    return False
        return True


def _stamp(path: str) -> Stamp:
    with Path(path).open("rb") as file:  # a network file system refreshes its attributes at an open
        found = os.fstat(file.fileno())
    return Stamp(found.st_dev, found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns)


def _held(stamp: Stamp) -> Iterator[str]:
    """Yield a path for each of this process's descriptors that is open on the stamp's file."""
    for path in _OPEN_FILES.iterdir():
        with suppress(OSError):  # the listing's own descriptor has closed
            found = os.fstat(int(path.name))
            if (found.st_dev, found.st_ino) == (stamp.device, stamp.inode):
                yield str(path)


def _checksums(path: str, size: int) -> Generator[int, None, None]:
    """Yield the CRC-32 of each chunk. It guards against accidents, and keeps up with a disk."""

    def of_chunk(start: int) -> int:
        checksum = 0
        for offset in range(start, min(start + _CHUNK_BYTES, size), _READ_BYTES):
            checksum = zlib.crc32(os.pread(file.fileno(), _READ_BYTES, offset), checksum)
        return checksum

    with Path(path).open("rb") as file, ThreadPoolExecutor(_READING_THREADS) as threads:
        yield from threads.map(of_chunk, range(0, size, _CHUNK_BYTES))
