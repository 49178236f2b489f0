"""The first moments of every child: `python -m mainstay.container.processes ROLE LAUNCH [ARGUMENT...]`."""

import gc
import importlib
import os
import sys
import tempfile
from pathlib import Path

import structlog
from msgspec import Struct

from mainstay.container import linux
from mainstay.container.config.settings import Settings
from mainstay.container.logs import json_logs
from mainstay.engine.protocol.errors import StartError
from mainstay.handler.protocol.run_dir import RunDir, read

# A child that exits with this has said why in one line, and would fail in the same way again.
REFUSED = 78


class Launch(Struct, frozen=True):
    """What every child is told. The numbers after `supervisor` are descriptors that it may have inherited."""

    path: Path  # of this record
    folder: RunDir
    settings: Settings
    workers: int
    supervisor: int
    log: int
    output: int  # the real standard output
    http_listener: int
    engine_listener: int


def _name_temporary_folder() -> None:
    """Some libraries ask for its name as they are imported, and Python gives none while every folder is full."""
    try:
        tempfile.gettempdir()
    except FileNotFoundError:
        tempfile.tempdir = "/tmp"


def main() -> None:
    role, path, *rest = sys.argv[1:]
    launch = read(Path(path), Launch)
    linux.die_with(launch.supervisor)
    json_logs.configure(launch.log, launch.settings.log_level)
    if role != "fetch":  # which makes the model's paths absolute
        os.chdir("/")  # a cleaner may remove the working directory, and torch and gunicorn cannot start without one
    _name_temporary_folder()
    try:
        gc.disable()  # imports make many objects and no garbage
        module = importlib.import_module(f"mainstay.container.processes.{role}")
        gc.freeze()
        gc.enable()
        module.run(launch.folder, launch, *rest)
    except StartError as error:
        structlog.get_logger(target=role).error(str(error))
        sys.exit(REFUSED)
