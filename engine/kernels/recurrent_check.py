"""The self-check's inputs for the recurrent layers' kernels."""

from collections.abc import Iterator

import torch
from torch import Tensor

from mainstay.engine.device.hardware import Hardware
from mainstay.engine.device.transfers import upload
from mainstay.engine.layers import recurrent
from mainstay.engine.layers.recurrent import NO_SLOT, RecurrentOperators, StateMetadata
from mainstay.engine.protocol.model_config import StateShape

# Each run's source, and its tokens' targets.
_RUNS = [
    (NO_SLOT, [NO_SLOT, 1, *[NO_SLOT] * 15, 2]),  # a new sequence of more than one block, with a snapshot
    (NO_SLOT, []),
    (3, [3]),  # a decode, in place
    (4, [5, 6]),  # a decode with a draft
    (NO_SLOT, [NO_SLOT]),  # a row that pads a graph
]
_SLOTS = 7
_TOKENS = sum(len(targets) for _, targets in _RUNS)


class RecurrentTrial:
    """Random inputs for the operator that keeps a state of one shape."""

    def __init__(self, shape: StateShape, hardware: Hardware) -> None:
        self._shape = shape
        self._hardware = hardware
        self._generator = torch.Generator().manual_seed(0)

    def pairs(self) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield the Triton kernel's outputs and states, each beside those of the plain operator."""
        name = self._shape.operator
        fused = getattr(recurrent.operators(self._hardware, fused_kernels=(name,)), name)
        plain = getattr(RecurrentOperators(), name)
        metadata = self._metadata()
        for arguments in self._calls():
            expected_states = self._normal(_SLOTS, *self._shape.shape)
            states = expected_states.clone()
            expected = plain(*arguments, expected_states, metadata)
            yield fused(*arguments, states, metadata), expected
            yield states, expected_states

    def _calls(self) -> Iterator[list[object]]:
        """Yield the arguments of each kind of layer that could have this state."""
        if self._shape.operator == "causal_conv":
            kept_inputs, channels = self._shape.shape
            weight = self._normal(kept_inputs + 1, channels)
            yield [self._activations(channels), weight, self._normal(channels), True]
            yield [self._activations(channels), weight, None, False]
            return
        heads, key_size, value_size = self._shape.shape
        for key_heads, decays in [(heads, key_size), (1 if heads % 2 else heads // 2, 1)]:
            q = self._activations(key_heads, key_size)
            k = self._activations(key_heads, key_size)
            v = self._activations(heads, value_size)
            strengths = self._normal(_TOKENS, heads).sigmoid()
            if self._shape.operator == "delta_rule":
                yield [q, k, v, -self._normal(_TOKENS, heads, decays).sigmoid(), strengths]
            else:
                yield [v, strengths, -self._normal(heads).sigmoid(), k, q]

    def _metadata(self) -> StateMetadata:
        starts = [0]
        sources = []
        targets = []
        for source, own_targets in _RUNS:
            sources.append(source)
            targets += own_targets
            starts.append(len(targets))
        return StateMetadata(*(upload(field, self._hardware.device) for field in (starts, sources, targets)))

    def _activations(self, *size: int) -> Tensor:
        """Return [tokens, *size] with a gap between the tokens, as in a slice of a wider projection."""
        return self._normal(_TOKENS, 2, *size).to(self._hardware.activations)[:, 1]

    def _normal(self, *size: int) -> Tensor:
        return torch.randn(size, generator=self._generator).to(self._hardware.device)
