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
from typing import NamedTuple

from mainstay.engine.protocol.config import FileIdentity, Stamp
from mainstay.engine.protocol.errors import StartError

_CHUNK_BYTES = 64 << 20
_READ_BYTES = 1 << 20
_READING_THREADS = 8
_OPEN_FILES = Path("/proc/self/fd" if sys.platform == "linux" else "/dev/fd")  # a sandbox may have no /dev/fd


def record(file: str) -> FileIdentity:
    """Return a file's stamp and checksums, by which later loads recognize it."""
    try:
        stamp = _stamp(file)
        return FileIdentity(stamp, list(_checksums(file, stamp.size)))
    except OSError as error:
        raise StartError(f"{file} cannot be read: {error}") from error


def hold(files: Iterable[str]) -> list[int]:
    """Open the files for good, in this process and in all that it starts from now on. Return the descriptors."""
    descriptors = []
    max_files = resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 4  # the rest are for connections
    for file in list(files)[:max_files]:
        with suppress(OSError):  # the first load will say what is wrong with it
            descriptors.append(os.open(file, os.O_RDONLY))
            os.set_inheritable(descriptors[-1], True)
    return descriptors


class _Original(NamedTuple):
    path: str
    stamp: Stamp


class Originals:
    """Finds a path to the recorded bytes of each weight file. `beat` is called all through a long comparison."""

    def __init__(self, identities: Mapping[str, FileIdentity], beat: Callable[[], object]) -> None:
        self._identities = identities
        self._beat = beat
        self._originals = {file: self._find(file) for file in identities}

    def path(self, file: str) -> str:
        """Return where to read a file."""
        return self._originals[file].path if file in self._originals else file

    def check_undisturbed(self) -> None:
        """Raise if a file was written during the load, which may then have read a mixture. Call it after the load."""
        for file, (path, before) in self._originals.items():
            with suppress(OSError):
                after = _stamp(path)
                # A new owner, mode or link moves only the ctime, but so does a copy that keeps its times.
                only_ctime_moved = after._replace(changed_ns=before.changed_ns) == before
                if after == before or (only_ctime_moved and self._has_same_bytes(path, after, file)):
                    continue
            raise StartError(f"the model's files changed while they were being loaded: {file}")

    def _find(self, file: str) -> _Original:
        recorded = self._identities[file].stamp
        for path in [file, *_held_paths(recorded)]:
            with suppress(OSError):
                stamp = _stamp(path)
                if stamp == recorded or self._has_same_bytes(path, stamp, file):
                    return _Original(path, stamp)
        raise StartError(
            f"the model's files have changed since the server started: {file} is gone or holds other weights."
            " Put it back, or restart the server to serve what is there now"
        )

    def _has_same_bytes(self, path: str, stamp: Stamp, file: str) -> bool:
        identity = self._identities[file]
        if stamp.size != identity.stamp.size:
            return False
        with closing(_checksums(path, stamp.size)) as checksums:
            for checksum, recorded in zip(checksums, identity.checksums, strict=True):
                self._beat()
                if checksum != recorded:
                    return False
        return True


def _stamp(path: str) -> Stamp:
    with Path(path).open("rb") as file:  # a network file system refreshes its attributes at an open
        stat = os.fstat(file.fileno())
    return Stamp(stat.st_dev, stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)


def _held_paths(stamp: Stamp) -> Iterator[str]:
    """Yield a path for each of this process's descriptors that is open on the stamp's file."""
    for path in _OPEN_FILES.iterdir():
        with suppress(OSError):  # the listing's own descriptor has closed
            stat = os.fstat(int(path.name))
            if (stat.st_dev, stat.st_ino) == (stamp.device, stamp.inode):
                yield str(path)


def _checksums(path: str, size: int) -> Generator[int, None, None]:
    """Yield the CRC-32 of each chunk. It guards against accidents, and keeps up with a disk."""

    def chunk_checksum(start: int) -> int:
        checksum = 0
        for offset in range(start, min(start + _CHUNK_BYTES, size), _READ_BYTES):
            checksum = zlib.crc32(os.pread(file.fileno(), _READ_BYTES, offset), checksum)
        return checksum

    with Path(path).open("rb") as file, ThreadPoolExecutor(_READING_THREADS) as threads:
        yield from threads.map(chunk_checksum, range(0, size, _CHUNK_BYTES))
