"""Plots a run: each load's throughput, and the percentiles of its time to first token and inter-token latency."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import LogFormatter

from mainstay.infra.bench.summary import percentiles, spans_ms, summarize
from mainstay.infra.bench.trace import Trace


def draw(loads: Mapping[str, Sequence[Trace]], title: str, path: Path) -> None:
    figure = Figure(figsize=(12, 4), layout="constrained")
    figure.suptitle(title, parse_math=False)
    rates, first, between = figure.subplots(1, 3)
    for number, (label, traces) in enumerate(loads.items()):
        bar = rates.barh(label, summarize(traces)["output_tokens_per_s"], color=f"C{number}")
        rates.bar_label(bar, fmt="{:,.1f}", padding=3)
        spans = spans_ms(traces)
        for axes, values in ((first, spans["first_token_ms"]), (between, spans["between_tokens_ms"])):
            if values:
                axes.plot(percentiles(values), color=f"C{number}")
    rates.set(title="Output tokens a second")
    rates.margins(x=0.2)
    rates.invert_yaxis()
    for axes, name in ((first, "First token"), (between, "Between tokens")):
        axes.set(title=name, xlabel="percentile", ylabel="ms", yscale="log", xlim=(0, 100))
        axes.yaxis.set_major_formatter("{x:g}")
        axes.yaxis.set_minor_formatter(LogFormatter(minor_thresholds=(2, 0.5)))
        axes.grid(alpha=0.3, which="both")
    figure.savefig(path)
