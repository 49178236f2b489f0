"""Reads a GGUF model's tensors. Its header, which is slow to parse, was read once by the fetch process."""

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

_FLOAT_TYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
# GGUF's names, by transformers'.
_MODEL_NAMES = {"model.embed_tokens": "token_embd", "model.norm": "output_norm", "lm_head": "output"}
_LAYER_NAMES = {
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
_POST_NORM_LAYER_NAMES = _LAYER_NAMES | {
    "post_attention_layernorm": "post_attention_norm",
    "pre_feedforward_layernorm": "ffn_norm",
    "post_feedforward_layernorm": "post_ffw_norm",
}


class GgufReader:
    """The `CheckpointReader` of GGUF files. `path_of` says where a file of the layout is to be read."""

    def __init__(self, layout: GgufLayout, path_of: Callable[[str], str] = str) -> None:
        self._layout = layout
        self._path_of = path_of
        has_post_norms = "blk.0.post_ffw_norm.weight" in layout.tensors
        self._layer_names = _POST_NORM_LAYER_NAMES if has_post_norms else _LAYER_NAMES
        self._taken: set[str] = set()

    def __contains__(self, name: str) -> bool:
        return self._gguf_name(name) in self._layout.tensors

    def take(self, name: str, *shape: int) -> Tensor:
        tensor = self._find(name, shape)
        [values] = _dequantize(self._read_rows(tensor, start=0, stop=1), tensor)
        return self._deinterleave(name, values)

    def matrix(
        self,
        module: str,
        outputs: int,
        inputs: int,
        rows: slice = WHOLE,
        columns: slice = WHOLE,
        quantize_at_load: bool = True,
    ) -> Tensor | Codes:
        tensor = self._find(f"{module}.weight", (outputs, inputs))
        start, stop, _ = rows.indices(outputs)
        saved = self._deinterleave(module, self._read_rows(tensor, start, stop))
        if tensor.type in BLOCK_TYPES:
            return BLOCK_TYPES[tensor.type].read(saved)[WHOLE, columns]
        return _dequantize(saved, tensor)[:, columns].contiguous()

    def check_all_taken(self) -> None:
        if unexpected := sorted(self._layout.tensors.keys() - self._taken):
            raise StartError(
                f"the GGUF file has {len(unexpected)} tensors that its metadata leaves no place for: {unexpected[0]}"
            )

    def _gguf_name(self, name: str) -> str:
        module, _, parameter = name.rpartition(".")
        if module.startswith("model.layers."):
            _, _, layer, submodule = module.split(".", 3)
            return f"blk.{layer}.{self._layer_names.get(submodule, submodule)}.{parameter}"
        return f"{_MODEL_NAMES.get(module, module)}.{parameter}"

    def _find(self, name: str, shape: tuple[int, ...]) -> GgufTensor:
        name = self._gguf_name(name)
        if not (tensor := self._layout.tensors.get(name)):
            raise StartError(f"the GGUF file has no tensor {name}, which its metadata calls for")
        if tensor.shape != shape:
            raise StartError(f"{name} has shape {list(tensor.shape)}, but the GGUF metadata calls for {list(shape)}")
        self._taken.add(name)
        return tensor

    def _read_rows(self, tensor: GgufTensor, start: int, stop: int) -> Tensor:
        """Return uint8 [rows, bytes]. They are read, since a mapping would count as our memory."""
        offset = tensor.offset + start * tensor.row_bytes
        size = (stop - start) * tensor.row_bytes
        try:
            saved = np.fromfile(self._path_of(tensor.file), np.uint8, size, offset=offset)
        except OSError as error:
            raise StartError(f"{Path(tensor.file).name} cannot be read: {error}") from error
        if len(saved) < size:
            raise StartError(f"the model's files changed while they were being loaded: {tensor.file}")
        return torch.from_numpy(saved).view(-1, tensor.row_bytes)

    def _deinterleave(self, name: str, rows: Tensor) -> Tensor:
        """Reorder whole heads of queries or keys from interleaved rotary pairs to transformers' two halves."""
        head_size = self._layout.interleaved_head_size
        is_rotated = ".q_proj" in name or ".k_proj" in name
        if not (head_size and is_rotated):
            return rows
        return torch.unflatten(rows, 0, (-1, head_size // 2, 2)).transpose(1, 2).flatten(0, 2)


def _dequantize(rows: Tensor, tensor: GgufTensor) -> Tensor:
    if tensor.type in _FLOAT_TYPES:
        return rows.view(_FLOAT_TYPES[tensor.type])
    from gguf import GGMLQuantizationType, dequantize

    try:
        return torch.from_numpy(dequantize(rows.numpy(), GGMLQuantizationType[tensor.type]))
    except NotImplementedError as error:
        known = ", ".join([*_FLOAT_TYPES, *BLOCK_TYPES])
        raise StartError(f"the GGUF type {tensor.type} is not supported; {known} are") from error
