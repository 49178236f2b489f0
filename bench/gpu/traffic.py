"""What users really send: sampled requests, arrivals among running streams, and one long request among short ones.

Each is measured beside plain greedy decoding in the same server. Arrivals are paced by the engine's steps, so that a
slow card gets the same mix as a fast one.
"""

import statistics
import time
from collections.abc import Callable
from functools import partial

from msgspec import structs

from bench.gpu import attention, speed
from bench.gpu.job import Job, attempt
from bench.gpu.server import BenchServer
from bench.gpu.session import GREEDY, Session, Stream
from bench.report import report
from bench.server import Json
from mainstay.engine.protocol.messages import Sampling

TOP_P = Sampling(temperature=0.7, top_p=0.9)
PENALIZED = structs.replace(TOP_P, repetition_penalty=1.1, presence_penalty=0.5, frequency_penalty=0.5)
SAMPLINGS = {"greedy": GREEDY, "top_p": TOP_P, "top_p_and_penalties": PENALIZED}
SAMPLED_PROMPT_TOKENS = 1000

SHORT_TOKENS = 256
STREAM_TOKENS = 512  # more than any measure needs
TIMED_STEPS = 48
ARRIVALS, STEPS_BETWEEN_ARRIVALS, ARRIVAL_NEW_TOKENS = 24, 4, 8
LONG_TOKENS, REHEARSED_LONG_TOKENS = 32_000, 3000


def sampling(server: BenchServer, rows: int) -> Json:
    figures = {name: speed.decode(server, rows, SAMPLED_PROMPT_TOKENS, each) for name, each in SAMPLINGS.items()}
    for each in figures.values():
        if "tokens_per_s" in each:
            each["over_greedy"] = round(each["tokens_per_s"] / figures["greedy"]["tokens_per_s"], 2)
    return {"rows": rows, **figures}


def arrivals(server: BenchServer, rows: int) -> Json:
    if server.prompt_tokens_for(rows + ARRIVAL_NEW_TOKENS, SHORT_TOKENS, STREAM_TOKENS) < SHORT_TOKENS:
        return {"not_run": "the KV pool is too small"}
    with Session(server.engine_socket) as session:
        streams, arrived = _running(session, rows), []

        def arrive() -> None:
            for _ in range(ARRIVALS):
                arrived.extend(session.submit(1, SHORT_TOKENS, ARRIVAL_NEW_TOKENS))
                _advance(session, streams, STEPS_BETWEEN_ARRIVALS)

        alone_ms = _step_ms(streams, partial(_advance, session, streams, TIMED_STEPS))
        mixed_ms = _step_ms(streams, arrive)
        first_tokens_ms = [1000 * (each.arrivals[0] - each.sent) for each in session.finish(arrived)]
    return {
        "rows": rows,
        "step_ms": alone_ms,
        "step_ms_among_arrivals": mixed_ms,
        "slowdown": round(mixed_ms / alone_ms, 2),
        "median_first_token_ms": round(statistics.median(first_tokens_ms), 1),
        "longest_first_token_ms": round(max(first_tokens_ms), 1),
    }


def long_request(server: BenchServer, rows: int, wanted_tokens: int) -> Json:
    page_tokens = server.connected["page_tokens"]
    room = server.pool_tokens - rows * (SHORT_TOKENS + STREAM_TOKENS + page_tokens)
    tokens = min(wanted_tokens, min(room, server.connected["max_total_tokens"]) - 2 * TIMED_STEPS)
    if tokens <= SHORT_TOKENS:
        return {"not_run": "the KV pool is too small"}
    with Session(server.engine_socket) as session:
        streams = _running(session, rows)
        alone_ms = _step_ms(streams, partial(_advance, session, streams, TIMED_STEPS))
        [long] = session.submit(1, tokens, 2 * TIMED_STEPS)
        prefill_ms = _step_ms(streams, partial(session.wait, lambda: len(long.arrivals) > 1))
        beside_ms = _step_ms(streams, partial(_advance, session, streams, TIMED_STEPS))
    return {
        "rows": rows,
        "prompt_tokens": tokens,
        "first_token_ms": round(1000 * (long.arrivals[0] - long.sent)),
        "step_ms": alone_ms,
        "step_ms_during_its_prefill": prefill_ms,
        "step_ms_during_its_decode": beside_ms,
        "slowdown": round(beside_ms / alone_ms, 2),
    }


def _running(session: Session, rows: int) -> list[Stream]:
    """Return short requests that have all begun to decode."""
    streams = session.submit(rows, SHORT_TOKENS, STREAM_TOKENS)
    session.wait(lambda: all(len(each.arrivals) > 2 for each in streams))
    return streams


def _advance(session: Session, streams: list[Stream], steps: int) -> None:
    goal = len(streams[-1].arrivals) + steps
    session.wait(lambda: len(streams[-1].arrivals) >= goal)


def _step_ms(streams: list[Stream], wait: Callable[[], None]) -> float:
    """Return the mean time between a stream's tokens while `wait` runs."""
    began, before = time.monotonic(), sum(len(each.arrivals) for each in streams)
    wait()
    if any(each.ended for each in streams):
        raise RuntimeError("a stream ended while it was being timed")
    steps = (sum(len(each.arrivals) for each in streams) - before) / len(streams)
    return round(1000 * (time.monotonic() - began) / steps, 2)


def run(job: Job) -> None:
    most_rows = job.batches[-1]
    measures = {
        "sampling": partial(sampling, rows=most_rows),
        "arrivals": partial(arrivals, rows=most_rows // 4),
        "long_request": partial(
            long_request, rows=most_rows // 2, wanted_tokens=REHEARSED_LONG_TOKENS if job.rehearsal else LONG_TOKENS
        ),
    }
    with BenchServer(job) as server:
        for name, measure in measures.items():
            with attempt(name):
                server.idle()
                report(**{name: measure(server)})
    attention.measure(job)
