"""Mixed steps on a graph's padded buffers, in the interpreter."""

from functools import partial

import pytest
import torch

from mainstay.engine.attention.fixed_plan import FixedPlan
from mainstay.engine.distributed.collectives import TensorParallelGroup
from mainstay.engine.distributed.rpc import RankContext
from mainstay.engine.kernels import selection, selfcheck
from mainstay.engine.protocol.config import EngineConfig, RestartState
from mainstay.engine.protocol.fd_store import RankStores
from mainstay.engine.protocol.heartbeat import Heartbeat
from mainstay.engine.worker import cuda_graphs, mixed_graphs, startup
from mainstay.engine.worker.mixed_graphs import MixedGraphs
from mainstay.engine.worker.worker import Worker
from tests.engine.checkpoints import Oracle, load, real_engine, save_tiny
from tests.engine.fakes import ids, run, submit
from tests.engine.kv_cache.test_hybrid_tensors import SCORED, check, tokens
from tests.engine.lora.test_against_peft import assert_as_peft, oracles_of, write_each
from tests.engine.models.hybrid import CONV, FULL, SCAN, HybridModel, window

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(torch.cuda.is_available(), reason="these run the interpreter; a GPU has bench.gpu"),
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    sizes = {"num_hidden_layers": 1, "num_attention_heads": 1, "num_key_value_heads": 1}
    return save_tiny(tmp_path_factory.mktemp("tiny"), **sizes)


@pytest.fixture
def replayed(monkeypatch):
    """The sizes of the spans of each mixed step that is replayed."""
    steps, replay = [], MixedGraphs.run

    def noting(graphs, size, input_ids, spans_of_groups, runs):
        steps.append([span.size for span in spans_of_groups[0]])
        return replay(graphs, size, input_ids, spans_of_groups, runs)

    monkeypatch.setattr(MixedGraphs, "run", noting)
    return steps


def test_windows_and_states_are_right_in_graphs_that_are_captured_among_requests(monkeypatch, replayed):
    def capturer(forward, hardware):
        return lambda batch: (forward(batch), partial(forward, batch))[1]  # once for real, as on a GPU

    monkeypatch.setattr(cuda_graphs, "capturer", capturer)
    monkeypatch.setattr(mixed_graphs, "STEPS_BETWEEN_CAPTURES", 2)
    monkeypatch.setattr(Worker, "_capture_graphs", lambda *given: None)  # so that decodes take these graphs too
    model = HybridModel(window(4), CONV, SCAN, FULL)
    graphs = {"graph_rows": (1,), "graph_tokens": (4, 9)}
    engine = real_engine(model, pages=8, step_tokens=8, back_end="triton", overlap=True, **graphs)
    requests = [submit(tokens(3), 5, SCORED), submit(tokens(21, 1), 2, SCORED), submit(tokens(5, 2), 2, SCORED)]
    for request, events in zip(requests, run(engine, *requests), strict=True):
        check(model, request, events)
    assert any(min(sizes) == 1 < max(sizes) for sizes in replayed)
    assert any(sum(sizes) < 4 for sizes in replayed)


def test_the_first_engine_captures_them_all_and_a_replacement_waits_for_none(folder, tmp_path, monkeypatch, replayed):
    monkeypatch.setattr(selfcheck, "passes", lambda kernel, *_: kernel == "triton")
    files, oracle, prompt = [str(folder / "model.safetensors")], Oracle(folder), [5, 290, 7, 9, 11]
    limits = {"step_tokens": 20, "pool_tokens": 512, "keep_memory": False, "dtype": "float32"}
    settings = EngineConfig(load(folder).config, files, 300, 8, 1 << 30, 1, attention="triton", **limits)
    (journal := tmp_path / "journal").touch()
    context, capacity = RankContext(0, [], tmp_path / "meeting", tmp_path, RankStores.create(), journal), None
    for steps in ([[5]], []):
        heartbeat = Heartbeat(Heartbeat.blank(8))
        engine, capacity = startup.start_engine(settings, None, context, RestartState(capacity), heartbeat, None)
        engine.connect(0)
        replayed.clear()
        [events] = run(engine, submit(prompt, 2, SCORED, score_prompt=True))
        assert (capacity.graph_tokens, replayed, ids(events)) == ((16, 20), steps, oracle.greedy(prompt, 2))
        scores = [score for event in events for score in getattr(event, "logprobs", ())]
        wanted = oracle.logprobs(prompt)[range(4), prompt[1:]]
        torch.testing.assert_close(torch.tensor(scores[-4:]), wanted, atol=1e-3, rtol=0)


def test_only_mixed_steps_lose_their_graphs_if_those_go_stale(folder, tmp_path, monkeypatch):
    fill = FixedPlan.fill
    monkeypatch.setattr(FixedPlan, "fill", lambda plan, *given: plan._spans or fill(plan, *given))
    monkeypatch.setattr(selfcheck, "passes", lambda kernel, *_: kernel == "triton")
    worker = Worker(load(folder), TensorParallelGroup(), 8, lambda: None)
    settings = EngineConfig(worker.model.config, [], 300, 8, 0, 1, attention="triton", graph_rows=(3,))
    chosen, failed = selection.select(worker, settings, tmp_path)
    assert (chosen.graph_rows, chosen.graph_tokens, "mixed-graphs" in failed) == ((3,), (), True)


def test_mixed_steps_with_adapters_run_eagerly(folder, tmp_path):
    adapters = write_each(folder, tmp_path, {"plain": {"target_modules": ["v_proj"]}})
    engine = real_engine(load(folder), pages=8, back_end="triton", loras=1, graph_rows=(4,), graph_tokens=(16,))
    assert engine.runner.worker.capture_mixed_graph()
    assert_as_peft(engine, adapters, oracles_of(folder, adapters), prompt=[5, 6, 7], tokens=2)
