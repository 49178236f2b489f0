"""The search for the highest rate, on a queue whose answer is known, and the reading of the user's own prompts."""

import heapq
import json
from itertools import islice

import pytest

from mainstay.infra import cli
from mainstay.infra.bench import command, prompts, search
from mainstay.infra.bench.apis import OpenAi
from mainstay.infra.bench.generator import Generator
from mainstay.infra.bench.trace import Failure, Trace
from mainstay.infra.errors import CommandError

PLACES, SECONDS = 40, 2.0
CAPACITY = PLACES / SECONDS


def queued(generator, workload, on_end, requests):
    """A server that runs `PLACES` requests at once for `SECONDS` each, on a clock of its own."""
    free_at = [0.0] * (workload.clients or PLACES)
    for due in workload.start_seconds():
        start = max(due, heapq.heappop(free_at))
        heapq.heappush(free_at, start + SECONDS)
        sent = due if workload.rate else start
        generator.traces.append(Trace(2, sent, [start + 0.1, start + SECONDS], counted_tokens=2, ended=start + SECONDS))


@pytest.fixture
def searched(monkeypatch, capsys):
    monkeypatch.setattr(command, "_api", lambda *_: OpenAi())
    monkeypatch.setattr(Generator, "run", queued)

    def run(*options):
        return cli.main(["bench", "http://127.0.0.1:1", *options]), capsys.readouterr().out

    return run


def test_the_rate_and_the_concurrency_are_those_of_the_queue(searched):
    status, out = searched("--first-token-ms", "300", "--instances", "2", "--json")
    report = json.loads(out)
    found = report["search"]
    by_rate = {result["workload"]["rate"]: result["first_token_ms"]["p90"] for result in report["results"][1:]}
    just_above = min(rate for rate in by_rate if rate > found["rate"])
    assert (status, by_rate[found["rate"]] <= 300 < by_rate[just_above]) == (0, True)
    assert just_above <= 1.1 * found["rate"]
    assert 0.7 * CAPACITY < found["rate"] < CAPACITY
    assert found["open_requests"] == pytest.approx(found["rate"] * SECONDS, rel=0.1)  # Little's law
    assert found["target_concurrency"] == pytest.approx(found["open_requests"] / 2 * 0.75, abs=0.1)
    assert (
        f"--target-concurrency {found['target_concurrency']:g}" in searched("--first-token-ms=300", "--instances=2")[1]
    )


def test_a_loose_target_is_not_met_by_a_queue_that_grows(searched):
    found = json.loads(searched("--request-ms", "1000000", "--json")[1])["search"]
    assert found["limited_by"] == "requests piled up"
    assert 0.9 * CAPACITY < found["rate"] < 1.1 * CAPACITY


def test_requests_sizes_the_trials_and_not_the_lone_clients_run(searched):
    alone, *trials = json.loads(searched("--first-token-ms", "300", "--requests", "500", "--json")[1])["results"]
    assert (alone["sent"], {trial["sent"] for trial in trials}) == (8, {500})


def test_a_target_that_one_request_misses(searched):
    status, out = searched("--per-token-ms", "500")
    assert status == 1
    assert out.endswith("No rate meets the target. At the lightest load, a token took 1900 ms at p90.\n")


def test_a_failed_request_misses_any_target():
    traces = [Trace(1, 0, [1], ended=1), Trace(1, 0, failure=Failure("busy", 429), ended=0)]
    assert search.LatencyTarget({"request_ms": 5000}, 50).miss(traces) == "1 of 2 requests failed"


def test_the_search_ends_at_both_extremes():
    assert [search.next_rate([], missed) for missed in ([8], [8, 4, 2], [8, 4, 2, 1])] == [4, 1, None]
    assert [search.next_rate([rate], []) for rate in (4000, 8000)] == [8000, None]


def read(tmp_path, data, name="prompts.jsonl", api=None):
    (tmp_path / name).write_bytes(data)
    return prompts.read(tmp_path / name, api)


def user(text):
    return {"messages": [{"role": "user", "content": text}]}


def test_files_as_people_save_them(tmp_path):
    lines = '\ufeff{"prompt": "a\u2028b"}\r\n\r\n  \r\n"café"'.encode()
    assert read(tmp_path, lines) == prompts.Prompts("openai", [{"prompt": "a\u2028b"}, {"prompt": "café"}])
    assert read(tmp_path, b'{a} is\r\n"b"\n', "p.txt") == prompts.Prompts("chat", [user("{a} is"), user('"b"')])
    assert read(tmp_path, b"a", "p.txt", api="tgi") == read(tmp_path, b'{"inputs": "a"}', "bodies")


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (b"\n", "has no prompts"),
        (b'"a"\n\n{"prompt": ', "line 3 is not JSON"),
        (b"[1]", "line 1 must be a JSON object or string"),
        (b'{"text": "a"}', "one of `messages`, `prompt`, `inputs`"),
        (b'{"prompt": "a"}\n{"inputs": "a"}', "line 2: the body must have `prompt`"),
        (b'{"inputs": "a", "parameters": 1}', "`parameters` must be an object"),
        ('"a"'.encode("utf-16"), "in UTF-8"),
    ],
)
def test_a_bad_file_is_refused_by_its_line(tmp_path, data, words):
    with pytest.raises(CommandError, match=words):
        read(tmp_path, data)


def test_no_prompt_is_repeated_under_one_salt():
    drawn = islice(prompts.Prompts("openai", [{"prompt": "a"}, {"prompt": "b"}]).draw(1), 6)
    sent = {(request.own_body["prompt"], request.own_body["cache_salt"]) for request in drawn}
    assert (len(sent), len({salt for _, salt in sent})) == (6, 3)
