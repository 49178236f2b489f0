"""Faults under running streams, and the pauses that their callers see."""

import shutil
import statistics

from bench import workloads
from bench.gpu.job import Job, attempt
from bench.gpu.server import BenchServer
from bench.report import report
from bench.server import Json
from mainstay.container.supervisor import shm
from mainstay.infra.bench.workload import Workload

# The answers are long enough that the first is still running when the last prompt has been read.
LOADED_PROMPT_TOKENS, LOADED_NEW_TOKENS = 2000, 160
RANK_HEALS = 10


def four_streams(job: Job) -> Workload:
    """Return streams that are long enough to overlap, even at a millisecond a step."""
    return workloads.varied(clients=4, requests=4, prompt_tokens=256, output_tokens=96 if job.rehearsal else 512)


def heal(server: BenchServer, fault: str, streams: Workload, spin_seconds: float = 0.0) -> Json:
    """Strike once all the streams are decoding, and return the incident with its pause by part."""
    before = server.settled()
    server.fault_file.write_text(f"{fault} {streams.requests} {spin_seconds}")
    try:
        traces = workloads.run(server, streams)  # raises unless every answer is whole
    finally:
        server.fault_file.unlink(missing_ok=True)
    after = server.status_when(state="ready")
    if after["restarts"] != before["restarts"] + 1:
        raise RuntimeError(f"the fault {fault!r} led to {after['restarts'] - before['restarts']} restarts instead of 1")
    incident = after["incidents"][-1]
    server.line("Incident", detected_at=incident["timestamp"])
    started = server.logged("Engine started")[-1]
    parts = {name: value for name, value in started.items() if name.endswith("_ms")}
    pauses_ms = [round(1000 * trace.longest_pause) for trace in traces]
    return {name: incident[name] for name in ("cause", "phase", "rank", "gpus")} | {
        "pause_ms": max(pauses_ms),
        "median_pause_ms": statistics.median_low(pauses_ms),
        "weights_were_prepared": started["weights_were_prepared"],
        "parts": {
            "detect_ms": incident["detect_ms"],
            "kill_and_fork_ms": incident["recover_ms"] - sum(parts.values()),
            **parts,
            "refill_ms": max(pauses_ms) - incident["duration_ms"],
        },
    }


def heal_each_fault(server: BenchServer, job: Job) -> None:
    heals: Json = {}
    for fault in ("kill", "spin", "assert"):
        with attempt(f"the fault {fault!r}"):
            # Well past the watchdog's floor, which grows with the time that a start takes.
            spin_seconds = 10 + heals.get("kill", {}).get("pause_ms", 30_000) / 1000
            heals[fault] = heal(server, fault, four_streams(job), spin_seconds)
            report(heals=heals)


def run_loaded(job: Job) -> None:
    rows = job.batches[-1]
    with BenchServer(job) as server:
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
        for _ in range(RANK_HEALS):
            pauses_ms.append(heal(server, "kill", four_streams(job))["pause_ms"])
            shm_used_bytes.append(shutil.disk_usage(shm.FOLDER).used)
            report(pauses_ms=pauses_ms, shm_used_bytes=shm_used_bytes, degraded=server.status()["degraded"])
    report(left_in_shm=sorted(path.name for path in shm.nccl_files() - earlier))
