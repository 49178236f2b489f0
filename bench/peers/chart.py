"""One chart of a run: a row of panels for each model, and a panel for each workload."""

from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure

from bench.peers.results import Results, rows
from bench.peers.servers import is_ours


def draw(results: Results, path: Path) -> None:
    measured = rows(results)
    models = list(dict.fromkeys(row.model for row in measured))
    workloads = list(dict.fromkeys(row.workload for row in measured))
    servers = list(dict.fromkeys(measurement.server for measurement in results.measurements))
    size = (max(2.3 * len(workloads) + 1.5, 7), (0.3 * len(servers) + 0.7) * len(models) + 0.6)
    figure = Figure(figsize=size, layout="constrained")
    figure.suptitle(f"Output tokens a second, and Mainstay over the better peer\n{results.processor}", fontsize=10)
    panels = figure.subplots(len(models), len(workloads), sharey=True, squeeze=False)
    panels[0, 0].set(yticks=range(len(servers)), yticklabels=servers, ylim=(len(servers) - 0.5, -0.5))
    for axes in panels.flat:
        axes.set_xticks([])
        axes.margins(x=0.65)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    for row in measured:
        axes = panels[models.index(row.model), workloads.index(row.workload)]
        ours = is_ours(row.server)
        axes.set_title(f"{row.workload}\n{row.model}", loc="left", fontsize=9)
        bar = axes.barh(servers.index(row.server), row.output_tokens_per_s, color="#1f6feb" if ours else "#9aa4af")
        ratio = f" ({row.rate_ratio:.2f}x)" if ours and row.rate_ratio else ""
        axes.bar_label(bar, [f"{row.output_tokens_per_s:,.1f}{ratio}"], padding=3, fontsize=9)
    # Text stays text, and the same figures give the same file.
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "peers"}):
        figure.savefig(path, metadata={"Date": None})
