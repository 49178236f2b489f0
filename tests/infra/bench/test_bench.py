"""`mainstay bench` against the real server, by URL and through `mainstay local`, and against other servers' streams."""

import json
import signal
import socket
import subprocess
import threading
from contextlib import closing, contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from xml.etree import ElementTree

import numpy
import pytest

from bench.server import MAINSTAY, Server, wait_for
from mainstay.infra import cli, console
from mainstay.infra.bench.apis import WORDS
from mainstay.infra.bench.summary import summarize
from mainstay.infra.bench.trace import Failure, Trace
from mainstay.infra.bench.workload import Workload
from tests.infra.local.running import local

SMALL = ("--prompt-tokens", "20", "--output-tokens", "6")
PLACES = 4


@pytest.fixture(scope="module")
def served(tiny):
    with Server("--model-id", str(tiny), "--threads", "1", "--max-concurrent-requests", str(PLACES)) as running:
        yield running


@pytest.fixture(scope="module")
def routes(served):
    with local(served.url, "--part-bytes", "50") as url:
        yield {"url": [served.url], "endpoint": ["chat", "--endpoint-url", url]}


@pytest.fixture
def bench(capsys, monkeypatch):
    monkeypatch.setattr(console, "_secrets", set())

    def run(*options):
        status = cli.main(["bench", *options, "--json"])
        out, said = capsys.readouterr()
        return status, json.loads(out), said

    return run


@pytest.mark.parametrize("api", ["openai", "tgi"])
@pytest.mark.parametrize("route", ["url", "endpoint"])
def test_the_counts_are_those_of_the_servers_own_log(bench, served, routes, route, api):
    # A length of its own, by which to find each case's lines.
    own = 20 + 2 * (route == "url") + (api == "tgi")
    lengths = ("--shared-tokens", "64", "--prompt-tokens", str(own), "--output-tokens", "6")
    status, report, _ = bench(*routes[route], *lengths, "--concurrency", "1,3", "--requests", "5", "--api", api)
    assert (status, report["api"], [each["workload"]["clients"] for each in report["results"]]) == (0, api, [1, 3])
    for result in report["results"]:
        assert (result["completed"], result["prompt_tokens"], result["output_tokens"]) == (5, 5 * (64 + own), 30)
    wait_for(lambda: len(served.logged("Success", prompt_tokens=64 + own, generated_tokens=6)) == 10)
    cached = [line["cached_tokens"] for line in served.logged("Success", prompt_tokens=64 + own)]
    assert sorted(cached[:5]) == [0, 64, 64, 64, 64]


@pytest.mark.parametrize("route", ["url", "endpoint"])
@pytest.mark.parametrize(
    "body",
    [
        {"messages": [{"role": "user", "content": "Name a colour."}], "max_completion_tokens": 3},
        {"prompt": "Name a colour.", "max_tokens": 3},
        {"inputs": "Name a colour.", "parameters": {"max_new_tokens": 3}},
    ],
    ids=lambda body: next(iter(body)),
)
def test_the_users_own_bodies_keep_their_limits(bench, routes, route, body, tmp_path):
    (path := tmp_path / "mine.jsonl").write_text(json.dumps(body))
    status, report, said = bench(*routes[route], "--prompts", str(path), "--concurrency", "1", "--requests", "2")
    [result] = report["results"]
    assert (status, result["completed"], result["output_tokens"], "ended early" in said) == (0, 2, 6, False)


def test_a_search_of_a_real_server_ends_where_it_refuses(bench, served):
    with occupied(served, PLACES - 1):
        status, report, _ = bench(served.url, *SMALL, "--api", "chat", "--request-ms", "60000", "--requests", "6")
    failed = {result["workload"]["rate"]: result["failed"] for result in report["results"][1:]}
    assert report["search"]["rate"] == max((rate for rate in failed if not failed[rate]), default=None)
    assert (status, "requests failed" in report["search"]["limited_by"]) == (int(all(failed.values())), True)


def test_each_word_is_one_token(tokenizer):
    assert len(tokenizer.encode(" " + " ".join(WORDS))) == len(WORDS)


def test_the_table_and_the_plot_from_a_pasted_url(served, capsys, tmp_path):
    url, plot = f"localhost:{served.port}/v1/completions", tmp_path / "my plot.svg"
    assert cli.main(["bench", url, *SMALL, "--rate", "20,40", "--requests", "3", "--plot", str(plot)]) == 0
    out, said = capsys.readouterr()
    assert [line.split()[:6] for line in out.splitlines()[2:]] == [
        [rate, "a", "second", "3", "of", "3"] for rate in ("20", "40")
    ]
    assert "the openai API" in said
    assert "3/3" in said
    assert ElementTree.parse(plot).getroot().tag.endswith("svg")
    assert "40 a second" in plot.read_text()


@contextmanager
def occupied(server, places):
    body = {"prompt": [5], "max_tokens": 30000, "ignore_eos": True, "stream": True}
    streams = [server.stream("/v1/completions", body) for _ in range(places)]
    try:
        for stream in streams:
            next(stream)
        yield
    finally:
        for stream in streams:
            stream.close()
        server.idle()


@pytest.mark.parametrize(("route", "api"), [("url", "openai"), ("url", "tgi"), ("endpoint", "openai")])
def test_a_client_that_is_refused_waits_and_tries_again(bench, served, routes, route, api):
    with occupied(served, PLACES - 1):
        options = ("--concurrency", "2", "--requests", "2", "--output-tokens", "100", "--api", api)
        status, report, said = bench(*routes[route], *options)
    [result] = report["results"]
    assert (status, result["completed"], result["output_tokens"]) == (0, 2, 200)
    assert result["refusals"] >= 1
    assert result["first_token_ms"]["max"] >= 1000
    assert "too busy" in said


def test_an_arrival_that_is_refused_has_failed(bench, served):
    with occupied(served, PLACES - 1):
        status, report, said = bench(served.url, "--rate", "10000", "--requests", "3", "--output-tokens", "100")
    [result] = report["results"]
    assert (status, result["completed"], result["failed"], result["refusals"]) == (1, 1, 2, 2)
    assert "2 failed: the server answered 429" in said


def test_ctrl_c_reports_what_came_and_frees_the_server(served):
    command = [*MAINSTAY, "bench", served.url, "--concurrency", "2,3", "--output-tokens", "30000", "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            wait_for(lambda: (now := served.status())["running"] == 2 and now["kv_tokens_used"] > 400)
            process.send_signal(signal.SIGINT)
            out, said = process.communicate(timeout=60)
        finally:
            process.kill()
    [result] = json.loads(out)["results"]
    assert (process.returncode, result["sent"], result["completed"], result["failed"]) == (130, 2, 0, 0)
    assert 0 < result["output_tokens"] < 60000
    assert "Traceback" not in said
    served.idle()


@contextmanager
def scripted(answer):
    """A server that is not at hand, or a fault. `answer` gives a status and the parts of a body; None cuts it off."""

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def reply(self):
            body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "{}")
            status, parts = answer(self.path, body, self.headers)
            self.close_connection = True
            self.send_response(status)
            self.send_header("Transfer-Encoding", "chunked")
            self.end_headers()
            for part in parts:
                if part is None:
                    return
                data = part if isinstance(part, bytes) else b"data:%s\r\n\r\n" % json.dumps(part).encode()
                self.wfile.write(b"%x\r\n%s\r\n" % (len(data), data))
            self.wfile.write(b"0\r\n\r\n")

        do_GET = do_POST = reply

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def like_tgi(path, body, headers):
    """It takes only text, ends at its third token whatever is asked, and has rules of its own for sampling."""
    if path == "/v1/models":
        return 404, []
    if headers["Authorization"] != "Bearer the-right-key":
        return 401, []
    if path != "/generate_stream" or not isinstance(body["inputs"], str):
        return 422, [b"Failed to deserialize the JSON body into the target type"]
    given = body["parameters"]
    if given.get("temperature") == 0 or given.get("top_p") == 1:
        return 200, [{"error": "Input validation error", "error_type": "validation"}]
    token = {"token": {"text": "a"}, "generated_text": None, "details": None}
    details = {"generated_tokens": 3, "input_length": min(len(body["inputs"].split()) + 1, given["truncate"])}
    return 200, [token, b":\n\n", token, token | {"generated_text": "aa", "details": details}]


@pytest.mark.parametrize("sampling", [(), ("--temperature", "0.8")])
def test_tgi_is_found_out_and_gets_no_credit_for_tokens_that_never_came(bench, monkeypatch, sampling):
    monkeypatch.setenv("OLD_KEY", "the-right-key\n")
    with scripted(like_tgi) as url:
        status, report, said = bench(url, *SMALL, *sampling, "--concurrency", "1", "--api-key-from", "OLD_KEY")
    [result] = report["results"]
    assert (status, report["api"], result["prompt_tokens"], result["output_tokens"]) == (0, "tgi", 80, 12)
    assert "4 answers ended early" in said


def test_a_missing_or_wrong_key_is_named_and_never_shown(bench):
    with scripted(like_tgi) as url:
        assert bench(url)[1]["error"] == "the server answered 401. Give its key with --api-key"
    with scripted(lambda path, body, headers: (401, [headers["Authorization"].encode()])) as url:
        status, report, said = bench(url, "--api-key", "the-wrong-key")
    assert (status, "Check the --api-key" in said) == (1, True)
    assert "the-wrong-key" not in said + json.dumps(report)


def chunk(text, finish=None, **more):
    return {"choices": [{"text": text, "finish_reason": finish}], **more}


def after_the_probe(parts):
    def answer(path, body, headers):
        if path == "/v1/models":
            return 200, [b'{"data": [{"id": "theirs"}]}']
        if body["model"] != "theirs":
            return 404, []
        return 200, parts if body["max_tokens"] == 6 else [chunk("a", "length")]

    return scripted(answer)


@pytest.mark.parametrize(
    ("parts", "tokens", "error"),
    [
        ([chunk("abc"), chunk("def"), chunk("", "length", usage={"completion_tokens": 6})], 6, None),
        ([chunk("a"), chunk("b"), chunk("", "stop"), b"data: [DONE]\n\n"], 2, None),
        ([chunk("a"), {"error": {"message": "out of\nmemory"}}, b"data: [DONE]\n\n"], 1, "an error: out of memory"),
        ([chunk("a"), b'error: {"code": 500, "message": "no slot"}\n\n'], 1, "an error: no slot"),
        ([chunk("a"), chunk("b"), None], 2, "the stream was cut"),
        ([chunk("a"), b"data: [DONE]\n\n"], 1, "the stream ended before the answer did"),
        ([chunk("a"), b"data: \xff{\n\n"], 1, "not a JSON object"),
        ([b'data: {"choices": [{"text": "\xff"}]}\n\n'], 0, "not a JSON object"),
        ([{"choices": "a"}], 0, "not of the openai API"),
        ([b"<html>"], 0, "the stream ended before the answer did"),
    ],
)
def test_only_a_finished_stream_is_a_whole_answer(bench, parts, tokens, error):
    with after_the_probe(parts) as url:
        status, report, said = bench(url, *SMALL, "--concurrency", "1", "--requests", "2")
    [result] = report["results"]
    assert (status, result["failed"], result["output_tokens"]) == ((1, 2, 2 * tokens) if error else (0, 0, 2 * tokens))
    assert (result["first_token_ms"] is None) == bool(error)
    assert (error or "") in said


def test_a_server_that_is_absent_or_silent(bench):
    with closing(socket.socket()) as mine:
        mine.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{mine.getsockname()[1]}"
        assert bench(url)[1]["error"].endswith("Connection refused")
        mine.listen()
        assert bench(url, "--timeout", "0.1")[1]["error"] == f"{url}: nothing came for 0.1 s"


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["ftp://127.0.0.1"], "must be a URL"),
        (["http://127.0.0.1:99999"], "must be a URL"),
        (["http://me:hunter2@127.0.0.1:99"], "no user, password or query"),
        (["chat", "--rate", "nan"], "must be a number"),
        (["chat", "--concurrency", ","], "must be a whole number"),
        (["chat", "--concurrency", "2", "--rate", "2"], "not allowed with"),
        (["chat", "--rate", "2", "--request-ms", "5"], "the search chooses the loads"),
        (["chat", "--prompts", "no/such.jsonl"], "No such file"),
        (["chat", "--prompts", "mine.jsonl", "--spread", "0.5"], "shape made-up prompts"),
        (["chat", "--extra", "[]"], "a JSON object"),
        (["chat", "--plot", "out.txt"], ".png, .svg or .pdf"),
        (["chat", "--plot", "no/such/out.png"], "no folder"),
        (["chat", "--api-key", "hunter2\nX: y"], "one line of ASCII"),
        (["chat", "--api-key-from", "hunter2"], "a variable that is set"),
        (["chat", "--api-key", "hunter2"], "goes with a URL"),
    ],
)
def test_bad_options_get_one_line(bench, options, words):
    status, _, said = bench(*options)
    [line] = said.splitlines()
    assert (status > 0, words in line, "hunter2" in line) == (True, True, False)


def test_the_figures_of_known_times():
    waits = numpy.random.default_rng(0).exponential(1, 37)
    traces = [Trace(5, 10, [10 + wait, 20, 24], counted_tokens=5, ended=24) for wait in waits]
    figures = summarize([*traces, Trace(5, 11, [29], failure=Failure("cut"), ended=30)])
    wanted = [waits.mean(), *numpy.percentile(waits, [50, 90, 99, 100])]
    assert list(figures["first_token_ms"].values()) == pytest.approx(1000 * numpy.array(wanted), abs=0.01)
    assert figures["between_tokens_ms"]["mean"] == pytest.approx(1000 * (14 - waits.mean()) / 2, abs=0.01)
    assert figures["per_token_ms"]["mean"] == pytest.approx(1000 * (14 - waits.mean()) / 4, abs=0.01)
    assert (figures["output_tokens_per_s"], figures["requests_per_s"]) == (186 / 20, 37 / 20)


def test_arrivals_keep_their_rate_and_come_in_bursts():
    gaps = numpy.diff(Workload(rate=50, requests=5000, prompt_tokens=1, output_tokens=1).start_seconds())
    assert (gaps.mean(), gaps.std()) == pytest.approx((0.02, 0.02), rel=0.05)
