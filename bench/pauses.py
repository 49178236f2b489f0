"""The pause that a heal causes under each load, with the default watchdog: `python -m bench.pauses`."""

import argparse
import signal
import threading
import time
from contextlib import AbstractContextManager
from itertools import pairwise

from bench import workloads
from bench.report import report
from bench.server import MODEL, Json, Server, wait_for
from bench.workloads import WARM_UP, WORKLOADS, varied
from mainstay.infra.bench.workload import Workload

FAULTS = {"crash": signal.SIGKILL, "hang": signal.SIGSTOP}
QUIET_TOKENS = 12  # of every stream, before a fault and after it
_MAX_TOKENS = 2000
_SLOWEST_SECONDS = 3600


class Streams(AbstractContextManager["Streams"]):
    """A workload's first requests, one for each client. They go on until they are closed."""

    def __init__(self, server: Server, workload: Workload) -> None:
        prompts = [request.prompt for request in workload.draw()][: workload.clients]
        self._arrivals: list[list[float]] = [[] for _ in prompts]
        self._closing = False
        self._threads = [
            threading.Thread(target=self._read, args=(server, prompt, arrivals), daemon=True)
            for prompt, arrivals in zip(prompts, self._arrivals, strict=True)
        ]
        for thread in self._threads:
            thread.start()

    def __exit__(self, *_: object) -> None:
        self._closing = True
        for thread in self._threads:
            thread.join()

    def advance(self, tokens: int) -> None:
        """Wait until every stream has had this many more tokens."""
        goals = [len(arrivals) + tokens for arrivals in self._arrivals]

        def have_advanced() -> bool:
            if not all(thread.is_alive() for thread in self._threads):
                raise RuntimeError("a stream has ended early")
            return all(len(arrivals) >= goal for arrivals, goal in zip(self._arrivals, goals, strict=True))

        wait_for(have_advanced, _SLOWEST_SECONDS)

    def longest_gap(self, since: float) -> float:
        """Return the longest time between two tokens of one stream, of which the second came after `since`."""
        pairs = (pair for arrivals in self._arrivals for pair in pairwise(arrivals[:]))
        return max(later - earlier for earlier, later in pairs if later > since)

    def _read(self, server: Server, prompt: list[int], arrivals: list[float]) -> None:
        body = {"inputs": prompt, "parameters": {"max_new_tokens": _MAX_TOKENS, "ignore_eos": True}}
        for event in server.stream("/generate_stream", body):
            if self._closing or "error" in event:
                return
            arrivals.append(time.monotonic())


def strike(server: Server, streams: Streams, signum: int) -> Json:
    """Signal the engine, and return the incident with the longest gap of any stream before the fault and across it."""
    quiet_since = time.monotonic()
    streams.advance(QUIET_TOKENS)
    usual_gap = streams.longest_gap(quiet_since)
    struck_at = time.monotonic()
    incident = server.line("Incident", engine_pid=server.signal_engine(signum))
    streams.advance(QUIET_TOKENS)
    return incident | {"usual_gap_s": usual_gap, "pause_s": streams.longest_gap(struck_at)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other arguments go to `mainstay serve`.")
    parser.add_argument("--model-id", default=MODEL)
    parser.add_argument("--long-tokens", type=int, default=4000, help="of each prompt in the last load")
    parser.add_argument("--rounds", type=int, default=3, help="of each fault; the worst is reported")
    arguments, flags = parser.parse_known_args()
    loads = {
        "4 streams": varied(clients=4, requests=4, prompt_tokens=32, output_tokens=1),
        "chat": WORKLOADS["chat"],
        "8 long streams": Workload(clients=8, requests=8, prompt_tokens=arguments.long_tokens, output_tokens=1),
    }
    with Server("--model-id", arguments.model_id, *flags) as server:
        workloads.run(server, WARM_UP)
        for load, workload in loads.items():
            with Streams(server, workload) as streams:
                streams.advance(2)
                for fault, signum in FAULTS.items():
                    heals = [strike(server, streams, signum) for _ in range(arguments.rounds)]
                    worst = max(heals, key=lambda heal: heal["pause_s"] - heal["usual_gap_s"])
                    seconds = {name: round(worst[name], 2) for name in ("pause_s", "usual_gap_s")}
                    names = ("detect_ms", "recover_ms", "longest_pause_ms", "kept_tokens", "recomputed_tokens")
                    report(load=load, fault=fault, **seconds, **{name: worst[name] for name in names})


if __name__ == "__main__":
    main()
