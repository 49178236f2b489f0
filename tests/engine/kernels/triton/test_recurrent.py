"""The Triton kernels of the recurrent layers, against the plain operators."""

import pytest
import torch

from mainstay.engine.kernels import selfcheck
from mainstay.engine.kernels.triton import recurrent as fused
from mainstay.engine.layers import recurrent as plain
from mainstay.engine.protocol.model_config import StateShape
from tests.engine.attention.ragged import with_layers
from tests.engine.kernels.test_cpu_recurrent import METADATA, arguments

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("operator", ["causal_conv", "delta_rule", "delta_rule by channel", "mamba2_scan"])
def test_a_kernel_gives_the_plain_operator_s_outputs_and_states(card, operator, monkeypatch):
    monkeypatch.setattr(fused, "SCAN_ELEMENTS", 256)  # so that two programs share a head
    torch.manual_seed(0)
    shape, given = arguments(operator, size=21)
    given = [on_card(card, each) if isinstance(each, torch.Tensor) else each for each in given]
    metadata = plain.StateMetadata(*(field.to(card.device) for field in METADATA))
    before = torch.randn(9, 2, *shape).to(card.device)
    before[plain.NO_SLOT] = torch.nan
    ours, theirs = before.clone(), before.clone()
    name = operator.split()[0]
    expected = getattr(plain, name)(*given, theirs[:, 1], metadata)
    actual = getattr(plain.operators(card, (name,)), name)(*given, ours[:, 1], metadata)
    tolerance = selfcheck.tolerance(card.dtype)
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=tolerance)
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-4, equal_nan=True)


def on_card(card, tensor):
    """The activations are the tensors with gaps between their tokens."""
    if tensor.is_contiguous():
        return tensor.to(card.device)
    return torch.stack([tensor, tensor], 1).to(card.device, card.dtype)[:, 1]


@pytest.mark.parametrize(
    "shape",
    [StateShape("causal_conv", (2, 70)), StateShape("delta_rule", (2, 8, 4)), StateShape("mamba2_scan", (1, 4, 8))],
)
def test_the_self_check_passes_a_kernel_and_fails_one_that_saves_no_state(card, shape, monkeypatch):
    name, config = shape.operator, with_layers(shape)
    assert getattr(plain.operators(card, (name,)), name) is getattr(fused, name)
    assert selfcheck.error_of(name, config, card) < selfcheck.tolerance(card.dtype)
    monkeypatch.setattr(fused, name, lambda *given: getattr(plain, name)(*given[:-2], given[-2].clone(), given[-1]))
    assert selfcheck.error_of(name, config, card) > 0.5


def test_a_slot_may_lie_beyond_what_32_bits_can_count(card):
    slot, slot_stride = 2048, 1 << 20
    try:
        memory = torch.empty(slot * slot_stride + 8, device=card.device)  # on a CPU, only what is touched takes room
    except RuntimeError:
        pytest.skip("there is no room for 8 GiB")
    fields = torch.tensor([0, 1, slot], dtype=torch.int32, device=card.device)
    metadata = plain.StateMetadata(fields[:2], fields[2:], fields[2:])
    ones = torch.ones(2, 4, device=card.device)
    memory[-8:] = 2
    inputs = memory.as_strided((slot + 1, 1, 4), (slot_stride, 4, 1))
    assert fused.causal_conv(ones[:1], ones, None, False, inputs, metadata).tolist() == [[3] * 4]
    assert memory[-8:].tolist() == [1] * 4 + [2] * 4
    matrices = memory.as_strided((slot + 1, 1, 4, 1), (slot_stride, 4, 1, 1), 4)
    b = c = ones[None, :1]
    assert fused.mamba2_scan(b[..., :1], ones[:1, :1], ones[0, :1] * 0, b, c, matrices, metadata).item() == 12
    assert memory[-4:].tolist() == [3] * 4
