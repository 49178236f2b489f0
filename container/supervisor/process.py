"""Starts, signals and reaps the supervisor's child processes. Each has a process group of its own."""

import os
import signal
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress

import psutil

from mainstay.container.supervisor.signals import STOP_SIGNALS


def describe_exit(code: int) -> str:
    if code >= 0:
        return f"exited with status {code}"
    return f"killed by signal {-code} ({signal.strsignal(-code)})"


class Process:
    """One child process: spawned, or forked by another and then adopted."""

    def __init__(self, find_pid: Callable[[], int]) -> None:
        self.exit_code: int | None = None
        self._find_pid = find_pid

    @property
    def pid(self) -> int:
        """Its process id, or 0 until a forked process has made itself known."""
        return self._find_pid()

    @property
    def killed_or_stopped(self) -> bool:
        if self._exists:
            with suppress(psutil.Error):
                return psutil.Process(self.pid).status() in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)
        return self.exit_code == -signal.SIGKILL

    @property
    def cpu_seconds(self) -> float:
        if self._exists:
            with suppress(psutil.Error):
                times = psutil.Process(self.pid).cpu_times()
                return times.user + times.system
        return 0.0

    def send_signal(self, signum: int) -> None:
        if self._exists:
            with suppress(ProcessLookupError):
                os.kill(self.pid, signum)

    def kill(self) -> None:
        self.kill_group()
        self.send_signal(signal.SIGKILL)

    def kill_group(self) -> None:
        if self._exists:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self.pid, signal.SIGKILL)

    @property
    def _exists(self) -> bool:
        """Whether it has a pid and has not been reaped. Until then, that pid cannot be given to another process."""
        return self.pid != 0 and self.exit_code is None


class Children:
    """All the child processes that have not been reaped. `command` is how each one's command line begins."""

    def __init__(self, command: Sequence[str], environment: Mapping[str, str]) -> None:
        self.alive: list[Process] = []
        self._command = command
        self._environment = environment

    def spawn(self, arguments: Sequence[str], inherit: Sequence[int], stdin: int | None = None) -> Process:
        """Start a child that inherits these descriptors, and has the stop signals blocked."""
        command = [*self._command, *arguments]
        open_stdin: tuple[object, ...]
        if stdin is None:
            open_stdin = (os.POSIX_SPAWN_OPEN, 0, os.devnull, os.O_RDONLY, 0)
        else:
            open_stdin = (os.POSIX_SPAWN_DUP2, stdin, 0)
        for descriptor in inherit:
            os.set_inheritable(descriptor, True)
        try:
            # A group of its own also keeps a terminal's Ctrl-C for the supervisor, which stops things in order.
            pid = os.posix_spawn(
                command[0], command, self._environment, file_actions=[open_stdin], setpgroup=0, setsigmask=STOP_SIGNALS
            )
        finally:
            for descriptor in inherit:
                os.set_inheritable(descriptor, False)
        return self.track(lambda: pid)

    def track(self, find_pid: Callable[[], int]) -> Process:
        """Add a process, which need not have been forked yet."""
        process = Process(find_pid)
        self.alive.append(process)
        return process

    def reap(self) -> None:
        """Collect the exit codes of the children that have ended. Other orphans are reaped too, and forgotten."""
        exit_codes = {}
        with suppress(ChildProcessError):
            while True:
                pid, status = os.waitpid(-1, os.WNOHANG)
                if not pid:
                    break
                exit_codes[pid] = os.waitstatus_to_exitcode(status)
        for process in self.alive:
            if process.pid in exit_codes:
                process.kill_group()  # what it was forking would have nobody to watch it
                process.exit_code = exit_codes[process.pid]
        self.alive = [process for process in self.alive if process.exit_code is None]
