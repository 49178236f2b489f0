"""Faults under running streams, and the pauses that their callers see."""

import random
import shutil
import statistics

from bench import workloads
from bench.gpu import faulty, speed
from bench.gpu.job import Job, attempt
from bench.gpu.server import BenchServer, used_bytes
from bench.report import report
from bench.server import Json
from mainstay.container.supervisor import shm
from mainstay.infra.bench.trace import Trace
from mainstay.infra.bench.workload import ORDINARY_IDS, Workload

# The answers are long enough that the first is still running when the last prompt has been read.
LOADED_PROMPT_TOKENS, LOADED_NEW_TOKENS = 2000, 160
ALONE_PROMPT_TOKENS = 300  # more than a page, on any back end
ALONE_NEW_TOKENS = 64
RATE_PROMPT_TOKENS = 128
RATE_RUNS = 3
RANK_HEALS = 10
_OF_THE_INCIDENT = ("cause", "phase", "rank", "gpus", "kept", "kept_tokens", "recomputed_tokens", "longest_pause_ms")


def four_streams(job: Job) -> Workload:
    """Return streams that are long enough to overlap, even at a millisecond a step."""
    return workloads.varied(clients=4, requests=4, prompt_tokens=256, output_tokens=96 if job.rehearsal else 512)


def heal(server: BenchServer, fault: str, streams: Workload, spin_seconds: float = 0.0) -> Json:
    """Strike once all the streams are decoding, and return the incident with its pause by part."""
    before = _order(server, fault, streams.requests, spin_seconds)
    try:
        traces = workloads.run(server, streams)  # raises unless every answer is whole
    finally:
        server.fault_file.unlink(missing_ok=True)
    return _figures(server, fault, before, traces)


def heal_alone(server: BenchServer) -> Json:
    """Kill the engine under a lone request, and compare its answer with the same request's undisturbed one.

    Only a lone request is sure to run the same kernels each time. Among others, rounding may change its tokens.
    """
    prompt = random.Random(0).choices(ORDINARY_IDS, k=ALONE_PROMPT_TOKENS)

    def answer(salt: str) -> Trace:  # each has a salt of its own, since a cached prefix would round differently too
        return workloads.complete(server, prompt, ALONE_NEW_TOKENS, cache_salt=salt)

    expected = answer("first").text
    is_repeatable = answer("second").text == expected
    before = _order(server, "kill", rows=1)
    try:
        trace = answer("healed")
    finally:
        server.fault_file.unlink(missing_ok=True)
    return _figures(server, "kill", before, [trace]) | {
        "same_tokens": trace.text == expected if is_repeatable else None
    }


def _order(server: BenchServer, fault: str, rows: int, spin_seconds: float = 0.0) -> Json:
    """Order a fault of the last rank, once all is ready for a heal. Return `/status` as it was then."""
    server.wait_for_spare()
    status = server.settled()
    faulty.order(server.fault_file, fault, status["engine_pids"][-1], rows, spin_seconds)
    return status


def _figures(server: BenchServer, fault: str, before: Json, traces: list[Trace]) -> Json:
    after = server.status_when(state="ready")
    if after["restarts"] != before["restarts"] + 1:
        raise RuntimeError(f"the fault {fault!r} led to {after['restarts'] - before['restarts']} restarts instead of 1")
    *_, latest = (each for each in after["incidents"] if each["process"] == "engine")
    # Its figures are final when it is logged, which is a moment after the requests have resumed.
    incident = server.line("Incident", process="engine", detected_at=latest["timestamp"])
    from_spare = "spare" in incident["kept"]
    started = server.line("Spare engine started" if from_spare else "Engine started")
    start_parts = {name: value for name, value in started.items() if name.endswith("_ms")}
    if from_spare:  # it had started before the fault
        recovery_parts = {"kill_and_promote_ms": incident["recover_ms"]}
    else:
        recovery_parts = {"kill_and_fork_ms": incident["recover_ms"] - sum(start_parts.values()), **start_parts}
    pauses_ms = [round(1000 * trace.longest_pause) for trace in traces]
    return {name: incident[name] for name in _OF_THE_INCIDENT} | {
        "requests": len(traces),
        "spare_ready": before["spare_ready"],
        "spare_pids": before["spare_pids"],
        "spare_start_ms": sum(start_parts.values()) if from_spare else None,
        "pause_ms": max(pauses_ms),
        "median_pause_ms": statistics.median_low(pauses_ms),
        "weights_were_prepared": started["weights_were_prepared"],
        "parts": {
            "detect_ms": incident["detect_ms"],
            **recovery_parts,
            "refill_ms": max(pauses_ms) - incident["duration_ms"],
        },
    }


def heal_each_fault(server: BenchServer, job: Job) -> None:
    heals: Json = {}
    with attempt("a kill under a lone request"):
        heals["kill_alone"] = heal_alone(server)
        report(heals=heals)
    for fault in ("kill", "spin", "assert"):
        with attempt(f"the fault {fault!r}"):
            # Well past the watchdog's floor, which grows with the time that a start takes.
            spin_seconds = 10 + heals.get("kill", {}).get("pause_ms", 30_000) / 1000
            heals[fault] = heal(server, fault, four_streams(job), spin_seconds)
            report(heals=heals)


def run_loaded(job: Job) -> None:
    with BenchServer(job) as server:
        report(used_bytes=used_bytes(job))
        if server.connected["has_spare"]:
            job.loaded.write_text(str(server.pool_tokens))
        _report_rates(server, job)
        _heal_loaded(server, job)


def run_loaded_without_spare(job: Job) -> None:
    """Repeat the loaded heal on a KV cache of the same size, so that the memory in use differs by the spare's."""
    if not job.loaded.exists():
        report(not_run="the loaded heal had no spare engine either")
        return
    flags = ("--spare-engine", "false", "--max-batch-total-tokens", job.loaded.read_text())
    with BenchServer(job, own_flags=flags) as server:
        report(used_bytes=used_bytes(job))
        _heal_loaded(server, job)


def run_without_keeping(job: Job) -> None:
    with BenchServer(job, own_flags=("--keep-memory", "false", "--spare-engine", "false")) as server:
        _report_rates(server, job)


def _report_rates(server: BenchServer, job: Job) -> None:
    """Report the best of a few decode rates. The contexts are short, so the checksums' share of a step is high."""
    rates = {}
    for rows in (job.batches[0], job.batches[-1]):
        with attempt(f"a batch of {rows}"):
            runs = [speed.decode(server, rows, RATE_PROMPT_TOKENS) for _ in range(RATE_RUNS)]
            rates[rows] = max(runs, key=lambda run: run.get("tokens_per_s", 0))
            report(decode=rates)


def _heal_loaded(server: BenchServer, job: Job) -> None:
    rows = job.batches[-1]
    prompt_tokens = server.prompt_tokens_for(rows, LOADED_PROMPT_TOKENS, LOADED_NEW_TOKENS)
    if prompt_tokens < 1:
        report(not_run="the KV pool is too small")
        return
    streams = Workload(clients=rows, requests=rows, prompt_tokens=prompt_tokens, output_tokens=LOADED_NEW_TOKENS)
    report(requests=rows, prompt_tokens=prompt_tokens)
    report(heals={"kill": heal(server, "kill", streams)})


def run_ranks(job: Job) -> None:
    earlier, pauses_ms, shm_used_bytes = shm.nccl_files(), [], []
    report(shm_total_bytes=shutil.disk_usage(shm.FOLDER).total)
    with BenchServer(job) as server:
        has_symmetric_memory = bool(server.logged("Summing small messages in symmetric memory"))
        rates = _decode_rates(server, job) if has_symmetric_memory else {}
        for _ in range(RANK_HEALS):
            pauses_ms.append(heal(server, "kill", four_streams(job))["pause_ms"])
            shm_used_bytes.append(shutil.disk_usage(shm.FOLDER).used)
            report(pauses_ms=pauses_ms, shm_used_bytes=shm_used_bytes, degraded=server.status()["degraded"])
    report(left_in_shm=sorted(path.name for path in shm.nccl_files() - earlier))
    if rates:
        with BenchServer(job, only_nccl=True) as server:
            plain = _decode_rates(server, job)
        report(symmetric_over_nccl={rows: round(rate / plain[rows], 2) for rows, rate in rates.items()})


def _decode_rates(server: BenchServer, job: Job) -> dict[int, float]:
    return {rows: speed.decode(server, rows, RATE_PROMPT_TOKENS)["tokens_per_s"] for rows in job.batches}
