"""Faults from inside the engine, through real processes: one test or more for each remedy."""

import json

import pytest

from bench.server import wait_for
from tests.healing import faulty as fault
from tests.healing.faulty import ONCE, SLOW
from tests.healing.streams import Stream

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def shaky(faulty):
    with faulty(
        "--max-total-tokens", "1000", "--max-batch-prefill-tokens", "256", MAINSTAY_PROBE_SECONDS="2"
    ) as running:
        yield running


@pytest.fixture(scope="module")
def undisturbed(shaky):
    return Stream(shaky, [SLOW], 40, seed=1, do_sample=True).tokens


@pytest.fixture
def incidents(shaky, undisturbed):
    """The incidents of this test. A bystander runs through each, and must come to no harm."""
    before = len(shaky.logged("Incident"))
    bystander = Stream(shaky, [SLOW], 40, seed=1, do_sample=True).reach(1)

    def since():
        count = sum(shaky.idle()["incident_counts"].values())
        wait_for(lambda: len(shaky.logged("Incident")) == count)
        return shaky.logged("Incident")[before:]

    yield since
    assert bystander.tokens == undisturbed


def ask(server, prompt, tokens=10, name="", **parameters):
    body = {"inputs": prompt, "parameters": {"max_new_tokens": tokens, "ignore_eos": True, **parameters}}
    return server.call("/generate", body, {"x-request-id": name})


def unharmed(server, prompt, reply):
    """Whether the reply is what the same model goes on to from a prompt that ends alike but has no fault."""
    assert reply.status == 200, reply.body
    tokens = reply.json["details"]["tokens"]
    ids = prompt + [token["id"] for token in tokens]
    scored = ask(server, ids, 1, decoder_input_details=True).json["details"]["prefill"][len(prompt) :]
    return [token["logprob"] for token in tokens] == pytest.approx([token["logprob"] for token in scored], abs=1e-3)


@pytest.mark.parametrize(
    ("kind", "cause", "evidence"),
    [
        (fault.CRASH, "crash", "Segmentation fault"),
        (fault.RAISE, "device", "an illegal memory access"),
        (fault.HANG, "hang", "in stuck_in_a_kernel"),
    ],
)
def test_a_failure_that_happens_once_costs_a_pause_and_leaves_evidence(shaky, incidents, kind, cause, evidence):
    reply = ask(shaky, [kind, ONCE], name="once", details=True)
    assert unharmed(shaky, [kind, ONCE], reply)
    assert "resumes=1" in reply.headers["X-Amzn-SageMaker-Custom-Attributes"]
    [incident] = incidents()
    assert (incident["cause"], incident["phase"], incident["blamed"]) == (cause, "forward", [])
    assert evidence in incident["stacks"]
    assert "faulty_forward" in incident["stacks"]
    assert shaky.line_of("once")["key"] in incident["requests"]


def test_a_crash_between_the_chunks_of_a_prompt(shaky, incidents):
    reply = ask(shaky, [fault.PREFILL, ONCE, *range(3000, 3700)])
    assert (reply.headers["x-generated-tokens"], reply.headers["x-resumes"], len(incidents())) == ("10", "1", 1)


@pytest.mark.parametrize("kind", [fault.CRASH, fault.HANG])
def test_poison_fails_alone_and_its_repeat_costs_no_restart(shaky, incidents, kind):
    first, repeat = ask(shaky, [kind, 5], name="poison"), ask(shaky, [kind, 5])
    assert (first.status, first.json["error_type"]) == (repeat.status, repeat.json["error_type"]) == (424, "generation")
    assert "hung or crashed the engine each time" in first.json["error"]
    *_, alone, last = found = incidents()
    assert (len(found) in (3, 4), alone["blamed"]) == (True, [])  # 4 if it failed beside the bystander twice
    assert alone["requests"] == last["requests"] == last["blamed"] == [shaky.logged(request_id="poison")[-1]["key"]]


def test_nan_is_retried_once_and_then_fails_its_request_alone(shaky, incidents):
    assert unharmed(shaky, [fault.NAN, ONCE], ask(shaky, [fault.NAN, ONCE], details=True))
    stream = Stream(shaky, [fault.NAN, 5], 10)
    assert (stream.last["error_type"], len(stream.events)) == ("generation", fault.AFTER_TOKENS + 1)
    events = shaky.call("/v1/completions", {"prompt": [fault.NAN, 5], "stream": True}).body.split(b"\n\n")
    assert (json.loads(events[-3][6:])["error"]["code"], events[-2]) == (424, b"data: [DONE]")
    assert incidents() == []


@pytest.mark.parametrize(
    ("kind", "reason"), [(fault.LOSE, "lost"), (fault.STARVE, "starved"), (fault.UNFINISHED, "unfinished")]
)
def test_an_incomplete_generation_is_noticed_logged_and_resumed(shaky, incidents, kind, reason):
    assert ask(shaky, [500], 1).status == 200
    reply = ask(shaky, [kind, ONCE], 800, name=reason, details=True)
    assert (reply.headers["x-generated-tokens"], reply.headers["x-resumes"]) == ("800", "1")
    assert unharmed(shaky, [kind, ONCE], reply)
    assert shaky.line("Incomplete generation", request_id=reason)["reason"] == reason
    assert shaky.metrics()[f'mainstay_incomplete_generations_total{{reason="{reason}"}}'] >= 1
    assert ask(shaky, [500], 1).status == 200
    assert incidents() == []


def test_one_that_keeps_happening_ends_in_an_error_and_never_looks_complete(shaky, incidents):
    reply = ask(shaky, [fault.UNFINISHED, 5], 50)
    assert (reply.status, reply.json["error_type"]) == (500, "incomplete_generation")
    stream = Stream(shaky, [fault.UNFINISHED, 5], 50)
    assert stream.last["error"].startswith("Incomplete generation")
    assert not any(event.get("generated_text") for event in stream.events)
    assert incidents() == []


def test_an_engine_that_turns_but_serves_nobody_fails_its_probe(shaky, incidents):
    assert ask(shaky, [fault.WEDGE, ONCE]).headers["x-generated-tokens"] == "10"
    assert [incident["cause"] for incident in incidents()] == ["probe"]


def test_an_idle_engine_is_probed(shaky, undisturbed):
    steps, restarts = 'tgi_batch_inference_success{method="decode"}', shaky.idle()["restarts"]
    before = shaky.metrics()
    wait_for(lambda: shaky.metrics()[steps] >= before.get(steps, 0) + 2)
    assert (shaky.status()["restarts"], shaky.metrics()["tgi_request_count"]) == (restarts, before["tgi_request_count"])


def test_endless_repetition_is_reported_and_ended_where_no_limit_was_set(shaky):
    reply = shaky.call("/generate", {"inputs": [fault.LOOP], "parameters": {"details": True}}, {"x-request-id": "loop"})
    assert (reply.json["details"]["finish_reason"], reply.json["details"]["generated_tokens"]) == ("length", 263)
    assert reply.headers["x-loop-period"] == "7"
    assert shaky.line("Output repeats one cycle", request_id="loop")["loop_period"] == 7
    limited = Stream(shaky, [fault.LOOP], 400, ignore_eos=False)
    assert (len(limited.tokens), limited.last["timings"]["loop_period"]) == (400, 7)
    assert shaky.metrics()["mainstay_loops_total"] >= 2


def test_whatever_the_engine_prints_is_logged_as_json(shaky):
    ask(shaky, [fault.NOISE, ONCE])
    assert shaky.line("a C library \ufffd complains")["level"] == "WARN"
    assert "a Python library warns" in shaky.line(target="py.warnings")["message"]


def test_out_of_memory_shrinks_the_step(shaky, incidents):
    reply = ask(shaky, [fault.OOM, *range(3000, 3100)])
    assert (reply.status, reply.headers["x-resumes"], incidents()) == (200, "0", [])
    assert shaky.line("Out of memory: shrinking the step")["step_tokens"] <= 12
