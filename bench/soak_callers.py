"""The soak's callers: ordinary, unruly and greedy."""

import http.client
import json
import random
import re
import socket
import time
from collections.abc import Callable
from contextlib import closing
from itertools import count
from threading import Event
from typing import NamedTuple

from bench.server import Json, Server, wire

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
REQUEST_ERRORS = (AssertionError, OSError, RuntimeError, LookupError, ValueError, http.client.HTTPException)

Kind = Callable[[Json], set[int]]


class Attempt(NamedTuple):
    """One request, as its caller saw it."""

    request_id: str
    kind: str
    began: float
    ended: float
    statuses: set[int]  # those that its one log line may have; none if it is to have no line
    error: Exception | None = None


def require(holds: object, problem: str) -> None:
    if not holds:
        raise AssertionError(problem)


class Caller:
    """Sends requests of every kind. Each kind checks its reply, and returns the statuses that its log line may have."""

    pause_seconds = 0.2  # at most, between two requests

    def __init__(self, server: Server, number: int, seed: int) -> None:
        self.attempts: list[Attempt] = []
        self._server = server
        self._number = number
        self._random = random.Random(f"{seed} {number}")

    def kinds(self) -> list[Kind]:
        ordinary: list[Kind] = [self.whole, self.streamed, self.chat, self.regex, self.schema, self.tool]
        return [*ordinary, self.bad, self.leaves, self.leaves_unanswered, self.half_sent]

    def run(self, stop: Event) -> None:
        remaining: list[Kind] = []
        for number in count():
            if stop.wait(self._random.uniform(0, self.pause_seconds)):
                return
            remaining = remaining or self._random.sample(self.kinds(), len(self.kinds()))
            kind = remaining.pop()
            request_id = f"soak-{self._number}-{number}"
            began = time.monotonic()
            statuses: set[int] = set()
            error = None
            try:
                statuses = kind({"x-request-id": request_id})
            except REQUEST_ERRORS as caught:
                error = caught
            self.attempts.append(Attempt(request_id, kind.__name__, began, time.monotonic(), statuses, error))

    def whole(self, headers: Json) -> set[int]:
        tokens = self._random.choice([1, 20, 200])
        reply = self._reply(self._random.choice(["/generate", "/", "/invocations"]), self._tgi(tokens), headers)
        details = (reply[0] if isinstance(reply, list) else reply)["details"]
        require(len(details["tokens"]) == tokens, f"{len(details['tokens'])} of {tokens} tokens")
        return {200}

    def streamed(self, headers: Json) -> set[int]:
        tokens = self._random.choice([1, 20, 400])
        events = list(self._server.stream("/generate_stream", self._tgi(tokens), headers))
        require([event.get("index") for event in events] == [*range(1, tokens + 1)], f"it ended with {events[-1:]}")
        require([event["generated_text"] is not None for event in events].count(True) == 1, "it did not end once")
        return {200}

    def chat(self, headers: Json) -> set[int]:
        body = self._chat(n=2, stream=True, ignore_eos=True, stream_options={"include_usage": True})
        chunks = list(self._server.stream("/v1/chat/completions", body, headers))
        ends = [choice["index"] for chunk in chunks for choice in chunk.get("choices", ()) if choice["finish_reason"]]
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
        return self._refused(self._random.choice(BAD_BODIES), headers)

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
        prefix = self._random.choice([[], SHARED_PREFIX])
        return prefix + self._random.choices(range(100, 9000), k=40)

    def _tgi(self, tokens: int) -> Json:
        parameters = {"max_new_tokens": tokens, "ignore_eos": True, "details": True}
        return {"inputs": self._prompt(), "parameters": parameters | {"do_sample": self._random.random() < 0.5}}

    def _chat(self, **fields: object) -> Json:
        return {"messages": [{"role": "user", "content": f"Tide {self._random.random()}?"}], "max_tokens": 80} | fields

    def _refused(self, body: object, headers: Json) -> set[int]:
        reply = self._server.call("/invocations", body, headers)
        require(reply.status in (400, 422), f"it got {reply.status}")
        return {reply.status}

    def _reply(self, path: str, body: Json, headers: Json) -> Json:
        reply = self._server.call(path, body, headers)
        require(reply.status == 200, f"it got {reply.status}: {reply.body[:300]!r}")
        answer: Json = reply.json
        return answer


class GreedyCaller(Caller):
    """Sends costly requests, each valid or refused for its size alone. None may harm the other callers."""

    pause_seconds = 6.0

    def kinds(self) -> list[Kind]:
        return [
            self.slow_filter,
            self.large_schema,
            self.most_answers,
            self.long_prompt,
            self.huge_reply,
            self.huge_prompt,
            self.many_choices,
        ]

    def slow_filter(self, headers: Json) -> set[int]:
        return self._answers({"n": 120, "typical_p": 0.9, "max_tokens": 6}, headers)

    def large_schema(self, headers: Json) -> set[int]:
        salt = self._random.random()  # so that no cache has it
        fields = {f"field {index}": {"enum": [f"{salt} {index} {value}" for value in range(6)]} for index in range(900)}
        schema = {"type": "object", "properties": fields, "required": list(fields), "additionalProperties": False}
        return self._answers({"n": 24, "guided_json": schema, "max_tokens": 8}, headers)

    def most_answers(self, headers: Json) -> set[int]:
        return self._answers({"n": 128, "max_tokens": 20, "ignore_eos": True}, headers)

    def long_prompt(self, headers: Json) -> set[int]:
        prompt = self._random.choices(range(100, 9000), k=POOL_TOKENS - 100)
        return self._answers({"n": 1, "prompt": prompt, "max_tokens": 4}, headers)

    def huge_reply(self, headers: Json) -> set[int]:
        return self._refused(self._chat(n=128, max_tokens=8000, logprobs=True, top_logprobs=20), headers)

    def huge_prompt(self, headers: Json) -> set[int]:
        return self._refused({"inputs": "a b " * 475_000}, headers)

    def many_choices(self, headers: Json) -> set[int]:
        choices = [f"{self._random.getrandbits(48):x}" for _ in range(2000)]
        body = {"prompt": self._prompt(), "guided_choice": choices, "max_tokens": 40}
        text = self._reply("/v1/completions", body, headers)["choices"][0]["text"]
        require(text in choices, f"{text!r} is none of the choices")
        return {200}

    def _answers(self, fields: Json, headers: Json) -> set[int]:
        choices = self._reply("/v1/completions", {"prompt": self._prompt()} | fields, headers)["choices"]
        require(len(choices) == fields["n"], f"{len(choices)} of {fields['n']} answers")
        return {200}
