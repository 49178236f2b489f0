"""Mixed and unruly callers, with an engine fault every minute: `python -m bench.soak`. Exits 1 if a promise breaks."""

import argparse
import http.client
import json
import random
import re
import signal
import socket
import statistics
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from itertools import count, cycle
from pathlib import Path
from threading import Event

import psutil
from tqdm import tqdm

from bench.server import MODEL, Json, Server, wait_for, wire

CALLERS = 6
POOL_TOKENS = 1024  # less than the callers want together, so that some are preempted
SHARED_PREFIX = list(range(500, 660))
DIGITS = "[0-9]{4}-[a-f]{3}"
SCHEMA = {
    "type": "object",
    "properties": {"up": {"type": "boolean"}},
    "required": ["up"],
    "additionalProperties": False,
}
BAD_BODIES: list[object] = [
    b"{",
    b"[" * 5000,
    {"inputs": ""},
    {"inputs": [40, -7]},
    {"prompt": [500] * (POOL_TOKENS + 1)},
    {"prompt": "a", "guided_regex": "([a-c"},
    {"messages": [{"role": "robot"}]},
]
# How far the last quarter may be above the third: a share, and an amount.
GROWTH = {"megabytes": (0.03, 15), "descriptors": (0.0, 10), "threads": (0.0, 6)}


def require(holds: object, problem: str) -> None:
    if not holds:
        raise AssertionError(problem)


class Caller:
    """Each kind of request checks its reply, and gives the statuses that its one log line may have."""

    def __init__(self, server: Server, number: int, seed: int) -> None:
        self.expected: dict[str, set[int]] = {}
        self.kinds: Counter[str] = Counter()
        self.problems: list[str] = []
        self._server = server
        self._number = number
        self._random = random.Random(f"{seed} {number}")

    def run(self, stop: Event) -> None:
        kinds: list[Callable[[Json], set[int]]] = [self.whole, self.streamed, self.chat, self.regex, self.schema]
        kinds += [self.tool, self.bad, self.leaves, self.leaves_unanswered, self.half_sent]
        for number in count():
            if stop.wait(self._random.uniform(0, 0.2)):
                return
            kind, id = self._random.choice(kinds), f"soak-{self._number}-{number}"
            self.kinds[kind.__name__] += 1
            try:
                self.expected[id] = kind({"x-request-id": id})
            except (AssertionError, OSError, RuntimeError, LookupError, ValueError, http.client.HTTPException) as error:
                self.problems.append(f"{id} ({kind.__name__}): {error!r}")

    def whole(self, headers: Json) -> set[int]:
        tokens = self._random.choice([1, 20, 200])
        reply = self._reply(self._random.choice(["/generate", "/", "/invocations"]), self._tgi(tokens), headers)
        details = (reply[0] if isinstance(reply, list) else reply)["details"]
        require(len(details["tokens"]) == tokens, f"{len(details['tokens'])} of {tokens} tokens")
        return {200}

    def streamed(self, headers: Json) -> set[int]:
        tokens = self._random.choice([1, 20, 400])
        events = list(self._server.stream("/generate_stream", self._tgi(tokens), headers))
        require([each.get("index") for each in events] == [*range(1, tokens + 1)], f"it ended with {events[-1:]}")
        require([each["generated_text"] is not None for each in events].count(True) == 1, "it did not end once")
        return {200}

    def chat(self, headers: Json) -> set[int]:
        body = self._chat(n=2, stream=True, ignore_eos=True, stream_options={"include_usage": True})
        chunks = list(self._server.stream("/v1/chat/completions", body, headers))
        ends = [each["index"] for chunk in chunks for each in chunk.get("choices", ()) if each["finish_reason"]]
        require(sorted(ends) == [0, 1] and chunks[-1]["usage"]["completion_tokens"] == 160, f"it ended {chunks[-1:]}")
        return {200}

    def regex(self, headers: Json) -> set[int]:
        body = {"prompt": self._prompt(), "guided_regex": DIGITS}
        text = self._reply("/v1/completions", body, headers)["choices"][0]["text"]
        require(re.fullmatch(DIGITS, text), f"{text!r} breaks the regex")
        return {200}

    def schema(self, headers: Json) -> set[int]:
        text = self._reply("/invocations", self._chat(guided_json=SCHEMA), headers)["choices"][0]["message"]["content"]
        require(json.loads(text) in ({"up": True}, {"up": False}), f"{text!r} breaks the schema")
        return {200}

    def tool(self, headers: Json) -> set[int]:
        body = self._chat(tools=[{"function": {"name": "tide", "parameters": SCHEMA}}], tool_choice="tide")
        reply = self._reply("/v1/chat/completions", body | {"max_tokens": 200}, headers)
        [call] = reply["choices"][0]["message"]["tool_calls"]
        require(json.loads(call["function"]["arguments"]).keys() == {"up"}, f"{call} breaks the schema")
        return {200}

    def bad(self, headers: Json) -> set[int]:
        reply = self._server.call("/invocations", self._random.choice(BAD_BODIES), headers)
        require(reply.status in (400, 422), f"it got {reply.status}")
        return {reply.status}

    def leaves(self, headers: Json) -> set[int]:
        with closing(self._server.send("/generate_stream", self._tgi(600), headers)) as connection:
            connection.getresponse().read(self._random.randrange(1, 2000))
        return {499, 200}

    def leaves_unanswered(self, headers: Json) -> set[int]:
        with closing(self._server.send("/generate", self._tgi(600), headers)):
            time.sleep(self._random.uniform(0, 0.3))
        return {499, 200}

    def half_sent(self, headers: Json) -> set[int]:
        request = wire("/generate", self._tgi(5))
        with socket.create_connection(("127.0.0.1", self._server.port)) as sock:
            sock.sendall(request[: self._random.randrange(len(request))])
            time.sleep(self._random.uniform(0, 0.5))
        return set()

    def _prompt(self) -> list[int]:
        return SHARED_PREFIX * self._random.randrange(2) + self._random.choices(range(100, 9000), k=40)

    def _tgi(self, tokens: int) -> Json:
        parameters = {"max_new_tokens": tokens, "ignore_eos": True, "details": True}
        return {"inputs": self._prompt(), "parameters": parameters | {"do_sample": self._random.random() < 0.5}}

    def _chat(self, **fields: object) -> Json:
        return {"messages": [{"role": "user", "content": f"Tide {self._random.random()}?"}], "max_tokens": 80} | fields

    def _reply(self, path: str, body: Json, headers: Json) -> Json:
        reply = self._server.call(path, body, headers)
        require(reply.status == 200, f"it got {reply.status}: {reply.body[:300]!r}")
        answer: Json = reply.json
        return answer


def save_tiny_model(folder: str) -> str:
    from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4, "num_hidden_layers": 2}
    LlamaForCausalLM(LlamaConfig.from_dict(sizes | {"vocab_size": len(tokenizer)})).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def usage(server: Server) -> dict[str, float]:
    """The engine is counted apart, so that its sawtooth hides no other process's leak."""
    totals: dict[str, float] = {}
    engines = server.status()["engine_pids"]
    for process in server.family():
        with suppress(psutil.Error):
            amounts = (process.memory_info().rss / 1e6, process.num_fds(), process.num_threads())
            for name, amount in zip(GROWTH, amounts, strict=True):
                key = f"{'engine' if process.pid in engines else 'others'} {name}"
                totals[key] = totals.get(key, 0) + amount
    return totals


def growth_problems(samples: list[dict[str, float]]) -> Iterator[str]:
    quarter = len(samples) // 4
    for key in sorted({key for sample in samples for key in sample}):
        levels = [statistics.median(each.get(key, 0) for each in samples[at * quarter :][:quarter]) for at in range(4)]
        print(json.dumps({"usage": key, "by_quarter": [round(level) for level in levels]}))
        share, amount = GROWTH[key.split()[1]]
        # Over the quarter before it, or twice as far over the one before that.
        if any(levels[3] > levels[3 - back] * (1 + back * share) + back * amount for back in (1, 2)):
            yield f"{key} did not level off: {[round(level) for level in levels]}"


def ending_problems(server: Server, expected: dict[str, set[int]]) -> Iterator[str]:
    logged: dict[str, list[int]] = {}
    for line in server.logged(target="text_generation_router::server"):
        logged.setdefault(line["request_id"], []).append(line["status"])
    for id, statuses in expected.items():
        found = logged.get(id, [])
        if len(found) != bool(statuses) or not statuses.issuperset(found):
            yield f"{id} should have ended once with one of {statuses}, and the log has {found}"
    metrics = server.metrics()
    ended = sum(value for name, value in metrics.items() if name.startswith(("tgi_request_succ", "tgi_request_fail")))
    if ended != metrics["tgi_request_count"]:
        yield f"{metrics['tgi_request_count']} requests arrived and {ended} ended"
    for line in server.logged():
        if "exception" in line or line["message"] == "Incomplete generation":
            yield f"the log has {line}"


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


def soak(server: Server, given: argparse.Namespace) -> list[str]:
    callers, stop = [Caller(server, number, given.seed) for number in range(CALLERS)], Event()
    server.call("/generate", {"inputs": "a", "parameters": {"max_new_tokens": 1}})
    problems, samples, workers = [], [], server.workers()
    faulted: list[int] = []
    faults, began, seconds = cycle([signal.SIGKILL, signal.SIGSTOP]), time.monotonic(), round(given.minutes * 60)
    with ThreadPoolExecutor(CALLERS) as threads, tqdm(total=seconds, unit="s", disable=None) as bar:
        running = [threads.submit(caller.run, stop) for caller in callers]
        try:
            while (elapsed := time.monotonic() - began) < seconds:
                if (status := server.call("/ping").status) != 200:
                    problems.append(f"/ping said {status} after {elapsed:.0f} s")
                samples.append(usage(server))
                if elapsed >= (len(faulted) + 0.5) * given.fault_seconds:
                    faulted.append(server.signal_engine(next(faults)))
                time.sleep(1)
                bar.update(int(elapsed) - bar.n)
        finally:
            stop.set()
        for each in running:
            each.result()
    for pid in faulted:
        wait_for(lambda: server.logged("Incident", engine_pid=pid))  # noqa: B023
    problems += pool_problems(server)
    problems += [problem for caller in callers for problem in caller.problems]
    problems += ending_problems(server, {id: each for caller in callers for id, each in caller.expected.items()})
    problems += growth_problems(samples)
    if (restarts := server.status()["restarts"]) != len(faulted):
        problems.append(f"{len(faulted)} faults gave {restarts} restarts")
    if server.workers() != workers:
        problems.append("a gunicorn worker was replaced")
    kinds = sum((caller.kinds for caller in callers), Counter[str]())
    resumes = server.metrics()["mainstay_resumes_total"]
    print(json.dumps({"requests": kinds.total(), "kinds": kinds, "faults": len(faulted), "resumes": resumes}))
    return problems


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=30)
    parser.add_argument("--fault-seconds", type=float, default=60, help="the time between engine faults")
    parser.add_argument("--model-id", help="by default a tiny one with random weights")
    parser.add_argument("--seed", type=int, default=0)
    given = parser.parse_args()
    if given.minutes < 1 or given.fault_seconds < 10:
        parser.error("--minutes must be 1 or more, and --fault-seconds 10 or more")
    with tempfile.TemporaryDirectory() as folder:
        model = given.model_id or save_tiny_model(str(Path(folder, "tiny")))
        with Server("--model-id", model, "--max-batch-total-tokens", str(POOL_TOKENS)) as server:
            problems = soak(server, given)
    for problem in problems[:30]:
        print(problem, file=sys.stderr)
    print(f"{len(problems)} problems" if problems else "Every check passed")
    return int(bool(problems))


if __name__ == "__main__":
    sys.exit(main())
