"""An upper bound on the CPU time that the watchdog, logs and metrics take.

They are spread over three kinds of process, so each part is bounded by some whole that contains it.
"""

import multiprocessing
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import psutil

from bench import scheduling, workloads
from bench.server import Server
from mainstay.handler.observability.metric_files import count_in
from mainstay.handler.observability.metrics import StepMetrics
from mainstay.infra.bench.workload import Workload

# A worker logs and counts for each request, never for each token.
SHORTEST = Workload(clients=1, requests=200, prompt_tokens=1, output_tokens=1)


def shares(server: Server, workload: Workload) -> dict[str, float]:
    """Of the CPU time that all the server's processes take for the workload."""
    spent, shortest = _tally(server, workload), _tally(server, SHORTEST)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as apart:
        step_seconds = apart.submit(_step_seconds, workload.clients or workload.requests).result()
    parts = {
        "supervisor": spent["supervisor"],
        "requests": spent["requests"] * shortest["workers"] / shortest["requests"],
        "steps": spent["steps"] * step_seconds,
    }
    parts |= {"upkeep_at_most": sum(parts.values()), "workers": spent["workers"]}
    return {f"{name}_share_of_cpu": round(seconds / spent["all"], 4) for name, seconds in parts.items()}


def _tally(server: Server, workload: Workload) -> dict[str, float]:
    family, workers = server.family(), server.workers()

    def read() -> dict[str, float]:
        metrics = server.metrics()
        return {
            "all": _cpu_seconds(family),
            "supervisor": _cpu_seconds(family[:1]),
            "workers": _cpu_seconds(workers),
            "requests": metrics["tgi_request_count"],
            "steps": metrics["tgi_batch_next_size_count"],
        }

    before = read()
    workloads.run(server, workload)
    return {name: value - before[name] for name, value in read().items()}


def _cpu_seconds(processes: list[psutil.Process]) -> float:
    return sum(sum(process.cpu_times()[:2]) for process in processes)


def _step_seconds(rows: int) -> float:
    """The engine's whole loop without a model, which holds its writes to the watchdog's board and to the metrics."""
    with tempfile.TemporaryDirectory() as folder:
        count_in(Path(folder, "metrics"))
        metrics, engine = StepMetrics(), scheduling.loaded_engine(0, 8192, rows)
        engine.on_step = lambda report: metrics.observe(*report)
        return scheduling.mean_ms(engine.step) / 1000
