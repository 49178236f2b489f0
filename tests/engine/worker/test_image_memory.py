"""The memory that images take: of the host, and of a GPU, which is a CPU that reports a card's figures."""

import pytest
import torch

from mainstay.engine.distributed.collectives import TensorParallelGroup
from mainstay.engine.distributed.rpc import RankContext
from mainstay.engine.loader import load
from mainstay.engine.protocol.config import EngineConfig, RestartState
from mainstay.engine.protocol.errors import StartError
from mainstay.engine.protocol.fd_store import RankStores
from mainstay.engine.protocol.heartbeat import Heartbeat
from mainstay.engine.worker import image_memory, memory_profile, startup
from mainstay.engine.worker.worker import Worker, WorkerConfig
from tests.engine.checkpoints import on_device, read, source
from tests.engine.fakes import ids
from tests.engine.protocol.test_vision import TOKEN, Qwen
from tests.engine.vision import tiny
from tests.engine.vision.served import TOKENS, Served, describe
from tests.engine.worker.test_memory_profile import GIB, Metered


@pytest.fixture
def measure(tmp_path, monkeypatch):
    config = describe(tiny.save(tmp_path, "gemma3")).model_config
    model = on_device(read(config, source(tmp_path)))
    card = model.hardware = Metered(torch.device("cpu"), torch.float32, "A10G", free=[8 * GIB])
    worker = Worker(model, TensorParallelGroup(), 8, lambda: None)
    monkeypatch.setattr(worker, "release_cached_memory", lambda: card.free.append(8 * GIB))

    def run(during_encoding):
        encode = model.tower.encode
        monkeypatch.setattr(model.tower, "encode", lambda inputs: during_encoding(card) or encode(inputs))
        settings = EngineConfig(config, [], 300, 8, 0, 1, max_total_tokens=200)
        return memory_profile.measure(worker, settings, WorkerConfig("gather", 32, 3, 96), 100).cache_bytes

    return run


def test_the_pool_leaves_what_the_largest_image_took_and_a_steps_features(measure):
    for_a_step = 6 * GIB - memory_profile.MARGIN_BYTES - measure(lambda card: card.free.append(6 * GIB))
    assert 100 * 64 * 4 < for_a_step < 1 << 20


def test_an_image_that_cannot_fit_is_refused_with_the_remedies(measure):
    with pytest.raises(StartError, match=r"too little to encode an image of 48x48: .* --language-model-only"):
        measure(lambda card: torch.empty(2**60, dtype=torch.uint8))


def test_the_largest_image_is_one_that_a_prompt_can_have():
    family = Qwen(*TOKEN, "<", ">", 16, 2, 65536, 16777216)
    assert family.layout(*image_memory._largest_size(family, 10**6)).tokens == 16384
    assert 3900 < family.layout(*image_memory._largest_size(family, 4096)).tokens <= 4096


def test_a_cpu_refuses_an_image_that_its_memory_cannot_encode_and_serves_a_smaller_one(tmp_path, monkeypatch):
    served = Served(tmp_path, "mistral3")
    config = served.config
    monkeypatch.setattr(load, "load", lambda *arguments: served.model)
    monkeypatch.setattr(load, "host_bytes", lambda *arguments: GIB)
    pool_bytes = 128 * sum(2 * shape.kv_heads * shape.head_size * 4 for shape in config.cache_shapes)
    half_of_the_largest = config.vision.activations * 4 // 2
    memory_bytes = GIB + pool_bytes + half_of_the_largest
    limits = {"pool_tokens": 128, "keep_memory": False}
    settings = EngineConfig(config, [], config.vocab_size, 4, memory_bytes, torch.get_num_threads(), **limits)
    (journal := tmp_path / "journal").touch()
    context = RankContext(0, [], tmp_path / "meeting", tmp_path, RankStores.create(), journal)
    engine, _ = startup.start_engine(settings, None, context, RestartState(), Heartbeat(Heartbeat.blank(4)), None)
    engine.connect(0)
    (_, too_large), (_, half) = served.run(engine, [[tiny.noise(64, 64)], [tiny.noise(64, 32)]])
    assert "an image has 64 tokens, but the server has memory to encode 32" in str(too_large[-1])
    assert len(ids(half)) == TOKENS
