"""Opens the files of an adapter that a caller has named, only if they are plain files under an allowed folder."""

import os
import stat
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import BinaryIO

from mainstay.engine.protocol.adapter import CONFIG_FILE, WEIGHT_FILES
from mainstay.handler.errors import Forbidden

MAX_CONFIG_BYTES = 1 << 20


@contextmanager
def open_files(src: str, folders: Sequence[str]) -> Iterator[dict[str, BinaryIO]]:
    """Yield peft's files in `src`, by name. Raises `Forbidden` outside the folders, and `OSError` for any other fault.

    Outside the folders the error is the same whatever is there, so that it tells nothing of the other files.
    """
    allowed = [Path(os.path.realpath(folder)) for folder in folders]
    weights = next((name for name in WEIGHT_FILES if os.path.lexists(Path(src, name))), WEIGHT_FILES[0])
    with ExitStack() as owner:
        files = {name: owner.enter_context(_open(Path(src, name), allowed)) for name in (CONFIG_FILE, weights)}
        if os.fstat(files[CONFIG_FILE].fileno()).st_size > MAX_CONFIG_BYTES:
            raise OSError(f"its {CONFIG_FILE} has over {MAX_CONFIG_BYTES} bytes")
        yield files


def _open(path: Path, allowed: list[Path]) -> BinaryIO:
    _require_inside(path, allowed)
    try:
        handle = os.open(path, os.O_PATH)  # this opens nothing, so it waits for no FIFO and wakes no device
    except (FileNotFoundError, NotADirectoryError):
        raise OSError(f"{str(path.parent)!r} has no {path.name}, which peft's save_pretrained writes") from None
    try:
        found = Path(f"/proc/self/fd/{handle}")  # the very file, even if a link has been changed since
        _require_inside(found, allowed)
        if not stat.S_ISREG(os.fstat(handle).st_mode):
            raise OSError(f"its {path.name} is not a plain file")
        return found.open("rb", buffering=0)
    except PermissionError:
        raise OSError(f"its {path.name} cannot be read by user {os.getuid()}") from None
    finally:
        os.close(handle)


def _require_inside(path: Path, allowed: list[Path]) -> None:
    resolved = Path(os.path.realpath(path))
    if not any(resolved.is_relative_to(folder) for folder in allowed):
        folders = ", ".join(map(str, allowed))
        raise Forbidden(f"`src` and its files must be under {folders} (MAINSTAY_ADAPTER_FOLDERS)", "src")
