"""Sends a workload and records when each token comes.

A request has a thread that sleeps in `recv`, which costs less CPU than an event loop and suits boto3. All sums wait
until the run is over.
"""

import time
from collections.abc import Callable, Iterator
from contextlib import closing
from threading import Event, Semaphore, Thread

from msgspec import ValidationError

from mainstay.infra.bench.apis import Api, failure_in
from mainstay.infra.bench.targets import Target
from mainstay.infra.bench.trace import Failure, Trace
from mainstay.infra.bench.workload import Request, Workload

RETRY_SECONDS = 1.0


class Generator:
    """The load generator. A request that is refused with 429 is sent again for up to `retry_for_seconds`."""

    def __init__(self, target: Target, api: Api, retry_for_seconds: float = 0.0) -> None:
        self._target = target
        self._api = api
        self._retry_for_seconds = retry_for_seconds
        self._stopped = Event()
        self.traces: list[Trace] = []

    def send_one(self, request: Request) -> Trace:
        trace = Trace(request.exact_tokens, time.monotonic())
        self._send(request, trace)
        return trace

    def run(
        self,
        workload: Workload,
        on_end: Callable[[Trace], object] = lambda _: None,
        requests: Iterator[Request] | None = None,
    ) -> list[Trace]:
        """Send the workload, or `requests` at its times, and return the traces. After Ctrl-C, `traces` has them."""
        concurrency = workload.clients or workload.requests
        slots = Semaphore(concurrency)
        began = time.monotonic()

        def send(request: Request, trace: Trace) -> None:
            try:
                self._send(request, trace)
                on_end(trace)
            finally:
                slots.release()

        try:
            for seconds, request in zip(workload.start_seconds(), requests or workload.draw(), strict=False):
                slots.acquire()
                time.sleep(max(began + seconds - time.monotonic(), 0))
                # An arrival is timed from when it was due, so that a generator that falls behind hides no wait.
                self.traces.append(Trace(request.exact_tokens, began + seconds if workload.rate else time.monotonic()))
                Thread(target=send, args=(request, self.traces[-1]), daemon=True).start()
            for _ in range(concurrency):
                slots.acquire()
        except BaseException:
            self._stopped.set()
            raise
        return self.traces

    def _send(self, request: Request, trace: Trace) -> None:
        while (failure := self._attempt(request, trace)) and failure.status == 429 and not trace.arrivals:
            trace.refusals += 1
            waited = time.monotonic() - trace.sent
            if waited + RETRY_SECONDS > self._retry_for_seconds or self._stopped.wait(RETRY_SECONDS):
                break
        if not self._stopped.is_set():
            trace.failure = failure
            trace.ended = time.monotonic()

    def _attempt(self, request: Request, trace: Trace) -> Failure | None:
        body = (
            self._api.own_body(request.own_body, request.output_tokens) if request.own_body else self._api.body(request)
        )
        try:
            with closing(self._target.events(self._api.path, body)) as events:
                for event in events:
                    if self._stopped.is_set():
                        break
                    if event.get("error") or event.get("object") == "error":
                        return failure_in(event)
                    self._api.record(event, time.monotonic(), trace)
        except Failure as failure:
            return failure
        except ValidationError as error:
            return Failure(f"an event is not of the {self._api.name} API: {error}")
        return None if trace.finished else Failure("the stream ended before the answer did")
