"""Other people's clients, through `mainstay local` and the real model. They run in a venv that has no Mainstay."""

import json
import subprocess

import pytest

from bench import loopback
from bench.loopback import MAINSTAY
from bench.server import MODEL, Server
from tests import ROOT
from tests.infra.local.running import local

PROMPT = "The capital of Japan is 東京, and the capital of China is"
MESSAGES = [{"role": "user", "content": "Write the word café."}]
TOKENS = 12


def pytest_configure():
    loopback.confine()


@pytest.fixture(autouse=True)
def no_strays():
    yield
    seen, loopback.strays[:] = loopback.strays[:], []
    assert not seen


@pytest.fixture(scope="session")
def server():
    with Server("--model-id", MODEL, "--dtype", "float32", "--threads", "1", command=MAINSTAY) as running:
        yield running


@pytest.fixture(scope="session", params=[[], ["--part-bytes", "7"]], ids=["as sent", "re-cut"])
def url(request, server):
    with local(server.url, *request.param, command=MAINSTAY) as url:
        yield url


@pytest.fixture(scope="session")
def completion(server):
    """The answer to `PROMPT` with nothing in between. It has characters that a re-cut stream can split."""
    text = server.call("/generate", {"inputs": PROMPT, "parameters": {"max_new_tokens": TOKENS}}).json["generated_text"]
    assert not text.isascii()
    return text


@pytest.fixture(scope="session")
def chat(server):
    reply = server.call("/v1/chat/completions", {"messages": MESSAGES, "max_tokens": TOKENS, "temperature": 0})
    return reply.json["choices"][0]["message"]["content"]


def event_of(line):
    return json.loads(line.removeprefix(b"data:")) if line.startswith(b"data:") and b"{" in line else None


def in_mainstay_s_venv(module, *arguments):
    """Run a module that needs the server's libraries, and return what it prints."""
    return subprocess.check_output([loopback.VENV / "bin/python", "-m", module, *arguments], cwd=ROOT)
