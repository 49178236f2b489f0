"""The supervisor's signals. A handler only enqueues its signal, and the loop acts on it."""

import signal
import time
from queue import Empty, SimpleQueue

# Only the supervisor acts on these, so that one sent to every process, as systemd sends it, is still a drain.
STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
# A signal to every process comes twice where a wrapper passes its own on, and that is still one request to stop.
DEBOUNCE_SECONDS = 0.25


class Signals:
    """Counts the requests to stop, and wakes the loop at each of them and whenever a child ends."""

    def __init__(self) -> None:
        self._queue: SimpleQueue[int] = SimpleQueue()  # its `put` is safe in a signal handler
        self._stop_requests = 0
        self._last_stop_request_at = float("-inf")

    @property
    def stop_requested(self) -> bool:
        return self._stop_requests > 0

    @property
    def stop_repeated(self) -> bool:
        """Whether a second request has come, which cuts the drain short."""
        return self._stop_requests > 1

    def install(self) -> None:
        for signum in (*STOP_SIGNALS, signal.SIGCHLD):
            under_nohup = signum == signal.SIGHUP and signal.getsignal(signum) == signal.SIG_IGN
            if not under_nohup:
                signal.signal(signum, lambda signum, frame: self._queue.put(signum))

    def sleep(self, seconds: float) -> None:
        """Sleep for `seconds`, or until a signal comes."""
        try:
            signum = self._queue.get(timeout=seconds)
        except Empty:
            return
        if signum != signal.SIGCHLD and time.monotonic() > self._last_stop_request_at + DEBOUNCE_SECONDS:
            self._stop_requests += 1
            self._last_stop_request_at = time.monotonic()
