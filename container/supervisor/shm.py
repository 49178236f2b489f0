"""Removes the files that a killed engine's NCCL has left in /dev/shm, where they would starve its replacement."""

import fcntl
import os
import signal
from contextlib import suppress
from pathlib import Path

FOLDER = Path("/dev/shm")


def nccl_files() -> set[Path]:
    return set(FOLDER.glob("nccl-??????"))


def remove_orphans(foreign: set[Path]) -> None:
    """Remove NCCL's files that are not among the `foreign` ones, and that no process has open.

    Their names do not say whose they are, and with `--ipc host` another container's lie beside ours. But NCCL keeps
    each of its files open, and the kernel grants a write lease only on a file that nobody else has open.
    """
    for path in nccl_files() - foreign:
        with suppress(OSError), os.fdopen(os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW), "rb") as file:
            if os.fstat(file.fileno()).st_uid == os.geteuid():
                fcntl.fcntl(file, fcntl.F_SETSIG, signal.SIGURG)  # or whoever opened it now would end us with SIGIO
                fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_WRLCK)
                path.unlink()
