"""A run's throughput and latencies. Rates count every token that came; latencies are of completed requests."""

from collections import Counter
from collections.abc import Sequence
from statistics import fmean, quantiles

from mainstay.infra.bench.trace import Trace
from mainstay.infra.planning.spec import Json


def percentiles(values: Sequence[float]) -> list[float]:
    """Return the 0th to the 100th percentile, interpolated."""
    between = quantiles(values, n=100, method="inclusive") if len(values) > 1 else [values[0]] * 99
    return [min(values), *between, max(values)]


def spans_ms(traces: Sequence[Trace]) -> dict[str, list[float]]:
    """Return the time to first token, inter-token latency, time per output token and end-to-end latency."""
    completed = [trace for trace in traces if trace.completed]
    seconds = {
        "first_token_ms": [trace.arrivals[0] - trace.sent for trace in completed],
        "between_tokens_ms": [pause for trace in completed for pause in trace.pauses],
        "per_token_ms": [sum(trace.pauses) / (trace.tokens - 1) for trace in completed if trace.tokens > 1],
        "request_ms": [trace.arrivals[-1] - trace.sent for trace in completed],
    }
    return {name: [1000 * value for value in values] for name, values in seconds.items()}


def _statistics(values: Sequence[float]) -> Json | None:
    if not values:
        return None
    at = percentiles(values)
    figures = {"mean": fmean(values), "p50": at[50], "p90": at[90], "p99": at[99], "max": at[100]}
    return {name: round(value, 2) for name, value in figures.items()}


def summarize(traces: Sequence[Trace]) -> Json:
    completed = [trace for trace in traces if trace.completed]
    errors = Counter(str(trace.failure) for trace in traces if trace.failure)
    last = max((trace.ended or max(trace.arrivals, default=trace.sent) for trace in traces), default=0.0)
    seconds = last - min((trace.sent for trace in traces), default=0.0)
    prompts = [trace.prompt_tokens for trace in completed if trace.prompt_tokens is not None]
    tokens = sum(trace.tokens for trace in traces)
    return {
        "sent": len(traces),
        "completed": len(completed),
        "failed": errors.total(),
        "refusals": sum(trace.refusals for trace in traces),
        "short": sum(trace.tokens < trace.requested_tokens for trace in completed),
        "uncounted": sum(trace.counted_tokens is None for trace in completed),
        "errors": dict(errors.most_common()),
        "seconds": round(seconds, 3),
        "prompt_tokens": sum(prompts) if len(prompts) == len(completed) else None,
        "output_tokens": tokens,
        "output_tokens_per_s": round(tokens / seconds, 2) if seconds else 0.0,
        "requests_per_s": round(len(completed) / seconds, 3) if seconds else 0.0,
        **{name: _statistics(values) for name, values in spans_ms(traces).items()},
    }
