"""What the HTTP side costs, against an engine that costs nothing: `python -m bench.handler [PART ...]`.

Figures named `cpu` are CPU time of gunicorn's workers. The others are wall time, and need an idle machine.
"""

import argparse
import http.client
import json
import selectors
import socket
import statistics
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager

import psutil

from bench import free_engine
from bench.server import Json, Server, wait_for, wire

STREAMS = 256
MAX_CONCURRENT = 128
USER = {"role": "user", "content": "What is the tide doing in the harbour this morning?"}
SENTENCE = "The tide rose over the wall. "


def _report(**figures: object) -> None:
    print(json.dumps(figures), flush=True)


def _bodies(tokens: int, stream: bool) -> dict[str, Json]:
    return {
        "tgi": {"inputs": USER["content"], "parameters": {"max_new_tokens": tokens}, "stream": stream},
        "chat": {"messages": [USER], "max_tokens": tokens, "stream": stream},
        "completions": {"prompt": USER["content"], "max_tokens": tokens, "stream": stream},
    }


@contextmanager
def _serving(workers: int, max_concurrent: int, step_seconds: float = 0.0) -> Iterator[Server]:
    flags = ("--validation-workers", str(workers), "--max-concurrent-requests", str(max_concurrent))
    with free_engine.server(*flags, step_seconds=step_seconds) as server:
        for body in [*_bodies(2, stream=True).values()] * 10:
            server.call("/invocations", body)
        wait_for(lambda: _cpu_of(server, lambda: time.sleep(0.3)) < 0.01)  # each worker has loaded its tokenizer
        yield server


def _cpu_of(server: Server, work: Callable[[], object]) -> float:
    def seconds(processes: list[psutil.Process]) -> float:
        return sum(sum(process.cpu_times()[:2]) for process in processes)

    workers = server.workers()
    before = seconds(workers)
    work()
    return seconds(workers) - before


def _at_once(port: int, requests: Sequence[bytes]) -> list[bytes]:
    """Send all requests, and return the replies. None is parsed meanwhile, which leaves the cores to the server."""
    with ExitStack() as stack, selectors.DefaultSelector() as selector:
        replies = [bytearray() for _ in requests]
        for request, reply in zip(requests, replies, strict=True):
            sock = stack.enter_context(socket.create_connection(("127.0.0.1", port)))
            sock.sendall(request)
            selector.register(sock, selectors.EVENT_READ, (sock, reply))
        while selector.get_map():
            if not (ready := selector.select(60)):
                raise TimeoutError("the server has been silent for a minute")
            for key, _ in ready:
                sock, reply = key.data
                if data := sock.recv(1 << 18):
                    reply += data
                else:
                    selector.unregister(sock)
            time.sleep(0.005)
    return list(map(bytes, replies))


def _stream_all(server: Server, body: Json, tokens: int) -> Json:
    replies: list[bytes] = []
    began = time.monotonic()
    cpu = _cpu_of(server, lambda: replies.extend(_at_once(server.port, [wire("/invocations", body)] * STREAMS)))
    seconds = time.monotonic() - began
    if any(reply.count(b"data: {") < tokens or b'"generated_tokens":%d' % tokens not in reply for reply in replies):
        raise RuntimeError("a stream did not give an event for each token")
    events = STREAMS * tokens
    return {"events_per_cpu_second": round(events / cpu), "events_per_second": round(events / seconds)}


def streams(args: argparse.Namespace) -> None:
    """Measure streaming. At a GPU's pace each token is written alone; flat out, several share a write."""
    for pace, step_seconds in {"8,000 a second": STREAMS / 8000 / args.workers, "flat out": 0.0}.items():
        with _serving(args.workers, STREAMS, step_seconds) as server:
            for dialect, body in _bodies(args.tokens, stream=True).items():
                _report(part="streams", engine=pace, dialect=dialect, **_stream_all(server, body, args.tokens))


def _round_trips(server: Server, body: Json, count: int) -> Json:
    times: list[float] = []

    def send_all() -> None:
        with closing(http.client.HTTPConnection("127.0.0.1", server.port)) as connection:
            for data in [json.dumps(body).encode()] * count:
                began = time.monotonic()
                connection.request("POST", "/invocations", data)
                response = connection.getresponse()
                reply = response.read()
                times.append((time.monotonic() - began) * 1000)
                if response.status != 200:
                    raise RuntimeError(reply)

    cpu_ms = round(_cpu_of(server, send_all) / count * 1000, 2)
    return {"cpu_ms": cpu_ms, "median_ms": round(statistics.median(times), 2), "longest_ms": round(max(times), 2)}


def latency(args: argparse.Namespace) -> None:
    """Measure the round trip of a one-token request. All of it counts as added latency, the client's share too."""
    with _serving(args.workers, MAX_CONCURRENT) as server:
        for dialect, body in _bodies(1, stream=False).items():
            _report(part="latency", dialect=dialect, **_round_trips(server, body, 500))


def overload(args: argparse.Namespace) -> None:
    """Send ten times the concurrency limit at once, and call `/ping` all the while."""
    requests = [wire("/invocations", _bodies(150, stream=True)["chat"])] * (10 * MAX_CONCURRENT)
    with _serving(max(args.workers, 2), MAX_CONCURRENT, step_seconds=0.04) as server, ThreadPoolExecutor(1) as thread:
        flood = thread.submit(_at_once, server.port, requests)
        pings = []
        while not flood.done():
            began = time.monotonic()
            if server.call("/ping").status != 200:
                raise RuntimeError("/ping failed")
            pings.append(time.monotonic() - began)
            time.sleep(0.02)
        statuses = Counter(reply[9:12].decode() for reply in flood.result())
        _report(part="overload", statuses=statuses, pings=len(pings), longest_ping_ms=round(max(pings) * 1000))


def _schema(properties: int) -> Json:
    return {"type": "object", "properties": {f"field_{n}": {"type": "string"} for n in range(properties)}}


def _tools(count: int) -> list[Json]:
    return [{"type": "function", "function": {"name": f"tool_{n}", "parameters": _schema(5)}} for n in range(count)]


# Each with a size that is large for real use, and the body of any size.
_SIZES: dict[str, tuple[int, Callable[[int], Json]]] = {
    "prompt sentences": (1000, lambda size: {"prompt": SENTENCE * size}),
    "prompt ids": (8000, lambda size: {"prompt": [500] * size}),
    "messages": (200, lambda size: {"messages": [USER] * size}),
    "tools": (40, lambda size: {"messages": [USER], "tools": _tools(size)}),
    "forced tools": (40, lambda size: {"messages": [USER], "tools": _tools(size), "tool_choice": "required"}),
    "schema properties": (100, lambda size: {"prompt": "a", "guided_json": _schema(size)}),
    "choices": (200, lambda size: {"prompt": "a", "guided_choice": [f"label {n}" for n in range(size)]}),
    "regex alternatives": (80, lambda size: {"prompt": "a", "guided_regex": "|".join(f"w{n}" for n in range(size))}),
    "stop characters": (100, lambda size: {"prompt": "a", "stop": [letter * size for letter in "wxyz"]}),
    "biased ids": (300, lambda size: {"prompt": "a", "logit_bias": dict.fromkeys(map(str, range(size)), 1)}),
    "answer tokens": (500, lambda size: {"prompt": "a", "max_tokens": size}),
}


def sizes(args: argparse.Namespace) -> None:
    """Measure each input at two sizes. A `growth` of 10 or less means that cost grows no faster than the input."""
    with _serving(1, MAX_CONCURRENT) as server:
        for name, (size, body) in _SIZES.items():
            usual = _round_trips(server, {"max_tokens": 1} | body(size), 40)["cpu_ms"]
            large = _round_trips(server, {"max_tokens": 1} | body(10 * size), 10)["cpu_ms"]
            growth = round(large / usual, 1)
            _report(part="sizes", input=name, size=size, cpu_ms=usual, ten_times_cpu_ms=large, growth=growth)


def main() -> None:
    parts = {part.__name__: part for part in (streams, latency, overload, sizes)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(parts)}; by default all")
    parser.add_argument("--workers", type=int, default=1, help="gunicorn's workers; each needs a core")
    parser.add_argument("--tokens", type=int, default=256, help="of each stream")
    args = parser.parse_args()
    if unknown := set(args.parts) - parts.keys():
        parser.error(f"there is no part {unknown.pop()!r}")
    for name in args.parts or parts:
        parts[name](args)


if __name__ == "__main__":
    main()
