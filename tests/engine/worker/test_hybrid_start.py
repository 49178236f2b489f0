"""A start, and a replacement's, on models with recurrent states and windows."""

import pytest
import torch

from mainstay.engine.core.sequence import ScheduledChunk, Sequence
from mainstay.engine.device import hardware
from mainstay.engine.distributed.collectives import TensorParallelGroup
from mainstay.engine.distributed.rpc import RankContext
from mainstay.engine.loader import load
from mainstay.engine.protocol.config import EngineConfig, RestartState
from mainstay.engine.protocol.fd_store import RankStores
from mainstay.engine.protocol.heartbeat import Heartbeat
from mainstay.engine.worker import memory_profile, startup
from mainstay.engine.worker.model_runner import ModelRunner
from mainstay.engine.worker.worker import Worker, WorkerConfig
from tests.engine.fakes import run, submit
from tests.engine.kv_cache.test_hybrid_tensors import MODELS, SCORED, check, tokens
from tests.engine.models.hybrid import CONV, FULL, SCAN, VOCAB, HybridModel, window
from tests.engine.worker.test_memory_profile import GIB, OnACpu


@pytest.mark.parametrize("name", ["only state", "everything"])
@pytest.mark.parametrize("gpus", [0, 1])
def test_the_first_engine_sizes_the_cache_and_the_next_finds_what_is_kept(tmp_path, monkeypatch, name, gpus):
    model = HybridModel(*MODELS[name])
    if gpus:
        model.hardware = OnACpu(torch.device("cpu"), torch.float32, "A10G", free=[GIB])
    monkeypatch.setattr(hardware, "detect", lambda settings, rank: model.hardware)
    monkeypatch.setattr(load, "load", lambda *arguments: model)
    limits = {"step_tokens": 64, "pool_tokens": 512, "gpus": gpus, "keep_memory": not gpus}
    settings = EngineConfig(model.config, [], VOCAB, 4, GIB, torch.get_num_threads(), **limits)
    (journal := tmp_path / "journal").touch()
    context = RankContext(0, [], tmp_path / "meeting", tmp_path, RankStores.create(), journal)
    restart_state, found = RestartState(), []
    for _ in range(2):
        heartbeat = Heartbeat(Heartbeat.blank(4))
        engine, capacity = startup.start_engine(settings, None, context, restart_state, heartbeat, None)
        restart_state = RestartState(capacity, trusts_memory=True)
        engine.connect(0)
        request = submit(tokens(100), 3, SCORED)
        found.append(check(model, request, run(engine, request)[0]))
    assert (capacity.state_slots, capacity.pool_tokens, found) == (32, 512, [0, 0 if gpus else 96])


def test_a_step_s_work_follows_from_what_each_layer_reads():
    def work(*shapes, context):
        runner = ModelRunner(Worker(HybridModel(*shapes), TensorParallelGroup(), 1, lambda: None), VOCAB)
        sequence = Sequence(submit([1] * context, 1), [1] * context)
        return runner.work([ScheduledChunk(sequence, context - 100, context)])

    assert work(FULL, FULL, context=2000) > work(FULL, SCAN, context=2000) > work(FULL, SCAN, context=1000) > 500
    assert work(window(50), window(50), context=2000) == work(FULL, FULL, context=150)
    assert 100 < work(CONV, SCAN, context=2000) == work(CONV, SCAN, context=100) < 110


@pytest.mark.parametrize("shapes", [(window(20), window(20)), (CONV, SCAN)], ids=["windows", "states"])
def test_the_memory_profile_is_of_no_longer_a_context_than_a_given_pool_allows(monkeypatch, shapes):
    model = HybridModel(*shapes)
    model.hardware = OnACpu(torch.device("cpu"), torch.float32, "A10G", free=[GIB])
    worker, contexts = Worker(model, TensorParallelGroup(), 4, lambda: None), []
    monkeypatch.setattr(memory_profile, "_run_worst_step", lambda *arguments: contexts.append(arguments[-1]))
    settings = EngineConfig(model.config, [], VOCAB, 4, GIB, 1, pool_tokens=256)
    memory_profile.measure(worker, settings, WorkerConfig("gather", 32, 3, 96), 16)
    assert contexts == [256]
