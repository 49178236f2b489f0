"""Requests with images in a real server: over two ranks, through a kill, and with images that break the engine."""

import os
import signal

import openai
import pytest

from bench.server import wait_for
from tests.engine.vision import tiny
from tests.engine.vision.tiny import noise
from tests.healing import faulty as faults
from tests.healing.streams import Stream

pytestmark = pytest.mark.slow

PARTS = ["Look:\n", noise(90, 61), "and", noise(20, 33), "What is in them?"]
TOKENS = 150


def inputs(parts):
    """The same prompt as the chat template makes, with TGI's Markdown images."""
    written = (part if isinstance(part, str) else f"![]({tiny.data_url(part)})" for part in parts)
    return f"<turn>user\n{''.join(written)}<eos><turn>assistant"


def held_images(server):
    links = (os.path.realpath(entry.path) for each in server.workers() for entry in os.scandir(f"/proc/{each.pid}/fd"))
    return [link for link in links if "memfd:images" in link]


@pytest.mark.parametrize("model_type", tiny.KINDS)
def test_two_ranks_give_transformers_tokens_through_a_kill(request, faulty, tmp_path, model_type):
    if model_type != "qwen3_vl" and not request.config.getoption("--all-families"):
        pytest.skip("`make sweep` runs the other families")
    reference = tiny.Reference(tiny.save(tmp_path, model_type), model_type)
    expected = reference.answer(PARTS, TOKENS)
    flags = ["--num-shard", "2", "--max-batch-total-tokens", "4096", "--max-batch-prefill-tokens", "48"]
    with faulty(*flags, model=tmp_path, MAINSTAY_HANG_SECONDS="10") as server:
        ranks = server.settled()["engine_pids"]
        stream = Stream(server, inputs(PARTS), TOKENS).reach(3)
        os.kill(ranks[-1], signal.SIGKILL)
        assert [token for token, _ in stream.tokens] == expected.ids
        assert stream.resumes == 1
        incident = server.line("Incident")
        assert incident["kept"] == ["weights", "kv_cache"]
        assert incident["kept_tokens"] >= len(expected.prompt) // 32 * 32

        client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none")
        body = {"messages": tiny.messages(PARTS), "model": "tgi"}
        reply = client.chat.completions.create(**body, max_tokens=1, temperature=0, logprobs=True, n=2)
        assert reply.usage.prompt_tokens == len(expected.prompt)
        first_logprobs = [choice.logprobs.content[0].logprob for choice in reply.choices]
        assert first_logprobs == pytest.approx(expected.logprobs[:1] * 2, abs=1e-3)

        for tokens in (
            server.call("/chat_tokenize", body).json["tokenize_response"],
            server.call("/tokenize", {"inputs": inputs(PARTS)}).json,
        ):
            assert [token["id"] for token in tokens] == expected.prompt
        wait_for(lambda: not held_images(server))


@pytest.fixture(scope="module")
def gemma(faulty, tmp_path_factory):
    folder = tiny.save(tmp_path_factory.mktemp("gemma3"), "gemma3")
    with faulty("--max-batch-total-tokens", "4096", model=folder) as server:
        server.reference = tiny.Reference(folder, "gemma3")
        yield server


@pytest.mark.parametrize("width", [faults.TOWER_HANG, faults.PROCESSOR_CRASH], ids=["tower hangs", "processor crashes"])
def test_an_image_that_breaks_every_engine_is_blamed_and_another_is_answered(gemma, width):
    gemma.settled()
    innocent = Stream(gemma, inputs(PARTS), TOKENS).reach(1)
    body = {"inputs": inputs([noise(width, 9)]), "parameters": {"max_new_tokens": 1}}
    assert "hung or crashed the engine" in gemma.call("/generate", body).json["error"]
    assert [token for token, _ in innocent.tokens] == gemma.reference.answer(PARTS, TOKENS).ids
    # The same tokens with another image are no repeat of it.
    assert gemma.call("/generate", body | {"inputs": inputs([noise(9, 9)])}).status == 200


def test_a_tower_that_takes_longer_than_the_hang_timeout_is_no_hang(gemma):
    restarts = gemma.settled()["restarts"]
    slow = Stream(gemma, inputs([noise(faults.TOWER_SLOW, 9)]), 1)
    wait_for(lambda: gemma.status()["running"])
    assert len(Stream(gemma, "Some text", 5).tokens) == 5
    assert len(slow.tokens) == 1
    assert gemma.status()["restarts"] == restarts
