"""The one thread of a worker that carries tokens on to all its callers, and runs their periodic checks.

To wake a thread for each token would cost several times what the token's text, event and write do together.
"""

import threading
import time
from collections.abc import Callable
from contextlib import suppress
from queue import Empty, SimpleQueue

PERIOD_SECONDS = 0.25

Task = Callable[[], None]  # it neither blocks nor raises


class Dispatcher:
    """Runs each of `tasks` once, as it comes, and all of `periodic` four times a second."""

    def __init__(self) -> None:
        self.tasks: SimpleQueue[Task] = SimpleQueue()
        self.periodic: set[Task] = set()
        threading.Thread(target=self._run, name="dispatcher", daemon=True).start()

    def _run(self) -> None:
        while True:
            period_end = time.monotonic() + PERIOD_SECONDS
            with suppress(Empty):
                while (seconds_left := period_end - time.monotonic()) > 0:
                    task = self.tasks.get(timeout=seconds_left)
                    task()
            for task in self.periodic.copy():
                task()
