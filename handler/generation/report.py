"""Reports each generation request once: to the metrics, the log and the traces."""

from collections.abc import Mapping

import structlog

from mainstay.engine.protocol.messages import Capacity
from mainstay.handler.errors import RequestError
from mainstay.handler.generation.choice import Choice
from mainstay.handler.observability import request_log
from mainstay.handler.observability.timing import Timings
from mainstay.handler.worker_state import WorkerState

log = structlog.get_logger(target="handler")


class RequestReport:
    """One request's report. From the moment it is made, the request is logged even if this worker dies."""

    def __init__(self, state: WorkerState, request_id: str, key: int, route: str, headers: Mapping[str, str]) -> None:
        self._state = state
        self._key = f"{key:016x}"
        self._labels = {"request_id": request_id, "key": self._key, "route": route}
        self._headers = headers
        self._span = ""
        state.metrics.arrived.inc()
        self.set_span("generate")

    def set_span(self, span: str) -> None:
        """Name the request, also in the line that the supervisor would log for it."""
        if span != self._span:
            self._span = span
            self._tell_supervisor()

    def set_adapter(self, name: str) -> None:
        self._labels["adapter"] = name
        self._tell_supervisor()

    def refused(self, error: RequestError | None, seconds: float) -> None:
        """Report a request that ended before it was submitted."""
        self._state.metrics.ended(None, error)
        self._write(None, None, error, seconds, fields={})

    def ended(
        self, choices: list[Choice], timings: Timings, capacity: Capacity, error: RequestError | None, seconds: float
    ) -> None:
        """Report a request that was submitted. Its first choice stands for all."""
        first = choices[0]
        fields: dict[str, object] = {"answers": len(choices)}
        self._state.metrics.ended(timings, error)
        if timings.loop_period:
            request_id = self._labels["request_id"]
            log.warning("Output repeats one cycle", request_id=request_id, loop_period=timings.loop_period)
        if error is None:
            self._state.metrics.succeeded(timings, first.request.max_new_tokens, capacity)
            fields["finish_reason"] = first.processor.finish_reason
        if self._state.settings.log_text:
            fields |= {"prompt": first.request.params.prompt, "output": first.processor.text}
        self._write(first, timings, error, seconds, fields)

    def _tell_supervisor(self) -> None:
        self._state.supervision.open_request(self._key, request_log.if_lost(self._span, **self._labels))

    def _write(
        self,
        choice: Choice | None,
        timings: Timings | None,
        error: RequestError | None,
        seconds: float,
        fields: dict[str, object],
    ) -> None:
        with self._state.supervision.ending_request(self._key):
            request_log.write(self._span, choice.request if choice else None, timings, error, **self._labels, **fields)
        if self._state.traces:
            self._state.traces.record(self._span, self._headers, seconds, timings, error, self._labels)
