"""Checks that random faults change no answer, and that a busy machine causes none: `python -m bench.chaos`."""

import argparse
import random
import signal
import subprocess
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle
from threading import Event

from bench import workloads
from bench.report import report
from bench.server import MODEL, Server
from bench.workloads import WORKLOADS, complete, varied
from mainstay.infra.bench.workload import Request

SIGNALS = (signal.SIGKILL, signal.SIGKILL, signal.SIGKILL, signal.SIGSTOP)
LONGEST_QUIET_SECONDS = 2.0
SAMPLED = {"temperature": 0.9, "top_p": 0.95, "repetition_penalty": 1.1, "frequency_penalty": 0.2}


def faults(arguments: argparse.Namespace) -> None:
    """Check that each answer under random faults is the one that the same request got without them."""
    rng = random.Random(arguments.seed)
    stop = Event()
    requests = list(enumerate(varied(clients=8, requests=32, prompt_tokens=96, output_tokens=48).draw()))
    # The KV cache holds a third of the prompts, so that pages are evicted and written again all through the run.
    flags = ("--model-id", arguments.model_id, "--dtype", "float32", "--max-batch-total-tokens", "1536")
    with Server(*flags) as server, ThreadPoolExecutor(8) as clients:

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
                if stop.wait(rng.uniform(0, LONGEST_QUIET_SECONDS)):
                    break
                server.signal_engine(rng.choice(SIGNALS))
                server.status_when(restarts=count + 1, state="ready")
        finally:
            stop.set()
        outcomes = [outcome for future in running for outcome in future.result()]
        counts = {name: outcomes.count(name) for name in ("same", "changed", "lost")}
        metrics = server.metrics()
        report(**server.status()["incident_counts"], resumes=metrics["mainstay_resumes_total"], **counts)
        report(
            phases=Counter(incident["phase"] for incident in server.logged("Incident")),  # `forward` writes pages
            cold_heals=len(server.logged("Dropping the kept memory")),
            recomputed_tokens=metrics["mainstay_recomputed_tokens_total"],
        )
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
    parts = {"faults": faults, "hog": hog}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", action="append", choices=parts, help="repeat for several; default: all")
    parser.add_argument("--model-id", default=MODEL)
    parser.add_argument("--faults", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0, help="of the faults' times and kinds")
    parser.add_argument("--hog-seconds", type=float, default=600)
    arguments = parser.parse_args()
    for name in arguments.only or parts:
        parts[name](arguments)


if __name__ == "__main__":
    main()
