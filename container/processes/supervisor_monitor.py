"""The arbiter detects and logs the supervisor's incidents, since a frozen or dead supervisor cannot."""

import os
import signal
import time
from functools import partial

from mainstay.container import linux
from mainstay.container.logs import json_logs
from mainstay.container.processes.launch import Launch
from mainstay.container.watchdog.incidents import log_incident, new_incident
from mainstay.container.watchdog.monitor import Fault
from mainstay.handler.protocol.shared_files import write
from mainstay.handler.protocol.supervision import SupervisorHeartbeat

EXIT_SECONDS = 2  # the limit for the last line: nobody may be reading the output, and this process holds the port


class SupervisorMonitor:
    """Watches the supervisor's heartbeat from the arbiter, and logs a freeze or a death straight to standard output."""

    def __init__(self, launch: Launch, log_writer: json_logs.LogWriter) -> None:
        self._launch = launch
        self._log_writer = log_writer
        self._supervisor_heartbeat = SupervisorHeartbeat(
            launch.shared_files.supervisor_heartbeat, self._on_freeze, lambda: None
        )
        linux.wake_when_parent_ends()

    def check(self) -> None:
        """Read the supervisor's heartbeat. Call it in each turn of the idle loop."""
        self._supervisor_heartbeat.check()

    def on_death(self) -> None:
        """Log the supervisor's death, and exit. Call it when the pipe of fork requests has closed."""
        signal.alarm(EXIT_SECONDS)
        self._log_incident("crash", "it has ended, and the server with it")
        os._exit(1)

    def _on_freeze(self) -> None:
        write(
            self._launch.last_freeze, self._supervisor_heartbeat.seen_at
        )  # for `/status`, once the supervisor runs again
        self._log_incident("hang", "it has stopped running")

    def _log_incident(self, cause: str, detail: str) -> None:
        fault = Fault(cause, detail, since=self._supervisor_heartbeat.seen_at)
        self._log_writer.divert(partial(json_logs.write_all, self._launch.stdout))
        log_incident(new_incident("supervisor", self._launch.supervisor_pid, fault, time.monotonic()))
        self._log_writer.divert(None)
