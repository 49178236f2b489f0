"""Child processes as the supervisor handles them: started, signalled and reaped, each in a process group of its own."""

import os
import signal
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress

import psutil

# Only the supervisor acts on these, so that one sent to every process, as systemd sends it, is still a drain.
STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)


def describe_exit(code: int) -> str:
    if code >= 0:
        return f"exited with status {code}"
    return f"killed by signal {-code} ({signal.strsignal(-code)})"


class Process:
    def __init__(self, find_pid: Callable[[], int]) -> None:
        self._find_pid = find_pid  # gives 0 until a forked process has made itself known
        self.exit_code: int | None = None

    @property
    def pid(self) -> int:
        return self._find_pid()

    @property
    def halted(self) -> bool:
        if self.pid and self.exit_code is None:
            with suppress(psutil.Error):
                return psutil.Process(self.pid).status() in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)
        return self.exit_code == -signal.SIGKILL

    @property
    def cpu_seconds(self) -> float:
        if self.pid and self.exit_code is None:
            with suppress(psutil.Error):
                times = psutil.Process(self.pid).cpu_times()
                return times.user + times.system
        return 0.0

    def send(self, number: int) -> None:
        # A pid cannot be given to a stranger before we have reaped it.
        if self.pid and self.exit_code is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def kill(self) -> None:
        self.kill_group()
        self.send(signal.SIGKILL)

    def kill_group(self) -> None:
        if self.pid and self.exit_code is None:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self.pid, signal.SIGKILL)


class Children:
    def __init__(self, command: Sequence[str], environment: Mapping[str, str]) -> None:
        self._command = command
        self._environment = environment
        self.alive: list[Process] = []

    def spawn(self, arguments: Sequence[str], inherit: Sequence[int], stdin: int | None = None) -> Process:
        actions: list[tuple[object, ...]] = [(os.POSIX_SPAWN_OPEN, 0, os.devnull, os.O_RDONLY, 0)]
        if stdin is not None:
            actions = [(os.POSIX_SPAWN_DUP2, stdin, 0)]
        for descriptor in inherit:
            os.set_inheritable(descriptor, True)
        try:
            # A group of its own also keeps a terminal's Ctrl-C for the supervisor, which stops things in order.
            command = [*self._command, *arguments]
            pid = os.posix_spawn(
                command[0], command, self._environment, file_actions=actions, setpgroup=0, setsigmask=STOP_SIGNALS
            )
        finally:
            for descriptor in inherit:
                os.set_inheritable(descriptor, False)
        return self.expect(lambda: pid)

    def expect(self, find_pid: Callable[[], int]) -> Process:
        self.alive.append(Process(find_pid))
        return self.alive[-1]

    def reap(self) -> None:
        """As PID 1 we also inherit strangers, who are reaped and forgotten."""
        codes = {}
        with suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                codes[ended[0]] = os.waitstatus_to_exitcode(ended[1])
        for process in self.alive:
            if process.pid in codes:
                process.kill_group()  # what it was forking would have nobody to watch it
                process.exit_code = codes[process.pid]
        self.alive = [process for process in self.alive if process.exit_code is None]
