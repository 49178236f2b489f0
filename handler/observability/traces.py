"""Sends each request to an OpenTelemetry collector as a span, with its stages inside it. Needs the `otlp` extra."""

import time
from collections.abc import Mapping

from msgspec import structs
from opentelemetry import trace
from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter
from opentelemetry.propagate import extract
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor

from mainstay.handler.errors import RequestError
from mainstay.handler.observability.timing import Timings


class Traces:
    """One worker's OTLP exporter."""

    def __init__(self, endpoint: str, service_name: str) -> None:
        provider = TracerProvider(resource=Resource.create({"service.name": service_name}))
        provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter(endpoint)))
        self._tracer = provider.get_tracer("mainstay")

    def record(
        self,
        name: str,
        headers: Mapping[str, str],
        seconds: float,
        timings: Timings | None,
        error: RequestError | None,
        attributes: dict[str, str],
    ) -> None:
        """Export a request that has ended. The spans come from durations, which no step of the wall clock changes."""
        end = time.time_ns()
        start = end - int(seconds * 1e9)
        counts = structs.asdict(timings) if timings else {}
        span = self._tracer.start_span(
            name, extract(headers), trace.SpanKind.SERVER, attributes | counts, start_time=start
        )
        stages = ("validation", "queue", "inference") if timings else ()
        for stage in stages:
            child = self._tracer.start_span(stage, trace.set_span_in_context(span), start_time=start)
            start = min(start + int(counts[f"{stage}_ms"] * 1e6), end)
            child.end(start)
        if error:
            span.set_status(trace.StatusCode.ERROR, error.error_type)
        span.end(end)
