import random
from unittest.mock import patch

import pytest
import torch

from mainstay.engine.distributed.tensor_parallel import TensorParallelRank
from mainstay.engine.layers import mlp
from mainstay.engine.layers.linear import Linear
from mainstay.engine.loader.nested import text_model
from mainstay.engine.protocol.messages import PromptScores
from mainstay.engine.quantization.weight import Quantized, permute_inputs
from tests.engine.checkpoints import Oracle, config_of, load, read, real_engine, source
from tests.engine.fakes import ids, run, submit


def matrices(folder, share, quantize=None):
    layers = read(config_of(folder), source(folder, quantize), share).layers
    return [module for layer in layers for module in layer.modules() if isinstance(module, Linear)]


def held_bytes(weight):
    """What a matrix keeps alive, without the few levels or runs that all its rows share."""
    tensors = weight.tensors() if isinstance(weight, Quantized) else {"weight": weight}
    return sum(each.untyped_storage().nbytes() for name, each in tensors.items() if name not in ("table", "entries"))


def widened(matrix, inputs):
    each = (
        permute_inputs(torch.eye(inputs), part.order) @ part.dequantize().T if isinstance(part, Quantized) else part.T
        for part in matrix.weights
    )
    return torch.cat(list(each), 1).T


def assert_same_weights(folder, plain, quantize=None, ranks=(1, 2, 4)):
    """On every rank, and still quantized."""
    for share in (TensorParallelRank(rank, count) for count in ranks for rank in range(count)):
        ours = matrices(folder, share, quantize)
        assert any(isinstance(part, Quantized) for matrix in ours for part in matrix.weights)
        order, saved = mlp.order_by_group, text_model(source(folder, quantize))
        with patch.object(mlp, "order_by_group", lambda _, *given: order(saved, *given)):  # noqa: B023
            wanted = matrices(plain, share)
        for matrix, plain_matrix in zip(ours, wanted, strict=True):
            [theirs] = plain_matrix.weights
            torch.testing.assert_close(widened(matrix, theirs.shape[1]), theirs, rtol=1e-6, atol=2e-7)


def assert_same_answers(folder, plain, quantize=None):
    prompt, oracle = random.Random(0).choices(range(300), k=60), Oracle(plain)
    [events] = run(real_engine(load(folder, quantize=quantize), step_tokens=40), submit(prompt, 4, score_prompt=True))
    [scores] = [event.logprobs for event in events if isinstance(event, PromptScores)]
    assert scores == pytest.approx(oracle.scores(prompt), abs=1e-3)
    assert ids(events) == oracle.greedy(prompt, 4)
