"""How long a short request waits for its first token beside one greedy request: `python -m bench.fairness`."""

import random
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

from bench.report import report
from bench.server import MODEL, Json, Server
from mainstay.infra.bench.workload import ORDINARY_IDS

MOST_STEPS = 10
SAMPLES, SECONDS_BETWEEN = 8, 0.25
_CHAT = "/v1/chat/completions"
_HELLO = {"messages": [{"role": "user", "content": "Hello"}]}
_SHORT = _HELLO | {"max_tokens": 1}
_SHORT_JSON = _SHORT | {"response_format": {"type": "json_object"}}


def _large_schema() -> Json:
    """About 160 KB, with as many optional properties in each object as are allowed."""
    properties = {f"property_{number}": {"type": "string"} for number in range(1000)}
    objects = {f"part_{number}": {"type": "object", "properties": properties} for number in range(4)}
    return {
        "type": "json_schema",
        "json_schema": {"name": "large", "schema": {"type": "object", "properties": objects}},
    }


def cases() -> dict[str, tuple[str, list[Json], Json]]:
    """Return for each case the greedy requests' route and bodies, and the short request."""
    long = {"prompt": random.choices(ORDINARY_IDS, k=3000), "max_tokens": 1}
    huge = {"inputs": "lorem ipsum dolor " * 105_000, "parameters": {"truncate": 10, "max_new_tokens": 1}}
    choices = [f"choice number {number} of many" for number in range(2000)]
    endless = _HELLO | {"ignore_eos": True, "max_tokens": 500}
    return {
        "120 answers with typical_p": (_CHAT, [endless | {"n": 120, "typical_p": 0.9}], _SHORT),
        "24 answers to a large schema": (_CHAT, [_HELLO | {"n": 24, "response_format": _large_schema()}], _SHORT_JSON),
        "128 answers": (_CHAT, [endless | {"n": 128}], _SHORT),
        "a prompt of 3,000 tokens": ("/v1/completions", [long], _SHORT),
        "128 answers with 20 top logprobs": (
            _CHAT,
            [endless | {"n": 128, "max_tokens": 200, "logprobs": True, "top_logprobs": 20}],
            _SHORT,
        ),
        "ten prompts of 1.9 MB": ("/invocations", [huge] * 10, _SHORT),
        "2,000 choices": (_CHAT, [_HELLO | {"guided_choice": choices}], _SHORT_JSON),
    }


def _steps(server: Server) -> float:
    return sum(value for name, value in server.metrics().items() if name.startswith("tgi_batch_inference_count"))


def _first_token(server: Server, body: Json) -> tuple[float, float]:
    """Return the engine's steps and the milliseconds that passed while the request was open."""
    before, began = _steps(server), time.monotonic()
    reply = server.call(_CHAT, body)
    milliseconds = 1000 * (time.monotonic() - began)
    if reply.status != 200:
        raise RuntimeError(f"the short request got {reply.status}: {reply.body!r}")
    return _steps(server) - before, milliseconds


def measure(server: Server, route: str, greedy: list[Json], short: Json) -> Json:
    _, alone_ms = min(_first_token(server, short) for _ in range(3))
    with ExitStack() as connections, ThreadPoolExecutor(len(greedy)) as senders:
        for connection in senders.map(lambda body: server.send(route, body), greedy):
            connections.enter_context(closing(connection))
        samples = []
        for _ in range(SAMPLES):
            samples.append(_first_token(server, short))
            time.sleep(SECONDS_BETWEEN)
    server.idle()
    steps, milliseconds = zip(*samples, strict=True)
    return {"most_steps": int(max(steps)), "longest_ms": round(max(milliseconds)), "alone_ms": round(alone_ms)}


def main() -> int:
    with Server("--model-id", MODEL) as server:
        figures = []
        for name, case in cases().items():
            figures.append(measure(server, *case))
            report(beside=name, **figures[-1])
        incidents = server.status()["incidents"]
        statuses = sorted({line["status"] for line in server.logged(target="text_generation_router::server")})
        report(incidents=len(incidents), statuses=statuses)
    return int(bool(incidents) or any(each["most_steps"] > MOST_STEPS for each in figures))


if __name__ == "__main__":
    sys.exit(main())
