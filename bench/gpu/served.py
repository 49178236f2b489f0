"""The real server: an answer for transformers to check, its speed, and its heals."""

import json
import random
import tempfile
from pathlib import Path

from bench import workloads
from bench.gpu import faulty, speed
from bench.gpu.job import Job
from bench.report import report
from bench.server import Json, Server
from infra.load.workload import ORDINARY_IDS

STREAMS = workloads.varied(clients=4, requests=4, prompt_tokens=256, output_tokens=96)


def answer(server: Server) -> Json:
    """The prompt's scores come from a prefill, and the answer's from overlapped, replayed decodes."""
    prompt = random.Random(0).choices(ORDINARY_IDS, k=300)
    parameters = {"max_new_tokens": 48, "ignore_eos": True, "decoder_input_details": True}
    details = server.call("/generate", {"inputs": prompt, "parameters": parameters}).json["details"]
    tokens = details["prefill"] + details["tokens"]
    return {"ids": [each["id"] for each in tokens], "logprobs": [each["logprob"] for each in tokens[1:]], "prompt": 300}


def heal(server: Server, order: Path, fault: str, spin_seconds: float) -> Json:
    before = server.settled()
    order.write_text(f"{fault} {spin_seconds}")
    traces = workloads.run(server, STREAMS)  # raises unless every answer is whole
    after = server.status_when(state="ready")
    if after["restarts"] != before["restarts"] + 1:
        raise RuntimeError(f"the fault {fault!r} led to {after['restarts'] - before['restarts']} restarts instead of 1")
    incident = after["incidents"][-1]
    server.line("Incident", detected_at=incident["timestamp"])
    started = server.logged("Engine started")[-1]
    parts = {name: value for name, value in started.items() if name.endswith("_ms")}
    pause_ms = round(1000 * max(trace.longest_pause for trace in traces))
    return {name: incident[name] for name in ("cause", "phase", "rank", "gpus")} | {
        "pause_ms": pause_ms,
        "weights_were_prepared": started["weights_were_prepared"],
        "parts": {
            "detect_ms": incident["detect_ms"],
            "kill_and_fork_ms": incident["recover_ms"] - sum(parts.values()),
            **parts,
            "refill_ms": pause_ms - incident["duration_ms"],
        },
    }


def run(job: Job) -> None:
    private = Path(tempfile.mkdtemp(dir=job.scratch))
    order = private / "fault"
    flags = ["--model-id", job.folder, "--num-shard", str(job.shards), *job.flags]
    with Server(*flags, command=faulty.COMMAND, env={faulty.VARIABLE: str(order), "TMPDIR": str(private)}) as server:
        connected = server.line("Connected")
        names = ("start_seconds", "dtype", "attention", "fused_kernels", "graph_rows", "max_total_tokens")
        pool_tokens = server.status()["kv_tokens_total"]
        report(**{name: connected[name] for name in names}, pool_tokens=pool_tokens)
        report(failed_self_checks=[line["kernel"] for line in server.logged("A kernel failed its self-check")])
        [path] = private.glob("*/engine.sock")
        repeat = {"answer": answer(server), "dtype": connected["dtype"], "decode": {}}
        repeat["prefill"] = speed.prefill(path, connected["max_input_tokens"])
        for rows in job.batches:
            job.served.write_text(json.dumps(repeat))
            if (prompt_tokens := speed.prompt_tokens_for(rows, pool_tokens)) > 0:
                repeat["decode"][rows] = speed.decode(path, rows, prompt_tokens)
            else:
                report(**{f"decode_{rows}": "not run: the KV pool is too small"})
            report(prefill=repeat["prefill"], decode=repeat["decode"])
        job.served.write_text(json.dumps(repeat))
        heals = {"kill": heal(server, order, "kill", 0)}
        # Well past the watchdog's floor, which grows with the time that a start takes.
        spin_seconds = 10 + heals["kill"]["pause_ms"] / 1000
        for fault in ("spin", "assert"):
            report(heals=heals)
            heals[fault] = heal(server, order, fault, spin_seconds)
        report(heals=heals)
