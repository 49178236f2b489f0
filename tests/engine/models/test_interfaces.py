"""The boundary around a model: what is on its other side needs no change to the engine."""

import random
from dataclasses import dataclass

import pytest
import torch
from transformers import AttentionInterface, AutoModelForCausalLM

from mainstay.engine.attention.base import AttentionLayer, Span
from mainstay.engine.distributed.collectives import TensorParallelGroup
from mainstay.engine.kernels import matmul
from mainstay.engine.kv_cache import storage
from mainstay.engine.kv_cache.spec import CacheSpec, FullAttentionSpec, KVCacheConfig, SlidingWindowSpec
from mainstay.engine.layers.mlp import GatedMLP
from mainstay.engine.protocol.model_config import ModelConfig, RopeConfig
from mainstay.engine.worker.worker import Batch, Worker, WorkerConfig
from tests.engine.checkpoints import CPU, ONLY_RANK, Oracle, load, real_engine, save_tiny
from tests.engine.fakes import ids, run, submit
from tests.engine.models.test_families import TINY

PROMPTS = [random.Random(size).choices(range(300), k=size) for size in (3, 40, 70)]


class ForeignModel:
    """transformers' own OLMo 2, which is no native family, on our attention and KV cache."""

    rank, hardware, tower = ONLY_RANK, CPU, None

    def __init__(self, folder):
        AttentionInterface.register("mainstay_test", self._attend)
        self.net = AutoModelForCausalLM.from_pretrained(folder, attn_implementation="mainstay_test")
        self.config = ModelConfig(2, 64, 96, 4, 2, 16, 300, 2048, 1e-5, RopeConfig(1e4))
        self.layers = [AttentionLayer.of(self.config, index) for index in range(2)]

    def cache_specs(self, dtype):
        return [layer.cache_spec(dtype) for layer in self.layers]

    def matmuls(self):
        return []

    def forward(self, batch):
        output = self.net.model(batch.input_ids[None], position_ids=batch.positions[None], use_cache=False, ours=batch)
        return output.last_hidden_state[0, batch.output_indices]

    def logits(self, hidden):
        return self.net.lm_head(hidden)

    def _attend(self, module, q, k, v, mask, ours, **_):
        q, k, v = (tensor[0].transpose(0, 1) for tensor in (q, k, v))
        layer = self.layers[module.layer_idx]
        back_end, metadata = ours.attention_of(layer)
        return back_end.forward(q, k, v, layer, metadata), None


@pytest.mark.parametrize("back_end", [None, "in-place", "gather"])
def test_a_model_that_uses_none_of_our_layers_is_batched_and_chunked(tmp_path, back_end):
    folder = save_tiny(tmp_path, family="olmo2", eos_token_id=2)
    engine = real_engine(ForeignModel(folder), step_tokens=25, back_end=back_end, overlap=True)
    answers = run(engine, *(submit(prompt, 8) for prompt in PROMPTS))
    assert list(map(ids, answers)) == [Oracle(folder).greedy(prompt, 8) for prompt in PROMPTS]


def test_a_layer_with_an_operation_of_its_own_is_not_replayed_without_it(build, tmp_path):
    class HalvedMLP(GatedMLP):
        def __call__(self, hidden, batch):
            return super().__call__(hidden, batch).mul_(0.5)

    model, oracle = load(save_tiny(tmp_path)), Oracle(tmp_path)
    assert model.can_replay()
    for ours, theirs in zip(model.layers, oracle.net.model.layers, strict=True):
        ours.mlp.__class__ = HalvedMLP
        theirs.mlp.down_proj.weight.data *= 0.5
    assert ids(run(real_engine(model), submit(PROMPTS[1], 12))[0]) == oracle.greedy(PROMPTS[1], 12)


def test_another_worker_goes_on_from_the_buffer_that_one_has_filled(tmp_path):
    model, prompt = load(save_tiny(tmp_path)), PROMPTS[1]
    buffer = torch.zeros(1 << 20, dtype=torch.uint8)
    for start, end in ((0, 39), (39, 40)):
        worker = Worker(model, TensorParallelGroup(), 1, lambda: None, allocate_kept=lambda *_: buffer)
        worker.open(WorkerConfig("gather", 32, 2, 64, is_kept=True))
        worker.forward(Batch(prompt[start:end], [Span(start, end, [1, 0])], [0]))
    torch.testing.assert_close(worker.logits(0, 1)[0].log_softmax(-1), Oracle(tmp_path).logprobs(prompt)[-1])


def test_each_layer_gives_its_own_kind_of_cache(tmp_path):
    model = load(save_tiny(tmp_path, family="gemma3_text", **TINY["gemma3_text"]))
    assert model.cache_specs("float16") == [
        SlidingWindowSpec("float16", 2, 24, 20),
        FullAttentionSpec("float16", 2, 24),
    ]


def test_a_new_kind_of_cache_is_sized_stored_and_cleared_beside_the_others():
    @dataclass(frozen=True)
    class LatentSpec(CacheSpec):
        def page_shapes(self, page_tokens):
            return [(page_tokens, 24)]

    config = KVCacheConfig([LatentSpec("bfloat16"), FullAttentionSpec("float32", 2, 8)], pages=3, page_tokens=4)
    buffer = storage.allocate(config, CPU.device).fill_(1)
    cache = storage.KVCache(config, buffer)
    assert (config.token_bytes, len(buffer)) == (48 + 128, 4 * 4 * (48 + 128))
    assert [tuple(tensor.shape) for tensor in cache.tensors()] == [(4, 4, 24), (4, 4, 2, 8), (4, 4, 2, 8)]
    cache.clear([1])
    assert int((buffer == 0).sum()) == 4 * config.token_bytes
    assert [bool(tensor[1].any()) for tensor in cache.tensors()] == [False] * 3


@pytest.mark.parametrize("family", ["qwen3", "gemma3_text"])
@pytest.mark.parametrize(("pack", "quantize"), [(matmul.packed, None), (matmul.packed, "eetq"), (matmul.plain, "eetq")])
def test_the_named_tensors_are_all_that_a_model_computes_with(build, tmp_path, family, pack, quantize):
    folder = save_tiny(tmp_path, family=family, **TINY[family], attention_bias=True)
    source = load(folder, pack=pack, quantize=quantize)
    net = AutoModelForCausalLM.from_pretrained(folder)
    for parameter in net.parameters():
        parameter.data.normal_()
    net.save_pretrained(tmp_path / "other")
    target = load(tmp_path / "other", pack=pack, quantize=quantize)

    def answer(model):
        return ids(run(real_engine(model), submit(PROMPTS[1], 12))[0])

    assert answer(target) != answer(source)
    for name, tensor in target.named_tensors().items():
        tensor.copy_(source.named_tensors()[name])
    assert answer(target) == answer(source)
