"""Our layers, as they stand in a transformers model. Each reads its own tensors, by its path in the module tree."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from msgspec import structs
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from mainstay.engine.device.hardware import Hardware
from mainstay.engine.distributed.tensor_parallel import TensorParallelRank
from mainstay.engine.kernels.matmul import Packer
from mainstay.engine.layers import ops
from mainstay.engine.layers.base import BatchAdapters, ForwardBatch, Module
from mainstay.engine.layers.embedding import EMBEDDING, LM_HEAD, ParallelLMHead, VocabParallelEmbedding
from mainstay.engine.layers.experts import Experts, GroupedLinear
from mainstay.engine.layers.linear import Linear, SavedPart
from mainstay.engine.loader.nested import Renamed
from mainstay.engine.loader.safetensors import WHOLE, CheckpointReader
from mainstay.engine.models.transformers import calls, skeleton
from mainstay.engine.models.transformers.checkpoint import ConvertedCheckpoint
from mainstay.engine.models.transformers.options import Layout
from mainstay.engine.models.transformers.sharding import Cut, Sharding
from mainstay.engine.protocol.model_config import ModelConfig
from mainstay.engine.quantization.weight import Codes, fuse


class Bridge(nn.Module):
    """Takes a module's place in the tree, and calls ours. Models ask a module's `weight` for its dtype and device."""

    def __init__(self, function: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.function = function
        self.register_buffer("weight", torch.empty(0), persistent=False)
        self.nominal_buffers = ["weight"]

    def forward(self, x: Tensor) -> Tensor:
        return self.function(x)


class HostedLinear(Linear):
    """A linear layer: whole, or cut by its outputs, or cut by its inputs and summed over the ranks."""

    def __init__(self, path: str, module: Any, cut: Cut | None, rank: TensorParallelRank) -> None:
        super().__init__()
        self._path = path
        self._outputs, self._inputs = skeleton.linear_size(module)
        self._is_saved_transposed = type(module) is Conv1D
        self._is_summed = cut is not None and cut.dimension == 1
        self._rows = cut.parts if cut and not self._is_summed else (WHOLE,)
        self._columns = cut.parts[0] if cut and self._is_summed else WHOLE
        self._has_bias = module.bias is not None and (rank.rank == 0 or not self._is_summed)
        self.has_row_for_each_token = "experts" not in path.split(".")  # the warm-up finds the other exceptions

    def read(self, checkpoint: CheckpointReader) -> None:
        self.weights = fuse([self._read_rows(checkpoint, rows) for rows in self._rows])
        if self._has_bias:
            bias = checkpoint.take(f"{self._path}.bias", self._outputs)
            self.bias = torch.cat([bias[rows] for rows in self._rows])

    def to_device(self, hardware: Hardware, pack: Packer) -> None:
        super().to_device(hardware, pack)
        self._activations = hardware.activations

    def saved_parts(self) -> list[SavedPart]:
        rows = torch.cat([torch.arange(self._outputs)[rows] for rows in self._rows])
        return [SavedPart(self._path, self._outputs, self._inputs, rows, torch.arange(self._inputs)[self._columns])]

    def __call__(self, x: Tensor) -> Tensor:
        rows = x.reshape(-1, x.shape[-1]).to(self._activations)
        step = calls.current.get()
        if step is None or rows.shape[0] != step.batch.input_ids.shape[0]:
            self.has_row_for_each_token = False
        out = self.product(rows, step.batch.adapters if self.has_row_for_each_token else None)
        if self._is_summed:
            out = step.batch.group.all_reduce(out)
        return out.view(*x.shape[:-1], out.shape[-1])

    def _read_rows(self, checkpoint: CheckpointReader, rows: slice) -> Tensor | Codes:
        if self._is_saved_transposed:
            return checkpoint.take(f"{self._path}.weight", self._inputs, self._outputs).T[rows].contiguous()
        return checkpoint.matrix(self._path, self._outputs, self._inputs, rows, self._columns)


class HostedEmbedding(VocabParallelEmbedding):
    """A table that is looked up by token id."""

    def __init__(self, path: str, module: Any, config: ModelConfig, rank: TensorParallelRank) -> None:
        rows, width = module.weight.shape
        sizes = structs.replace(config, vocab_size=rows, hidden_size=width, tied_embeddings=False)
        super().__init__(sizes, rank, scale=float(getattr(module, "embed_scale", 1.0)))
        self.path = path

    def read(self, checkpoint: CheckpointReader) -> None:
        super().read(Renamed(checkpoint, {EMBEDDING: self.path}))

    def look_up(self, ids: Tensor) -> Tensor:
        batch = calls.current.get().batch
        adapters = batch.adapters if ids.numel() == batch.input_ids.shape[0] else None
        return self(replace(batch, input_ids=ids.flatten(), adapters=adapters)).view(*ids.shape, -1)


class HostedHead(ParallelLMHead):
    """The LM head. The model's own forward pass only hands it the hidden states, and gets no logits back."""

    def __init__(
        self,
        path: str,
        module: Any,
        config: ModelConfig,
        rank: TensorParallelRank,
        embedding: HostedEmbedding,
        layout: Layout,
    ) -> None:
        rows, width = module.weight.shape
        super().__init__(structs.replace(config, vocab_size=rows, hidden_size=width), rank, embedding)
        self.path = path
        self._names = {LM_HEAD: path, EMBEDDING: embedding.path}
        self._has_bias = module.bias is not None
        self._layout = layout

    def read(self, checkpoint: CheckpointReader) -> None:
        checkpoint = Renamed(checkpoint, self._names)
        super().read(checkpoint)
        if self._has_bias:
            rows = self._config.vocab_size
            bias = checkpoint.take(f"{LM_HEAD}.bias", rows)[self._rank.shard(rows)]
            padded_rows = -(-rows // self._rank.world_size)
            self.bias = nn.functional.pad(bias, (0, padded_rows - len(bias)))

    def __call__(self, hidden: Tensor, adapters: BatchAdapters | None = None) -> Tensor:
        logits = self.product(hidden, adapters)
        if self._layout.logit_scale != 1:
            logits = logits.float() * self._layout.logit_scale
        return ops.soft_capped(logits.float(), self._layout.logit_cap) if self._layout.logit_cap else logits

    @staticmethod
    def keep_hidden(hidden: Tensor) -> Tensor:
        calls.current.get().hidden = hidden[0]
        return hidden[..., :0]


class HostedExperts(Experts):
    """This rank's experts. The module keeps only its activation."""

    def __init__(self, path: str, module: Any, cut: Cut | None) -> None:
        self._count = len(module.down_proj)
        super().__init__(range(self._count)[cut.parts[0] if cut else WHOLE])
        self._path = path
        self._module = module
        self._up_name = "gate_up_proj" if module.has_gate else "up_proj"
        self._sizes: dict[str, torch.Size] = {}  # each projection's outputs and inputs
        for name in (self._up_name, "down_proj"):
            stack = getattr(module, name)
            self._sizes[name] = (stack.mT if module.is_transposed else stack).shape[1:]
            skeleton.set_tensor(module, name, None)
            if module.has_bias:
                skeleton.set_tensor(module, f"{name}_bias", None)

    def read(self, checkpoint: CheckpointReader) -> None:
        assert isinstance(checkpoint, ConvertedCheckpoint)
        self._read(checkpoint, self._up_name, self.up)
        self._read(checkpoint, "down_proj", self.down)

    def run(self, hidden: Tensor, expert_ids: Tensor, weights: Tensor, batch: ForwardBatch) -> Tensor:
        activate = self._module._apply_gate if self._module.has_gate else self._module.act_fn
        out = self(hidden, expert_ids, weights, activate, batch)
        return out if len(self.own) == self._count else batch.group.all_reduce(out)

    def _read(self, checkpoint: ConvertedCheckpoint, name: str, linear: GroupedLinear) -> None:
        path = f"{self._path}.{name}"
        outputs, inputs = self._sizes[name]
        linear.weights = [
            fuse(checkpoint.expert(path, expert, self._count, outputs, inputs, self._module.is_transposed))
            for expert in self.own
        ]
        if self._module.has_bias:
            linear.biases = checkpoint.take(f"{path}_bias", self._count, outputs)[self.own.start : self.own.stop]


class PlainTensors(Module):
    """The tensors of a module that transformers' own code computes with, such as a norm or a router."""

    def __init__(self, path: str, module: nn.Module, sharding: Sharding, net: skeleton.Net) -> None:
        self._path = path
        self._module = module
        self._cuts = {name: sharding.cut_of(path, name) for name in skeleton.saved_tensors(module)}
        self._in_float32 = {
            name for name, each in skeleton.saved_tensors(module).items() if each.dtype == torch.float32
        }
        self._in_float32 |= self._named_in(net._keep_in_fp32_modules_strict)
        self._overflows_float16 = self._named_in(net._keep_in_fp32_modules)

    def read(self, checkpoint: CheckpointReader) -> None:
        for name, unread in skeleton.saved_tensors(self._module).items():
            tensor = checkpoint.take(f"{self._path}.{name}".lstrip("."), *unread.shape)
            cut = self._cuts[name]
            skeleton.set_tensor(self._module, name, cut.of(tensor) if cut else tensor)

    def to_device(self, hardware: Hardware, pack: Packer) -> None:
        in_float32 = self._in_float32 | (self._overflows_float16 if hardware.activations == torch.float16 else set())
        for name, tensor in skeleton.saved_tensors(self._module).items():
            dtype = torch.float32 if name in in_float32 else hardware.activations
            dtype = dtype if tensor.is_floating_point() else tensor.dtype
            skeleton.set_tensor(self._module, name, tensor.to(hardware.device, dtype, copy=True))
        for name, buffer in list(skeleton.computed_buffers(self._module)):
            dtype = hardware.activations if name in vars(self._module)["nominal_buffers"] else buffer.dtype
            skeleton.set_tensor(self._module, name, buffer.to(hardware.device, dtype))

    def own_tensors(self) -> dict[str, Tensor]:
        return skeleton.saved_tensors(self._module)

    def _named_in(self, patterns: list[str] | None) -> set[str]:
        return {name for name in self._cuts if any(pattern in f"{self._path}.{name}" for pattern in patterns or ())}


class PerSequenceLongRope(nn.Module):
    """Chooses LongRoPE's frequencies for each token. transformers would go by the longest position of the batch."""

    def __init__(self, rotary: nn.Module, original_length: int) -> None:
        super().__init__()
        self.rotary = rotary
        self.original_length = original_length
        self.nominal_buffers: list[str] = []

    def forward(self, x: Tensor, position_ids: Tensor, *args: Any, **kwargs: Any) -> Any:
        short = self.rotary(x, position_ids.clamp(max=self.original_length - 1), *args, **kwargs)
        use_long_rope = calls.current.get().batch.use_long_rope
        if use_long_rope is None:
            return short
        long = self.rotary(x, nn.functional.pad(position_ids, (0, 1), value=self.original_length), *args, **kwargs)
        is_long = use_long_rope[:, None] != 0
        return tuple(torch.where(is_long, one[..., :-1, :], other) for one, other in zip(long, short, strict=True))
