"""A real server in a batch transform job, on a tiny model. Its other routes give the undisturbed answers."""

import json
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from bench.server import Server, wait_for
from mainstay.infra import cli

pytestmark = pytest.mark.slow

SLOTS = 24
REQUEST_LOG = "text_generation_router::server"
CHAT = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 3, "temperature": 0}
BAD = {
    0: b"not JSON",
    137: b'{"prompt": "cut off',
    138: b'["a list"]',
    640: b'{"text": "no prompt"}',
    999: b'{"prompt": "a", "temperature": -1}',
}


@pytest.fixture(scope="module")
def job(tiny):
    variables = {
        "SAGEMAKER_BATCH": "true",
        "SAGEMAKER_MAX_PAYLOAD_IN_MB": "8",
        "MAX_CONCURRENT_REQUESTS": str(SLOTS),
        "MAINSTAY_INVOCATION_SECONDS": "0.001",  # which every record would miss
        "MAINSTAY_HANG_SECONDS": "60",
    }
    with Server("--model-id", str(tiny), "--dtype", "float32", env=variables) as running:
        yield running


def as_lines(*records):
    return b"".join(json.dumps(record, ensure_ascii=False).encode() + b"\n" for record in records)


def answers(job, body, **headers):
    reply = job.call("/invocations", body, headers)
    assert (reply.status, reply.headers["Content-Type"]) == (200, "application/jsonlines"), reply.body
    assert reply.body.endswith(b"\n")
    return [json.loads(line) for line in reply.body.decode().splitlines()]


def logged(job, call_id):
    lines = job.logged(target=REQUEST_LOG)
    return [line for line in lines if line["request_id"].startswith(f"{call_id}.")]


def generate(text, tokens=3):
    return {"inputs": text, "parameters": {"max_new_tokens": tokens, "return_full_text": False}}


def endless(count):
    return as_lines(*[{"prompt": "a", "max_tokens": 30000, "ignore_eos": True}] * count)


def test_a_thousand_records_with_five_bad_ones_and_two_kills_give_the_undisturbed_lines(job):
    options = {"max_tokens": 4, "temperature": 0, "ignore_eos": True}
    prompts = [[1000 + index, 2000 + 7 * index] for index in range(1000)]
    choices = job.call("/v1/completions", {"prompt": prompts} | options).json["choices"]
    expected = [choice["text"] for choice in choices]
    assert len(set(expected)) > 900
    lines = [
        BAD.get(index) or json.dumps({"prompt": prompt} | options).encode() for index, prompt in enumerate(prompts)
    ]
    before = job.metrics()

    with ThreadPoolExecutor(1) as thread:
        # Frozen, the engine cannot finish the body before it is killed, however fast the machine is.
        job.signal_engine(signal.SIGSTOP)
        call = thread.submit(answers, job, b"\n".join(lines), **{"x-request-id": "thousand"})
        for least in (0, 100):
            if least:
                wait_for(lambda: job.metrics()["tgi_request_success"] - before["tgi_request_success"] >= 100)
                job.signal_engine(signal.SIGSTOP)
            status = wait_for(lambda: now if (now := job.status())["queued"] + now["running"] >= SLOTS else None)
            job.signal_engine(signal.SIGKILL)
            job.status_when(restarts=status["restarts"] + 1)
        got = call.result()

    assert len(got) == 1000
    assert [index for index, line in enumerate(got) if "error" in line] == list(BAD)
    good = [index for index in range(1000) if index not in BAD]
    assert [got[index]["choices"][0]["text"] for index in good] == [expected[index] for index in good]
    wait_for(lambda: len(logged(job, "thousand")) >= 1000)
    assert sorted(line["request_id"] for line in logged(job, "thousand")) == sorted(
        f"thousand.{number}" for number in range(1, 1001)
    )
    assert sum(line.get("resumes", 0) for line in logged(job, "thousand")) > SLOTS  # more than one kill gives
    after = job.metrics()
    assert [after[name] - before[name] for name in ("tgi_request_count", "tgi_request_success")] == [1000, 995]


def test_each_record_is_answered_in_its_dialect_and_never_streamed(job):
    streamed = {"stream": True, "stream_options": {"include_usage": True}}
    schema = {"type": "json_schema", "json_schema": {"name": "a", "schema": {"enum": ["yes"]}}}
    tgi, chat, many, held, refused = answers(
        job,
        as_lines(
            {"inputs": "a", "parameters": {"max_new_tokens": 3, "stream": True}},
            CHAT | streamed,
            {"prompt": "a", "max_tokens": 2, "n": SLOTS},
            CHAT | {"max_tokens": 20, "response_format": schema},
            CHAT | {"max_tokens": 10**6},
        ),
    )
    assert tgi == job.call("/", {"inputs": "a", "parameters": {"max_new_tokens": 3}}).json
    assert chat["choices"] == job.call("/v1/chat/completions", CHAT).json["choices"]
    assert len(many["choices"]) == SLOTS
    assert json.loads(held["choices"][0]["message"]["content"]) == "yes"
    assert "maximum context length" in refused["error"]["message"]


def test_openai_batch_lines_are_answered_in_kind(job):
    def line(url, body):
        return {"custom_id": f"to{url}", "method": "POST", "url": url, "body": body}

    records = [
        line("/v1/chat/completions", CHAT | {"model": "gpt-4o-mini", "stream": True}),
        line("/chat/completions", CHAT),
        line("/v1/responses", {"input": "Hello", "max_output_tokens": 16}),
        line("/v1/messages", CHAT),
        line("/v1/completions", {"max_tokens": 1}),
        line("/v1/embeddings", {"input": "a"}),
        line("/generate_stream", generate("a")),
    ]
    got = answers(job, as_lines(*records))
    assert [answer["custom_id"] for answer in got] == [record["custom_id"] for record in records]
    assert [answer["response"]["status_code"] for answer in got] == [200, 200, 200, 200, 400, 404, 404]
    assert [bool(answer["error"]) for answer in got] == [False] * 4 + [True] * 3
    bodies = [answer["response"]["body"] for answer in got]
    assert bodies[0]["choices"] == bodies[1]["choices"] == job.call("/v1/chat/completions", CHAT).json["choices"]
    assert (bodies[2]["object"], bodies[3]["type"]) == ("response", "message")
    assert job.line_of("to/v1/responses")["status"] == 200


def test_a_file_as_people_save_it_gives_the_same_lines(job):
    records = [generate("one\u2028two\x85") | {"parameters": {"max_new_tokens": 2}}, generate("three")]
    plain = as_lines(*records)
    expected = answers(job, plain)
    assert expected[0][0]["generated_text"].startswith("one\u2028two\x85")
    assert answers(job, b"\xef\xbb\xbf\r\n" + plain.replace(b"\n", b"\r\n \r\n").rstrip()) == expected
    assert answers(job, b"\xef\xbb\xbf" + json.dumps(records[1], indent=2).encode()) == expected[1:]
    blank = job.call("/invocations", b"\r\n")
    assert (blank.status, blank.body) == (200, b"")


def test_calls_past_the_concurrency_limit_wait_and_their_records_share_a_prefix(job):
    shared = list(range(5000, 5064))
    bodies = [as_lines(*({"prompt": [*shared, call, n], "max_tokens": 2} for n in range(3))) for call in range(40)]
    with ThreadPoolExecutor(len(bodies)) as threads:
        got = [answer for lines in threads.map(lambda body: answers(job, body), bodies) for answer in lines]
    assert len(got) == 120
    assert sum(answer["usage"]["prompt_tokens_details"]["cached_tokens"] == 64 for answer in got) >= 120 - SLOTS


def test_a_caller_who_leaves_frees_every_slot(job):
    with closing(job.send("/invocations", endless(2 * SLOTS), {"x-request-id": "left"})):
        wait_for(lambda: job.status()["running"] == SLOTS)
    job.idle()
    wait_for(lambda: len(logged(job, "left")) >= SLOTS)
    assert {line["status"] for line in logged(job, "left")} == {499}


def test_the_limits_follow_the_jobs_variables_and_a_large_reply_arrives_whole(job):
    parameters = {"MaxConcurrentTransforms": 12, "BatchStrategy": "SINGLE_RECORD", "MaxPayloadInMB": 8}
    assert job.call("/execution-parameters").json == parameters
    records = [{"custom_id": str(number) * 10**6, "body": generate("a", 1)} for number in range(8)]
    got = answers(job, as_lines(*records))
    assert [answer["custom_id"] for answer in got] == [record["custom_id"] for record in records]
    with closing(job.send("/invocations", b"", {"Content-Length": str((8 << 20) + 1)})) as connection:
        assert connection.getresponse().status == 413


def test_the_command_gives_the_same_answers_through_a_url(job, tmp_path, capsys):
    records = as_lines(generate("a"), CHAT | {"stream": True}, {"custom_id": 7, "body": CHAT}, {"text": "a"}) + b"{"
    (tmp_path / "in").write_bytes(records + b"\n" + as_lines(generate("a" * (9 << 20))))
    assert cli.main(["batch", str(tmp_path / "in"), str(tmp_path / "out"), "--url", job.url, "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["errors"] == 3
    *got, too_large = [json.loads(line) for line in (tmp_path / "out").read_bytes().splitlines()]
    assert str(8 << 20) in too_large["error"]
    expected = answers(job, records)
    assert got[0] == expected[0]
    assert got[1]["choices"] == got[2]["response"]["body"]["choices"] == expected[1]["choices"]
    assert [line.keys() for line in got[2:]] == [line.keys() for line in expected[2:]]
