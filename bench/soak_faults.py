"""The soak's faults: of every process, of the whole machine, and of the temporary folder."""

import os
import random
import shutil
import signal
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path

import psutil

from bench.server import Server, wait_for

PAUSE_SECONDS = 8.0


def on_small_disk(folder: Path) -> list[str]:
    """Return what runs a command with a megabyte of its own at `folder`, or nothing if this user may not mount one."""
    prefix = ["unshare", "--user", "--map-root-user", "--mount", "sh", "-c"]
    prefix += ['mount -t tmpfs -o size=1m tmp "$0" && exec "$@"', str(folder)]
    with suppress(OSError):
        if subprocess.run([*prefix, "true"], capture_output=True).returncode == 0:
            return prefix
    return []


def fill(folder: Path) -> None:
    """Use up a disk from `on_small_disk`."""
    with suppress(OSError), (folder / "ballast").open("wb", buffering=0) as file:
        for _ in range(1024):
            file.write(bytes(4096))


def clean(folder: Path) -> None:
    for path in folder.iterdir():
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink()


class Faults:
    """Inflicts every kind of fault in turn, in a random order, and notes the incidents that must follow."""

    def __init__(self, server: Server, temporary: Path, can_fill: bool, seed: int) -> None:
        self.inflicted: list[str] = []
        self.victims: list[tuple[str, int]] = []  # the process and pid of each incident that is due
        self.worker_fault_times: list[float] = []
        self._server = server
        self._temporary = Path(f"/proc/{server.process.pid}/root{temporary}") if can_fill else temporary
        self._kinds: dict[str, Callable[[], None]] = {
            f"{verb} the {process}": partial(self._signal, process, signum)
            for process in ("engine", "standby", "worker", "arbiter")
            for verb, signum in (("kill", signal.SIGKILL), ("freeze", signal.SIGSTOP))
        }
        self._kinds["freeze the supervisor"] = self._freeze_supervisor
        self._kinds["pause the machine"] = self._pause_machine
        self._kinds["clean the temporary folder"] = partial(self._heal_after, clean)
        if can_fill:
            self._kinds["fill the temporary folder"] = partial(self._heal_after, fill)
        self._order = self._shuffled_rounds(random.Random(seed))

    def inflict_next(self) -> None:
        self.wait_until_healed()
        self.inflicted.append(next(self._order))
        self._kinds[self.inflicted[-1]]()

    def wait_until_healed(self) -> None:
        """Wait until every fault so far has its incident. One that never heals shows later as a missing incident."""
        with suppress(TimeoutError):
            wait_for(lambda: sum(b'"message":"Incident"' in line for line in self._server.lines) >= len(self.victims))

    def _shuffled_rounds(self, rng: random.Random) -> Iterator[str]:
        while True:
            yield from rng.sample(list(self._kinds), len(self._kinds))

    def _signal(self, process: str, signum: int) -> None:
        status = self._server.status()
        # Always the first worker, so that the others live long enough to show a leak.
        pid = status[f"{process}_pids"][0] if process in ("engine", "worker") else status[f"{process}_pid"]
        if process == "worker":
            self.worker_fault_times.append(time.monotonic())
        self.victims.append((process, pid))
        os.kill(pid, signum)

    def _heal_after(self, damage: Callable[[Path], None]) -> None:
        damage(self._temporary)
        self._signal("engine", signal.SIGKILL)

    def _freeze_supervisor(self) -> None:
        supervisor = psutil.Process(self._server.process.pid)
        self.victims.append(("supervisor", supervisor.pid))
        supervisor.suspend()
        try:
            wait_for(lambda: self._server.call("/ping").status == 503)
            time.sleep(1)
        finally:
            supervisor.resume()
        self.wait_until_healed()

    def _pause_machine(self) -> None:
        family = self._server.family()
        for process in family:
            process.suspend()
        time.sleep(PAUSE_SECONDS)
        for process in family:
            process.resume()
