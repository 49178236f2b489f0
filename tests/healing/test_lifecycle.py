"""Deadlines, health, stopping, and the machine's own misbehaviour, through real processes."""

import ctypes
import os
import signal
import subprocess
import time
from datetime import datetime

import psutil
import pytest

from bench.server import MAINSTAY, Client, wait_for
from tests.container.test_start import free_port
from tests.healing.faulty import SLOW
from tests.healing.streams import Stream

pytestmark = pytest.mark.slow

STEPPED_CLOCK = """
#include <stdio.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

int clock_gettime(clockid_t clock, struct timespec *now) {
    int result = syscall(SYS_clock_gettime, clock, now);
    char offset[32] = {0};
    if (clock == CLOCK_REALTIME && readlink(getenv("CLOCK_OFFSET"), offset, 31) > 0) now->tv_sec += atol(offset);
    return result;
}
"""


def slow(tokens):
    return {"inputs": [SLOW], "parameters": {"max_new_tokens": tokens, "ignore_eos": True}}


def gone(processes):
    def alive(process):
        try:
            return process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    return wait_for(lambda: not any(map(alive, processes)), seconds=20)


@pytest.fixture(scope="module")
def hurried(faulty):
    limits = {"MAINSTAY_INVOCATION_SECONDS": "1", "MAINSTAY_STREAM_SECONDS": "3", "MAINSTAY_SILENCE_SECONDS": "1"}
    with faulty("--hang-seconds", "3", **limits) as running:
        yield running


def test_invocations_ends_before_sagemaker_would_and_says_what_to_do(hurried):
    reply = hurried.call("/invocations", slow(5000))
    assert (reply.status, reply.json["error_type"]) == (504, "deadline")
    assert all(part in reply.json["error"] for part in ("too long", "Stream", "MAINSTAY_INVOCATION_SECONDS"))
    stream = Stream(hurried, [SLOW], 5000, path="/invocations")
    assert "MAINSTAY_STREAM_SECONDS" in stream.last["error"]
    assert stream.last["timings"]["generated_tokens"] == len(stream.events) - 1 > 0
    assert hurried.call("/generate", slow(80)).status == 200
    assert hurried.idle()["restarts"] == 0


def test_a_caller_whom_the_heal_would_outlast_is_told_so_and_the_others_wait(hurried):
    hasty, patient = (Stream(hurried, [SLOW], 60, path=path).reach(1) for path in ("/invocations", "/generate_stream"))
    hurried.start_switch.touch()
    hurried.signal_engine(signal.SIGKILL)
    hurried.status_when(state="healing")
    assert hurried.call("/ping").status == 200
    meanwhile = Stream(hurried, [SLOW], 60)
    assert "was healing" in hurried.call("/invocations", slow(5)).json["error"]
    assert all(part in hasty.last["error"] for part in ("was healing", "again", "MAINSTAY_SILENCE_SECONDS"))
    hurried.status_when(queued=2, running=0)
    hurried.start_switch.unlink()
    assert patient.tokens == meanwhile.tokens


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
def test_a_fault_in_a_replacement_that_is_still_starting(hurried, number):
    options = {"do_sample": True, "repetition_penalty": 1.2}
    undisturbed = [stream.tokens for stream in [Stream(hurried, [SLOW], 8, seed=seed, **options) for seed in range(8)]]
    streams = [Stream(hurried, [SLOW], 8, seed=seed, **options) for seed in range(8)]
    streams[0].reach(1)
    hurried.start_switch.touch()
    first = hurried.signal_engine(signal.SIGKILL)
    [second] = wait_for(lambda: set(hurried.status()["engine_pids"]) - {first})
    os.kill(second, number)
    hurried.start_switch.unlink()
    assert [stream.tokens for stream in streams] == undisturbed
    assert hurried.line("Incident", engine_pid=second)["phase"] == "importing"


def test_a_wholly_paused_machine_is_no_hang(hurried):
    restarts, stream = hurried.idle()["restarts"], Stream(hurried, [SLOW], 50).reach(1)
    family = hurried.family()
    for process in family:
        process.suspend()
    time.sleep(5)
    for process in family:  # the supervisor first, so that it looks before the engine has moved
        process.resume()
        time.sleep(0.05)
    assert (len(stream.tokens), stream.resumes, hurried.status()["restarts"]) == (50, 0, restarts)


def test_replacements_go_on_with_the_counts_and_leave_no_more_descriptors(hurried):
    counted = ("tgi_request_success", "tgi_request_generated_tokens_sum", "tgi_batch_next_size_count")
    hurried.settled()
    assert hurried.call("/generate", slow(3)).status == 200
    supervisor = psutil.Process(hurried.process.pid)
    descriptors = supervisor.num_fds()
    for _ in range(3):
        before, workers = hurried.metrics(), wait_for(hurried.workers)
        for worker in workers:
            worker.kill()
        gone(workers)
        hurried.line("Incident", engine_pid=hurried.signal_engine(signal.SIGKILL))
        assert hurried.call("/generate", slow(3)).status == 200
        after = hurried.metrics()
        requests, tokens, steps = (after[name] - before[name] for name in counted)
        assert (requests, tokens) == (1, 3)
        assert steps >= 3  # a probe may have added one
    wait_for(lambda: supervisor.num_fds() <= descriptors)


def test_the_wall_clock_steps_both_ways_and_nothing_notices(faulty, tmp_path):
    library, offset = tmp_path / "clock.so", tmp_path / "offset"
    subprocess.run(["cc", "-shared", "-fPIC", "-xc", "-", "-o", library], input=STEPPED_CLOCK.encode(), check=True)
    with faulty(LD_PRELOAD=str(library), CLOCK_OFFSET=str(offset)) as server:
        for seconds in (-3600, 3600):
            stream = Stream(server, [SLOW], 100, path="/invocations").reach(5)
            offset.unlink(missing_ok=True)
            offset.symlink_to(str(seconds))
            assert (len(stream.tokens), stream.resumes) == (100, 0)
            assert all(0 <= value < 600_000 for value in stream.last["timings"].values())
            stamp = server.line("Success", total_ms=stream.last["timings"]["total_ms"])["timestamp"]
            assert datetime.fromisoformat(stamp).timestamp() - time.time() == pytest.approx(seconds, abs=600)
        assert server.status()["incidents"] == []


def test_sigterm_lets_short_requests_finish_ends_the_rest_with_an_error_and_exits_0(faulty):
    with faulty("--drain-seconds", "5") as server:
        short, endless = (Stream(server, [SLOW], tokens).reach(1) for tokens in (25, 20_000))
        family = server.family()
        server.process.terminate()
        server.status_when(state="draining")
        assert (server.call("/ping").status, server.call("/generate", slow(1)).status) == (503, 503)
        assert len(short.tokens) == 25
        assert endless.last["error_type"] == "unavailable"
        assert server.wait(30) == 0
        assert gone(family)


def test_without_a_standby_it_still_heals_and_nothing_outlives_a_killed_supervisor(faulty, tmp_path):
    with faulty(MAINSTAY_STANDBY="false", TMPDIR=str(tmp_path)) as server:
        stream = Stream(server, [SLOW], 40).reach(1)
        assert server.status_when(standby_pid=None)["standby_ready"] is False
        server.signal_engine(signal.SIGKILL)
        assert (len(stream.tokens), stream.resumes) == (40, 1)
        family = server.family()
        server.signal_engine(signal.SIGSTOP)
        server.process.kill()
        assert gone(family)


def test_replacements_that_keep_failing_end_the_container(faulty):
    with faulty() as server:
        stream, family = Stream(server, [SLOW], 5000).reach(1), server.family()
        server.start_switch.write_text("crash")
        server.signal_engine(signal.SIGKILL)
        wait_for(lambda: server.call("/ping").status == 503)
        assert (stream.last["error_type"], server.wait()) == ("unavailable", 1)
        assert "The cause: the engine failed 5 times" in stream.last["error"]
        assert gone(family)
    assert len(server.logged("Incident")) == 5
    assert "fallen off the bus" in server.logged("Incident")[-1]["stacks"]
    assert any(line["message"].startswith("Giving up: the engine failed 5 times") for line in server.logged())


def test_an_engine_that_cannot_be_killed_ends_the_container(faulty):
    seize, all_children = 0x4206, 0x40000000
    with faulty() as server:
        [pid] = server.status()["engine_pids"]
        # Until its tracer lets go, a process cannot be reaped: to its parent it is one stuck in the driver.
        if ctypes.CDLL(None).ptrace(seize, pid, 0, 0):
            pytest.skip("tracing is not allowed here")
        os.kill(pid, signal.SIGSTOP)
        try:
            assert server.process.wait(60) == 1
        finally:
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, all_children)
    assert any("after SIGKILL" in line["message"] for line in server.logged(level="ERROR"))


def test_a_log_that_nobody_reads_stops_neither_requests_nor_healing(tiny):
    client = Client(free_port())
    command = [*MAINSTAY, "serve", "--model-id", str(tiny), "--hostname", "127.0.0.1", "--port", str(client.port)]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        try:
            next(line for line in process.stdout if b"Connected" in line)
            assert {client.call("/generate", {"inputs": ""}).status for _ in range(600)} == {422}
            os.kill(client.status()["engine_pids"][0], signal.SIGKILL)
            client.status_when(state="ready", restarts=1)
            assert client.call("/generate", slow(2)).status == 200
        finally:
            process.terminate()
        assert process.wait(30) == 0
