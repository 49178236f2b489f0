"""Unpacks a model's tar archive, such as the model.tar.gz of a SageMaker training job."""

import fcntl
import shutil
import tarfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from hashlib import blake2b
from pathlib import Path, PurePosixPath
from typing import Any

from mainstay.engine.checkpoint import model_files
from mainstay.engine.checkpoint.progress import Meter
from mainstay.engine.protocol.errors import StartError

UNPACKED = [*model_files.SMALL, *model_files.WEIGHTS, model_files.GGUF]


def extract(stream: Any, folder: Path, also: Sequence[str] = ()) -> None:
    """Unpack a tar archive as it is read: only plain files that serving needs, and only inside `folder`.

    `also` has the paths of further files to keep.
    """
    with tarfile.open(fileobj=stream, mode="r|*", bufsize=1 << 16) as members:
        for member in members:
            path = PurePosixPath(member.name.lstrip("/"))
            needed = model_files.matches(model_files.own_name(path), UNPACKED) or str(path) in also
            if needed and member.isfile() and ".." not in path.parts and (content := members.extractfile(member)):
                (folder / path).parent.mkdir(parents=True, exist_ok=True)
                with (folder / path).open("wb") as file:
                    shutil.copyfileobj(content, file)
    for pickled in [file for pattern in model_files.PICKLES for file in folder.rglob(pattern)]:
        if model_files.loose_weights(file.name for file in pickled.parent.iterdir()):  # the same weights again
            pickled.unlink()


def unpack(archive: Path, cache: Path) -> Path:
    """Return a folder in the cache that holds a local archive's files. A later start finds it there."""
    with archive.open("rb") as file:
        stat = archive.stat()
        version = (str(archive.resolve()), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns, UNPACKED)
        folder = cache / f"archive--{version_hash(version)}" / "files"
        if folder.is_dir():
            return folder
        with as_start_errors(f"the model {str(archive)!r}"), scratch_beside(folder) as scratch:
            if not folder.is_dir():  # another server may have held the lock
                with Meter.wrapattr(file, "read", total=stat.st_size, unit="B") as stream:
                    extract(stream, scratch)
                scratch.rename(folder)
    return folder


def version_hash(version: object) -> str:
    """Return a name for a copy in the cache, from all that decides its contents."""
    return blake2b(repr(version).encode(), digest_size=12).hexdigest()


@contextmanager
def scratch_beside(folder: Path) -> Iterator[Path]:
    """Yield a folder that is locked against other servers on this cache, and emptied of any killed download."""
    scratch = folder.with_name("partial")
    scratch.parent.mkdir(parents=True, exist_ok=True)
    with scratch.with_name("lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        shutil.rmtree(scratch, ignore_errors=True)
        scratch.mkdir()
        try:
            yield scratch
        finally:
            shutil.rmtree(scratch, ignore_errors=True)


@contextmanager
def as_start_errors(model: str) -> Iterator[None]:
    """Turn a failure of the archive or the disk into one line that names its remedy."""
    try:
        yield
    except tarfile.TarError as error:
        raise StartError(f"{model} is not a whole tar archive: {' '.join(str(error).split())}") from error
    except OSError as error:
        advice = "set HUGGINGFACE_HUB_CACHE to a folder that is writable and has room"
        raise StartError(f"{model} could not be saved: {error}; {advice}") from error
