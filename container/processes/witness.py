"""The arbiter logs the incidents of the supervisor, which cannot log its own while it is frozen or dead."""

import os
import signal
import time
from functools import partial

from mainstay.container import linux
from mainstay.container.logs import json_logs
from mainstay.container.processes.launch import Launch
from mainstay.container.watchdog.incidents import log_incident, outside_engine
from mainstay.container.watchdog.monitor import Fault
from mainstay.handler.protocol.supervision import Pulse

LAST_WORDS_SECONDS = 2  # nobody may be reading the output, and this process holds the port


class Witness:
    def __init__(self, launch: Launch, log: json_logs.Log) -> None:
        self._launch = launch
        self._log = log
        self._pulse = Pulse(launch.folder.pulse, partial(self._report, "hang", "it has stopped running"), lambda: None)
        linux.wake_when_parent_ends()

    def look(self) -> None:
        """Call it in each idle turn."""
        self._pulse.take()

    def report_death(self) -> None:
        """Call it when the supervisor's pipe of orders has closed."""
        signal.alarm(LAST_WORDS_SECONDS)
        self._report("crash", "it has ended, and the server with it")
        os._exit(1)

    def _report(self, cause: str, detail: str) -> None:
        trouble = Fault(cause, detail, self._pulse.seen_at)
        self._log.divert(partial(json_logs.write_all, self._launch.output))
        log_incident(outside_engine("supervisor", self._launch.supervisor, trouble, time.monotonic()))
        self._log.divert(None)
