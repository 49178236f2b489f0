"""Sizes a model on the transformers back end from its files' headers, by the kind of block that each tensor is in."""

import re
from collections import Counter

from msgspec import structs

from mainstay.engine.checkpoint import footprint
from mainstay.engine.checkpoint.saved_matrices import Headers
from mainstay.engine.protocol.model_config import ModelConfig, Quantization, WeightBytes

# Draft layers, which are not loaded, and towers, of which `vision` sizes the one that may be.
_UNLOADED = re.compile(
    r"(^|\.)(mtp[._]|\w*(vision|visual|audio|image)\w*\.|multi_modal_projector\.|connector\.)|att\w*\.(masked_)?bias$"
)
_LAYER_NUMBER = re.compile(r"\.layers\.(\d+)\.")
# The first that matches counts. `engine.models.transformers.sharding` has the same kinds.
_BLOCKS = {
    "embedding": r"(embed_tokens|embeddings|embed_in|wte)\.weight$",
    "other_tables": r"embed_tokens_per_layer\.",
    "lm_head": r"(^|\.)(lm_head|embed_out)\.",
    "experts": r"\.experts\.|moe\.(in|out)put_linear\.",
    "delta_net": r"\.linear_attn\.",
    "mamba2": r"\.mamba\.|\.mixer\.(in_proj|out_proj|conv1d)\.",
    "attention": r"\.(q|k|v|o|q_b|kv_b)_proj\.",
    "mlp": r"\.((gate|up|down|gate_up)_proj|(in|out)put_linear)\.",
    "whole": "",
}


def with_block_bytes(config: ModelConfig, saved: Headers, quantization: Quantization | None) -> ModelConfig:
    """Return the config with its `block_bytes`. A native model's follow from its sizes."""
    if config.is_native:
        return config
    headers = {name: header for name, header in saved.items() if _is_loaded(name, config)}
    quantized = footprint.tensor_bytes(headers, quantization, value_bytes=0)
    quantized_bytes: Counter[str] = Counter()
    values: Counter[str] = Counter()
    for name, size in footprint.tensor_bytes(headers, quantization, value_bytes=1).items():
        block = next(block for block, pattern in _BLOCKS.items() if re.search(pattern, name))
        quantized_bytes[block] += quantized[name]
        values[block] += size - quantized[name]
    return structs.replace(
        config, block_bytes={each: WeightBytes(quantized_bytes[each], values[each]) for each in values}
    )


def _is_loaded(name: str, config: ModelConfig) -> bool:
    layer = _LAYER_NUMBER.search(name)
    is_draft_layer = layer is not None and int(layer[1]) >= config.layers
    return not (is_draft_layer or _UNLOADED.search(name))
