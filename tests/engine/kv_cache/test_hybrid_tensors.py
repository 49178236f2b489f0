"""Windows and recurrent states on real tensors. Every logprob is compared with a pass that has no cache."""

import random

import pytest
import torch

from mainstay.engine.attention.base import Span
from mainstay.engine.core.engine import Engine
from mainstay.engine.core.scheduler import Scheduler
from mainstay.engine.distributed.collectives import TensorParallelGroup
from mainstay.engine.kv_cache import storage
from mainstay.engine.kv_cache.journal import Journal
from mainstay.engine.kv_cache.kept_pages import KeptCache
from mainstay.engine.kv_cache.manager import KVCacheManager
from mainstay.engine.protocol.config import RestartState
from mainstay.engine.protocol.heartbeat import Heartbeat
from mainstay.engine.protocol.messages import Sampling, Started, Token
from mainstay.engine.worker import warm_up
from mainstay.engine.worker.model_runner import ModelRunner
from mainstay.engine.worker.worker import Batch, Worker, WorkerConfig, kv_cache_config
from tests.engine.checkpoints import CPU, Oracle, load, real_engine, save_tiny
from tests.engine.fakes import ids, is_all_free, run, submit
from tests.engine.kv_cache.test_kept_pages import resumed
from tests.engine.models.hybrid import CONV, FULL, SCAN, VOCAB, HybridModel, window

MODELS = {
    "state and attention": (CONV, SCAN, FULL, CONV, SCAN),
    "only state": (CONV, SCAN),
    "only windows": (window(40), window(40)),
    "windows of two shapes": (window(20, kv_heads=1), window(20, kv_heads=1), FULL, window(70)),
    "everything": (window(20), CONV, SCAN, FULL),
}
SCORED = Sampling(logprobs=True)
pytestmark = pytest.mark.skipif(not CPU.has_native, reason="the graphs and the heals here use the compiled kernels")


def tokens(count, seed=0):
    return random.Random(seed).choices(range(VOCAB), k=count)


def check(model, request, events):
    """Return how many tokens the request found in the cache."""
    answer = [event for event in events if isinstance(event, Token)]
    assert len(request.tokens) + len(answer) == request.max_length
    wanted = model.logprobs(request.tokens + ids(answer))[len(request.tokens) - 1 : -1].max(-1).values
    assert [token.logprob for token in answer] == pytest.approx(wanted.tolist(), abs=2e-3)
    return next(event.cached_tokens for event in events if isinstance(event, Started))


@pytest.fixture(params=MODELS)
def model(request):
    return HybridModel(*MODELS[request.param])


@pytest.mark.parametrize(
    "options",
    [{"overlap": True, "graph_rows": (2, 8), "speculate": 3}, {"back_end": "gather", "page_tokens": 16, "pages": 24}],
    ids=["graphs and drafts", "gather"],
)
def test_batched_chunked_preempted_and_from_the_cache(model, options):
    engine = real_engine(model, **{"pages": 12, "step_tokens": 50, "state_slots": 12} | options)
    requests = [submit(prompt, 36, SCORED) for prompt in (tokens(3), tokens(9, 1) * 8, tokens(310, 2))]
    for request, events in zip(requests, run(engine, *requests), strict=True):
        check(model, request, events)
    turn = submit(request.tokens + ids(events) + [1], 2, SCORED)
    assert check(model, turn, run(engine, turn)[0]) >= 320
    assert is_all_free(engine)


def test_drafts_that_are_accepted_and_rejected_in_a_graph():
    model = HybridModel(*MODELS["everything"])
    request = submit(tokens(20), 30, SCORED)
    answer = request.tokens + ids(run(real_engine(model), request)[0])
    engine = real_engine(model, speculate=3, graph_rows=(8,))
    engine.submit(0, request)

    class HalfRight:
        def propose(self, known, max_tokens):
            right = answer[len(known) : len(known) + 2]
            return [*right, (answer[-1] + 1) % VOCAB][:max_tokens]

        def record(self, *arguments, **more):
            pass

    engine.scheduler.waiting[0].proposer = HalfRight()
    events = [event for _ in range(15) for event in engine.step().get(0, [])]
    check(model, request, events)


@pytest.mark.parametrize("back_end", ["native", "in-place", "gather", pytest.param("triton", marks=pytest.mark.slow)])
def test_a_page_that_has_left_the_window_may_hold_anything(back_end):
    if back_end == "triton":
        pytest.importorskip("triton")
        if torch.cuda.is_available():
            pytest.skip("this runs the interpreter")
    model, request = HybridModel(window(20), window(33)), submit(tokens(125), 5, SCORED)
    graph_rows = (2,) if back_end in ("native", "triton") else ()
    engine = real_engine(model, pages=6, step_tokens=50, back_end=back_end, graph_rows=graph_rows)
    engine.submit(0, request)
    events = []
    while engine.scheduler.waiting or engine.scheduler.running:
        events += engine.step().get(0, [])
        free_pages = [page for page, count in enumerate(engine.kv_cache.pool.ref_counts) if not count]
        with torch.inference_mode():
            for tensor in engine.runner.worker.attention.cache.tensors():
                tensor[free_pages] = torch.nan
    check(model, request, events)
    assert not engine.heartbeat.read().nan_step


class Engines:
    """One real engine after another, on the same memory."""

    def __init__(self, model, back_end):
        self.model = model
        self.config = WorkerConfig(back_end, 32, 16, 512, is_kept=True, state_slots=8)
        cache = kv_cache_config(model, self.config)
        self.buffer = storage.allocate(cache, model.hardware.device).fill_(255)
        self.journal = Journal.blank(cache.pool_pages, 32, cache.state_slots).buffer

    def start(self):
        worker = Worker(self.model, TensorParallelGroup(), 4, lambda: None, lambda *_: self.buffer)
        worker.open(self.config)
        runner, cache, heartbeat = ModelRunner(worker, VOCAB), worker.cache_config, Heartbeat(Heartbeat.blank(4))
        warm_up.on_padding_page(runner, heartbeat, overlap=False)
        journal = Journal(self.journal, cache.pool_pages, 32, cache.state_slots)
        kept = KeptCache(journal, runner.read_checksums, runner.read_state_checksums)
        scheduler = Scheduler(KVCacheManager(cache, kept=kept), 64, 4)
        engine = Engine(scheduler, runner, heartbeat, RestartState(), lambda: 0.0, overlap=True)
        engine.connect(0)
        return engine

    def interrupt(self):
        """Return an engine in the middle of a request of 150 tokens, and that request as it would be resumed."""
        engine, request = self.start(), submit(tokens(140), 16, SCORED)
        engine.submit(0, request)
        return engine, resumed(request, [event for _ in range(13) for event in engine.step().get(0, [])])

    def finish(self, request):
        return check(self.model, request, run(self.start(), request)[0])


@pytest.mark.parametrize("back_end", ["native", "in-place"])
def test_a_heal_redoes_at_most_the_last_page(model, back_end):
    engines = Engines(model, back_end)
    _, request = engines.interrupt()
    assert (len(request.tokens), engines.finish(request)) == (150, 128 if model.config.state_shapes else 149)


@pytest.mark.parametrize("layer", [1, 2])
def test_one_changed_number_in_a_snapshot_costs_only_time(logs, layer):
    engines = Engines(HybridModel(*MODELS["everything"]), "native")
    engine, request = engines.interrupt()
    with torch.inference_mode():
        engine.runner.worker.states.layers[layer][engine.scheduler.running[0].state.snapshot + 1].view(-1)[-1] += 5
    assert engines.finish(request) == 0
    assert [line["event"] for line in logs] == ["A kept snapshot of a recurrent state is damaged"]


@pytest.mark.parametrize("number", range(4))
def test_so_does_one_in_any_group_of_layers(logs, number):
    engines = Engines(HybridModel(*MODELS["windows of two shapes"]), "native")
    engine, request = engines.interrupt()
    group = engine.runner.worker.layer_groups[number]
    [page] = group.own_pages([engine.scheduler.running[0].tables[group.table].pages[3]])
    with torch.inference_mode():
        group.back_end.cache.tensors()[-1][page].view(-1)[0] += 5
    assert engines.finish(request) <= 96
    assert [line["event"] for line in logs] == ["A kept page of the KV cache is damaged"]


def test_a_check_needs_no_cache_manager(model):
    worker, prompt = Worker(model, TensorParallelGroup(), 1, lambda: None), tokens(90)
    worker.open(WorkerConfig("gather", 32, 3, 96))
    for start, end in ((0, 50), (50, 89), (89, 90)):
        worker.forward(Batch(prompt[start:end], [Span(start, end, [2, 0, 1])], [0]))
    torch.testing.assert_close(worker.logits(0, 1)[0].log_softmax(-1), model.logprobs(prompt)[-1], atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("family", "settings"), [("mistral", {}), ("gemma3_text", {"num_hidden_layers": 6, "head_dim": 16})]
)
def test_a_context_longer_than_the_pool_gives_transformers_tokens(tmp_path, family, settings):
    folder = save_tiny(tmp_path, family=family, sliding_window=40, **settings)
    engine, prompt = real_engine(load(folder), pages=8, step_tokens=32, overlap=True, longest_context=420), tokens(400)
    assert ids(run(engine, submit(prompt, 20))[0]) == Oracle(folder).greedy(prompt, 20)
