"""Real signals to the real model's processes. Sampled, penalised streams must equal an undisturbed run."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from bench.server import MODEL, Server, wait_for
from tests.healing.streams import Stream

TOKENS = 28
SAMPLED = {
    "temperature": 0.9,
    "top_p": 0.95,
    "repetition_penalty": 1.2,
    "frequency_penalty": 1,
    "presence_penalty": 0.5,
}
PREFILLS = 'tgi_batch_inference_success{method="prefill"}'
LONG = "The keeper climbed the stairs and lit the lamp. " * 70


@pytest.fixture(scope="module")
def victim():
    flags = ["--dtype", "float32", "--prefix-caching", "false", "--max-batch-prefill-tokens", "256"]
    with Server("--model-id", MODEL, *flags) as running:
        yield running


def eight(server):
    return [Stream(server, f"Story {seed} 🦊: once", TOKENS, seed=seed, **SAMPLED) for seed in range(8)]


@pytest.fixture(scope="module")
def undisturbed(victim):
    tokens = [stream.tokens for stream in eight(victim)]
    assert len({tuple(each) for each in tokens}) == 8
    return tokens


@pytest.fixture
def streams(victim, undisturbed):
    victim.settled()
    streams = [stream.reach(4) for stream in eight(victim)]
    yield streams
    assert [stream.tokens for stream in streams] == undisturbed
    assert all(stream.resumes for stream in streams)
    assert victim.idle()["kv_tokens_used"] == 0


@pytest.mark.parametrize(("number", "cause"), [(signal.SIGKILL, "crash"), (signal.SIGSTOP, "hang")])
def test_a_killed_or_frozen_engine(victim, streams, number, cause):
    before, counted = victim.status(), victim.metrics()[f'mainstay_incidents_total{{cause="{cause}"}}']
    pid = victim.signal_engine(number)
    assert victim.call("/ping").status == 200
    line = victim.line("Incident", engine_pid=pid)
    status = victim.status_when(state="ready", restarts=before["restarts"] + 1)
    assert status["engine_pids"] != [pid]
    assert (line["cause"], line["duration_ms"]) == (cause, line["detect_ms"] + line["recover_ms"])
    assert status["incidents"][-1].items() <= (line | {"timestamp": line["detected_at"]}).items()
    assert victim.metrics()[f'mainstay_incidents_total{{cause="{cause}"}}'] == counted + 1


def test_a_second_fault_before_the_contexts_are_refilled(victim, streams):
    first = victim.signal_engine(signal.SIGKILL)
    [second] = wait_for(lambda: set(victim.status()["engine_pids"]) - {first})
    os.kill(second, signal.SIGKILL)
    assert victim.line("Incident", engine_pid=second)["blamed"] == []


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
def test_a_fault_in_the_standby_and_then_in_the_engine(victim, streams, number):
    standby = victim.status()["standby_pid"]
    os.kill(standby, number)
    pid = victim.signal_engine(signal.SIGKILL)
    victim.line("Incident", engine_pid=pid)
    assert {each["pid"] for each in victim.settled()["incidents"][-2:]} == {standby, pid}
    assert victim.settled()["standby_pid"] != standby


@pytest.mark.slow
def test_a_fault_during_prefill_with_unstreamed_callers_and_one_who_comes_meanwhile(victim, undisturbed):
    body = {"inputs": LONG, "parameters": {"max_new_tokens": 5, "decoder_input_details": True, "seed": 1, **SAMPLED}}
    wanted = victim.call("/generate", body).json
    victim.idle()
    with ThreadPoolExecutor() as pool:
        reply = pool.submit(victim.call, "/generate", body)
        prefills = victim.metrics()[PREFILLS]
        wait_for(lambda: victim.metrics()[PREFILLS] > prefills)
        pid = victim.signal_engine(signal.SIGSTOP)
        meanwhile = eight(victim)
    assert reply.result().json["generated_text"] == wanted["generated_text"]
    assert reply.result().json["details"]["prefill"] == wanted["details"]["prefill"]
    assert (reply.result().headers["x-resumes"], reply.result().headers["x-recomputed-tokens"]) == ("1", "0")
    assert [stream.tokens for stream in meanwhile] == undisturbed
    assert victim.line("Incident", engine_pid=pid)["cause"] == "hang"
