"""The Triton kernels for experts, against the definition in float64."""

from dataclasses import replace

import pytest

from mainstay.engine.kernels import experts_check, matmul, selfcheck
from mainstay.engine.kernels.triton import experts as kernels
from mainstay.engine.layers.experts import GROUPED_MATMUL
from tests.engine.checkpoints import CPU
from tests.engine.layers.mixtures import Mixture, call


def fused(experts, card, hidden, ids, weights):
    moved = hidden.to(card.device, card.dtype), ids.to(card.device), weights.to(card.device)
    return call(experts, *moved, fused_kernels=(GROUPED_MATMUL,))


@pytest.mark.parametrize(
    ("form", "tokens", "capability"), [("plain", 17, 90), ("plain", 44, 75), ("mixed", 2, 86), ("nvfp4", 1, 89)]
)
def test_two_ranks_give_the_definition(card, monkeypatch, form, tokens, capability):
    monkeypatch.setattr(kernels, "ROUTE_BLOCK", 128)
    card = card if card.is_gpu else replace(card, capability=capability)
    mixture = Mixture(form, experts=4, hidden=80, width=32, biases=form != "nvfp4")
    routed = mixture.routed(tokens, top_k=3)
    ranks = [mixture.on(card, own, matmul.plain) for own in (range(3), range(3, 4))]
    got = sum(fused(rank, card, *routed).double() for rank in ranks)
    assert mixture.error(got, *routed) < selfcheck.tolerance(card.dtype)


@pytest.mark.slow
def test_the_self_check_passes_the_kernel_and_fails_a_wrong_one(card, monkeypatch):
    mixture = Mixture("mxfp4", experts=2, hidden=32, width=32)
    experts = mixture.on(card, pack=matmul.plain)
    assert experts_check.is_candidate(experts)
    assert not experts_check.is_candidate(mixture.on(CPU))
    assert (experts.can_capture((GROUPED_MATMUL,)), experts.can_capture(())) == (True, False)
    assert experts_check.error(experts) < selfcheck.tolerance(card.dtype)
    multiply = kernels.multiply
    monkeypatch.setattr(kernels, "multiply", lambda x, *rest, **more: multiply(x, *rest, **more) * (1 + (len(x) > 64)))
    assert experts_check.error(experts) > 0.5
