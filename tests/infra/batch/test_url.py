"""`mainstay batch --url` against a small server that echoes, and that fails as each record tells it to."""

import json
import signal
import subprocess
import threading
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from bench.server import MAINSTAY, wait_for
from mainstay.infra import cli
from mainstay.infra.batch import url_run


class Echo(BaseHTTPRequestHandler):
    def do_GET(self):
        self._reply(200 if self.server.model else 404, {"data": [{"id": self.server.model}]})

    def do_POST(self):
        if (size := int(self.headers["Content-Length"])) > 1 << 20:
            self._reply(413, {"detail": "Too large"})  # and hang up on the rest
            return
        body = json.loads(self.rfile.read(size))
        text = body["prompt"]
        if text == self.server.last:
            self.server.model, self.server.status = None, 404
        statuses = body.get("statuses", [])
        status = self.server.status or [*statuses, 200][min(self.server.seen[text], len(statuses))]
        self.server.seen[text] += 1
        if text == self.server.held:
            self.server.released.wait(60)
        elif status != "cut":
            answer = body.get("answer") or {"text": text, "path": self.path}
            self._reply(status, answer if status == 200 else {"detail": "No"})

    def _reply(self, status, document):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(document, indent=1, ensure_ascii=False).encode())

    def log_message(self, *_):
        pass


class Batch(ThreadingHTTPServer):
    request_queue_size = 64

    def __init__(self, folder, capsys):
        super().__init__(("127.0.0.1", 0), Echo)
        self.model, self.status, self.held, self.last = "one", None, None, None
        self.seen, self.released = Counter(), threading.Event()
        self.input, self.output, self._capsys = folder / "in.jsonl", folder / "out.jsonl", capsys
        self.command = ["batch", str(self.input), str(self.output), "--url", f"127.0.0.1:{self.server_port}"]

    def give(self, *records):
        records = [{"prompt": record} if isinstance(record, str) else record for record in records]
        self.input.write_text("".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records))

    def ok(self, *options):
        assert cli.main([*self.command, "--json", *options]) == 0
        return json.loads(self._capsys.readouterr().out)

    def refused(self, *options):
        assert cli.main([*self.command, *options]) == 1
        return self._capsys.readouterr().err.splitlines()[-1]

    @property
    def lines(self):
        return [json.loads(line) for line in self.output.read_text().splitlines()]


@pytest.fixture
def batch(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(url_run, "FIRST_PAUSE_SECONDS", 0.001)
    with Batch(tmp_path, capsys) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.released.set()
        server.shutdown()


def test_a_busy_server_is_tried_again_and_only_a_records_own_fault_is_its_line(batch):
    batch.give(
        {"prompt": "busy", "statuses": [429, 503, "cut", 502, 500]},
        {"prompt": "invalid", "statuses": [422]},
        {"prompt": "poison", "statuses": [500] * 9},
        {"custom_id": "a", "url": "/v1/other", "body": {"prompt": "x\u2028y", "stream": True}},
        {"custom_id": "b", "url": "/adapters", "body": {"prompt": "never sent"}},
        ["a list"],
        {"custom_id": "c", "body": {"prompt": "late", "answer": {"error": "It failed"}}},
        {"prompt": "no such adapter", "statuses": [404]},
        "large" * (4 << 20),
    )
    summary = batch.ok()
    assert (summary["lines"], summary["errors"], summary["first_error_line"]) == (9, 7, 2)
    assert batch.seen == {"busy": 6, "invalid": 1, "poison": 3, "x\u2028y": 1, "late": 1, "no such adapter": 1}
    assert batch.lines[0] == {"text": "busy", "path": "/v1/completions"}
    assert batch.lines[1]["error"] == "the server answered 422: No"
    assert batch.lines[3]["response"]["body"] == {"text": "x\u2028y", "path": "/v1/other"}
    assert batch.lines[4]["response"]["status_code"] == 404
    assert batch.lines[8]["error"] == "the server answered 413: Too large"


def test_a_url_that_ends_in_invocations_takes_every_body_there(batch):
    batch.give("a")
    batch.ok("--url", f"{batch.command[-1]}/invocations")
    assert batch.lines == [{"text": "a", "path": "/invocations"}]


@pytest.mark.parametrize(("status", "cause"), [(503, "of tries"), (401, "--api-key"), (404, "Check --url")])
def test_a_fault_that_is_no_records_writes_no_line(batch, status, cause):
    batch.give(["never sent"], "a", "b")
    batch.status = status
    assert cause in batch.refused("--retry-seconds", "0.01")
    assert batch.lines == []


def test_the_404s_of_a_proxy_whose_server_has_gone_are_no_records_lines(batch):
    batch.give("a", "b", "c")
    batch.last = "b"
    assert "of tries, the server answered 404" in batch.refused("--retry-seconds", "0.01", "--concurrency", "1")
    assert "Check --url" in batch.refused()
    batch.model, batch.status, batch.last = "one", None, None
    batch.ok()
    assert [line["text"] for line in batch.lines] == ["a", "b", "c"]


def test_an_output_that_is_cut_anywhere_is_completed(batch):
    batch.give("a", {"prompt": "é", "statuses": [400] * 99}, "c")
    summary = batch.ok()
    whole = batch.output.read_bytes()
    first, second, _ = map(len, whole.splitlines(keepends=True))
    for size in (0, 1, first - 1, first, first + 5, first + second, len(whole) - 1, len(whole)):
        batch.output.write_bytes(whole[:size])
        batch.seen.clear()
        assert (batch.ok(), batch.output.read_bytes()) == (summary, whole)
        assert batch.seen.total() == 3 - whole[:size].count(b"\n")


@pytest.mark.slow
@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 130), (signal.SIGKILL, -9)])
def test_a_signal_loses_and_repeats_no_line_and_a_second_run_is_refused(batch, number, status):
    texts = [str(number) for number in range(200)]
    batch.give(*texts)
    batch.held = "50"
    with subprocess.Popen([*MAINSTAY, *batch.command, "--concurrency", "2"], stderr=subprocess.DEVNULL) as process:
        try:
            wait_for(lambda: len(batch.seen) == 50 + 2 * url_run.AHEAD)
            assert "another `mainstay batch` is writing" in batch.refused()
            process.send_signal(number)
            assert process.wait(60) == status
        finally:
            process.kill()
    assert len(batch.lines) == 50
    batch.held = None
    batch.ok()
    assert [line["text"] for line in batch.lines] == texts
    assert {batch.seen[text] for text in texts[:50]} == {1}


def test_an_input_that_changes_during_a_run_is_answered_as_it_was(batch, monkeypatch):
    batch.give("a", "b")
    send = url_run.Sender.lines
    monkeypatch.setattr(url_run.Sender, "lines", lambda *given, **named: batch.give("c") or send(*given, **named))
    batch.ok()
    assert [line["text"] for line in batch.lines] == ["a", "b"]
    assert "another input" in batch.refused()


def test_an_output_that_is_not_this_runs_is_left_alone(batch):
    batch.give("a", "b")
    batch.output.write_text("a stranger's")
    assert "did not write it" in batch.refused()
    batch.output.unlink()
    batch.ok()
    ours = batch.output.read_bytes()

    batch.input.write_bytes(b"\xef\xbb\xbf" + batch.input.read_bytes().replace(b"\n", b"\r\n\r\n"))
    assert (batch.ok()["lines"], batch.seen.total()) == (2, 2)
    batch.model = "two"
    assert "another model" in batch.refused()
    batch.model = "one"
    for content, cause in {b"{}": "did not write it", ours + b"?\n": "line 3 ", ours * 2: "4 lines for 2"}.items():
        batch.output.write_bytes(content)
        assert (cause in batch.refused(), batch.output.read_bytes()) == (True, content)
    batch.give("a", "c")
    assert "another input" in batch.refused()
    assert sorted(path.name for path in batch.input.parent.iterdir()) == [
        ".out.jsonl.mainstay",
        "in.jsonl",
        "out.jsonl",
    ]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"\n \n", "has no records"),
        ('{"prompt": "a"}\n'.encode("utf-16"), "must be JSON Lines in UTF-8"),
        (b'[{"prompt": "a"}]', "no line is a JSON object"),
        (b'[\n  {"prompt": "a"}\n]', "one record a line"),
    ],
)
def test_a_file_of_another_kind_is_refused(batch, content, cause):
    batch.input.write_bytes(content)
    assert (cause in batch.refused(), batch.output.exists()) == (True, False)
