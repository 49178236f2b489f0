"""Each first-class family of the transformers back end, in the engine, against eager transformers."""

import random
from typing import NamedTuple

import pytest
import torch

from mainstay.engine.attention.base import Span
from mainstay.engine.checkpoint import hf_config, quantization_config, weight_blocks
from mainstay.engine.core.ngram_proposer import NgramProposer
from mainstay.engine.device.hardware import Hardware
from mainstay.engine.distributed import tensor_parallel
from mainstay.engine.distributed.collectives import TensorParallelGroup
from mainstay.engine.distributed.tensor_parallel import TensorParallelRank
from mainstay.engine.kernels import matmul
from mainstay.engine.layers.experts import GROUPED_MATMUL, Experts
from mainstay.engine.layers.recurrent import RecurrentOperators
from mainstay.engine.models import families
from mainstay.engine.protocol.messages import PromptScores, Started
from mainstay.engine.worker.worker import Batch, Worker, WorkerConfig
from tests.engine.attention.ragged import LikeAGpu
from tests.engine.checkpoints import config_of, on_device, read, real_engine, source
from tests.engine.fakes import ids, run, submit
from tests.engine.lora.peft_adapters import stored, write_adapter
from tests.engine.models import first_class
from tests.engine.worker.test_no_waiting import Copies


class OnMeta(Hardware):
    is_gpu = True


PROMPTS = [random.Random(size).choices(range(3, 300), k=size) for size in (70, 1, 31, 45)]
TOKENS = 6
A_GPU = OnMeta(torch.device("meta"), torch.float16)


class Family(NamedTuple):
    name: str
    folder: object
    config: object
    model: object
    reference: first_class.Reference

    def check(self, engine, prompts=PROMPTS, tokens=TOKENS):
        results = run(engine, *(submit(prompt, tokens) for prompt in prompts))
        for prompt, events in zip(prompts, results, strict=True):
            assert len(ids(events)) == tokens
            self.reference.assert_greedy(prompt, ids(events))
        return results


@pytest.fixture(
    scope="module",
    params=[
        pytest.param(name, marks=() if name in first_class.SAMPLE else pytest.mark.slow)
        for name in first_class.FAMILIES
    ],
)
def family(request, tmp_path_factory):
    folder = first_class.save(tmp_path_factory.mktemp(request.param), request.param)
    config = config_of(folder)
    return Family(request.param, folder, config, on_device(read(config, source(folder))), first_class.Reference(folder))


def scores_of(model, **how):
    [events] = run(real_engine(model, **how), submit(PROMPTS[0], 1, score_prompt=True))
    [scores] = [event.logprobs for event in events if isinstance(event, PromptScores)]
    return torch.tensor(scores)


def test_an_adapter_on_every_linear_layer_beside_the_base(family, tmp_path):
    engine = real_engine(family.model, loras=1)
    family.check(engine, PROMPTS[1:2], tokens=1)  # as the warm-up does
    names = {path.rpartition(".")[2] for path in engine.runner.worker.adapters.targets.linears} - {"lm_head"}
    if any(isinstance(module, Experts) for module in family.model.modules()):
        names -= {"gate_proj", "up_proj", "down_proj"}  # peft would take these for the experts' stacks
    if family.name == "nemotron_h":
        names.remove("out_proj")  # which peft refuses in a Mamba layer
    adapted = first_class.Reference(family.folder)  # which peft changes in place
    config = {"target_modules": sorted(names), "exclude_modules": ".*vision_tower.*", "use_dora": True}
    write_adapter(family.folder, tmp_path, spread=0.05, net=adapted.net, **config)
    requests = [submit(PROMPTS[2], 3, score_prompt=True, adapter=adapter) for adapter in (None, stored(tmp_path))]
    for reference, events in zip((family.reference, adapted), run(engine, *requests), strict=True):
        assert len(ids(events)) == 3, events[-1]
        [scores] = [event.logprobs for event in events if isinstance(event, PromptScores)]
        assert scores == pytest.approx(reference.scores(PROMPTS[2]), abs=2e-3)
        reference.assert_greedy(PROMPTS[2], ids(events))
    assert adapted.scores(PROMPTS[2]) != pytest.approx(family.reference.scores(PROMPTS[2]), abs=0.02)


def test_alone(family):
    family.check(real_engine(family.model), PROMPTS[:1])
    assert scores_of(family.model).tolist() == pytest.approx(family.reference.scores(PROMPTS[0]), abs=2e-3)


@pytest.mark.parametrize("how", [{}, {"step_tokens": 13, "overlap": True}, {"back_end": "gather"}], ids=str)
def test_batched_and_chunked(family, how):
    family.check(real_engine(family.model, **how))


def test_on_a_prefix_hit(family):
    engine = real_engine(family.model)
    family.check(engine, PROMPTS[:1])
    [events] = family.check(engine, [PROMPTS[0][:66] + PROMPTS[2]])
    assert [event.cached_tokens for event in events if isinstance(event, Started)] == [64]


def test_after_preemption(family):
    engine = real_engine(family.model)
    step, steps = engine.step, iter(range(1000))

    def step_and_preempt():
        if next(steps) in (2, 4):
            assert engine.scheduler.running
            for sequence in list(engine.scheduler.running):
                engine.scheduler.preempt(sequence)
        return step()

    engine.step = step_and_preempt
    family.check(engine)


def test_with_drafts_that_are_accepted_and_rejected(family, monkeypatch):
    [events] = family.check(real_engine(family.model), PROMPTS[2:3], tokens=12)
    text = PROMPTS[2] + ids(events)

    def propose(self, tokens, max_tokens):
        right = text[len(tokens) : len(tokens) + 2]
        return [*right, 0, 0][:max_tokens]

    monkeypatch.setattr(NgramProposer, "propose", propose)
    engine = real_engine(family.model, speculate=4)
    family.check(engine, PROMPTS[2:3], tokens=12)
    assert engine.heartbeat.read().steps <= 6


def test_in_sixteen_bits_as_on_a_gpu(family):
    saved = read(family.config, source(family.folder))
    model = on_device(saved, LikeAGpu(torch.device("cpu"), torch.float16, custom_kernels=False), pack=matmul.plain)
    errors = scores_of(model, back_end="gather") - torch.tensor(family.reference.scores(PROMPTS[0]))
    assert errors.abs().median() < 0.05


def test_quantized_as_it_loads(family):
    model = on_device(read(family.config, source(family.folder, "eetq")))
    errors = scores_of(model) - torch.tensor(family.reference.scores(PROMPTS[0]))
    assert 1e-4 < errors.abs().median() < 0.1


@pytest.mark.parametrize("quantize", [None, "fp8"])
def test_on_a_device_no_step_waits_for_it_so_graphs_can_be_used(family, monkeypatch, quantize):
    """The `meta` device holds no values, and Triton's launches are skipped."""
    interface = pytest.importorskip("triton.runtime.jit").KernelInterface
    monkeypatch.setattr(interface, "__getitem__", lambda kernel, grid: lambda *given, **options: None)
    monkeypatch.setattr(torch.inference_mode, "clone", lambda mode: torch.no_grad())
    kernels = (GROUPED_MATMUL, matmul.QUANTIZED_MATMUL, *RecurrentOperators._fields)
    model = on_device(read(family.config, source(family.folder, quantize)), Hardware(A_GPU.device, torch.bfloat16))
    assert model.can_capture(kernels)
    worker = Worker(model, TensorParallelGroup(), 4, lambda: None)
    worker.open(WorkerConfig("triton", 32, 8, 64, fused_kernels=kernels, graph_rows=(4,), graph_tokens=(16,)))
    with Copies() as copies:
        worker.forward(Batch([5] * 9, [Span(0, 1, [0]), Span(0, 8, [1])], [0, 8]))
        worker.forward(Batch([5] * 2, [Span(1, 2, [0]), Span(8, 9, [1])], [0, 1]))
        assert worker.capture_mixed_graph()
        worker.forward(Batch([5] * 5, [Span(2, 3, [0]), Span(9, 13, [1])], [0, 4]))
        assert worker.logits(0, 2).shape == (2, first_class.VOCABULARY)
    assert copies.waiting == []


@pytest.mark.parametrize("world_size", [1, 2])
def test_all_of_it_is_split_and_deploy_knows_its_size(family, world_size):
    fitted = config_of(family.folder, world_size) if world_size > 1 else family.config
    estimated = families.describe(hf_config.read_config(family.folder))
    traced, guessed = (tensor_parallel.local(each, world_size).cache_shapes for each in (fitted, estimated))

    def sizes(shapes):
        return [getattr(each, "shape", None) or (each.kv_heads, each.head_size, each.window) for each in shapes]

    assert sizes(guessed) == sizes(traced)
    for quantize in (None, "eetq"):
        quantization = quantization_config.choose(quantize, None)
        sized = weight_blocks.with_block_bytes(estimated, source(family.folder).headers, quantization)
        saved = read(fitted, source(family.folder, quantize), TensorParallelRank(0, world_size))
        model = on_device(saved, A_GPU)
        tensors = {id(tensor): tensor for tensor in model.named_tensors().values()}
        loaded = sum(tensor.nbytes for tensor in tensors.values())
        guess = tensor_parallel.weight_bytes(tensor_parallel.local(sized, world_size), 2, vocabulary_tables=1)
        assert guess == pytest.approx(loaded, rel=0.06), quantize
    if world_size > 1:
        expected = {block for block, units in estimated.block_units.items() if units % world_size == 0}
        if family.name in ("qwen3_moe", "gpt_oss", "mixtral", "granitemoe"):  # which have only experts
            expected.remove("mlp")
        assert set(fitted.options["split_blocks"]) == expected
