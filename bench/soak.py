"""Unruly and greedy callers, and faults of every process: `python -m bench.soak`. Exits 1 if a promise breaks."""

import argparse
import http.client
import json
import statistics
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from threading import Event

import psutil
from tqdm import tqdm

from bench.server import MAINSTAY, MODEL, Json, Server
from bench.soak_callers import POOL_TOKENS, Attempt, Caller, GreedyCaller
from bench.soak_faults import Faults, on_small_disk

CALLERS = 6
REQUESTS = "text_generation_router::server"
# How far the last quarter may be above the third: a share, and an amount.
GROWTH = {"megabytes": (0.03, 15), "descriptors": (0.0, 10), "threads": (0.0, 6)}
LEAVING_SECONDS = 3.0  # how long a worker may still hold a request whose caller has left


def save_tiny_model(folder: str) -> str:
    from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4, "num_hidden_layers": 2}
    LlamaForCausalLM(LlamaConfig.from_dict(sizes | {"vocab_size": len(tokenizer)})).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def usage(server: Server) -> dict[str, float]:
    """Sum the memory, descriptors and threads of the server's processes.

    The engine is counted apart and the first worker not at all, so that their sawtooth hides no other's leak.
    """
    totals: dict[str, float] = {}
    status = server.status()
    engines = status["engine_pids"]
    for process in [process for process in server.family() if process.pid not in status["worker_pids"][:1]]:
        with suppress(psutil.Error):
            amounts = (process.memory_info().rss / 1e6, process.num_fds(), process.num_threads())
            for name, amount in zip(GROWTH, amounts, strict=True):
                key = f"{'engine' if process.pid in engines else 'others'} {name}"
                totals[key] = totals.get(key, 0) + amount
    return totals


def growth_problems(samples: list[dict[str, float]]) -> Iterator[str]:
    quarter = len(samples) // 4
    for key in sorted({key for sample in samples for key in sample}):
        series = [sample.get(key, 0) for sample in samples]
        levels = [statistics.median(series[index * quarter : (index + 1) * quarter]) for index in range(4)]
        print(json.dumps({"usage": key, "by_quarter": [round(level) for level in levels]}))
        share, amount = GROWTH[key.split()[1]]
        # Over the quarter before it, or twice as far over the one before that.
        if any(levels[3] > levels[3 - back] * (1 + back * share) + back * amount for back in (1, 2)):
            yield f"{key} did not level off: {[round(level) for level in levels]}"


def ending_problems(lines: list[Json], attempts: list[Attempt], worker_fault_times: Sequence[float]) -> Iterator[str]:
    """Check how each request ended. Only one that was open when a worker was killed or frozen may be lost."""
    logged: dict[str, list[int]] = {}
    for line in lines:
        if line.get("target") == REQUESTS:
            logged.setdefault(line["request_id"], []).append(line["status"])
        if "exception" in line or line["message"] == "Incomplete generation":
            yield f"the log has {line}"
    for request_id, kind, began, ended, statuses, error in attempts:
        in_log = logged.get(request_id, [])
        at_risk = any(began < at + 1 and at < ended + LEAVING_SECONDS for at in worker_fault_times)
        left = 499 in statuses
        cut = isinstance(error, ConnectionError | http.client.HTTPException)
        lines_due = 1 if statuses else 0
        if len(in_log) > 1:
            yield f"{request_id} ({kind}) was logged more than once: {in_log}"
        elif at_risk and (in_log == [500] or left or cut):
            continue  # with no line it was never accepted, which `count_problems` checks
        elif error:
            yield f"{request_id} ({kind}): {error!r}"
        elif len(in_log) != lines_due or not statuses.issuperset(in_log):
            yield f"{request_id} ({kind}) should have ended once with one of {statuses}, and the log has {in_log}"


def count_problems(lines: list[Json], metrics: dict[str, float]) -> Iterator[str]:
    arrived = metrics["tgi_request_count"]
    ended = sum(value for name, value in metrics.items() if name.startswith(("tgi_request_succ", "tgi_request_fail")))
    logged = sum(line.get("target") == REQUESTS for line in lines)
    if not arrived == ended == logged:
        yield f"{arrived:.0f} requests arrived, {ended:.0f} ended and {logged} were logged"


def incident_problems(lines: list[Json], victims: list[tuple[str, int]]) -> Iterator[str]:
    incidents = [line for line in lines if line["message"] == "Incident"]
    due = Counter(victims)
    seen = Counter((incident["process"], incident["pid"]) for incident in incidents)
    for process, pid in due - seen:
        yield f"no incident for the {process} {pid}"
    for victim in seen - due:
        matching = [incident for incident in incidents if (incident["process"], incident["pid"]) == victim]
        yield f"a false incident: {matching}"
    for incident in incidents:
        if incident["blamed"]:
            yield f"an innocent request was blamed: {incident['blamed']}"
    lost = {line["key"] for line in lines if line.get("target") == REQUESTS and line["status"] == 500}
    explained = {key for incident in incidents if incident["process"] == "worker" for key in incident["requests"]}
    if unexplained := lost ^ explained:
        yield f"the lost requests are not those of the workers' incidents: {sorted(unexplained)}"


def pool_problems(server: Server) -> Iterator[str]:
    try:
        server.idle()
    except TimeoutError:
        yield f"it never became idle: {server.status()}"
        return
    prompt = [777] * (server.call("/info").json["max_total_tokens"] - 8)
    body = {"inputs": prompt, "parameters": {"max_new_tokens": 8, "ignore_eos": True}}
    if (reply := server.call("/invocations", body, {"x-request-id": "whole-pool"})).status != 200:
        yield f"a request for the whole pool got {reply.status}: {reply.body!r}"
    server.line_of("whole-pool")  # so the log has caught up


def soak(server: Server, faults: Faults, arguments: argparse.Namespace) -> list[str]:
    callers = [Caller(server, number, arguments.seed) for number in range(CALLERS)]
    callers.append(GreedyCaller(server, CALLERS, arguments.seed))
    server.call("/generate", {"inputs": "a", "parameters": {"max_new_tokens": 1}})
    problems = []
    samples = []
    stop = Event()
    began = time.monotonic()
    seconds = round(arguments.minutes * 60)
    with ThreadPoolExecutor(len(callers)) as threads, tqdm(total=seconds, unit="s", disable=None) as bar:
        running = [threads.submit(caller.run, stop) for caller in callers]
        try:
            while (elapsed := time.monotonic() - began) < seconds:
                if (status := server.call("/ping").status) != 200:
                    problems.append(f"/ping said {status} after {elapsed:.0f} s")
                samples.append(usage(server))
                if elapsed >= (len(faults.inflicted) + 0.5) * arguments.fault_seconds:
                    faults.inflict_next()
                time.sleep(1)
                bar.update(int(elapsed) - bar.n)
        finally:
            stop.set()
        for future in running:
            future.result()
    faults.wait_until_healed()
    problems += pool_problems(server)
    lines = server.logged()
    metrics = server.metrics()
    attempts = [attempt for caller in callers for attempt in caller.attempts]
    problems += incident_problems(lines, faults.victims)
    problems += count_problems(lines, metrics)
    problems += ending_problems(lines, attempts, faults.worker_fault_times)
    problems += growth_problems(samples)
    engine_faults = sum(process == "engine" for process, _ in faults.victims)
    if (restarts := server.status()["restarts"]) != engine_faults:
        problems.append(f"{engine_faults} faults of the engine gave {restarts} restarts")
    figures = {
        "requests": len(attempts),
        "kinds": Counter(attempt.kind for attempt in attempts),
        "faults": Counter(faults.inflicted),
        "resumes": metrics["mainstay_resumes_total"],
        "lost_with_a_worker": metrics.get('tgi_request_failure{err="incomplete"}', 0),
    }
    print(json.dumps(figures))
    return problems


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=30)
    parser.add_argument("--fault-seconds", type=float, default=30, help="the time between faults")
    parser.add_argument("--model-id", help="by default a tiny one with random weights")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    if arguments.minutes < 1 or arguments.fault_seconds < 10:
        parser.error("--minutes must be 1 or more, and --fault-seconds 10 or more")
    with tempfile.TemporaryDirectory() as folder:
        model = arguments.model_id or save_tiny_model(str(Path(folder, "tiny")))
        temporary = Path(folder, "temporary")
        temporary.mkdir()
        if not (prefix := on_small_disk(temporary)):
            print("This user may not mount a small disk, so the temporary folder is never filled", file=sys.stderr)
        flags = ("--model-id", model, "--max-batch-total-tokens", str(POOL_TOKENS))
        with Server(*flags, command=[*prefix, *MAINSTAY], env={"TMPDIR": str(temporary)}) as server:
            problems = soak(server, Faults(server, temporary, can_fill=bool(prefix), seed=arguments.seed), arguments)
    for problem in problems[:30]:
        print(problem, file=sys.stderr)
    print(f"{len(problems)} problems" if problems else "Every check passed")
    return 1 if problems else 0


if __name__ == "__main__":
    sys.exit(main())
