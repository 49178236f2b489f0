"""What a run has measured so far, and the medians, ratios and shares that follow from it."""

from collections import defaultdict
from pathlib import Path
from statistics import median

from msgspec import Struct, json, to_builtins

from bench.peers.limits import Limits, Work
from bench.peers.servers import is_ours
from bench.server import Json
from mainstay.infra import console


class Measurement(Struct):
    """One server's figures for one round of one workload."""

    model: str
    server: str
    workload: str
    work: Work
    figures: Json
    stolen_share: float = 0.0


class Results(Struct):
    """All that a run has measured, as results.json holds it."""

    processor: str
    scale: float
    commands: dict[str, str] = {}
    limits: list[Limits] = []  # one from before each round
    failures: dict[str, str] = {}
    measurements: list[Measurement] = []

    def rounds(self, model: str, server: str, workload: str) -> int:
        return sum((each.model, each.server, each.workload) == (model, server, workload) for each in self.measurements)

    def best_limits(self) -> Limits:
        return Limits(
            max(limits.read_bytes_per_s for limits in self.limits), max(limits.matrix_flops for limits in self.limits)
        )

    def save(self, path: Path) -> None:
        draft = path.with_suffix(".part")
        draft.write_bytes(json.format(json.encode(to_builtins(self) | {"rows": rows(self)})))
        draft.replace(path)


class Row(Struct):
    """One server's medians for one workload, and how they compare with the faster peer's."""

    model: str
    workload: str
    server: str
    rounds: int
    output_tokens_per_s: float
    first_token_mean_ms: float
    first_token_p90_ms: float
    memory_share: float
    matrix_share: float
    better_peer: str | None = None  # the one with the most tokens a second, which the ratios are against
    rate_ratio: float | None = None
    first_token_mean_ratio: float | None = None
    first_token_p90_ratio: float | None = None


def rows(results: Results) -> list[Row]:
    groups: dict[tuple[str, str], dict[str, list[Measurement]]] = defaultdict(lambda: defaultdict(list))
    for measurement in results.measurements:
        groups[measurement.model, measurement.workload][measurement.server].append(measurement)
    all_rows = []
    for servers in groups.values():
        group = [_medians(rounds, results.best_limits()) for rounds in servers.values()]
        all_rows += group
        if peers := [row for row in group if not is_ours(row.server)]:
            better = max(peers, key=lambda row: row.output_tokens_per_s)
            for row in group:
                row.better_peer = better.server
                row.rate_ratio = row.output_tokens_per_s / better.output_tokens_per_s
                row.first_token_mean_ratio = row.first_token_mean_ms / better.first_token_mean_ms
                row.first_token_p90_ratio = row.first_token_p90_ms / better.first_token_p90_ms
    return all_rows


def _medians(rounds: list[Measurement], limits: Limits) -> Row:
    first = rounds[0]
    figures = [measurement.figures for measurement in rounds]
    seconds = median(summary["seconds"] for summary in figures)
    return Row(
        first.model,
        first.workload,
        first.server,
        len(rounds),
        output_tokens_per_s=median(summary["output_tokens_per_s"] for summary in figures),
        first_token_mean_ms=median(summary["first_token_ms"]["mean"] for summary in figures),
        first_token_p90_ms=median(summary["first_token_ms"]["p90"] for summary in figures),
        memory_share=first.work.read_bytes / seconds / limits.read_bytes_per_s,
        matrix_share=first.work.flops / seconds / limits.matrix_flops,
    )


def table(results: Results) -> str:
    def beside(figure: str, ratio: float | None) -> str:
        return figure if ratio is None else f"{figure} ({ratio:.2f}x)"

    lines = [("Model", "Workload", "Server", "Rounds", "Tokens/s", "First token, ms", "p90, ms", "Memory", "Matrix")]
    for row in rows(results):
        rate = beside(f"{row.output_tokens_per_s:,.1f}", row.rate_ratio)
        mean = beside(f"{row.first_token_mean_ms:,.0f}", row.first_token_mean_ratio)
        late = beside(f"{row.first_token_p90_ms:,.0f}", row.first_token_p90_ratio)
        shares = f"{row.memory_share:.0%}", f"{row.matrix_share:.0%}"
        lines.append((row.model, row.workload, row.server, str(row.rounds), rate, mean, late, *shares))
    limits = results.best_limits()
    machine = f"reads {limits.read_bytes_per_s / 1e9:.1f} GB/s, multiplies at {limits.matrix_flops / 1e9:.0f} GFLOP/s"
    return f"{console.table(lines)}\n{results.processor}: {machine}"
