"""One rank's part of the decoder. A step's tokens lie end to end; only attention knows whose they are."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from mainstay.engine.attention.base import Attend
from mainstay.engine.attention.dense import capped
from mainstay.engine.device.hardware import Hardware
from mainstay.engine.distributed.collectives import TensorParallelGroup
from mainstay.engine.distributed.tensor_parallel import TensorParallelRank
from mainstay.engine.layers import rotary
from mainstay.engine.layers.linear import Linear, Packer, packed
from mainstay.engine.layers.ops import HeadNorms, Operators, gated
from mainstay.engine.loader.slices import Slice
from mainstay.engine.protocol.model_config import ModelConfig
from mainstay.engine.quantization.weight import Weight


@dataclass(frozen=True, slots=True)
class Layer:
    attention_norm: Tensor
    qkv: Linear
    out: Linear
    mlp_norm: Tensor
    gate_up: Linear
    down: Linear
    head_norms: HeadNorms | None
    out_norm: Tensor | None
    down_norm: Tensor | None
    rotary: int  # which of the decoder's frequencies it takes


class Start(NamedTuple):
    """What the first layer is handed."""

    embedded: Tensor
    residual: Tensor
    angles: list[rotary.Angles]

    @property
    def tensors(self) -> list[Tensor]:
        return [self.embedded, self.residual, *(tensor for each in self.angles for tensor in each)]


@dataclass(frozen=True)
class Decoder:
    shape: ModelConfig
    share: TensorParallelRank
    hardware: Hardware
    embedding: Weight
    frequencies: list[rotary.Frequencies]
    layers: list[Layer]
    final_norm: Tensor
    head: Linear

    @property
    def linears(self) -> list[Linear]:
        return [self.head, *(each for it in self.layers for each in (it.qkv, it.out, it.gate_up, it.down))]

    def begin(self, tokens: Tensor, positions: Tensor, group: TensorParallelGroup) -> Start:
        embedded = group.sum(self._embed(tokens))
        angles = [rotary.angles(positions, each, embedded.dtype) for each in self.frequencies]
        return Start(embedded, torch.zeros_like(embedded, dtype=self.final_norm.dtype), angles)

    def finish(
        self,
        start: Start,
        wanted: Tensor | None,
        attend: Attend,
        operators: Operators,
        group: TensorParallelGroup,
        on_layer: Callable[[], None],
    ) -> Tensor:
        """Write every token's keys and values, and return the final states of those at the `wanted` indices, or all."""
        add_norm, eps = operators.add_norm, self.shape.norm_eps
        (delta, residual, angles), delta_norm = start, None
        for index, layer in enumerate(self.layers):
            qkv = layer.qkv(add_norm(residual, delta, layer.attention_norm, eps, delta_norm))
            heads = qkv.view(len(qkv), -1, self.shape.head_size)
            attended = attend(index, heads, angles[layer.rotary], layer.head_norms)
            if wanted is not None and layer is self.layers[-1]:  # nothing reads the other tokens' states after this
                residual, attended = residual[wanted], attended[wanted]
                if not len(wanted):
                    return delta[:0]
            delta = group.sum(layer.out(attended))
            gate_up = layer.gate_up(add_norm(residual, delta, layer.mlp_norm, eps, layer.out_norm))
            if layer.down_norm is not None and gate_up.dtype == torch.float16:
                output = group.sum(_down_in_float32(layer.down, gate_up, self.shape.gelu))
                residual += torch.rms_norm(output, layer.down_norm.shape, layer.down_norm, eps)
                delta, delta_norm = torch.zeros_like(delta), None
            else:
                delta, delta_norm = group.sum(layer.down(operators.gated(gate_up, self.shape.gelu))), layer.down_norm
            on_layer()
        return add_norm(residual, delta, self.final_norm, eps, delta_norm)

    def logits(self, states: Tensor) -> Tensor:
        logits = self.head(states)
        return capped(logits.float(), self.shape.logit_cap) if self.shape.logit_cap else logits

    def _embed(self, tokens: Tensor) -> Tensor:
        """Zeros for the ids that are another rank's."""
        if self.share.ranks == 1:
            return self._look_up(tokens)
        rows = tokens - self.share.rank * len(self.embedding)
        own = rows.clamp(0, len(self.embedding) - 1)
        return self._look_up(own).masked_fill_((own != rows)[:, None], 0)

    def _look_up(self, rows: Tensor) -> Tensor:
        found = self.embedding[rows] if isinstance(self.embedding, Tensor) else self.embedding.widen(rows)
        found = found.to(self.hardware.activations)
        return found if self.shape.embedding_scale == 1 else found * self.shape.embedding_scale


def _down_in_float32(down: Linear, gate_up: Tensor, gelu: bool) -> Tensor:
    """Return the MLP's output in float32, since Gemma's outgrows float16 on its way to the norm after it.

    Each token is scaled into range before the product and back after it, so the weights stay in 16 bits or fewer.
    Gemma's product has no bias.
    """
    activated = gated(gate_up.float(), gelu)
    scale = activated.abs().amax(-1, keepdim=True).clamp_(min=1)
    return down(activated.div_(scale).to(gate_up.dtype)).float().mul_(scale)


def residual_dtype(shape: ModelConfig, hardware: Hardware) -> torch.dtype:
    """That of the norms too. Gemma's residual outgrows float16, and 16 bits would round its weights' offset."""
    return torch.float32 if shape.post_norms else hardware.activations


def to_device(
    saved: Slice, hardware: Hardware, on_layer: Callable[[], None] = lambda: None, pack: Packer = packed
) -> Decoder:
    """Lay the weights out on the device."""
    shape, device = saved.shape, hardware.device
    rotaries = [each for each in (shape.rotary, shape.window_rotary) if each]
    frequencies = [rotary.frequencies(each, shape.head_size, device) for each in rotaries]

    def norm(weight: Tensor) -> Tensor:
        return weight.to(device, residual_dtype(shape, hardware))

    # On a CPU it stays as saved, and rows are widened as they are looked up.
    embedding = saved.embedding.to(hardware.device)
    if hardware.is_gpu and isinstance(embedding, Tensor):
        embedding = embedding.to(hardware.dtype)
    head = pack([embedding if saved.head is None else saved.head], None, hardware)
    layers = []
    for index, each in enumerate(saved.layers):
        layers.append(
            Layer(
                attention_norm=norm(each.attention_norm),
                qkv=pack(*each.qkv, hardware),
                out=pack(*each.out, hardware),
                mlp_norm=norm(each.mlp_norm),
                gate_up=pack(*each.gate_up, hardware),
                down=pack(*each.down, hardware),
                head_norms=None if each.head_norms is None else HeadNorms(each.head_norms.to(device), shape.norm_eps),
                out_norm=None if each.out_norm is None else norm(each.out_norm),
                down_norm=None if each.down_norm is None else norm(each.down_norm),
                rotary=-1 if shape.window(index) else 0,
            )
        )
        on_layer()
    return Decoder(shape, saved.share, hardware, embedding, frequencies, layers, norm(saved.final_norm), head)
