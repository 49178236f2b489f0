"""Whether a model fits a machine, and how long it may take to get there."""

import math
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import msgspec

from infra.planning import quantized, variables
from infra.planning.instances import GIB, GPU_MACHINES, MIB, Machine
from infra.planning.variables import Environment
from infra.problem import Problem

_MISTRAL = {"num_key_value_heads": 8, "max_position_embeddings": 131072}
_GEMMA = {"num_key_value_heads": 4, "head_dim": 256, "tie_word_embeddings": True, "max_position_embeddings": 8192}
_GEMMA3 = _GEMMA | {"num_attention_heads": 8, "vocab_size": 262208, "max_position_embeddings": 131072}
# With what transformers assumes where a config.json is silent, as Gemma 3's mostly is.
MODEL_TYPES: dict[str, dict[str, int]] = {
    "llama": {},
    "mistral": _MISTRAL,
    "ministral": _MISTRAL,
    "qwen2": {"max_position_embeddings": 32768},
    "qwen3": {"max_position_embeddings": 32768, "head_dim": 128},
    "phi3": {"max_position_embeddings": 4096},
    "gemma2": _GEMMA,
    "gemma3": _GEMMA3,
    "gemma3_text": _GEMMA3,
}
# The engine measures what a step needs. From here that can only be guessed: a tenth of each GPU.
GPU_SHARE = 0.9
CUDA_CONTEXT_BYTES = 512 * MIB
CPU_PROCESSES_BYTES = 1280 * MIB
# A pool that holds less than this starts, but serves nobody.
LEAST_TOKENS = 1024


class Scaling(msgspec.Struct, frozen=True):
    rope_type: str | None = None
    type: str | None = None
    factor: float | None = None
    original_max_position_embeddings: int | None = None


class Shape(msgspec.Struct, frozen=True):
    """The sizes in a config.json, under its names and with transformers' defaults."""

    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    vocab_size: int
    num_key_value_heads: int | None = None
    head_dim: int | None = None
    max_position_embeddings: int = 2048
    tie_word_embeddings: bool = False
    saved_form: quantized.Form | None = None  # worked out from its quantization_config
    rope_scaling: Scaling | None = None
    rope_parameters: Scaling | None = None

    @property
    def context_tokens(self) -> int:
        scaling, tokens = self.rope_scaling or self.rope_parameters, self.max_position_embeddings
        if not scaling or (scaling.rope_type or scaling.type) != "yarn":
            return tokens
        return max(tokens, int((scaling.factor or 1) * (scaling.original_max_position_embeddings or tokens)))

    @property
    def kv_heads(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    @property
    def parameters(self) -> int:
        layer = 3 * self.intermediate_size + 2 * (self.num_attention_heads + self.kv_heads) * self.head_size + 2
        embeddings = self.vocab_size * (1 if self.tie_word_embeddings else 2)
        return self.hidden_size * (self.num_hidden_layers * layer + embeddings + 1)

    def splits(self, shards: int) -> bool:
        whole_groups = self.kv_heads % shards == 0 or shards % self.kv_heads == 0
        return whole_groups and self.num_attention_heads % shards == 0 and self.intermediate_size % shards == 0

    def most_shards(self, gpus: int) -> int:
        return max(shards for shards in range(1, max(gpus, 1) + 1) if self.splits(shards))


def read_shape(config: bytes, model: str, old_files: Mapping[str, bytes] = {}) -> Shape:
    try:
        fields = msgspec.json.decode(config, type=dict[str, Any])
        if not isinstance(kind := fields.get("model_type"), str) or kind not in MODEL_TYPES:
            raise Problem(f"{model} is of type {kind!r}, and Mainstay serves only {', '.join(MODEL_TYPES)}")
        text = msgspec.convert(fields.get("text_config") or fields, dict[str, Any])
        shape = msgspec.convert(MODEL_TYPES[kind] | text, Shape)
        shape = msgspec.structs.replace(shape, saved_form=quantized.read(fields, old_files, model))
    except (msgspec.DecodeError, UnicodeError) as error:
        raise Problem(f"the config.json of {model} cannot be read: {error}") from None
    if (
        min(shape.hidden_size, shape.num_hidden_layers, shape.num_attention_heads, shape.kv_heads) < 1
        or shape.head_size < 1
    ):
        raise Problem(f"the config.json of {model} gives a size that is not positive")
    return shape


class Fit(NamedTuple):
    shards: int
    weight_bytes: int  # this and the next are for each shard
    usable_bytes: int
    pool_tokens: int


def _shards(shape: Shape, machine: Machine, environment: Environment) -> int:
    if not machine.gpus or variables.text(environment, "SHARDED").lower() in ("false", "0", "no", "off"):
        return 1
    return variables.whole(environment, *variables.SHARDS) or shape.most_shards(machine.gpus)


def _fraction(environment: Environment) -> float:
    text = variables.text(environment, "CUDA_MEMORY_FRACTION") or "1"
    with suppress(ValueError):
        if 0.01 <= float(text) <= 1:
            return float(text)
    raise Problem(f"CUDA_MEMORY_FRACTION must be a number from 0.01 to 1. Given: {text!r}")


def _bytes_saved(shape: Shape, form: quantized.Form, shards: int, value_bytes: int) -> int:
    """On each shard. Only the layers' matrices are quantized."""
    hidden, mlp = shape.hidden_size, max(shape.intermediate_size // shards, 1)
    queries, keys = (heads * shape.head_size // shards for heads in (shape.num_attention_heads, shape.kv_heads))
    matrices = (queries + 2 * keys + 2 * mlp, hidden), (hidden, queries), (hidden, mlp)
    layer = sum(outputs * inputs * (value_bytes - form.bytes_per_weight(inputs)) for outputs, inputs in matrices)
    return round(shape.num_hidden_layers * layer)


def estimate(shape: Shape, machine: Machine, environment: Environment, shards: int) -> Fit:
    value_bytes = 4 if variables.text(environment, "DTYPE").lower() in ("float32", "fp32") else 2
    if machine.gpus:
        usable = int(machine.gpu_bytes * GPU_SHARE * _fraction(environment)) - CUDA_CONTEXT_BYTES
    else:
        usable = machine.memory_bytes - CPU_PROCESSES_BYTES
    weights = shape.parameters * value_bytes // shards
    if form := quantized.served(shape.saved_form, environment):
        weights -= _bytes_saved(shape, form, shards, value_bytes)
    # With more shards than KV heads, each still holds a whole one.
    token_bytes = 2 * shape.num_hidden_layers * math.ceil(shape.kv_heads / shards) * shape.head_size * value_bytes
    return Fit(shards, weights, max(usable, 0), max(usable - weights, 0) // token_bytes)


def _tokens_needed(shape: Shape, environment: Environment) -> tuple[int, str]:
    prompt = variables.whole(environment, *variables.INPUT_TOKENS)
    total = variables.whole(environment, "MAX_TOTAL_TOKENS")
    pool = variables.whole(environment, "MAX_BATCH_TOTAL_TOKENS")
    context, prompt_name = shape.context_tokens, variables.given(environment, *variables.INPUT_TOKENS)
    if total > context:
        raise Problem(f"MAX_TOTAL_TOKENS is {total}, but the model's context is {context} tokens")
    if prompt >= (total or context):
        raise Problem(f"{prompt_name} is {prompt}, but must be below the total of {total or context} tokens")
    if pool and pool < max(total, prompt + 1):
        raise Problem(f"MAX_BATCH_TOTAL_TOKENS is {pool}, less than the {max(total, prompt + 1)} of one request")
    for tokens, name in ((pool, "MAX_BATCH_TOTAL_TOKENS"), (total, "MAX_TOTAL_TOKENS"), (prompt, prompt_name)):
        if tokens:
            return max(tokens, prompt + 1), f"{name} asks for"
    return min(context, LEAST_TOKENS), "a useful endpoint needs"


def check(shape: Shape, machine: Machine, environment: Environment) -> str:
    """Says how the model fits, or raises."""
    shards, variable = _shards(shape, machine, environment), variables.given(environment, *variables.SHARDS)
    if shards > max(machine.gpus, 1):
        raise Problem(f"{variable} is {shards}, but {machine.name} has {machine.gpus}: pass --unset {variable}")
    if not shape.splits(shards):
        raise Problem(
            f"{variable} is {shards}, but {shape.num_attention_heads} heads, {shape.kv_heads} KV heads and an MLP of"
            f" {shape.intermediate_size} cannot be split that way: pass --unset {variable}"
        )
    fit, (needed, asker) = estimate(shape, machine, environment, shards), _tokens_needed(shape, environment)
    each = f" on each of {shards} GPUs" if shards > 1 else ""
    found = (
        f"its weights take {fit.weight_bytes / GIB:.1f} of the {fit.usable_bytes / GIB:.1f} GiB usable{each},"
        f" which leaves about {fit.pool_tokens:,} tokens of KV cache"
    )
    if fit.pool_tokens < needed:
        larger = _smallest_that_fit(shape, environment, needed)
        advice = f"It would fit {' or '.join(larger)}" if larger else "No instance type would hold it"
        raise Problem(f"the model does not fit {machine.name}: {found}, and {asker} {needed:,}. {advice}")
    idle = f" It uses only {shards} of the {machine.gpus} GPUs." if shards < machine.gpus else ""
    return f"The model fits {machine.name}: {found}.{idle}"


def _smallest_that_fit(shape: Shape, environment: Environment, tokens: int) -> list[str]:
    by_family: dict[str, str] = {}
    for each in sorted(GPU_MACHINES.values(), key=lambda each: (each.gpus * each.gpu_bytes, each.memory_bytes)):
        if shape.splits(each.gpus) and estimate(shape, each, environment, each.gpus).pool_tokens >= tokens:
            by_family.setdefault(each.name.split(".")[1], each.name)
    return list(by_family.values())[:3]


def _seconds(base: int, size_bytes: int, mib_a_second: int) -> int:
    """In whole minutes, up to SageMaker's limit. The rates are low: too long only delays a failure."""
    return min(3600, 60 * math.ceil((base + size_bytes / (mib_a_second * MIB)) / 60))


def download_seconds(size_bytes: int) -> int:
    return _seconds(600, size_bytes, 50)


def startup_seconds(size_bytes: int, container_fetches: bool) -> int:
    return _seconds(600, size_bytes, 25 if container_fetches else 100)
