"""Real gloo ranks. Four are more than the model has KV heads, and its vocabulary does not divide among them."""

import os
import signal
from pathlib import Path

import psutil
import pytest

from tests.engine.checkpoints import Oracle, save_tiny
from tests.healing import faulty as fault
from tests.healing.streams import Stream

pytestmark = pytest.mark.slow

TOKENS = 30
PROMPT = [fault.SLOW, *range(49000, 49040)]


@pytest.fixture(scope="module")
def model(tmp_path_factory, tokenizer):
    folder = tmp_path_factory.mktemp("biased")
    tokenizer.save_pretrained(folder)
    return save_tiny(folder, vocab_size=len(tokenizer) - 1, attention_bias=True, mlp_bias=True, max_shard_size="1MB")


@pytest.fixture(scope="module")
def truth(model):
    return Oracle(model)


@pytest.fixture(scope="module", params=[2, 4])
def split(request, faulty, model):
    overlap = str(request.param == 4)
    flags = ["--model-id", str(model), "--overlap", overlap, "--max-batch-prefill-tokens", "32"]
    with faulty(*flags, SM_NUM_GPUS=str(request.param), MAINSTAY_HANG_SECONDS="2.5") as running:
        running.ranks = request.param
        yield running


def ids(stream):
    return [token for token, _ in stream.tokens]


def test_tokens_and_scores_are_those_of_transformers(split, truth):
    prompts = [PROMPT, [5], list(range(0, 49151, 300))]
    streams = [Stream(split, prompt, TOKENS) for prompt in prompts]
    assert [ids(stream) for stream in streams] == [truth.greedy(prompt, TOKENS) for prompt in prompts]
    parameters = {"max_new_tokens": 1, "decoder_input_details": True}
    reply = split.call("/generate", {"inputs": prompts[2], "parameters": parameters})
    scores = [token["logprob"] for token in reply.json["details"]["prefill"][1:]]
    assert scores == pytest.approx(truth.scores(prompts[2]), abs=1e-3)


def test_ranks_use_loopback_alone_and_no_shared_memory(split):
    ranks = [psutil.Process(pid) for pid in split.settled()["engine_pids"]]
    assert len(ranks) == split.line("Connected")["shards"] == split.ranks
    assert {each.laddr.ip for rank in ranks for each in rank.net_connections()} == {"127.0.0.1"}
    assert not any("/dev/shm" in Path(f"/proc/{rank.pid}/maps").read_text() for rank in ranks)


def healed(server, before, rank):
    line = server.line("Incident", engine_pid=before["engine_pids"][rank])
    after = server.status_when(state="ready", restarts=before["restarts"] + 1)
    assert not any(map(psutil.pid_exists, before["engine_pids"]))
    assert (line["rank"], len(after["engine_pids"])) == (rank, server.ranks)
    assert line["detail"].startswith(f"rank {rank}: ")
    return line


@pytest.mark.parametrize(("number", "cause"), [(signal.SIGKILL, "crash"), (signal.SIGSTOP, "hang")])
def test_any_rank_that_is_killed_or_frozen_heals_the_group(split, truth, number, cause):
    for rank in range(split.ranks):
        before, stream = split.settled(), Stream(split, PROMPT, TOKENS).reach(3)
        os.kill(before["engine_pids"][rank], number)
        assert (ids(stream), stream.resumes) == (truth.greedy(PROMPT, TOKENS), 1)
        assert healed(split, before, rank)["cause"] == cause


def test_a_rank_that_freezes_while_idle_is_found_before_a_caller_comes(split):
    before = split.idle()
    os.kill(before["engine_pids"][1], signal.SIGSTOP)
    assert healed(split, before, 1)["phase"] == "idle"


@pytest.mark.parametrize(
    ("kind", "rank", "cause", "evidence"),
    [
        (fault.RANK_HANG, 1, "hang", "in stuck_in_a_kernel"),
        (fault.RANK_HANG, 0, "hang", "in stuck_in_a_kernel"),
        (fault.RANK_FAULT, 1, "device", "device-side assert"),
        (fault.RANK_OOM, 0, "crash", "DefaultCPUAllocator"),
    ],
)
def test_a_fault_inside_one_rank_is_laid_at_its_door(split, truth, kind, rank, cause, evidence):
    before = split.idle()
    assert ids(Stream(split, [kind, rank], 5)) == truth.greedy([kind, rank], 5)
    line = healed(split, before, rank)
    assert (line["cause"], evidence in line["stacks"]) == (cause, True)
    assert [gpu["uuid"][-3:] for gpu in line["gpus"]] == [f"{each + 1:03}" for each in range(split.ranks)]
