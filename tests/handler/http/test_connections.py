"""Callers who are many, slow, silent or gone. Each is a real socket to the real gunicorn."""

import http.client
import json
import resource
import select
import selectors
import socket
from collections import Counter
from contextlib import ExitStack, closing, suppress
from functools import partial

import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bench import free_engine
from bench.server import wait_for, wire
from mainstay.handler.http import connection as connections
from mainstay.handler.http.connection import Connection
from mainstay.handler.http.poller import ConnectionPoller
from mainstay.handler.http.request_buffer import RequestBuffer
from mainstay.handler.http.server import SPARE_THREADS
from mainstay.handler.http.worker import HELD_BYTES

pytestmark = pytest.mark.slow

SHORT = {"inputs": "Hi", "parameters": {"max_new_tokens": 2}}
POST = b"POST /generate HTTP/1.1\r\nHost: x\r\n"
HALVES = {
    "nothing": b"",
    "headers": POST + b"Content-Le",
    "body": wire("/generate", SHORT)[:-5],
    "chunks": POST + b'Transfer-Encoding: chunked\r\n\r\n5\r\n{"inp\r\n',
}


def tokens(count):
    return {"inputs": "Hi", "parameters": {"max_new_tokens": count}}


@pytest.fixture
def connect():
    with ExitStack() as stack:

        def opened(server, data, window=None):
            sock = stack.enter_context(socket.socket())
            if window:
                sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, window)
            sock.settimeout(120)
            sock.connect(("127.0.0.1", server.port))
            sock.sendall(data)
            return sock

        yield opened


@pytest.fixture(scope="module")
def paced():
    with free_engine.server("--max-concurrent-requests", "16", step_seconds=0.02) as running:
        yield running


def head_of(sock):
    response = http.client.HTTPResponse(sock)
    response.begin()
    return response


def reply_to(sock):
    with head_of(sock) as response:
        return response.status, json.loads(response.read())


def is_silent(sock):
    poll = select.poll()
    poll.register(sock, select.POLLIN)
    return not poll.poll(0)


@pytest.mark.parametrize("size", [b"F" * 15, b"F" * 16, b"7" + b"F" * 15, b"F" * 40])
def test_a_chunk_of_any_stated_size_leaves_the_worker_alive(front, connect, size):
    workers = front.workers()
    sock = connect(front, POST + b"Transfer-Encoding: chunked\r\n\r\n" + size + b"\r\nabc")
    assert reply_to(sock)[0] in (400, 408)
    assert (front.call("/generate", SHORT).status, front.workers()) == (200, workers)


def test_one_event_over_the_limit_does_not_cut_a_stream():
    ours, theirs = socket.socketpair()
    with ours, theirs:
        connection, large = Connection(ours, None, 100), b"x" * (2 * connections.MAX_UNSENT_BYTES)
        connection.sendall(large)
        connection.sendall(b"[DONE]")
        assert connection.unsent.endswith(b"x[DONE]")
        connection.sendall(large)
        with pytest.raises(BrokenPipeError):
            connection.sendall(b"more")


def test_half_a_request_holds_no_thread_delays_nobody_and_is_told_why_it_ends(front, connect):
    [worker] = front.workers()
    threads = worker.num_threads()
    halves = {name: [connect(front, data) for _ in range(SPARE_THREADS + 16)] for name, data in HALVES.items()}
    assert (front.call("/ping").status, front.call("/generate", SHORT).status) == (200, 200)
    assert worker.num_threads() <= threads + 2
    late = connect(front, HALVES["body"])
    assert front.call("/ping").status == 200
    late.sendall(wire("/generate", SHORT)[-5:])
    assert reply_to(late)[0] == 200
    for sock in halves["headers"] + halves["body"] + halves["chunks"]:
        status, body = reply_to(sock)
        assert (status, "did not arrive whole" in body["error"]) == (408, True)


def test_half_sent_bodies_fill_only_so_much_memory(front, connect):
    [worker] = front.workers()
    before = worker.memory_info().rss
    most_of_one = POST + b"Content-Length: 2000000\r\n\r\n" + b" " * 1_900_000
    socks = [connect(front, most_of_one) for _ in range(3 * HELD_BYTES // len(most_of_one))]
    assert front.call("/generate", SHORT).status == 200
    assert worker.memory_info().rss - before < 2 * HELD_BYTES
    assert reply_to(socks[0]) == (429, {"error": "Model is overloaded", "error_type": "overloaded"})


def test_when_memory_runs_out_a_caller_who_is_still_goes_before_an_older_one_who_is_not():
    with selectors.DefaultSelector() as selector, ExitStack() as stack:
        idle, callers = ConnectionPoller(selector, lambda _: None), []
        for _ in range(2):
            ours, theirs = map(stack.enter_context, socket.socketpair())
            theirs.sendall(POST)
            idle.add(Connection(ours, None, 100))
            callers.append(theirs)
        older, newer = callers
        older.sendall(b"A")
        for key, _ in selector.select(0):
            key.data(key.fileobj)
        assert (idle.evict_for_memory(), idle.evict_for_memory()) == (True, False)
        assert (newer.recv(12), is_silent(older)) == (b"HTTP/1.1 429", True)


def test_half_sent_bodies_do_not_cut_a_reply_that_waits_to_be_read(front, connect):
    reader = connect(front, wire("/generate_stream", tokens(41_000)), window=4096)
    front.line("Success", generated_tokens=41_000)
    most_of_one = POST + b"Content-Length: 2000000\r\n\r\n" + b" " * 1_900_000
    senders = [connect(front, most_of_one) for _ in range(2 * HELD_BYTES // len(most_of_one))]
    assert reply_to(senders[0])[0] == 429
    with head_of(reader) as response:
        assert response.read().count(b"data: ") == 41_000


def test_a_caller_who_leaves_after_a_stray_line_is_noticed(front, connect):
    sock = connect(front, wire("/generate", tokens(1_000_000)))
    front.status_when(queued=1)
    sock.sendall(b"\r\n")
    sock.close()
    assert front.line(error_type="dropped", route="/generate")["generated_tokens"] < 1_000_000


def test_a_caller_who_reads_late_holds_no_place_and_loses_nothing(front, connect):
    count = 40_000  # 4.8 MB of events: more than the kernel buffers
    sock = connect(front, wire("/generate_stream", tokens(count)), window=4096)
    assert front.line("Success", generated_tokens=count)
    assert (front.status()["queued"], front.call("/generate", SHORT).status) == (0, 200)
    with head_of(sock) as response:
        events = [json.loads(line[6:]) for line in response.read().splitlines() if line.startswith(b"data: ")]
    assert [event["index"] for event in events] == list(range(1, count + 1))


def test_a_caller_who_never_reads_is_dropped_and_its_stream_never_looks_whole(front, connect):
    body = {"prompt": "Hi", "max_tokens": 1_000_000, "stream": True}
    sock = connect(front, wire("/v1/completions", body), window=4096)
    assert front.line(error_type="dropped", route="/v1/completions")["generated_tokens"] < 100_000
    assert front.status()["queued"] == 0
    with head_of(sock) as response, pytest.raises(http.client.IncompleteRead):
        response.read()


def test_a_reader_that_trickles_counts_as_stalled(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(connections.time, "monotonic", lambda: now[0])

    def seconds_until_dropped(bytes_a_second):
        ours, theirs = socket.socketpair()
        with ours, theirs:
            connection, began = Connection(ours, None, 1), now[0]
            connection.sendall(b"a" * 4_000_000)
            with suppress(BrokenPipeError):
                while now[0] - began < 100:
                    now[0] += 1
                    theirs.recv(bytes_a_second)
                    connection.sendall(b"a")
            return now[0] - began

    assert (seconds_until_dropped(10), seconds_until_dropped(20_000)) == (connections.READING_SECONDS + 1, 100)


def test_requests_sent_back_to_back_are_answered_in_order(front, connect):
    sock = connect(front, b"".join(wire("/tokenize", {"inputs": word}, "keep-alive") for word in "abc"))
    sock.sendall(wire("/tokenize", {"inputs": "d"}))
    with sock.makefile("rb") as replies:
        assert [each[:1] for each in replies.read().split(b'"text":"')[1:]] == [b"a", b"b", b"c", b"d"]


def test_a_caller_who_asks_first_is_told_to_go_on_or_that_its_body_is_too_large(front, connect):
    data, asks = json.dumps(SHORT).encode(), POST + b"Expect: 100-continue\r\nContent-Length: %d\r\n\r\n"
    sock = connect(front, asks % len(data))
    assert sock.recv(100) == b"HTTP/1.1 100 Continue\r\n\r\n"
    sock.sendall(data)
    assert sock.recv(12) == b"HTTP/1.1 200"
    assert connect(front, asks % 10**12).recv(12) == b"HTTP/1.1 413"


@pytest.mark.parametrize(
    "head",
    [
        b"GET /ping HTTP/1.1\r\nHost: x\r\nCookie: " + b"a" * 65_000,
        b"GET /ping HTTP/1.1\r\nHost: x" + b"".join(b"\r\nX-%d: a" % number for number in range(500)),
        b"GET /ping?" + b"a" * 20_000 + b" HTTP/1.1\r\nHost: x",
    ],
    ids=["one header", "many headers", "target"],
)
def test_a_head_may_have_64_kib_however_it_is_divided(front, connect, head):
    assert connect(front, head + b"\r\n\r\n").recv(12) == b"HTTP/1.1 200"


@pytest.mark.parametrize(
    ("head", "status"),
    [
        (b"Hello", 400),
        (POST + b"No colon", 400),
        (POST + b"Transfer-Encoding: brotli", 501),
        (POST + b"Expect: more", 417),
        (POST + b"Cookie: " + b"a" * 66_000, 431),
    ],
    ids=["line", "header", "coding", "expectation", "size"],
)
def test_broken_http_is_refused_in_json(front, connect, head, status):
    got, body = reply_to(connect(front, head + b"\r\n\r\n"))
    assert (got, body["error_type"]) == (status, "validation")


@pytest.mark.parametrize("path", ["/generate", "/generate_stream"])
def test_a_caller_who_closes_only_its_sending_half_gets_its_answer(connect, paced, path):
    sock = connect(paced, wire(path, tokens(40)))
    sock.shutdown(socket.SHUT_WR)
    with head_of(sock) as response:
        assert (response.status, response.read().count(b'"generated_text":"')) == (200, 1)


def test_a_caller_who_has_left_a_proxy_is_noticed(connect, paced):
    """A TCP proxy passes a close on as a half-close, and closes for good only when a write to its caller fails."""
    proxy = connect(paced, wire("/", tokens(1_000_000)))
    proxy.shutdown(socket.SHUT_WR)
    assert proxy.recv(1) + proxy.recv(1) == b"HT"
    proxy.close()
    assert paced.line(error_type="dropped", route="/")["status"] == 499


def test_a_request_for_as_many_answers_as_there_are_places_leaves_half_to_others(connect, paced):
    paced.idle()
    greedy = connect(paced, wire("/v1/completions", {"prompt": "Hi", "n": 16, "max_tokens": 50_000}))
    paced.status_when(queued=8)
    others = [connect(paced, wire("/generate_stream", tokens(1_000_000))) for _ in range(7)]
    assert [each.recv(12) for each in others] == [b"HTTP/1.1 200"] * 7
    # With the one slot that is left, its answers take turns.
    reply = paced.call("/v1/completions", {"prompt": "Hi", "n": 16, "max_tokens": 2}).json
    assert ([each["index"] for each in reply["choices"]], reply["usage"]["completion_tokens"]) == ([*range(16)], 32)
    assert is_silent(greedy)


def test_long_prompts_that_wait_to_be_tokenized_end_at_their_deadline(connect):
    body = {"inputs": "a b " * 475_000, "parameters": {"max_new_tokens": 1}}
    with free_engine.server("--validation-workers", "1", env={"MAINSTAY_INVOCATION_SECONDS": "0.2"}) as server:
        socks = [connect(server, wire("/invocations", body)) for _ in range(10)]
        assert [reply_to(sock)[0] for sock in socks] == [504] * 10
        wait_for(lambda: len(server.logged(status=504)) == 10)
        assert sum("prompt_tokens" in line for line in server.logged(status=504)) <= 1  # they did not wait for that


def test_endless_headers_and_endless_chunks_are_refused(front, connect):
    assert reply_to(connect(front, POST + b"A: b\r\n" * 20_000))[0] == 431
    with closing(http.client.HTTPConnection("127.0.0.1", front.port)) as connection:
        connection.request("POST", "/generate", iter([b" " * 50_000] * 200))
        assert connection.getresponse().status == 413


@settings(deadline=None, derandomize=True, database=None, max_examples=300)
@given(st.lists(st.sampled_from([b"a", b"0\r\n\r\n", b"\r\n" * 9]), max_size=4), st.booleans(), st.data())
def test_a_request_is_complete_at_its_last_byte_however_it_is_cut(chunks, chunked, data):
    if chunked:
        extension, trailer = data.draw(st.sampled_from([(b"", b""), (b";a=b", b"A: b\r\n")]))
        body = b"".join(b"%X%s\r\n%s\r\n" % (len(each), extension, each) for each in chunks)
        rest = POST + b"Transfer-Encoding: Chunked\r\n\r\n" + body + b"0\r\n" + trailer + b"\r\n"
    else:
        rest = POST + b"content-LENGTH:%d\r\n\r\n" % len(b"".join(chunks)) + b"".join(chunks)
    buffer = RequestBuffer(1000)
    while rest:
        assert not buffer.complete
        size = data.draw(st.integers(1, 20))
        buffer.add(rest[:size])
        rest = rest[size:]
    assert (buffer.complete, buffer.oversized) == (True, False)


def test_ten_times_the_places_at_once_are_served_or_refused_across_workers(connect):
    slots = 32
    flags = ("--hang-seconds", "120", "--validation-workers", "2", "--max-concurrent-requests", str(slots))
    with free_engine.server(*flags, step_seconds=0.1) as server:
        assert server.call("/generate", SHORT).status == 200
        socks = [connect(server, wire("/generate_stream", tokens(100_000))) for _ in range(10 * slots)]
        assert server.call("/ping").status == 200
        responses = list(map(head_of, socks))
        assert Counter(each.status for each in responses) == {200: slots, 429: 9 * slots}
        for each in responses + socks:
            each.close()
        server.idle()
        # Whichever worker took the first, the other must see them as taken, and as free once it is dead.
        first, second = server.workers()
        second.suspend()
        held = [connect(server, wire("/generate", tokens(100_000))) for _ in range(slots)]
        server.status_when(queued=slots)
        second.resume()
        first.suspend()
        assert (server.call("/generate", SHORT).status, all(map(is_silent, held))) == (429, True)
        first.kill()
        wait_for(lambda: server.call("/generate", SHORT).status == 200)
        assert server.idle()["queued"] == 0


def test_idle_connections_make_way_when_descriptors_run_out(connect):
    few_files = partial(resource.setrlimit, resource.RLIMIT_NOFILE, (100, 200))
    with free_engine.server("--validation-workers", "1", preexec_fn=few_files) as server:
        assert server.call("/ping").status == 200
        [worker] = server.workers()
        assert worker.rlimit(psutil.RLIMIT_NOFILE) == (200, 200)
        idle = [connect(server, b"") for _ in range(300)]
        assert server.call("/generate", SHORT).status == 200
        assert (idle[0].recv(1), is_silent(idle[-1]), server.workers()) == (b"", True, [worker])
