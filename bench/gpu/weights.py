"""Writes a checkpoint of random weights in the shape of a real model, with a tokenizer that only numbers its tokens."""

import json
from collections.abc import Callable
from itertools import groupby
from pathlib import Path

import torch
from msgspec import structs
from safetensors.torch import save_file
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from torch import Tensor
from transformers import LlamaConfig, LlamaForCausalLM

from bench.gpu.job import Job
from bench.gpu.parts import LARGE, SMALL, TINY
from bench.report import report
from bench.server import Json
from mainstay.engine.checkpoint import hf_config
from mainstay.engine.models import families
from mainstay.engine.protocol.model_config import ModelConfig

_SIZES = ("num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads")
# Llama 3.1 8B and Llama 3.2 1B.
_SHAPES = {LARGE: (32, 4096, 14336, 32, 8), SMALL: (16, 2048, 8192, 32, 8), TINY: (2, 64, 96, 4, 2)}
_ROTARY = {
    "rope_type": "llama3",
    "rope_theta": 500000.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}


# From a projection's outputs and inputs to its tensors, by their last names.
Matrix = Callable[[int, int], dict[str, Tensor]]


def config_of(job: Job) -> LlamaConfig:
    return LlamaConfig.from_dict(
        dict(zip(_SIZES, _SHAPES[job.name], strict=True))
        | {"vocab_size": 32000 if job.rehearsal else 128256, "max_position_embeddings": 131072}
        | {"rope_parameters": _ROTARY, "tie_word_embeddings": job.name == SMALL, "dtype": "bfloat16"}
    )


def describe(job: Job) -> tuple[ModelConfig, str | None]:
    """Return the model's shape and its saved dtype. Random weights need not have been written."""
    config = config_of(job) if job.random_weights else hf_config.read_config(Path(job.folder))
    return families.describe(config), hf_config.saved_dtype(config)


def write(job: Job, matrix: Matrix | None = None, quantization: Json | None = None) -> Path:
    """Return the checkpoint's folder, which an earlier run may have left whole."""
    config, folder = config_of(job), Path(job.folder)
    with torch.device("meta"):
        shapes = {name: each.shape for name, each in LlamaForCausalLM(config).named_parameters()}
    if quantization:
        config.quantization_config = quantization
        folder = folder.with_name(f"{folder.name}-{quantization['quant_method']}")
    index = folder / "model.safetensors.index.json"
    if index.exists():
        return folder
    config.save_pretrained(folder)
    Tokenizer(WordLevel({f"t{n}": n for n in range(config.vocab_size)}, "t0")).save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "PreTrainedTokenizerFast"}))

    def tensors_for(name: str) -> dict[str, Tensor]:
        if matrix and name.endswith("_proj.weight"):
            return {name.removesuffix("weight") + part: each.cpu() for part, each in matrix(*shapes[name]).items()}
        return {name: _random(shapes[name], job.device)}

    torch.manual_seed(0)
    files: dict[str, str] = {}
    for layer, names in groupby(sorted(shapes, key=_layer), _layer):  # a file for each, so the host holds only one
        tensors = {key: tensor for name in names for key, tensor in tensors_for(name).items()}
        save_file(tensors, folder / f"model-{layer}.safetensors", {"format": "pt"})
        files |= dict.fromkeys(tensors, f"model-{layer}.safetensors")
    index.write_text(json.dumps({"metadata": {}, "weight_map": files}))
    return folder


def run(job: Job) -> None:
    shape, _ = describe(job)
    sizes = {name: value for name, value in structs.asdict(shape).items() if isinstance(value, int)}
    report(shape=sizes, layer_weights=shape.layer_weights)
    if job.random_weights:
        write(job)


def _layer(name: str) -> str:
    return name.split(".")[2] if ".layers." in name else "rest"


def _random(shape: torch.Size, device: str) -> Tensor:
    """Scaled so that scores and logits are near 1: a mistake shows in the answer, and rounding does not swamp it."""
    mean, deviation = (1.0, 0.1) if len(shape) == 1 else (0.0, shape[1] ** -0.5)
    return torch.empty(shape, dtype=torch.bfloat16, device=device).normal_(mean, deviation).cpu()
