"""An FP8 KV cache: its settings, its size, its checksums, and its results beside transformers'."""

from dataclasses import replace

import pytest
import torch
from transformers import AutoModelForCausalLM, DynamicCache

from mainstay.container.config.arguments import parse
from mainstay.engine.attention.base import AttentionLayer, Span
from mainstay.engine.attention.gather import GatherAttention
from mainstay.engine.device import hardware
from mainstay.engine.distributed.collectives import TensorParallelGroup
from mainstay.engine.kernels import matmul, selfcheck
from mainstay.engine.protocol.errors import StartError
from mainstay.engine.protocol.messages import Sampling, Started, Token
from mainstay.engine.protocol.model_config import ModelConfig, RopeConfig
from mainstay.engine.worker.worker import Batch, Worker, WorkerConfig
from mainstay.infra.planning import fit, instances
from tests.engine.checkpoints import CPU, config_of, on_device, read, real_engine, save_tiny, source
from tests.engine.fakes import run, samples_of, submit
from tests.engine.starting import PROMPT, save_model, start

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2


def settings(**variables):
    return parse([], variables, "a/b")[0]


@pytest.mark.parametrize(
    ("variable", "text", "wanted"),
    [
        ("KV_CACHE_DTYPE", "fp8_e4m3fn", "float8_e4m3fn"),
        ("KV_CACHE_DTYPE", "fp8_e5m2", "float8_e5m2"),
        ("OPTION_KV_CACHE_DTYPE", "fp8", "float8_e4m3fn"),
        ("SM_VLLM_KV_CACHE_DTYPE", "fp8_e4m3", "float8_e4m3fn"),
        ("SM_VLLM_KV_CACHE_DTYPE", "auto", None),
    ],
)
def test_the_names_of_tgi_lmi_and_vllm(variable, text, wanted):
    assert settings(**{variable: text}).kv_cache_dtype == wanted


def test_another_format_is_refused():
    with pytest.raises(StartError, match=r"KV_CACHE_DTYPE.*fp8_e5m2"):
        settings(KV_CACHE_DTYPE="int8")


def test_deploy_expects_twice_the_tokens():
    llama, machine = ModelConfig(32, 4096, 14336, 32, 8, 128, 128256, 131072, 1e-5, RopeConfig(5e5)), "ml.g5.xlarge"
    plain, narrow = (
        fit.estimate(llama, None, instances.machine(machine), settings(KV_CACHE_DTYPE=text), 1).pool_tokens
        for text in ("auto", "fp8")
    )
    assert narrow == pytest.approx(2 * plain, abs=32)


@pytest.mark.parametrize(("text", "dtype"), [("fp8", E4M3), ("fp8_e5m2", E5M2)])
def test_a_model_gives_the_logprobs_of_transformers_with_a_rounded_cache(tmp_path, text, dtype):
    class Rounding(DynamicCache):
        def update(self, keys, values, *rest, **more):
            return super().update(keys.to(dtype).float(), values.to(dtype).float(), *rest, **more)

    started = start(save_model(tmp_path), KV_CACHE_DTYPE=text, DTYPE="float32")
    worker = Worker(started.load(hardware=hardware.detect(started.config)), TensorParallelGroup(), 1, lambda: None)
    worker.open(WorkerConfig("gather", 32, 2, 64))
    config = started.config.model_config
    assert worker.cache_config.token_bytes == 2 * config.layers * config.kv_heads * config.head_size
    logits = []
    for span in (Span(0, 20, [1, 0]), Span(20, 39, [1, 0]), Span(39, 40, [1, 0])):
        worker.forward(Batch(PROMPT[span.start : span.end], [span], list(range(span.size))))
        logits.append(worker.logits(0, span.size)[:, : config.vocab_size].clone())
    got = torch.cat(logits).log_softmax(-1)
    with torch.inference_mode():
        theirs = AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)
        rounded, exact = (
            theirs(torch.tensor([PROMPT]), cache=cache).logits[0].log_softmax(-1)
            for cache in (Rounding(), DynamicCache())
        )
    assert (got - rounded).norm() < (exact - rounded).norm() / 10  # a number near a tie may round the other way


def test_the_second_sample_of_a_prompt_reads_a_true_copy_of_the_first_s_pages(tmp_path):
    folder = save_tiny(tmp_path)
    model = on_device(read(config_of(folder), source(folder, None)), replace(CPU, kv_cache_dtype=E4M3), matmul.packed)
    samples = samples_of(submit(range(45), 4, Sampling(logprobs=True)), 2)
    answers = run(real_engine(model, back_end="gather"), *samples)
    first, second = ([event.logprob for event in events if isinstance(event, Token)] for events in answers)
    assert [event.cached_tokens for event in answers[1] if isinstance(event, Started)] == [44]
    assert (len(second), second) == (4, pytest.approx(first, abs=1e-2))


@pytest.mark.parametrize("head_size", [8, 6, 3])
def test_large_numbers_saturate_and_every_byte_counts_in_a_checksum(head_size):
    layer = AttentionLayer(0, 1, 1, head_size, 1.0)
    attention = selfcheck.with_new_cache(GatherAttention, [layer], replace(CPU, kv_cache_dtype=E4M3), 1, 32)
    attention.cache.clear([0])
    large = torch.full((2, 1, head_size), 1e4)
    attention.store(large, -large, layer, attention.plan([Span(0, 2, [0])]))
    for cached, largest in zip(attention.by_slot[0], (448, -448), strict=True):
        assert cached[:3].float().flatten(1).tolist() == [[largest] * head_size] * 2 + [[0] * head_size]
        for byte in cached.view(torch.uint8)[1].flatten():
            before = attention.checksums([0, 1, 2])
            byte ^= 1
            assert (attention.checksums([0, 1, 2]) != before).tolist() == [False, True, False]
