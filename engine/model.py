"""One rank's part of the decoder. A step's tokens lie end to end; only attention knows whose they are."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from engine import rotary
from engine.attention.base import Attend
from engine.group import Group
from engine.hardware import Hardware
from engine.linear import Linear, Packer, packed
from engine.operators import Operators
from engine.quantized import Weight
from engine.settings import Architecture
from engine.slices import Slice
from engine.split import Share


@dataclass(frozen=True, slots=True)
class Layer:
    attention_norm: Tensor
    qkv: Linear
    out: Linear
    mlp_norm: Tensor
    gate_up: Linear
    down: Linear


@dataclass(frozen=True)
class Decoder:
    shape: Architecture
    share: Share
    hardware: Hardware
    embedding: Weight
    frequencies: Tensor
    layers: list[Layer]
    final_norm: Tensor
    head: Linear

    def forward(
        self,
        tokens: Tensor,
        positions: Tensor,
        wanted: Tensor | None,
        attend: Attend,
        operators: Operators,
        group: Group,
        on_layer: Callable[[], None],
    ) -> Tensor:
        """Write every token's keys and values, and return the final states of those at the `wanted` indices, or all."""
        add_norm, eps = operators.add_norm, self.shape.norm_eps
        delta = group.sum(self._embed(tokens))
        residual = torch.zeros_like(delta)
        angles = rotary.angles(positions, self.frequencies, delta.dtype)
        for index, layer in enumerate(self.layers):
            qkv = layer.qkv(add_norm(residual, delta, layer.attention_norm, eps))
            attended = attend(index, qkv.view(len(qkv), -1, self.shape.head_size), angles)
            if wanted is not None and layer is self.layers[-1]:  # nothing reads the other tokens' states after this
                residual, attended = residual[wanted], attended[wanted]
                if not len(wanted):
                    return residual
            gate_up = layer.gate_up(add_norm(residual, group.sum(layer.out(attended)), layer.mlp_norm, eps))
            delta = group.sum(layer.down(operators.gated(gate_up)))
            on_layer()
        return add_norm(residual, delta, self.final_norm, eps)

    def _embed(self, tokens: Tensor) -> Tensor:
        """Zeros for the ids that are another rank's."""
        if self.share.ranks == 1:
            return self._look_up(tokens)
        rows = tokens - self.share.rank * len(self.embedding)
        own = rows.clamp(0, len(self.embedding) - 1)
        return self._look_up(own).masked_fill_((own != rows)[:, None], 0)

    def _look_up(self, rows: Tensor) -> Tensor:
        found = self.embedding[rows] if isinstance(self.embedding, Tensor) else self.embedding.widen(rows)
        return found.to(self.hardware.activations)


def place(
    saved: Slice, hardware: Hardware, on_layer: Callable[[], None] = lambda: None, pack: Packer = packed
) -> Decoder:
    """Lay the weights out on the device."""
    frequencies = rotary.frequencies(saved.shape.rotary, saved.shape.head_size).to(hardware.device)

    def norm(weight: Tensor) -> Tensor:
        return weight.to(hardware.device, hardware.activations)

    # On a CPU it stays as saved, and rows are widened as they are looked up.
    embedding = saved.embedding.to(hardware.device)
    if hardware.is_gpu and isinstance(embedding, Tensor):
        embedding = embedding.to(hardware.dtype)
    head = pack([embedding if saved.head is None else saved.head], None, hardware)
    layers = []
    for each in saved.layers:
        layers.append(
            Layer(
                attention_norm=norm(each.attention_norm),
                qkv=pack(*each.qkv, hardware),
                out=pack(*each.out, hardware),
                mlp_norm=norm(each.mlp_norm),
                gate_up=pack(*each.gate_up, hardware),
                down=pack(*each.down, hardware),
            )
        )
        on_layer()
    return Decoder(saved.shape, saved.share, hardware, embedding, frequencies, layers, norm(saved.final_norm), head)
