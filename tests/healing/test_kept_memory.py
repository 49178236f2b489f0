"""Heals on kept memory, through real processes. transformers gives the right answers."""

import os
import re
import signal
from pathlib import Path

import psutil
import pytest

from bench.server import wait_for
from tests.engine.checkpoints import Oracle, save_tiny
from tests.healing import faulty as fault
from tests.healing.faulty import SLOW
from tests.healing.streams import Stream

TOKENS = 40
PROMPTS = [[SLOW, *range(first, first + length)] for first, length in [(3000, 100), (4000, 63), (5000, 5)]]
CONTEXT_TOKENS = sum(map(len, PROMPTS))
SMALL = ("--max-batch-total-tokens", "2048")


@pytest.fixture(scope="module")
def truth(tiny):
    oracle = Oracle(tiny)
    return [oracle.greedy(prompt, TOKENS) for prompt in PROMPTS]


@pytest.fixture(scope="module")
def kept(faulty):
    with faulty(*SMALL) as running:
        yield running


def heal(server, strike):
    """Strike in the middle of three streams. Return their token ids, and the incident."""
    before = server.settled()
    streams = [Stream(server, prompt, TOKENS) for prompt in PROMPTS]
    for stream in streams:
        stream.reach(3)
    culprit = strike()
    answers = [[token for token, _ in stream.tokens] for stream in streams]
    lines = wait_for(lambda: [line for line in server.logged("Incident") if line["pid"] in before["engine_pids"]])
    assert [stream.resumes for stream in streams] == [1, 1, 1]
    streams += [culprit] if culprit else []
    assert sum(stream.last["timings"]["recomputed_tokens"] for stream in streams) == lines[0]["recomputed_tokens"]
    return answers, lines[0]


def killing(server, rank=0, signum=signal.SIGKILL):
    return lambda: os.kill(server.status()["engine_pids"][rank], signum)


def scribbling(server, *targets, rank=0):
    def order():
        (draft := server.scribble.with_name("draft")).write_text(",".join([str(rank), *targets]))
        draft.rename(server.scribble)

    return order


def kept_mappings(pid):
    """The permissions of each of a process's mappings of kept memory, by the inode of its file."""
    found = re.findall(r"^\S+ (\S+) \S+ \S+ (\d+) +/memfd:kept", Path(f"/proc/{pid}/maps").read_text(), re.MULTILINE)
    return {inode: permissions for permissions, inode in found}


@pytest.mark.parametrize("signum", [signal.SIGKILL, signal.SIGSTOP])
def test_a_heal_recomputes_nothing_and_says_what_it_kept(kept, truth, signum):
    answers, incident = heal(kept, killing(kept, signum=signum))
    assert answers == truth
    assert (incident["kept"], incident["recomputed_tokens"]) == (["weights", "kv_cache"], 0)
    assert incident["kept_tokens"] >= CONTEXT_TOKENS + 6
    assert incident["longest_pause_ms"] >= incident["recover_ms"] / 2


def test_the_prefix_cache_and_an_anonymous_conversation_are_still_warm(kept):
    def ask(path, prompt):
        parameters = {"max_new_tokens": 30, "ignore_eos": True, "details": True}
        reply = kept.call(path, {"inputs": prompt, "parameters": parameters})
        answer = reply.json[0] if isinstance(reply.json, list) else reply.json
        cached = re.search(r"cached_tokens=(\d+)", reply.headers["X-Amzn-SageMaker-Custom-Attributes"])[1]
        return [token["id"] for token in answer["details"]["tokens"]], int(cached)

    prompt = list(range(7000, 7100))
    answer, _ = ask("/generate", prompt)
    assert ask("/invocations", prompt) == (answer, 0)
    kept.line("Incident", engine_pid=kept.signal_engine(signal.SIGKILL))
    assert ask("/generate", prompt) == (answer, 96)
    assert (ask("/invocations", [*prompt, 5])[1], ask("/invocations", [*prompt, *answer, 5])[1]) == (0, 128)


def test_the_memory_outlives_the_standby_too_and_its_weights_are_read_only(kept, truth):
    before = kept.settled()
    mappings = kept_mappings(before["engine_pids"][0])
    assert sorted(mappings.values()) == ["r--s", "rw-s"]
    loads = len(kept.logged("Loading"))

    def kill_both():
        os.kill(before["standby_pid"], signal.SIGKILL)
        killing(kept)()

    answers, incident = heal(kept, kill_both)
    assert (answers, incident["recomputed_tokens"], len(kept.logged("Loading"))) == (truth, 0, loads)
    assert kept_mappings(kept.status()["engine_pids"][0]) == mappings


@pytest.mark.parametrize(
    ("targets", "recomputed"),
    [
        (["pages"], "all"),
        (["swapped pages"], "all"),
        (["journal"], "all"),
        (["swapped names"], "all"),
        (["pages", "journal", "free pages"], "all"),
        (["one bit"], "some"),
        (["free pages"], "none or some"),  # one of them may be an earlier request's copy of a live page
        (["half a step"], "none"),
        (["weights"], "none"),
    ],
    ids=lambda value: "+".join(value) if isinstance(value, list) else "",
)
def test_an_engine_that_scribbles_and_dies_changes_no_answer(kept, truth, targets, recomputed):
    answers, incident = heal(kept, scribbling(kept, *targets))
    assert answers == truth
    outcome = {(True, False): "none", (True, True): "some", (False, True): "all"}
    # The prompts have their first token in common, so a first page that has changed places with another is right in it.
    assert outcome[incident["kept_tokens"] > 1, incident["recomputed_tokens"] > 0] in recomputed
    assert ("Segmentation fault" in incident["stacks"]) == (targets == ["weights"])
    assert kept.logged("Logits are not finite") == []


def test_a_device_fault_takes_the_cold_path_and_frees_the_old_cache(kept, truth):
    before = kept_mappings(kept.settled()["engine_pids"][0])
    answers, incident = heal(kept, lambda: Stream(kept, [fault.RAISE, fault.ONCE], 5))
    assert (answers, incident["kept"], incident["kept_tokens"]) == (truth, ["weights"], 0)
    assert kept.line("Dropping the kept memory")["reason"] == "the GPU reported a fault"
    after = kept_mappings(kept.status()["engine_pids"][0])
    assert [before[inode] for inode in before.keys() - after.keys()] == ["rw-s"]


@pytest.mark.slow
def test_poison_among_many_costs_the_others_no_token_and_no_ping(kept, tiny):
    before = len(kept.logged("Incident"))
    bystanders = [Stream(kept, [SLOW, 100 + number], 60) for number in range(24)]
    for stream in bystanders:
        stream.reach(1)
    poison = Stream(kept, [fault.CRASH, 5], 10)
    pings = set()
    wait_for(lambda: pings.add(kept.call("/ping").status) or not poison.is_alive())
    oracle = Oracle(tiny)
    for number, stream in enumerate(bystanders):
        assert [token for token, _ in stream.tokens] == oracle.greedy([SLOW, 100 + number], 60)
        assert stream.last["timings"]["recomputed_tokens"] == 0
    assert (poison.last["error_type"], pings) == ("generation", {200})
    wait_for(lambda: kept.logged("Incident")[-1]["blamed"])
    assert 4 <= len(kept.logged("Incident")) - before <= 8


@pytest.mark.slow
@pytest.mark.parametrize(
    "flags",
    [
        ("--prefix-caching", "false"),
        ("--overlap", "true", "--speculate", "3"),
        ("--disable-custom-kernels",),
        ("--attention-backend", "gather", "--standby", "false"),
    ],
    ids=" ".join,
)
def test_other_settings_recompute_nothing_either(faulty, truth, flags):
    with faulty(*SMALL, *flags) as server:
        server.settled = lambda: server.status_when(state="ready")
        answers, incident = heal(server, killing(server))
        assert (answers, incident["recomputed_tokens"]) == (truth, 0)
        assert heal(server, scribbling(server, "pages"))[0] == truth


GATED_DELTA_NET = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "settings", "target", "most_recomputed"),
    [
        ("gemma3_text", {"num_hidden_layers": 6, "sliding_window": 20}, "pages", 0),
        ("qwen3_5_text", GATED_DELTA_NET, "states", 3 * 31),
    ],
    ids=["windows", "recurrent states"],
)
def test_two_ranks_keep_and_verify_a_hybrid_s_cache(
    faulty, tokenizer, tmp_path, family, settings, target, most_recomputed
):
    folder = save_tiny(tmp_path, family=family, vocab_size=len(tokenizer), head_dim=16, **settings)
    tokenizer.save_pretrained(folder)
    oracle = Oracle(folder)
    truth = [oracle.greedy(prompt, TOKENS) for prompt in PROMPTS]
    with faulty(*SMALL, "--num-shard", "2", "--overlap", "true", model=folder) as server:
        answers, incident = heal(server, killing(server, rank=1))
        assert answers == truth
        assert incident["recomputed_tokens"] <= most_recomputed
        answers, incident = heal(server, scribbling(server, target, rank=1))
        assert (answers, incident["kept"]) == (truth, ["weights", "kv_cache"])
        assert incident["recomputed_tokens"] >= CONTEXT_TOKENS


@pytest.mark.slow
def test_quantized_weights_are_kept(faulty):
    with faulty(*SMALL, "--quantize", "bitsandbytes-nf4") as server:
        wanted = [[token for token, _ in Stream(server, prompt, TOKENS).tokens] for prompt in PROMPTS]
        os.kill(server.settled()["standby_pid"], signal.SIGKILL)
        server.line("Incident", process="standby")
        answers, incident = heal(server, killing(server))
        assert (answers, incident["kept"], incident["recomputed_tokens"]) == (wanted, ["weights", "kv_cache"], 0)


@pytest.mark.slow
def test_without_kept_memory_every_context_is_recomputed(faulty, truth):
    with faulty(*SMALL, "--keep-memory", "false") as server:
        answers, incident = heal(server, killing(server))
        assert (answers, incident["kept_tokens"], incident["recomputed_tokens"] >= CONTEXT_TOKENS) == (truth, 0, True)
        assert kept_mappings(server.status()["engine_pids"][0]) == {}
        assert server.metrics()["mainstay_recomputed_tokens_total"] == incident["recomputed_tokens"]


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [1, 2])
def test_a_spare_engine_takes_over_and_is_itself_replaced(faulty, truth, ranks):
    with faulty(*SMALL, "--spare-engine", "true", "--num-shard", str(ranks)) as server:
        first_spare = server.status_when(spare_ready=True)["spare_pids"]
        os.kill(first_spare[-1], signal.SIGKILL)
        assert server.line("Incident", process="spare")["pid"] == first_spare[-1]
        for strike in (killing(server, ranks - 1), scribbling(server, "one bit", rank=ranks - 1), killing(server)):
            spare = server.status_when(spare_ready=True)["spare_pids"]
            answers, incident = heal(server, strike)
            assert (answers, incident["kept"]) == (truth, ["weights", "kv_cache", "spare"])
            assert (incident["recomputed_tokens"] > 0) == (strike.__name__ == "order")
            assert server.status()["engine_pids"] == spare

        spare = server.status_when(spare_ready=True)["spare_pids"]
        answers, incident = heal(server, lambda: Stream(server, [fault.RAISE, fault.ONCE], 5))
        assert (answers, incident["kept"], any(map(psutil.pid_exists, spare))) == (truth, ["weights"], False)
        last_spare = server.status_when(spare_ready=True)["spare_pids"]
    assert not any(map(psutil.pid_exists, last_spare))


@pytest.mark.slow
def test_a_spare_engine_without_kept_memory_is_refused(faulty):
    server = faulty("--spare-engine", "true", "--keep-memory", "false")
    assert server.wait() == 1
    assert "needs --standby and --keep-memory" in server.logged(level="ERROR")[0]["message"]
