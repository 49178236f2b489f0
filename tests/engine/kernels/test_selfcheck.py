"""The self-check of a model whose layers differ, and whose own sizes say nothing."""

from dataclasses import replace

import pytest
import torch

from mainstay.engine.attention.gather import GatherAttention
from mainstay.engine.device.hardware import Hardware
from mainstay.engine.kernels import selfcheck
from mainstay.engine.layers.ops import Operators
from mainstay.engine.protocol.model_config import AttentionShape, StateShape
from tests.engine.attention.ragged import shape_of, with_layers

CPU = Hardware(torch.device("cpu"), torch.float32)
STATES = [StateShape("causal_conv", (3, 8)), StateShape("delta_rule", (2, 4, 4)), StateShape("causal_conv", (3, 4))]
MODEL = with_layers(
    AttentionShape(2, 1, 16),
    *STATES,
    AttentionShape(2, 2, 8, window=4096, score_cap=50.0),
    AttentionShape(2, 1, 8, has_sinks=True),
    AttentionShape(2, 1, 12, latent_size=8),
)


def test_a_right_back_end_passes_without_the_fused_path(monkeypatch):
    monkeypatch.setattr(GatherAttention, "forward_fused", None)
    assert 0 < selfcheck.error_of("gather", MODEL, CPU) < selfcheck.tolerance(torch.float32)


@pytest.mark.parametrize("ignored", [{"window": 0}, {"soft_cap": 0.0}, {"sinks": None}], ids=str)
def test_a_back_end_that_ignores_a_trait_of_one_layer_fails(monkeypatch, ignored):
    attend = GatherAttention.attend
    monkeypatch.setattr(
        GatherAttention, "attend", lambda own, q, layer, plan: attend(own, q, replace(layer, **ignored), plan)
    )
    assert selfcheck.error_of("gather", MODEL, CPU) > selfcheck.tolerance(torch.bfloat16)


def test_a_model_with_no_attention_has_none_to_check():
    assert selfcheck.error_of("gather", with_layers(*STATES), CPU) == 0


def test_only_the_operators_that_a_model_calls_are_candidates():
    assert selfcheck.fused_operators(MODEL) == ["causal_conv", "delta_rule"]
    assert selfcheck.fused_operators(shape_of(2, 1, 8)) == list(Operators._fields)
