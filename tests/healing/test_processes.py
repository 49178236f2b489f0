"""Faults of every process but the engine, and of the surroundings. All is real but the engine, which costs nothing."""

import http.client
import json
import os
import resource
import signal
import socket
import subprocess
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from functools import partial
from itertools import count

import psutil
import pytest

from bench import free_engine
from bench.server import MODEL, Client, wait_for, wire
from mainstay.container.processes.arbiter import UNSUPERVISED
from mainstay.container.watchdog.http_workers import IDLE_HANG_SECONDS
from tests.container.test_start import free_port
from tests.healing.streams import Stream
from tests.healing.test_lifecycle import gone

pytestmark = pytest.mark.slow

REQUESTS = "text_generation_router::server"
LOST = 'tgi_request_failure{err="incomplete"}'
both_faults = pytest.mark.parametrize(("number", "cause"), [(signal.SIGKILL, "crash"), (signal.SIGSTOP, "hang")])


def tokens(count):
    return {"inputs": "Hi", "parameters": {"max_new_tokens": count}}


@pytest.fixture(scope="module")
def shared():
    env = {"MAINSTAY_CLOUDWATCH_ENDPOINT": "chat", "MAINSTAY_INVOCATION_SECONDS": "2"}
    with free_engine.server("--validation-workers", "2", step_seconds=0.02, env=env) as running:
        yield running


@pytest.fixture
def server(shared):
    """With all its processes, and no incident open."""

    def whole():
        status = shared.settled()
        incidents = sum([*status["incident_counts"].values(), *status["process_incident_counts"].values()])
        return len(shared.logged("Incident")) == incidents

    wait_for(whole)
    shared.idle()
    return shared


def endless(server, id):
    """A stream that has begun, and never ends by itself."""
    connection = server.send(
        "/v1/completions", {"prompt": "Hi", "max_tokens": 10**6, "stream": True}, {"x-request-id": id}
    )
    return connection, connection.getresponse()


@both_faults
def test_a_failed_worker_is_an_incident_and_each_request_that_it_held_is_recorded_once(server, number, cause):
    before, workers = server.metrics(), server.workers()
    streams = {f"{cause}-{index}": endless(server, f"{cause}-{index}") for index in range(6)}
    for worker in workers:
        worker.send_signal(number)
    incidents = [server.line("Incident", pid=worker.pid) for worker in workers]
    for connection, response in streams.values():
        with closing(connection), pytest.raises((http.client.IncompleteRead, ConnectionError)):
            response.read()
    lines = [line for id in streams for line in server.logged(request_id=id)]
    assert [(line["status"], line["target"], line["ServerErrors"], line["span"]) for line in lines] == [
        (500, REQUESTS, 1, {"name": "completions"})
    ] * 6
    assert sorted(key for each in incidents for key in each["requests"]) == sorted(line["key"] for line in lines)
    for each in incidents:
        assert (each["process"], each["cause"], each["ProcessIncidents"]) == ("worker", cause, 1)
        assert ("EngineRestarts" in each, each["detect_ms"] < 10_000) == (False, True)
    risen = {name: value - before.get(name, 0) for name, value in server.metrics().items()}
    assert (risen[LOST], risen['mainstay_process_incidents_total{process="worker"}']) == (6, 2)
    assert not any(value for name, value in risen.items() if name.startswith(("mainstay_incid", "mainstay_engine")))
    assert server.idle()["queued"] == 0


def test_requests_that_end_just_as_their_worker_dies_are_recorded_once(server):
    numbers, answered, stop = count(), [], []

    def ask():
        while not stop:
            id = f"racing-{next(numbers)}"
            with suppress(OSError, http.client.HTTPException):
                server.call("/generate", tokens(1), {"x-request-id": id})
                answered.append(id)

    with ThreadPoolExecutor(12) as pool:
        for _ in range(12):
            pool.submit(ask)
        try:
            for _ in range(3):
                enough = len(answered) + 50
                wait_for(lambda: len(answered) > enough)  # noqa: B023
                for worker in (workers := server.workers()):
                    worker.kill()
                for worker in workers:
                    server.line("Incident", pid=worker.pid)
        finally:
            stop.append(True)
    server.call("/generate", tokens(1), {"x-request-id": "after-the-race"})
    server.line_of("after-the-race")
    logged = Counter(line["request_id"] for line in server.logged(target=REQUESTS) if "racing" in line["request_id"])
    assert (set(logged.values()), set(answered) <= logged.keys()) == ({1}, True)


@both_faults
def test_a_failed_arbiter_is_replaced_and_cuts_no_stream(server, number, cause):
    before = server.status()
    connection, response = endless(server, f"beside-{cause}")
    with closing(connection):
        os.kill(before["arbiter_pid"], number)
        incident = server.line("Incident", pid=before["arbiter_pid"])
        after = server.status()
        assert (incident["process"], incident["cause"], after["queued"]) == ("arbiter", cause, 1)
        assert (after["worker_pids"], after["engine_pids"]) == (before["worker_pids"], before["engine_pids"])
        assert response.readline().startswith(b"data: ")


def test_dead_workers_are_replaced_although_their_arbiter_is_frozen(server):
    before = server.status()
    os.kill(before["arbiter_pid"], signal.SIGSTOP)
    for pid in before["worker_pids"]:
        os.kill(pid, signal.SIGKILL)
    assert server.call("/generate", tokens(2)).status == 200
    for pid in before["worker_pids"]:
        server.line("Incident", pid=pid)
    counts, earlier = server.status()["process_incident_counts"], before["process_incident_counts"]
    assert (counts["worker"] - earlier["worker"], counts["arbiter"] - earlier["arbiter"]) == (2, 1)


@both_faults
def test_a_failed_standby_is_an_incident_but_no_restart(server, number, cause):
    before = server.status()
    os.kill(before["standby_pid"], number)
    incident = server.line("Incident", pid=before["standby_pid"])
    assert (incident["process"], incident["cause"], incident["engine_pid"]) == ("standby", cause, None)
    after = server.status()
    assert (after["restarts"], after["incident_counts"]) == (before["restarts"], before["incident_counts"])


def test_a_paused_machine_is_no_incident_of_any_process(server):
    before, stream, family = server.status(), Stream(server, "Hi", 100).reach(1), server.family()
    for process in family:
        process.suspend()
    time.sleep(IDLE_HANG_SECONDS + 2)
    for process in reversed(family):  # the supervisor last, so that the workers look before it has moved
        process.resume()
        time.sleep(0.05)
    assert (server.call("/ping").status, len(stream.tokens)) == (200, 100)
    assert server.status()["incidents"] == before["incidents"]


def test_under_a_frozen_supervisor_ping_fails_no_request_hangs_and_no_line_is_lost(server):
    supervisor, [engine] = psutil.Process(server.process.pid), server.status()["engine_pids"]
    supervisor.suspend()
    try:
        for index in range(300):  # more lines than the log's pipe holds
            assert server.call("/generate", {"inputs": ""}, {"x-request-id": f"unheard-{index}"}).status == 422
        wait_for(lambda: server.call("/ping").status == 503)
        server.status_when(state="unsupervised", healthy=False)
        assert server.line("Incident", process="supervisor")["cause"] == "hang"
        wait_for(lambda: len(server.logged(UNSUPERVISED)) == 2)
        server.call("/generate", tokens(1), {"x-request-id": "heard"})
        server.line_of("heard")
        wait_for(lambda: server.call("/invocations", tokens(10**6)).status == 504)
        stream = Stream(server, "Hi", 10**6).reach(1)
        os.kill(engine, signal.SIGKILL)
        assert (stream.last["error_type"], server.call("/generate", tokens(1)).status) == ("unavailable", 503)
    finally:
        supervisor.resume()
    server.line("Incident", engine_pid=engine)
    wait_for(lambda: server.call("/ping").status == 200)
    wait_for(lambda: sum(b"unheard-" in line for line in server.lines) == 300)
    assert (len(server.logged("Incident", process="supervisor")), len(server.logged(request_id="heard"))) == (1, 1)
    assert server.status()["process_incident_counts"]["supervisor"] == 1


def test_the_log_and_the_status_agree_on_a_freeze_that_the_workers_did_not_see():
    with free_engine.server("--validation-workers", "1") as server:
        frozen = [psutil.Process(server.process.pid), *server.workers()]
        for process in frozen:
            process.suspend()
        try:
            server.line("Incident", process="supervisor")
        finally:
            for process in frozen:
                process.resume()
        [incident] = wait_for(lambda: server.status()["incidents"], seconds=10)
        assert (incident["process"], incident["cause"], incident["detect_ms"] > 3000) == ("supervisor", "hang", True)
    assert (len(server.logged("Incident")), len(server.logged("The supervisor is running again"))) == (1, 1)


def test_a_killed_supervisor_is_an_incident_though_the_arbiter_was_stopped():
    with free_engine.server() as server:
        family = server.family()
        os.kill(server.status()["arbiter_pid"], signal.SIGSTOP)
        server.process.kill()
        assert server.line("Incident", process="supervisor")["cause"] == "crash"
        assert gone(family)


def test_an_arbiter_that_cannot_start_is_logged_each_time_and_cuts_no_stream():
    def kill_arbiter():
        if pid := server.status()["arbiter_pid"]:
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        return len(server.logged("Incident", process="arbiter", recover_ms=None)) >= 4

    with free_engine.server("--max-failures", "2", step_seconds=0.02) as server:
        connection, response = endless(server, "beside-no-arbiter")
        with closing(connection), response:
            wait_for(kill_arbiter)
            assert (server.call("/ping").status, server.status()["queued"]) == (200, 1)


def test_ping_is_answered_when_streams_would_take_every_descriptor():
    few = partial(resource.setrlimit, resource.RLIMIT_NOFILE, (128, 128))
    with free_engine.server("--validation-workers", "1", step_seconds=0.02, preexec_fn=few) as server:
        streams = [endless(server, f"many-{index}") for index in range(70)]
        assert {response.status for _, response in streams} == {200, 429}
        assert server.call("/ping").status == 200
        for connection, response in streams:
            response.close()
            connection.close()


def test_sigterm_to_every_process_drains_and_waits_for_a_reply_that_is_still_being_read():
    body = {"inputs": "Hi", "parameters": {"max_new_tokens": 60_000, "details": True}}
    with free_engine.server(env={"MAINSTAY_DRAIN_SECONDS": "120"}) as server, socket.socket() as sock:
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        sock.connect(("127.0.0.1", server.port))
        sock.sendall(wire("/generate", body))
        server.line("Success")
        stream = Stream(server, "Hi", 20_000).reach(1)
        for process in server.family():
            process.terminate()
        assert len(stream.tokens) == 20_000
        with pytest.raises(subprocess.TimeoutExpired):
            server.process.wait(5)
        assert server.call("/ping").status == 503
        with http.client.HTTPResponse(sock) as response:
            response.begin()
            assert len(json.loads(response.read())["details"]["tokens"]) == 60_000
        assert (server.wait(), server.logged("Incident")) == (0, [])


def test_it_serves_under_nohup_with_few_descriptors_and_no_standard_streams():
    def deprive():
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))
        os.closerange(0, 3)

    def status():
        with suppress(ConnectionError):
            return client.call("/ping").status == 200 and client.status()

    client = Client(free_port())
    flags = ["--model-id", MODEL, "--hostname", "127.0.0.1", "--port", str(client.port), "--validation-workers", "8"]
    env = os.environ | {"STEP_SECONDS": "0.02", "PYTHONPATH": str(free_engine.ROOT)}
    with subprocess.Popen([*free_engine.COMMAND, "serve", *flags], env=env, preexec_fn=deprive) as process:
        try:
            wait_for(status, seconds=120)
            for each in (psutil.Process(process.pid), *psutil.Process(process.pid).children()):
                each.send_signal(signal.SIGHUP)
            replies = [client.call("/generate", tokens(20)).status for _ in range(2)]
            assert (replies, client.status()["state"], client.status()["incidents"]) == ([200, 200], "ready", [])
        finally:
            process.terminate()
    assert process.returncode == 0


def test_too_few_descriptors_are_refused_in_one_line():
    server = free_engine.server(preexec_fn=partial(resource.setrlimit, resource.RLIMIT_NOFILE, (40, 40)))
    assert server.wait() == 1
    _, line = server.logged()
    assert "only 40 files may be open" in line["message"]


GIVES_UP = """
import os
from bench import free_engine
from mainstay.container.watchdog.http_workers import HttpWatchdog
from mainstay.engine.protocol.errors import StartError

def tick(watchdog, now, real=HttpWatchdog.tick):
    if os.path.exists(os.environ["SWITCH"]):
        raise StartError("Giving up: a worker survives SIGKILL")
    real(watchdog, now)

HttpWatchdog.tick = tick
free_engine.main()
"""


def test_giving_up_on_one_worker_ends_the_others_requests_with_503(tmp_path):
    env, command = {"SWITCH": str(tmp_path / "switch")}, (sys.executable, "-c", GIVES_UP)
    with free_engine.server(step_seconds=0.02, env=env, command=command) as server, ThreadPoolExecutor(1) as thread:
        reply = thread.submit(server.call, "/generate", tokens(100_000))
        wait_for(lambda: server.status()["queued"])
        (tmp_path / "switch").touch()
        assert reply.result().status == 503
        assert reply.result().json["error"].endswith("The cause: Giving up: a worker survives SIGKILL")
        assert server.wait() == 1
