"""Prometheus metrics, under TGI's names where it has one."""

import re
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path

from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from mainstay.engine.protocol.messages import Capacity
from mainstay.handler.errors import RequestError
from mainstay.handler.observability.metric_files import FileCollector
from mainstay.handler.observability.request_log import LOST
from mainstay.handler.observability.timing import Timings
from mainstay.handler.protocol.shared_files import Status

_SECONDS = [0.0001 * 1.5**power for power in range(1, 36)]
_DURATIONS = {
    "total_ms": ("tgi_request_duration", "Seconds from a request's arrival to its end"),
    "validation_ms": ("tgi_request_validation_duration", "Seconds spent parsing, checking and tokenizing"),
    "queue_ms": ("tgi_request_queue_duration", "Seconds before a request's first step"),
    "inference_ms": ("tgi_request_inference_duration", "Seconds from a request's first step to its end"),
    "time_per_token_ms": ("tgi_request_mean_time_per_token_duration", "Inference seconds for each generated token"),
    # Time to first token (TTFT).
    "first_token_ms": ("mainstay_request_first_token_seconds", "Seconds from a request's arrival to its first token"),
}
_FAILURE_LABELS = {"incomplete_generation": "incomplete", "template_error": "template"}


class RequestMetrics:
    """One HTTP worker's counters and histograms of requests."""

    def __init__(self) -> None:
        self.arrived = Counter("tgi_request_count", "Generation requests received")
        self._succeeded = Counter("tgi_request_success", "Requests answered in full")
        self._failed = Counter("tgi_request_failure", "Requests that ended in an error", ["err"])
        self._resumes = Counter("mainstay_resumes", "Times that a request was resumed")
        self._recomputed = Counter("mainstay_recomputed_tokens", "Tokens that resumed requests computed again")
        self._loops = Counter("mainstay_loops", "Answers that fell into an exact cycle")
        self._incomplete = Counter("mainstay_incomplete_generations", "Requests an engine left unfinished", ["reason"])
        self._durations = {field: Histogram(*described, buckets=_SECONDS) for field, described in _DURATIONS.items()}
        self._lengths: list[Histogram] = []
        self._lock = threading.Lock()

    def count_lost(self, path: Path) -> None:
        """Count as failed the requests that arrived at the last worker to use this file, and never ended."""
        metrics = FileCollector([path]).collect()
        totals = {metric.name: sum(sample.value for sample in metric.samples) for metric in metrics}
        ended = totals["tgi_request_success"] + totals.get("tgi_request_failure", 0)
        if lost := totals["tgi_request_count"] - ended:
            self._failed.labels(_FAILURE_LABELS[LOST.error_type]).inc(lost)

    def incomplete(self, reason: str) -> None:
        self._incomplete.labels(reason).inc()

    def ended(self, timings: Timings | None, error: RequestError | None) -> None:
        if timings:
            self._resumes.inc(timings.resumes)
            self._recomputed.inc(timings.recomputed_tokens)
            if timings.loop_period:
                self._loops.inc()
        if error:
            self._failed.labels(_FAILURE_LABELS.get(error.error_type, error.error_type)).inc()

    def succeeded(self, timings: Timings, max_new_tokens: int, capacity: Capacity) -> None:
        self._succeeded.inc()
        for field, histogram in self._durations.items():
            histogram.observe(getattr(timings, field) / 1000)
        with self._lock:  # their buckets follow the limits, which are not known when the worker starts
            self._lengths = self._lengths or [
                _token_histogram("tgi_request_input_length", "Prompt tokens", capacity.max_input_tokens),
                _token_histogram("tgi_request_generated_tokens", "Generated tokens", capacity.max_total_tokens),
                _token_histogram(
                    "tgi_request_max_new_tokens", "Tokens a request was allowed", capacity.max_total_tokens
                ),
            ]
        counts = (timings.prompt_tokens, timings.generated_tokens, max_new_tokens)
        for histogram, count in zip(self._lengths, counts, strict=True):
            histogram.observe(count)


def _token_histogram(name: str, description: str, limit: int) -> Histogram:
    return Histogram(name, description, buckets=[limit * step / 100 for step in range(1, 101)])


class StepMetrics:
    """The metrics of engine steps, written by the engine's process. A step with any prompt tokens is a `prefill`."""

    def __init__(self) -> None:
        self._count = Counter("tgi_batch_inference_count", "Steps run", ["method"])
        self._succeeded = Counter("tgi_batch_inference_success", "Steps that finished", ["method"])
        self._failed = Counter("tgi_batch_inference_failure", "Steps that ran out of memory", ["method"])
        self._seconds = Histogram("tgi_batch_inference_duration", "Seconds a step took", ["method"], buckets=_SECONDS)
        self._rows = Histogram("tgi_batch_next_size", "Requests in a step", buckets=[2**power for power in range(11)])

    def observe(self, rows: int, prefill: bool, seconds: float, succeeded: bool) -> None:
        method = "prefill" if prefill else "decode"
        self._count.labels(method).inc()
        (self._succeeded if succeeded else self._failed).labels(method).inc()
        self._seconds.labels(method).observe(seconds)
        self._rows.observe(rows)


class _StatusCollector(Collector):
    def __init__(self, status: Status, queued: int) -> None:
        self._status = status
        self._queued = queued

    def collect(self) -> Iterator[Metric]:
        status = self._status
        yield GaugeMetricFamily("tgi_queue_size", "Requests accepted and not running", self._queued)
        yield GaugeMetricFamily("tgi_batch_current_size", "Requests running", status.running)
        yield GaugeMetricFamily("tgi_batch_current_max_tokens", "KV tokens held by requests", status.kv_tokens_used)
        yield GaugeMetricFamily("tgi_batch_max_total_tokens", "KV tokens in the pool", status.pool_tokens)
        yield GaugeMetricFamily("mainstay_standby_ready", "1 while a replacement is at hand", status.standby_ready)
        yield GaugeMetricFamily("mainstay_degraded", "Parts that gave way to slower ones", len(status.degraded))
        yield CounterMetricFamily("mainstay_engine_restarts", "Engines started after the first", status.restarts)
        incidents = CounterMetricFamily("mainstay_incidents", "Engine incidents", labels=["cause"])
        for cause, count in status.incident_counts.items():
            incidents.add_metric([cause], count)
        yield incidents
        others = CounterMetricFamily("mainstay_process_incidents", "Incidents of other processes", labels=["process"])
        for process, count in status.process_incident_counts.items():
            others.add_metric([process], count)
        yield others


def scrape(files: Sequence[Path], status: Status, queued: int) -> bytes:
    registry = CollectorRegistry()
    registry.register(FileCollector(files))
    registry.register(_StatusCollector(status, queued))
    # The library ends every counter's name in `_total`. TGI does not, and dashboards know its names.
    return re.sub(rb"\b(tgi_\w+)_total\b", rb"\1", generate_latest(registry))
