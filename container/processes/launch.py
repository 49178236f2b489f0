"""The entry point of every child: `python -m mainstay.container.processes ROLE LAUNCH [ARGUMENT...]`."""

import gc
import importlib
import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import structlog
from msgspec import Struct

from mainstay.container import linux
from mainstay.container.config.settings import Settings
from mainstay.container.logs import json_logs
from mainstay.engine.protocol.errors import StartError
from mainstay.handler.protocol.shared_files import SharedFiles, read

# A child that exits with this has said why in one line, and would fail in the same way again.
EXIT_REFUSED = 78


class Launch(Struct, frozen=True):
    """What the supervisor tells every child."""

    path: Path  # of this record
    shared_files: SharedFiles
    last_freeze: Path  # where the arbiter writes the monotonic time at which the supervisor last froze
    settings: Settings
    workers: int  # how many HTTP workers there are
    supervisor_pid: int  # its pid
    # Descriptors, of which a child inherits those that it needs.
    log_pipe: int
    stdout: int  # the real one: descriptor 1 is a pipe to the relay
    http_listener: int
    engine_listener: int


def _ensure_tempdir() -> None:
    """Name a temporary folder. Some libraries ask for it on import, and Python finds none while all are full."""
    try:
        tempfile.gettempdir()
    except FileNotFoundError:
        tempfile.tempdir = "/tmp"


@contextmanager
def importing() -> Iterator[None]:
    """Pause the garbage collector. Imports make many objects and no garbage."""
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


def main() -> None:
    """Set up the process, and call `run` in the module of this package that is named after its role."""
    role, path, *arguments = sys.argv[1:]
    launch = read(Path(path), Launch)
    linux.die_with(launch.supervisor_pid)
    json_logs.configure(launch.log_pipe, launch.settings.log_level)
    if role != "fetch":  # fetch needs the working directory, to resolve a relative model path
        os.chdir("/")  # a cleaner may remove the working directory, and torch and gunicorn cannot start without one
    _ensure_tempdir()
    try:
        with importing():
            module = importlib.import_module(f"mainstay.container.processes.{role}")
            gc.freeze()
        module.run(launch.shared_files, launch, *arguments)
        gc.freeze()  # or the exit, which the supervisor waits for, would collect all that has been imported since
    except StartError as error:
        structlog.get_logger(target=role).error(str(error))
        sys.exit(EXIT_REFUSED)
