"""A step must not make the host wait for the device. The `meta` device holds no values, so any look at one raises."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from mainstay.engine.core.sequence import PageTable, ScheduledChunk, Sequence
from mainstay.engine.device.hardware import Hardware
from mainstay.engine.distributed.collectives import TensorParallelGroup
from mainstay.engine.distributed.tensor_parallel import TensorParallelRank
from mainstay.engine.layers.ops import Operators
from mainstay.engine.loader.safetensors import SafetensorsReader
from mainstay.engine.protocol.messages import Sampling
from mainstay.engine.sampling.operators import SAMPLER
from mainstay.engine.worker import memory_profile
from mainstay.engine.worker.model_runner import ModelRunner
from mainstay.engine.worker.worker import Worker, WorkerConfig
from tests.engine.checkpoints import load, on_device, read, save_tiny
from tests.engine.fakes import submit


class Copies(TorchDispatchMode):
    """Notes each operator that has tensors on both sides."""

    def __init__(self):
        super().__init__()
        self.waiting, self.to_host = [], 0

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        tensors = [each for each in tree_leaves((arguments, options)) if isinstance(each, torch.Tensor)]
        devices = {each.device.type for each in tensors if each.dim()}
        target = options.get("device")
        if len(devices | ({target.type} if target else set())) == 2 and not options.get("non_blocking"):
            self.waiting.append(str(operator))
        if devices == {"meta"} and target == torch.device("cpu"):
            self.to_host += 1
            return torch.zeros(tensors[0].shape, dtype=tensors[0].dtype)
        return operator(*arguments, **options)


@pytest.fixture(params=["gather", "triton"])
def runner(tmp_path, monkeypatch, request):
    layout = WorkerConfig(request.param, 16, 4, 400, is_kept=True)
    if request.param == "triton":  # all around the launches, which have nothing to run on
        interface = pytest.importorskip("triton.runtime.jit").KernelInterface
        monkeypatch.setattr(interface, "__getitem__", lambda kernel, grid: lambda *given, **options: None)
        layout = layout._replace(fused_kernels=(*Operators._fields, SAMPLER), graph_rows=(4,))
    # Inference mode would show the copies only as a whole `to`.
    monkeypatch.setattr(torch.inference_mode, "clone", lambda mode: torch.no_grad())
    shape = load(save_tiny(tmp_path)).config
    saved = read(shape, SafetensorsReader([str(tmp_path / "model.safetensors")]), TensorParallelRank())
    worker = Worker(
        on_device(saved, Hardware(torch.device("meta"), torch.float16)), TensorParallelGroup(), 8, lambda: None
    )
    worker.open(layout)
    return ModelRunner(worker, 290)


def test_the_costliest_step_makes_one_transfer_to_the_host_and_never_waits(runner):
    greedy = Sequence(
        submit([1], 5, Sampling(logprobs=True, raw_logprobs=True, share_penalty=1), bias={3: 1.0}, min_length=6),
        [1, 2],
        tables=[PageTable(0, [1])],
    )
    for rows in (
        [ScheduledChunk(greedy, 0, 2), *memory_profile.worst_step(300, 7, 400, 16)],
        [ScheduledChunk(greedy, 2, 3)],
    ):
        with Copies() as copies:
            runner.sample(rows, runner.forward(rows))
        assert (copies.waiting, copies.to_host) == ([], 1)
        greedy.draft_tokens = (4, 5)


def test_a_wait_would_be_seen():
    tensor = torch.ones(3, device="meta")
    with Copies() as copies:
        tensor[torch.tensor([0, 1])] += torch.ones(2).to("meta")
    assert len(copies.waiting) == 3
    with pytest.raises(RuntimeError, match="meta"):
        bool(tensor.any())
