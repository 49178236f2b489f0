"""What faults cost callers, with the default watchdog: `python -m bench.chaos`."""

import argparse
import os
import random
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle, islice
from threading import Event

from bench import workloads
from bench.report import report
from bench.server import MODEL, Server
from bench.workloads import WARM_UP, WORKLOADS, complete, varied
from mainstay.infra.bench.workload import ORDINARY_IDS, Request

FAULTS = {"crash": signal.SIGKILL, "hang": signal.SIGSTOP}
FOUR_STREAMS = varied(clients=4, requests=4, prompt_tokens=32, output_tokens=256)
SAMPLED = {"temperature": 0.9, "top_p": 0.95, "repetition_penalty": 1.1, "frequency_penalty": 0.2}


def steps(server: Server) -> float:
    return sum(value for name, value in server.metrics().items() if name.startswith("tgi_batch_inference_success"))


def pause(server: Server, requests: list[Request], signum: int, after_steps: int) -> dict[str, float]:
    """Signal the engine, and measure the longest gap in any stream beside the time to recompute the contexts."""
    with ThreadPoolExecutor(len(requests)) as clients:
        goal = steps(server) + after_steps
        streams = [clients.submit(complete, server, *request) for request in requests]
        while steps(server) < goal:
            time.sleep(0.2)
        faulted = time.monotonic()
        pid = server.signal_engine(signum)
        traces = [stream.result() for stream in streams]
        contexts = [
            len(prompt) + sum(arrival < faulted for arrival in trace.arrivals)
            for (prompt, _), trace in zip(requests, traces, strict=True)
            if trace.arrivals[-1] > faulted
        ]
        began = time.monotonic()
        list(clients.map(lambda tokens: complete(server, random.choices(ORDINARY_IDS, k=tokens), 1), contexts))
    incident = server.line("Incident", engine_pid=pid)
    return {
        "longest_pause_s": round(max(trace.longest_pause for trace in traces), 2),
        "detect_s": incident["detect_ms"] / 1000,
        "recover_s": incident["recover_ms"] / 1000,
        "refill_s": round(time.monotonic() - began, 2),
        "context_tokens": sum(contexts),
    }


def pauses(arguments: argparse.Namespace) -> None:
    """Measure the pause that each kind of fault causes, under each load."""
    with Server("--model-id", arguments.model_id) as server:
        workloads.run(server, WARM_UP)
        for name, signum in FAULTS.items():
            for after_steps in (32, 128, 224):
                requests = [Request(prompt, FOUR_STREAMS.output_tokens) for prompt, _ in FOUR_STREAMS.draw()]
                figures = pause(server, requests, signum, after_steps)
                report(load="4 streams", fault=name, at_step=after_steps, **figures)
            chat = WORKLOADS["chat"]
            figures = pause(server, list(islice(chat.draw(), chat.clients)), signum, after_steps=64)
            report(load="chat", fault=name, at_step=64, **figures)
        with ThreadPoolExecutor(1) as background:
            traces = background.submit(workloads.run, server, FOUR_STREAMS)
            os.kill(server.status_when(running=FOUR_STREAMS.clients)["standby_pid"], signal.SIGKILL)
        longest = max(trace.longest_pause for trace in traces.result())
        report(load="4 streams", fault="standby", longest_pause_s=round(longest, 2))


def faults(arguments: argparse.Namespace) -> None:
    """Check that each answer under random faults is the one that the same request got without them."""
    rng = random.Random(arguments.seed)
    stop = Event()
    requests = list(enumerate(varied(clients=8, requests=32, prompt_tokens=32, output_tokens=48).draw()))
    with Server("--model-id", arguments.model_id, "--dtype", "float32") as server, ThreadPoolExecutor(8) as clients:

        def answer(seed: int, request: Request) -> str:
            return complete(server, request[0], request[1], seed=seed, **SAMPLED).text

        wanted = list(clients.map(lambda seeded: answer(*seeded), requests))

        def client(first: int) -> list[str]:
            outcomes = []
            for seed, request in cycle(requests[first::8]):
                try:
                    outcomes.append("same" if answer(seed, request) == wanted[seed] else "changed")
                except RuntimeError as error:
                    outcomes.append("lost")
                    report(error=str(error))
                    stop.set()
                if stop.is_set():
                    break
            return outcomes

        running = [clients.submit(client, first) for first in range(8)]
        try:
            for count in range(arguments.faults):
                if stop.wait(rng.uniform(0, 6)):
                    break
                server.signal_engine(rng.choice(list(FAULTS.values())))
                server.status_when(restarts=count + 1, state="ready")
        finally:
            stop.set()
        outcomes = [outcome for future in running for outcome in future.result()]
        counts = {name: outcomes.count(name) for name in ("same", "changed", "lost")}
        report(**server.status()["incident_counts"], resumes=server.metrics()["mainstay_resumes_total"], **counts)
    if counts["same"] != len(outcomes):
        raise SystemExit("requests were lost or changed")


def hog(arguments: argparse.Namespace) -> None:
    """Check that an engine which shares its cores with a CPU hog is never taken for hung."""
    spin = f"import time\nend = time.monotonic() + {arguments.hog_seconds + 600}\nwhile time.monotonic() < end: pass"
    with Server("--model-id", arguments.model_id) as server, subprocess.Popen([sys.executable, "-c", spin]) as spinner:
        try:
            began = time.monotonic()
            traces = []
            for name in cycle(("chat", "long", "prefix")):
                if time.monotonic() - began >= arguments.hog_seconds:
                    break
                traces += workloads.run(server, WORKLOADS[name])
        finally:
            spinner.kill()
        restarts = server.status()["restarts"]
        report(seconds=round(time.monotonic() - began), requests=len(traces), restarts=restarts)
    if restarts:
        raise SystemExit("a busy engine was taken for a hung one")


def main() -> None:
    parts = {"pauses": pauses, "faults": faults, "hog": hog}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", action="append", choices=parts, help="repeat for several; default: all")
    parser.add_argument("--model-id", default=MODEL)
    parser.add_argument("--faults", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0, help="of the faults' times and kinds")
    parser.add_argument("--hog-seconds", type=float, default=600)
    arguments = parser.parse_args()
    for name in arguments.only or parts:
        parts[name](arguments)


if __name__ == "__main__":
    main()
