"""The servers to compare: how each is described, and how it is started, frozen between its turns and stopped."""

import http.client
import os
import shlex
import signal
import socket
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
from msgspec import Struct, toml

from bench.server import MAINSTAY, Client, wait_for

OURS = "mainstay"
START_SECONDS = 1800  # vLLM compiles the model at its first start


class Contender(Struct, forbid_unknown_fields=True):
    """How to start one of the servers that are compared."""

    command: str
    env: dict[str, str] = {}
    workloads: list[str] | None = None  # where these flags suit only some

    def arguments(self, **values: object) -> list[str]:
        """Return the command's words with `values` filled in.

        That comes after the split, so that a path may hold spaces. Other braces, as in JSON, stay.
        """
        words = shlex.split(self.command)
        for name, value in values.items():
            words = [word.replace(f"{{{name}}}", str(value)) for word in words]
        return words


def is_ours(name: str) -> bool:
    return name.startswith(OURS)


def contenders(config: Path | None, peers: list[str]) -> dict[str, Contender]:
    by_name = {
        OURS: Contender(f"{shlex.join(MAINSTAY)} serve --model-id {{model}} --hostname 127.0.0.1 --port {{port}}")
    }
    if config:
        by_name |= toml.decode(config.read_bytes(), type=dict[str, Contender])
    for peer in peers:
        name, _, command = peer.partition("=")
        by_name[name] = Contender(command)
    for name, contender in by_name.items():
        if not any("{port}" in word for word in contender.arguments()):
            raise ValueError(f"{name!r} needs a command with {{port}} in it")
    return by_name


@dataclass
class Started:
    """A server that is running, or stopped between its turns."""

    process: "subprocess.Popen[bytes]"
    client: Client

    @contextmanager
    def turn(self) -> Iterator[Client]:
        """Wake the server for a measurement. It is frozen afterwards, because an idle server may still poll or spin."""
        _thaw(_family(self.process))
        try:
            yield self.client
        finally:
            _send(_family(self.process), signal.SIGSTOP)


@contextmanager
def running(contender: Contender, log: Path, folder: Path, model_name: str) -> Iterator[Started]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        client = Client(free.getsockname()[1])
    arguments = contender.arguments(port=client.port, model=folder, name=model_name)
    with log.open("wb") as output:
        process = subprocess.Popen(
            arguments, stdout=output, stderr=output, env=os.environ | contender.env, start_new_session=True
        )

    def ready() -> bool:
        if process.poll() is not None:
            raise RuntimeError(f"it ended with status {process.returncode}; see {log}")
        with suppress(OSError, http.client.HTTPException):
            return client.call("/health").status == 200
        return False

    try:
        wait_for(ready, START_SECONDS)
        yield Started(process, client)
    finally:
        _stop(process)


def _stop(process: "subprocess.Popen[bytes]") -> None:
    """End the server and all its children. A worker that is left spinning would slow the next server."""
    family = _family(process)
    _thaw(family)
    process.terminate()
    with suppress(subprocess.TimeoutExpired):
        process.wait(35)
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    _send(family, signal.SIGKILL)
    process.wait()


def _family(process: "subprocess.Popen[bytes]") -> list[psutil.Process]:
    if process.poll() is not None:
        return []
    parent = psutil.Process(process.pid)
    return [parent, *parent.children(recursive=True)]


def _thaw(family: list[psutil.Process]) -> None:
    """Continue the processes, children first, so that a parent which watches them for silence finds them awake."""
    for member in reversed(family):
        _send([member], signal.SIGCONT)
        time.sleep(0.1)


def _send(family: list[psutil.Process], number: signal.Signals) -> None:
    for member in family:
        with suppress(psutil.NoSuchProcess):
            member.send_signal(number)
