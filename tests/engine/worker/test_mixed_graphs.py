"""Which steps run as graphs, what they cost the host, and when the graphs are captured.

The `meta` device holds no values, and Triton's launches are only counted. The file of this name in
`tests/engine/kernels/triton` has the numbers.
"""

from functools import partial

import pytest
import torch
from structlog.testing import capture_logs
from torch.utils._python_dispatch import TorchDispatchMode

from mainstay.engine.attention.base import Span
from mainstay.engine.device.hardware import Hardware
from mainstay.engine.distributed.collectives import TensorParallelGroup
from mainstay.engine.distributed.tensor_parallel import TensorParallelRank
from mainstay.engine.layers.ops import Operators
from mainstay.engine.loader.safetensors import SafetensorsReader
from mainstay.engine.protocol.config import EngineConfig
from mainstay.engine.worker import cuda_graphs, memory_profile, mixed_graphs
from mainstay.engine.worker.image_inputs import ImagePlan
from mainstay.engine.worker.worker import Batch, Worker, WorkerConfig
from tests.engine.checkpoints import load, on_device, read, save_tiny

H100 = Hardware(torch.device("meta"), torch.bfloat16, capability=90, processors=132)
LAYERS = 32  # as an 8B has


class Launches(TorchDispatchMode):
    """Counts the operators that would launch a kernel or a copy, as well as what is added to `count`."""

    count = 0

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        result = operator(*arguments, **options)
        is_tensor = isinstance(result, torch.Tensor)
        # `to` and `reshape` are declared as views, and may copy.
        is_view = operator.is_view and (not is_tensor or torch._C._is_alias_of(result, arguments[0]))
        is_on_host = is_tensor and not result.is_meta
        self.count += not (is_view or is_on_host or "empty" in operator.name())
        return result


class Card:
    """Notes each capture and each replay by its number of tokens."""

    def __init__(self):
        self.launches, self.captured, self.replayed = Launches(), [], []

    def launch(self, *given, **options):
        self.launches.count += 1

    def capture(self, hidden_size, batch):
        self.captured.append(len(batch.input_ids))
        self.last_batch = batch
        return partial(self._replay, torch.empty(len(batch.input_ids), hidden_size, device="meta", dtype=H100.dtype))

    def _replay(self, output):
        self.launch()
        self.replayed.append(len(output))
        return output


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("deep"), num_hidden_layers=LAYERS)


@pytest.fixture
def card(monkeypatch):
    card = Card()
    interface = pytest.importorskip("triton.runtime.jit").KernelInterface
    monkeypatch.setattr(interface, "__getitem__", lambda kernel, grid: card.launch)
    return card


@pytest.fixture(scope="module")
def model(folder):
    reader = SafetensorsReader([str(folder / "model.safetensors")])
    return on_device(read(load(folder).config, reader, TensorParallelRank()), H100)


@pytest.fixture
def worker(model, card, monkeypatch):
    monkeypatch.setattr(cuda_graphs, "capturer", lambda *given: partial(card.capture, model.config.hidden_size))
    worker = Worker(model, TensorParallelGroup(), 40, lambda: None)
    worker.open(WorkerConfig("triton", 32, 8, 256, Operators._fields, (1,), is_kept=True, graph_tokens=(16, 64, 96)))
    card.captured.clear()
    return worker


def step(decodes, *prefills):
    spans = [Span(9, 10, [0])] * decodes + [Span(0, size, [1, 2, 3, 4]) for size in prefills]
    pending = list(range(decodes))  # as with overlap
    return Batch([5] * sum(span.size for span in spans), spans, [0], pending, pending)


def capture_all(worker):
    while worker.capture_mixed_graph():
        pass


def test_a_mixed_step_launches_under_a_fifth_as_often_as_an_eager_one(worker, card):
    def launches():
        card.launches.count = 0
        with card.launches:
            worker.forward(step(32, 20, 30))
        return card.launches.count

    launches()  # the first step also sets up the checksums
    eager = launches()
    capture_all(worker)
    worker.model.forward(card.last_batch)  # a capture's warm-up, which makes the buffers that each step then fills
    replayed = launches()
    print(f"launches: {eager} eagerly, {replayed} with a graph")
    assert eager > 353
    assert replayed <= 353 // 5


@pytest.mark.parametrize(
    ("batch", "buckets"),
    [
        (step(0, 2), [16]),
        (step(14, 2), [16]),
        (step(15, 2), [64]),
        (step(39, 57), [96]),
        (step(40), [64]),
        (step(39, 58), []),
        (step(40, 2), []),
    ],
)
def test_a_step_takes_the_smallest_graph_that_holds_its_tokens_and_sequences(worker, card, monkeypatch, batch, buckets):
    capture_all(worker)
    monkeypatch.setattr(worker.model, "forward", lambda batch: None)
    worker.forward(batch)
    assert card.replayed == buckets


def test_a_step_with_an_image_runs_eagerly(worker, card, monkeypatch):
    capture_all(worker)
    monkeypatch.setattr(worker.model, "forward", lambda batch: batch.images.rows)
    worker.features.append(torch.zeros(1, 8))
    worker.forward(step(0, 2)._replace(images=ImagePlan([1], 8, [], {})))
    assert (card.replayed, worker.features) == ([], [])


def test_the_worst_step_is_measured_eagerly_even_if_it_fits_a_graph(worker, card, monkeypatch):
    capture_all(worker)
    monkeypatch.setattr(memory_profile.ModelRunner, "sample", lambda *given: lambda: None)
    memory_profile._run_worst_step(worker, EngineConfig(worker.model.config, [], 300, 8, 0, 1), 64, 256)
    worker.forward(step(1, 2))
    assert card.replayed == [16]


def test_an_engine_that_starts_without_them_captures_one_now_and_then_the_largest_first(worker, card, monkeypatch):
    monkeypatch.setattr(mixed_graphs, "STEPS_BETWEEN_CAPTURES", 3)
    counts = []
    for _ in range(12):
        worker.forward(step(1))
        counts.append(len(card.captured))
    assert (counts, card.captured) == ([0, 0, 1, 1, 1, 2, 2, 2, 3, 3, 3, 3], [96, 64, 16])


def test_a_late_capture_that_finds_no_memory_costs_only_the_graphs(worker, card, monkeypatch):
    def fail(*inputs):
        raise torch.OutOfMemoryError("CUDA out of memory")

    monkeypatch.setattr(mixed_graphs, "STEPS_BETWEEN_CAPTURES", 1)
    worker.forward(step(1))
    monkeypatch.setattr(worker._mixed_graphs, "_capture", fail)
    with capture_logs() as lines:
        for _ in range(2):
            worker.forward(step(1, 90))
    assert ([line["log_level"] for line in lines], card.replayed) == (["warning"], [1, 96, 96])


def test_the_buckets_stop_at_the_largest_step_and_pad_by_little():
    assert mixed_graphs.buckets(70, world_size=1) == (16, 32, 64, 70)
    one, several = (mixed_graphs.buckets(8192, world_size) for world_size in (1, 8))
    assert (len(one), one[-1], len(several), several[-1]) == (17, 504, 25, 1024)
