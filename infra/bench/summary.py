"""A run's figures. Rates count every token that came; times are of whole answers."""

from collections import Counter
from collections.abc import Sequence
from statistics import fmean, quantiles

from mainstay.infra.bench.trace import Trace
from mainstay.infra.planning.spec import Json


def percentiles(values: Sequence[float]) -> list[float]:
    """From the 0th to the 100th, interpolated."""
    between = quantiles(values, n=100, method="inclusive") if len(values) > 1 else [values[0]] * 99
    return [min(values), *between, max(values)]


def spans_ms(traces: Sequence[Trace]) -> dict[str, list[float]]:
    whole = [trace for trace in traces if trace.whole]
    seconds = {
        "first_token_ms": [each.arrivals[0] - each.sent for each in whole],
        "between_tokens_ms": [pause for each in whole for pause in each.pauses],
        "per_token_ms": [sum(each.pauses) / (each.tokens - 1) for each in whole if each.tokens > 1],
        "request_ms": [each.arrivals[-1] - each.sent for each in whole],
    }
    return {name: [1000 * value for value in values] for name, values in seconds.items()}


def _spread(values: Sequence[float]) -> Json | None:
    if not values:
        return None
    at = percentiles(values)
    figures = {"mean": fmean(values), "p50": at[50], "p90": at[90], "p99": at[99], "max": at[100]}
    return {name: round(value, 2) for name, value in figures.items()}


def summarize(traces: Sequence[Trace]) -> Json:
    whole = [trace for trace in traces if trace.whole]
    errors = Counter(str(trace.failure) for trace in traces if trace.failure)
    last = max((each.ended or max(each.arrivals, default=each.sent) for each in traces), default=0.0)
    seconds = last - min((trace.sent for trace in traces), default=0.0)
    prompts = [trace.prompt_tokens for trace in whole if trace.prompt_tokens is not None]
    tokens = sum(trace.tokens for trace in traces)
    return {
        "sent": len(traces),
        "completed": len(whole),
        "failed": errors.total(),
        "refusals": sum(trace.refusals for trace in traces),
        "short": sum(trace.tokens < trace.asked_tokens for trace in whole),
        "uncounted": sum(trace.counted_tokens is None for trace in whole),
        "errors": dict(errors.most_common()),
        "seconds": round(seconds, 3),
        "prompt_tokens": sum(prompts) if len(prompts) == len(whole) else None,
        "output_tokens": tokens,
        "output_tokens_per_s": round(tokens / seconds, 2) if seconds else 0.0,
        "requests_per_s": round(len(whole) / seconds, 3) if seconds else 0.0,
        **{name: _spread(values) for name, values in spans_ms(traces).items()},
    }
