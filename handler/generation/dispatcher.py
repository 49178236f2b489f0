"""The one thread of a worker that carries tokens on to its callers, and looks in on each of them now and then.

To wake a thread for each token would cost several times what the token's text, event and write do together.
"""

import threading
import time
from collections.abc import Callable
from contextlib import suppress
from queue import Empty, SimpleQueue

ROUND_SECONDS = 0.25

Errand = Callable[[], None]  # it neither blocks nor raises


class Dispatcher:
    def __init__(self) -> None:
        self.errands: SimpleQueue[Errand] = SimpleQueue()
        self.rounds: set[Errand] = set()
        threading.Thread(target=self._run, name="courier", daemon=True).start()

    def _run(self) -> None:
        while True:
            next_round = time.monotonic() + ROUND_SECONDS
            with suppress(Empty):
                while (seconds := next_round - time.monotonic()) > 0:
                    self.errands.get(timeout=seconds)()
            for errand in self.rounds.copy():
                errand()
