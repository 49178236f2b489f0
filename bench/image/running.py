"""A running container. It has no network, so it is called from inside, with the image's own curl."""

import json
import subprocess
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from bench.server import Json, wait_for

ROOT = Path(__file__).parents[2]


def output(*command: str | Path) -> str:
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout.strip()


@dataclass(frozen=True)
class Call:
    """What `docker run` is told. Besides, the root is read-only, /tmp is empty and /dev/shm has 64 MB."""

    arguments: Sequence[str]
    env: Mapping[str, str] = field(default_factory=dict)
    mounts: Mapping[str, Path] = field(default_factory=dict)  # read-only
    user: int = 0
    memory_bytes: int | None = None


class Container(ABC):
    """A running container and its log."""

    port: int

    def __init__(self, command: Sequence[str], env: Mapping[str, str] | None = None) -> None:
        self.lines: list[str] = []
        self.began = time.monotonic()
        self.process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, env=env, text=True)
        self._reader = threading.Thread(target=self.lines.extend, args=[self.process.stdout], daemon=True)
        self._reader.start()

    @abstractmethod
    def inside(self) -> list[str]:
        """Return what goes before a command to run it in the container."""

    @abstractmethod
    def send(self, signal: str) -> None:
        """Signal its PID 1 from outside."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self.process.poll() is None:
            self.send("KILL")
        self.wait()

    def ready(self) -> Json:
        wait_for(lambda: self.logged("Connected") or self.process.poll() is not None, seconds=600)
        if not (lines := self.logged("Connected")):
            raise RuntimeError(f"the container ended with {self.wait()}: {self.lines[-10:]}")
        self.port = lines[0]["port"]
        return lines[0]

    def wait(self) -> int:
        code = self.process.wait(60)
        self._reader.join(60)
        return code

    def logged(self, message: str) -> list[Json]:
        return [line for line in map(json.loads, filter(_is_json, self.lines[:])) if line["message"] == message]

    def shell(self, script: str) -> str:
        return output(*self.inside(), "/bin/sh", "-c", script)

    def call(self, path: str, body: object = None) -> Any:
        return json.loads(output(*self._curl(path, body)) or "null")

    def stream(self, path: str, body: object) -> Iterator[Json]:
        with subprocess.Popen(self._curl(path, body), stdout=subprocess.PIPE) as curl:
            yield from (json.loads(line[5:]) for line in curl.stdout or () if line.startswith(b"data: {"))

    def settled(self) -> Json:
        def look() -> Json | None:
            status: Json = self.call("/status")
            return status if status["state"] == "ready" and status["standby_ready"] else None

        return wait_for(look, seconds=300)

    def signal_engine(self, signal: str) -> None:
        self.shell(f"kill -{signal} {self.call('/status')['engine_pids'][0]}")

    def memory_bytes(self) -> int:
        """Return the memory of all its processes, with each shared page counted once."""
        sizes = self.shell("cat /proc/[0-9]*/smaps_rollup 2>/dev/null; true").splitlines()
        return 1024 * sum(int(line.split()[1]) for line in sizes if line.startswith("Pss:"))

    def _curl(self, path: str, body: object) -> list[str]:
        options = ["--silent", "--show-error", "--fail", "--no-buffer", "--max-time", "600", "--noproxy", "*"]
        data = [] if body is None else ["--json", json.dumps(body)]
        return [*self.inside(), "/usr/bin/curl", *options, *data, f"http://127.0.0.1:{self.port}{path}"]


def _is_json(line: str) -> bool:
    """Return whether the line is the server's. Docker's client prints lines of its own."""
    with suppress(ValueError):
        return isinstance(json.loads(line), dict)
    return False


class Image(ABC):
    """A container image that can be built, inspected and run."""

    @abstractmethod
    def build(self) -> None: ...

    @abstractmethod
    def config(self) -> Json:
        """Return its `Entrypoint`, `Env`, `Labels` and so on."""

    @abstractmethod
    def size_bytes(self) -> int:
        """Return its unpacked size."""

    @abstractmethod
    def run(self, call: Call) -> Container: ...
