"""A GGUF model's tensors, under transformers' names. Its header, which is slow to parse, was read at the start."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from mainstay.engine.loader.safetensors import WHOLE
from mainstay.engine.protocol.errors import StartError
from mainstay.engine.protocol.model_config import GgufLayout, GgufTensor
from mainstay.engine.quantization.gguf_blocks import BLOCK_TYPES
from mainstay.engine.quantization.weight import Codes

_PLAIN = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_OUTER = {"model.embed_tokens": "token_embd", "model.norm": "output_norm", "lm_head": "output"}
_IN_A_LAYER = {
    "input_layernorm": "attn_norm",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.qkv_proj": "attn_qkv",
    "self_attn.o_proj": "attn_output",
    "self_attn.q_norm": "attn_q_norm",
    "self_attn.k_norm": "attn_k_norm",
    "post_attention_layernorm": "ffn_norm",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.gate_up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
}
_WITH_POST_NORMS = _IN_A_LAYER | {
    "post_attention_layernorm": "post_attention_norm",
    "pre_feedforward_layernorm": "ffn_norm",
    "post_feedforward_layernorm": "post_ffw_norm",
}


class GgufReader:
    def __init__(self, layout: GgufLayout, path_of: Callable[[str], str] = str) -> None:
        """`path_of` says where a file of the layout is to be read."""
        self._layout = layout
        self._path_of = path_of
        self._in_a_layer = _WITH_POST_NORMS if "blk.0.post_ffw_norm.weight" in layout.tensors else _IN_A_LAYER
        self._taken: set[str] = set()

    def __contains__(self, name: str) -> bool:
        return self._saved_name(name) in self._layout.tensors

    def take(self, name: str, *shape: int) -> Tensor:
        tensor = self._find(name, shape)
        values = _widened(self._bytes(tensor, 0, tensor.row_bytes)[None], tensor)[0]
        return self._in_halves(name, values)

    def matrix(
        self, module: str, outputs: int, inputs: int, rows: slice = WHOLE, columns: slice = WHOLE
    ) -> Tensor | Codes:
        tensor, (first, stop, _) = self._find(f"{module}.weight", (outputs, inputs)), rows.indices(outputs)
        saved = self._bytes(tensor, first * tensor.row_bytes, (stop - first) * tensor.row_bytes)
        saved = self._in_halves(module, saved.view(-1, tensor.row_bytes))
        if tensor.type in BLOCK_TYPES:
            return BLOCK_TYPES[tensor.type].read(saved)[WHOLE, columns]
        return _widened(saved, tensor)[:, columns].contiguous()

    def check_all_taken(self) -> None:
        if left := sorted(self._layout.tensors.keys() - self._taken):
            raise StartError(f"the GGUF file has {len(left)} tensors that its metadata leaves no place for: {left[0]}")

    def _saved_name(self, name: str) -> str:
        module, _, kind = name.rpartition(".")
        if module.startswith("model.layers."):
            _, _, index, inner = module.split(".", 3)
            return f"blk.{index}.{self._in_a_layer.get(inner, inner)}.{kind}"
        return f"{_OUTER.get(module, module)}.{kind}"

    def _find(self, name: str, shape: tuple[int, ...]) -> GgufTensor:
        name = self._saved_name(name)
        if not (tensor := self._layout.tensors.get(name)):
            raise StartError(f"the GGUF file has no tensor {name}, which its metadata calls for")
        if tensor.shape != shape:
            raise StartError(f"{name} has shape {list(tensor.shape)}, but the GGUF metadata calls for {list(shape)}")
        self._taken.add(name)
        return tensor

    def _bytes(self, tensor: GgufTensor, start: int, size: int) -> Tensor:
        """Read, and not mapped: a mapping would count as our memory."""
        try:
            saved = np.fromfile(self._path_of(tensor.file), np.uint8, size, offset=tensor.offset + start)
        except OSError as error:
            raise StartError(f"{Path(tensor.file).name} cannot be read: {error}") from error
        if len(saved) < size:
            raise StartError(f"the model's files changed while they were being loaded: {tensor.file}")
        return torch.from_numpy(saved)

    def _in_halves(self, name: str, rows: Tensor) -> Tensor:
        """Whole heads of queries or keys, with the first elements of all rotary pairs before the second."""
        if not (self._layout.interleaved_head_size and (".q_proj" in name or ".k_proj" in name)):
            return rows
        return torch.unflatten(rows, 0, (-1, self._layout.interleaved_head_size // 2, 2)).transpose(1, 2).flatten(0, 2)


def _widened(rows: Tensor, tensor: GgufTensor) -> Tensor:
    if tensor.type in _PLAIN:
        return rows.view(_PLAIN[tensor.type])
    from gguf import GGMLQuantizationType, dequantize

    try:
        return torch.from_numpy(dequantize(rows.numpy(), GGMLQuantizationType[tensor.type]))
    except NotImplementedError as error:
        known = ", ".join([*_PLAIN, *BLOCK_TYPES])
        raise StartError(f"the GGUF type {tensor.type} is not supported; {known} and the other IQ types are") from error
