import signal
from pathlib import Path

import pytest
from huggingface_hub import snapshot_download
from structlog.testing import capture_logs
from transformers import TokenizersBackend

from bench import free_engine
from bench.server import MODEL, Server
from tests.engine.checkpoints import Oracle, save_tiny


def pytest_addoption(parser):
    parser.addoption("--seeds", type=int, default=300, help="how many seeds each simulation runs")
    parser.addoption("--seed", type=int, help="replay one seed of a simulation")
    parser.addoption("--all-families", action="store_true", help="run each first-class and vision family")


def pytest_configure():
    # A run in the background ignores SIGINT, and would pass that on to the commands that tests interrupt.
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture
def seeds(request):
    one = request.config.getoption("--seed")
    return range(request.config.getoption("--seeds")) if one is None else [one]


@pytest.fixture(scope="session")
def smol():
    return Path(snapshot_download(MODEL, allow_patterns=["*.txt", "model.safetensors", "*config.json", "tokenizer*"]))


@pytest.fixture(scope="session")
def tokenizer(smol):
    return TokenizersBackend.from_pretrained(smol)


@pytest.fixture(scope="session")
def oracle(smol):
    return Oracle(smol)


@pytest.fixture(scope="session")
def tiny(tmp_path_factory, tokenizer):
    """A model of random weights with the real tokenizer: quick, and it writes every kind of token."""
    folder = save_tiny(tmp_path_factory.mktemp("tiny"), vocab_size=len(tokenizer), max_position_embeddings=32768)
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def front():
    """The real gunicorn, with one worker, before an engine that costs nothing."""
    with free_engine.server("--validation-workers", "1", "--max-concurrent-requests", "8") as running:
        assert running.call("/generate", {"inputs": "a", "parameters": {"max_new_tokens": 1}}).status == 200
        yield running


@pytest.fixture(scope="session")
def server():
    """The real model, by its Hub id, in exact float32."""
    with Server("--model-id", MODEL, "--dtype", "float32", "--max-batch-total-tokens", "30720") as running:
        yield running


@pytest.fixture
def logs():
    with capture_logs() as captured:
        yield captured
