"""The compiled CPU kernels, against torch's operators and the reference attention."""

import pytest
import torch

from mainstay.engine.attention.cpu import CpuAttention
from mainstay.engine.device.hardware import Hardware
from mainstay.engine.kernels import selfcheck
from mainstay.engine.kernels.cpu import library
from mainstay.engine.kernels.cpu import ops as compiled
from mainstay.engine.layers import ops
from mainstay.engine.protocol.messages import Sampling, Token
from tests.engine.attention.ragged import assert_equals_reference, shape_of
from tests.engine.checkpoints import load, real_engine, save_tiny
from tests.engine.fakes import run, submit

CPU = torch.device("cpu")


@pytest.fixture
def pairs(build, monkeypatch):
    """A build without the instruction for it does the same sums in two."""
    monkeypatch.setattr(library, "has_pairs", lambda: True)


@pytest.mark.parametrize(
    "shape",
    [
        shape_of(9, 3, 64),
        shape_of(2, 2, 16, windows=(1,)),
        shape_of(4, 2, 80, windows=(270,), qk_norm=True),
        shape_of(2, 1, 256, windows=(40,), score_cap=3.0),
        shape_of(100, 1, 20, score_cap=50.0),
    ],
    ids=["grouped", "least-window", "window-over-blocks", "cap", "more-heads-than-a-run"],
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_attention_over_ragged_batches_and_block_edges(build, pairs, shape, dtype):
    firsts = [1, 31, 32, 255, 257, 600 // shape.heads]
    assert_equals_reference(CpuAttention, shape, Hardware(CPU, dtype), firsts, steps=4, page=32)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_attention_from_a_16_bit_pool(build, monkeypatch, dtype):
    monkeypatch.setattr(library, "has_pairs", lambda: False)
    assert 0 < selfcheck.error_of("native", shape_of(4, 2, 64), Hardware(CPU, dtype)) < torch.finfo(dtype).eps


@pytest.mark.parametrize("size", [1, 20, 576])
def test_operators(build, size):
    torch.manual_seed(0)
    residual, delta, weights = torch.randn(5, size), torch.randn(5, size), torch.randn(2, size)
    for delta_weight in (None, weights[1]):
        theirs, ours = residual.clone(), residual.clone()
        wanted = ops.add_norm(theirs, delta, weights[0], 1e-2, delta_weight)
        torch.testing.assert_close(compiled.add_norm(ours, delta, weights[0], 1e-2, delta_weight), wanted)
        torch.testing.assert_close(ours, theirs)
    gate_up = torch.randn(5, 2 * size) * torch.tensor([0.01, 1, 5, 50, 1000])[:, None]
    gate_up[0, 0] = torch.nan
    for gelu in (False, True):
        wanted = ops.gated(gate_up.double(), gelu).float()
        torch.testing.assert_close(compiled.gated(gate_up, gelu), wanted, equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_logprobs_are_the_same_to_the_bit_in_any_batch_replayed_or_not(build, pairs, tmp_path, dtype):
    decoder = load(save_tiny(tmp_path), dtype)
    prompts = [list(range(start, start + 3 + start)) for start in range(0, 140, 4)]

    def answers(engine, prompts):
        results = run(engine, *(submit(prompt, 6, Sampling(logprobs=True)) for prompt in prompts))
        return [[(event.id, event.logprob) for event in events if isinstance(event, Token)] for events in results]

    alone = real_engine(decoder, step_tokens=7)
    together = answers(real_engine(decoder, pages=200, step_tokens=4000), prompts)
    assert together[::6] == [answers(alone, [prompt])[0] for prompt in prompts[::6]]
