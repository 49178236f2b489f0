"""The compiled recurrent operators against the plain ones."""

import pytest
import torch

from mainstay.engine.kernels.cpu import recurrent as compiled
from mainstay.engine.layers import recurrent as plain

TOKENS = 12
# A new sequence with a snapshot in its middle, an empty run, a decode in place, one with drafts, and a padding row.
METADATA = plain.StateMetadata(
    starts=torch.tensor([0, 7, 7, 8, 11, 12], dtype=torch.int32),
    sources=torch.tensor([0, 0, 3, 4, 0], dtype=torch.int32),
    targets=torch.tensor([0, 1, 0, 0, 0, 0, 2, 3, 5, 6, 7, 0], dtype=torch.int32),
)


def strided(*shape):
    return torch.randn(TOKENS, 2, *shape)[:, 1]


def arguments(operator, size):
    decays = -torch.rand(TOKENS, 4, 10 if operator == "delta_rule by channel" else 1)
    if operator == "causal_conv":
        return (3, 7 * size), [strided(7 * size), torch.randn(4, 7 * size), torch.randn(7 * size), size > 40]
    if operator == "mamba2_scan":
        return (4, 10, size), [strided(4, size), torch.rand(TOKENS, 4), -torch.rand(4), strided(2, 10), strided(2, 10)]
    return (4, 10, size), [strided(2, 10), strided(2, 10), strided(4, size), decays, torch.rand(TOKENS, 4)]


@pytest.mark.parametrize("size", [5, 75])
@pytest.mark.parametrize("operator", ["causal_conv", "delta_rule", "delta_rule by channel", "mamba2_scan"])
def test_an_operator_gives_the_plain_one_s_outputs_and_states(build, operator, size):
    torch.manual_seed(0)
    shape, given = arguments(operator, size)
    before = torch.randn(9, *shape)
    before[plain.NO_SLOT] = torch.nan
    ours, theirs = before.clone(), before.clone()
    name = operator.split()[0]
    expected = getattr(plain, name)(*given, theirs, METADATA)
    torch.testing.assert_close(getattr(compiled, name)(*given, ours, METADATA), expected, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-4, equal_nan=True)
    assert [slot for slot in range(1, 9) if ours[slot].equal(before[slot])] == [4, 8]
