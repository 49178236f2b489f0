"""One rank's part of a transformers model, with our layers in the place of its own where they are faster."""

import re
from itertools import groupby
from typing import Any

import msgspec
from torch import Tensor, nn

from mainstay.engine.distributed import tensor_parallel
from mainstay.engine.distributed.tensor_parallel import TensorParallelRank
from mainstay.engine.layers.base import ForwardBatch, Module
from mainstay.engine.layers.experts import Experts
from mainstay.engine.loader.safetensors import CheckpointReader, SafetensorsReader
from mainstay.engine.models.base import Model
from mainstay.engine.models.transformers import calls, images, sharding, skeleton
from mainstay.engine.models.transformers.checkpoint import ConvertedCheckpoint, Naming
from mainstay.engine.models.transformers.hosted import (
    Bridge,
    HostedEmbedding,
    HostedExperts,
    HostedHead,
    HostedLinear,
    PerSequenceLongRope,
    PlainTensors,
)
from mainstay.engine.models.transformers.options import Options
from mainstay.engine.models.transformers.step import Step
from mainstay.engine.protocol.model_config import ModelConfig

_LAYER_PATH = re.compile(r".*?\.\d+(?=\.|$)")


class Layer(Module):
    """The pieces that are loaded together: those of one decoder layer, or those between two."""

    def __init__(self, pieces: list[Module]) -> None:
        self.pieces = pieces


class TransformersModel(Model):
    """A `Model` for a config that `fit` has completed."""

    embedding: HostedEmbedding
    lm_head: HostedHead

    def __init__(self, config: ModelConfig, rank: TensorParallelRank) -> None:
        options = msgspec.convert(config.options, Options)
        self.config = tensor_parallel.local(config, rank.world_size)
        self.rank = rank
        self._layout = options.layout
        self._net = net = skeleton.build(options.config_json, calls.IMPLEMENTATION, calls.IMPLEMENTATION)
        self._naming: Naming | None = Naming.of(net, options.layout.unused)
        skeleton.remove(net, options.layout.unused)
        self._sharding = sharding.split(net, rank, options.split_blocks)

        paths = {module: path for path, module in net.named_modules()}
        embedding = net.get_input_embeddings()
        head = net.get_output_embeddings()
        if not skeleton.is_token_table(embedding, net):
            raise calls.Unsupported("its embedding is no plain table")
        # The children are loaded in this order.
        self.embedding = HostedEmbedding(paths[embedding], embedding, config, rank)
        self.lm_head = HostedHead(paths[head], head, config, rank, self.embedding, options.layout)
        bridges = {embedding: Bridge(self.embedding.look_up), head: Bridge(self.lm_head.keep_hidden)}

        pieces: list[tuple[str, Module]] = []
        for module, path in paths.items():
            pieces += [(path, piece) for piece in self._host(path, module, config, bridges)]
        for path, module in list(net.named_modules(remove_duplicate=False)):
            if module in bridges:
                net.set_submodule(path, bridges[module])
            elif _has_long_rope(module) and config.long_rope_after:
                net.set_submodule(path, PerSequenceLongRope(module, config.long_rope_after))
        self.layers = [Layer([piece for _, piece in run]) for _, run in groupby(pieces, key=_layer_path)]
        calls.intercept(net)

    def named_as_expected(self, checkpoint: CheckpointReader) -> CheckpointReader:
        assert isinstance(checkpoint, SafetensorsReader)
        assert self._naming
        converted = ConvertedCheckpoint(checkpoint, self._naming)
        self._naming = None  # or it would be kept, and unpickled in each heal
        return converted

    def forward(self, batch: ForwardBatch) -> Tensor:
        step = Step(batch, self.config.cache_shapes, self._layout.cache_indices)
        with calls.sent_to(step), images.placed(self._net, batch, self.config.hidden_size):
            calls.forward(self._net, batch.input_ids, batch.positions)
        hidden = step.hidden.to(self.hardware.activations)
        return hidden if batch.output_indices is None else hidden[batch.output_indices]

    def logits(self, hidden: Tensor) -> Tensor:
        return self.lm_head(hidden)

    def can_capture(self, fused_kernels: tuple[str, ...]) -> bool:
        return (
            not self._layout.waits_for_device
            and all(shape.operator in fused_kernels for shape in self.config.state_shapes)
            and all(module.can_capture(fused_kernels) for module in self.modules() if isinstance(module, Experts))
        )

    def _host(self, path: str, module: Any, config: ModelConfig, bridges: dict[nn.Module, Bridge]) -> list[Module]:
        """Return the pieces that hold a module's own tensors. If it is to be replaced, add it to `bridges`."""
        pieces: list[Module] = []
        if module in bridges:
            pass
        elif skeleton.is_linear(path, module, self._net):
            linear = HostedLinear(path, module, self._sharding.cuts.get(path), self.rank)
            bridges[module] = Bridge(linear)
            pieces.append(linear)
        elif skeleton.is_token_table(module, self._net):
            table = HostedEmbedding(path, module, config, self.rank)
            bridges[module] = Bridge(table.look_up)
            pieces.append(table)
        elif skeleton.is_experts(module):
            module.hosted = HostedExperts(path, module, self._sharding.cut_of(path, "down_proj"))
            pieces.append(module.hosted)
        remaining = bridges.get(module, module)
        if remaining._parameters or remaining._buffers:
            pieces.append(PlainTensors(path, remaining, self._sharding, self._net))
        return pieces


def _has_long_rope(module: nn.Module) -> bool:
    rope_type = getattr(module, "rope_type", None)  # it may have one for each type of layer
    return "longrope" in (rope_type.values() if isinstance(rope_type, dict) else [rope_type])


def _layer_path(piece: tuple[str, Module]) -> str:
    match = _LAYER_PATH.match(piece[0])
    return match[0] if match else ""
