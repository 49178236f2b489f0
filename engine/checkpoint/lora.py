"""Reads a LoRA adapter as peft saves it, from its config and its tensors' names and shapes alone, without torch.

It goes by the tensors, since `target_modules` may be a regex or a shorthand. Whatever would change an answer and is not
built is refused by name. `engine.lora.weights` reads the tensors themselves.
"""

import math
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import msgspec
import regex

from mainstay.engine.protocol.adapter import CONFIG_FILE
from mainstay.engine.protocol.errors import StartError

Shapes = Mapping[str, Sequence[int]]  # of the saved tensors, by name

_NOT_BUILT = (
    "alora_invocation_tokens",
    "layer_replication",
    "lora_bias",
    "target_parameters",
    "trainable_token_indices",
)
# peft names its variants of LoRA so. Those that are not listed below are refused, and so are its future ones.
_VARIANT = re.compile(r"use_.+|.+_config")
_BUILT_VARIANTS = ("use_dora", "use_rslora")
_ONLY_FOR_TRAINING = ("astra", "corda", "eva", "loftq", "lora_ga", "megatron", "runtime", "velora")
# The others, such as PiSSA and LoftQ, train the adapter on a base that they have changed.
_STARTS_THAT_KEEP_THE_BASE = ("gaussian", "eva", "mica", "nora", "orthogonal")

_PREFIX = "base_model.model."
# The end of a tensor's name, and the field of `SavedModule` that it fills. The first that fits counts.
_ROLES = {
    ".lora_A.weight": "a",
    ".lora_B.weight": "b",
    ".lora_embedding_A": "a",
    ".lora_embedding_B": "b",
    ".lora_magnitude_vector": "magnitude",
    ".lora_magnitude_vector.weight": "magnitude",
    ".base_layer.weight": "weight",
    ".base_layer.bias": "bias",
    ".weight": "weight",
    ".bias": "bias",
}
# Once a table has been resized, peft saves one of `modules_to_save` under these names too, and computes with neither.
_SPARE_COPY = re.compile(r"\.(modules_to_save|original_module)(?=\.(weight|bias)$)")
# How a text model's paths begin when it is wrapped with a vision tower, and how they begin when it is alone.
_WRAPPED_PATHS = {
    "language_model.": "",
    "model.language_model.model.": "model.",
    "model.language_model.": "model.",
    "model.text_model.": "model.",
}
_TOWER = re.compile(
    r"(model\.)?(vision_tower|vision_model|visual|audio_tower|multi_modal_projector|connector|embed_vision|embed_audio)\b"
)
_PATTERN_SECONDS = 1.0


class AdapterError(StartError):
    """An adapter that cannot be served. The message is one line, written for the user."""


class LoraConfig(msgspec.Struct, frozen=True):
    """What matters of `adapter_config.json` once training is over, with peft's defaults."""

    base_model_name_or_path: str | None = None
    revision: str | None = None  # of the base
    r: int = 8
    lora_alpha: float = 8
    rank_pattern: dict[str, int] | None = None
    alpha_pattern: dict[str, float] | None = None
    use_rslora: bool = False
    use_dora: bool = False
    ensure_weight_tying: bool = False


class SavedModule(NamedTuple):
    """What an adapter has for one module of the base: the names of its tensors, or None for each that it lacks."""

    path: str  # as the adapter has it
    a: str | None = None  # [rank, inputs], where an embedding's inputs are the vocabulary
    b: str | None = None  # [outputs, rank]
    magnitude: str | None = None  # [outputs], for DoRA
    weight: str | None = None  # these two take the place of the base's
    bias: str | None = None
    scaling: float = 1.0  # of b @ a
    is_embedding: bool = False  # `a` and `b` are those of a table
    # peft copies a module that is in `modules_to_save`, which unties it. It loads the `weight` of one that has LoRA
    # into the base's own, and so also into a table that is tied to that.
    follows_tie: bool = False


def read_config(text: bytes) -> LoraConfig:
    """Parse `adapter_config.json`, and refuse what is not built."""
    try:
        fields = msgspec.json.decode(text, type=dict[str, Any])
        _refuse_what_is_not_built(fields)
        return msgspec.convert(fields, LoraConfig)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise AdapterError(f"{CONFIG_FILE} cannot be read: {error}") from error


def _refuse_what_is_not_built(fields: dict[str, Any]) -> None:
    if (kind := fields.get("peft_type", "LORA")) != "LORA":
        raise AdapterError(f"{CONFIG_FILE} has peft_type {kind!r}, and only LORA is supported")
    for name, value in fields.items():
        is_harmless = name in _BUILT_VARIANTS or name.removesuffix("_config") in _ONLY_FOR_TRAINING
        if value and (name in _NOT_BUILT or (_VARIANT.fullmatch(name) and not is_harmless)):
            raise AdapterError(f"{CONFIG_FILE} sets {name}, which is not supported: merge the adapter with peft")
    start = fields.get("init_lora_weights")
    if isinstance(start, str) and start.lower() not in _STARTS_THAT_KEEP_THE_BASE:
        raise AdapterError(
            f"{CONFIG_FILE} has init_lora_weights {start!r}, which changes the base: convert the adapter to plain LoRA"
            " with peft, or merge it"
        )


def text_path(path: str) -> str:
    """Return a module's path in the text model alone, even if that was wrapped with a vision tower."""
    for wrapped, alone in _WRAPPED_PATHS.items():
        if path.startswith(wrapped):
            return alone + path.removeprefix(wrapped)
    return path


def is_in_tower(path: str) -> bool:
    """Return whether a module serves only images or audio."""
    return bool(_TOWER.match(path))


def saved_modules(config: LoraConfig, shapes: Shapes, max_rank: int | None = None) -> dict[str, SavedModule]:
    """Return the modules that an adapter changes, by `text_path`. Each tensor belongs to one, or is refused."""
    if not shapes:
        raise AdapterError("the adapter has no tensors")
    tensors: defaultdict[str, dict[str, str]] = defaultdict(dict)
    for name in sorted(shapes):
        if _SPARE_COPY.search(name) and _SPARE_COPY.sub("", name) in shapes:
            continue
        ending = next((ending for ending in _ROLES if name.endswith(ending)), "")
        path = name.removeprefix(_PREFIX).removesuffix(ending)
        if not ending or ".lora_" in path or not path.isprintable():
            raise AdapterError(f"the adapter's tensor {name!r} is of a kind that is not supported")
        tensors[path][_ROLES[ending]] = name
    modules = {text_path(path): _module(path, names, config, shapes, max_rank) for path, names in tensors.items()}
    if len(modules) < len(tensors):
        raise AdapterError("the adapter has a module twice: under a text model's name and under a vision model's")
    return modules


def _module(path: str, names: dict[str, str], config: LoraConfig, shapes: Shapes, max_rank: int | None) -> SavedModule:
    weight, bias = names.get("weight"), names.get("bias")
    if bias and not weight:
        raise AdapterError(f"the adapter has trained {path}.bias, and `bias` other than none is not supported")
    if not names.keys() & {"a", "b", "magnitude"}:
        return SavedModule(path, weight=weight, bias=bias, follows_tie=config.ensure_weight_tying)

    wanted = {"a": "lora_A", "b": "lora_B"} | ({"magnitude": "lora_magnitude_vector"} if config.use_dora else {})
    if missing := [name for role, name in wanted.items() if role not in names]:
        raise AdapterError(f"the adapter has no {missing[0]} for {path}")
    a, b, magnitude = names["a"], names["b"], names.get("magnitude")
    if magnitude and not config.use_dora:
        raise AdapterError(f"the adapter has {magnitude}, but {CONFIG_FILE} does not set use_dora")
    rank = int(_by_pattern(config.rank_pattern, path, config.r))
    a_shape, b_shape = list(shapes[a]), list(shapes[b])
    if rank < 1 or a_shape[:1] != [rank] or b_shape[1:2] != [rank]:
        raise AdapterError(f"{path} has rank {rank} in {CONFIG_FILE}, but tensors of {a_shape} and {b_shape}")
    if max_rank and rank > max_rank and not is_in_tower(path):
        raise AdapterError(f"{path} has rank {rank}, and --max-lora-rank is {max_rank}")
    alpha = _by_pattern(config.alpha_pattern, path, config.lora_alpha)
    scaling = alpha / (math.sqrt(rank) if config.use_rslora else rank)
    return SavedModule(path, a, b, magnitude, weight, bias, scaling, a.endswith("embedding_A"), follows_tie=True)


def _by_pattern(values: Mapping[str, float] | None, path: str, default: float) -> float:
    """Return the value of the first regex that matches the path's end, from a dot or from its start."""
    for pattern, value in (values or {}).items():
        try:
            # Unlike `re`, this lets other threads run, and gives up on a pattern that would never end.
            if _compiled(pattern).match(path, concurrent=True, timeout=_PATTERN_SECONDS):
                return value
        except (regex.error, TimeoutError) as error:
            raise AdapterError(f"{CONFIG_FILE} has the pattern {pattern!r}, which cannot be used: {error}") from error
    return (values or {}).get(path, default)


@lru_cache(maxsize=4096)  # EVA writes a pattern for each module, which may be more than `regex` itself keeps
def _compiled(pattern: str) -> "regex.Pattern[str]":
    return regex.compile(rf"(.*\.)?({pattern})$")


def check_shapes(module: SavedModule, shapes: Shapes, outputs: int, inputs: int, is_embedding: bool = False) -> None:
    """Refuse a module that was made for other sizes. An embedding's `inputs` are its vocabulary."""
    if module.a and module.is_embedding != is_embedding:
        raise AdapterError(f"{module.path} is an embedding in only one of the adapter and the model")
    rank = shapes[module.a][0] if module.a else 0
    wanted = {
        module.a: [rank, inputs],
        module.b: [outputs, rank],
        module.magnitude: [outputs],
        module.weight: [inputs, outputs] if is_embedding else [outputs, inputs],
        module.bias: [outputs],
    }
    for name, shape in wanted.items():
        if name and list(shapes[name]) != shape:
            raise AdapterError(
                f"{name} has shape {list(shapes[name])}, but this model calls for {shape}: is it for another base?"
            )


def vocabulary_of(module: SavedModule, shapes: Shapes) -> int:
    """Return how many tokens an adapter's embedding or LM head has. A trainer may have resized the base's."""
    name, dimension = (module.a, -1) if module.is_embedding else (module.b or module.weight, 0)
    assert name
    return shapes[name][dimension] if shapes[name] else 0


def with_tied_tables(modules: Mapping[str, SavedModule], embedding: str, head: str) -> dict[str, SavedModule]:
    """Return the modules as they act on a model whose embedding and LM head, at these paths, are one table."""
    tied = dict(modules)
    for source_path, path in ((embedding, head), (head, embedding)):
        source = modules.get(source_path)
        target = modules.get(path, SavedModule(path))
        if source and source.weight and source.follows_tie and not target.weight:
            tied[path] = target._replace(weight=source.weight)
    return tied
