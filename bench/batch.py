"""A batch job's speed beside the `chat` workload's, with bad records and two kills: `python -m bench.batch`."""

import argparse
import json
import signal
import time
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import closing
from dataclasses import replace
from typing import NamedTuple

from bench import workloads
from bench.report import report
from bench.server import MODEL, Server
from bench.workloads import WARM_UP, WORKLOADS
from mainstay.infra.bench.workload import Workload

BAD = (b"not JSON", b'{"prompt": "cut off', b"[]", b'{"text": "no prompt"}', b'{"prompt": "a", "max_tokens": -1}')
KILLS_AT = (1 / 4, 1 / 2)  # shares of the good records that have ended
POLL_SECONDS = 0.5


class Record(NamedTuple):
    """A line of the input. The counts of prompt and output tokens tell its answer from others; a bad one has none."""

    line: bytes
    counts: tuple[int, int] | None


class Answered(NamedTuple):
    """The lines that one call got, and when."""

    lines: bytes
    end_time: float


def chat_rate(server: Server, workload: Workload) -> float:
    began = time.monotonic()
    traces = workloads.run(server, workload)
    return sum(trace.tokens for trace in traces) / (time.monotonic() - began)


def records_of(workload: Workload) -> list[Record]:
    """Return the workload's requests, with the bad records spread among them."""
    records = []
    for request in workload.draw():
        body = {"prompt": request.prompt, "max_tokens": request.output_tokens, "temperature": 0, "ignore_eos": True}
        records.append(Record(json.dumps(body).encode() + b"\n", (len(request.prompt), request.output_tokens)))
    for index, bad in enumerate(BAD):
        records.insert(index * len(records) // len(BAD), Record(bad + b"\n", None))
    return records


def invoke(server: Server, body: bytes) -> Answered:
    with closing(server.send("/invocations", body)) as connection:
        connection.sock.settimeout(3600)
        return Answered(connection.getresponse().read(), time.monotonic())


def kill_after(server: Server, successes: float, calls: list[Future[Answered]]) -> None:
    """Kill the engine once the server has counted so many successes, and wait for the next engine."""
    while server.metrics()["tgi_request_success"] < successes:
        if not wait(calls, POLL_SECONDS).not_done:
            break
    if all(call.done() for call in calls):
        raise RuntimeError("the job ended before the engine could be killed twice")
    restarts = server.status()["restarts"]
    server.signal_engine(signal.SIGKILL)
    server.status_when(restarts=restarts + 1)


def check(lines: list[bytes], records: list[Record]) -> None:
    answers = [json.loads(line) for line in lines]
    usages = [None if answer.get("error") else answer["usage"] for answer in answers]
    counts = [usage and (usage["prompt_tokens"], usage["completion_tokens"]) for usage in usages]
    if counts != [record.counts for record in records]:
        raise RuntimeError("the lines are not those of the records, in their order")


def batch_rate(server: Server, workload: Workload, in_one_call: bool) -> float:
    """Send the workload's records as a job would, and check each line against its record."""
    records = records_of(workload)
    lines = [record.line for record in records]
    bodies = [b"".join(lines)] if in_one_call else lines
    concurrency = server.call("/execution-parameters").json["MaxConcurrentTransforms"]
    successes = server.metrics()["tgi_request_success"]

    began = time.monotonic()
    with ThreadPoolExecutor(concurrency) as threads:
        calls = [threads.submit(invoke, server, body) for body in bodies]
        for share in KILLS_AT:
            kill_after(server, successes + share * workload.requests, calls)
        replies = [call.result() for call in calls]

    check(b"".join(reply.lines for reply in replies).splitlines(), records)
    seconds = max(reply.end_time for reply in replies) - began
    return sum(tokens for _, tokens in workload.lengths()) / seconds


def main() -> None:
    chat = WORKLOADS["chat"]
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--model-id", default=MODEL)
    add("--records", type=int, default=1000, help="with the bad ones")
    add("--multi-record", action="store_true", help="send them all in one call")
    # The batch runs low at a workload's end. A longer one loses less by that, and so is harder to match.
    add("--chat-requests", type=int, default=2 * chat.requests, help="before the job, and again after it")
    add("--prompt-tokens", type=int, default=chat.prompt_tokens, help="on both sides")
    add("--output-tokens", type=int, default=chat.output_tokens, help="on both sides")
    given = parser.parse_args()
    chat = replace(
        chat, requests=given.chat_requests, prompt_tokens=given.prompt_tokens, output_tokens=given.output_tokens
    )

    with Server("--model-id", given.model_id, env={"SAGEMAKER_BATCH": "true"}) as server:
        workloads.run(server, WARM_UP)
        server.settled()
        before = chat_rate(server, chat)
        batch = batch_rate(server, replace(chat, requests=given.records - len(BAD)), given.multi_record)
        server.settled()
        after = chat_rate(server, chat)
        restarts = server.status()["restarts"]
    report(
        lines_in_order=given.records,
        error_lines=len(BAD),
        engine_restarts=restarts,
        batch_tokens_per_s=round(batch, 1),
        chat_tokens_per_s=[round(before, 1), round(after, 1)],
        batch_over_chat=round(2 * batch / (before + after), 3),
    )


if __name__ == "__main__":
    main()
