"""Works out what an adapter changes in its base's checkpoint, from the names and shapes of their tensors."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping
from typing import NamedTuple

from mainstay.engine.checkpoint import lora, saved_matrices, tensor_headers
from mainstay.engine.checkpoint.lora import AdapterError, SavedModule, Shapes
from mainstay.engine.checkpoint.saved_matrices import Headers
from mainstay.engine.protocol.adapter import MergedAdapter
from mainstay.engine.protocol.model_config import Quantization

# The types whose layers are `Conv1D`s, which save a matrix with its inputs first.
TYPES_WITH_INPUTS_FIRST = ("gpt2", "gpt-sw3")
# peft names a module by its place in transformers' tree, which has more or fewer of these than the checkpoint has.
_CONTAINERS = {"model", "language_model", "text_model", "vision_model", "transformer", "backbone"}
_EMBEDDING = re.compile(r"(^|\.)(embed_tokens|embeddings?|embed_in|wte)\.weight$")
_HEAD = re.compile(r"(^|\.)(lm_head|embed_out)\.weight$")


class Change(NamedTuple):
    """How one tensor of the merged model is made."""

    module: SavedModule
    source: str  # the base's tensor. For a tied table that was not saved, it is the other table
    shape: list[int]
    inputs_first: bool = False


class SavedAdapter(NamedTuple):
    """An adapter's modules, by path, and the shapes of its tensors."""

    modules: dict[str, SavedModule]
    shapes: Shapes

    @classmethod
    def read(cls, config_json: bytes, file: str) -> "SavedAdapter":
        config = lora.read_config(config_json)
        shapes = {name: tensor.shape for name, tensor in tensor_headers.read([file]).items()}
        return cls({module.path: module for module in lora.saved_modules(config, shapes).values()}, shapes)

    @property
    def vocabulary(self) -> int | None:
        """Return how many tokens its embedding or LM head has, if it changes either. Training may have added some."""
        tables = [module for path, module in self.modules.items() if is_table(f"{path}.weight")]
        sizes = sorted({lora.vocabulary_of(module, self.shapes) for module in tables})
        if len(sizes) > 1:
            raise AdapterError(f"the adapter's embedding and LM head differ in their number of tokens: {sizes}")
        return sizes[0] if sizes else None


def is_table(name: str) -> bool:
    """Return whether a tensor is the token embedding or the LM head."""
    return bool(_EMBEDDING.search(name) or _HEAD.search(name)) and not lora.is_in_tower(name)


def plan(adapter: MergedAdapter, headers: Headers, quantization: Quantization | None) -> dict[str, Change]:
    """Return the changes by the names of the merged model's tensors, or refuse an adapter that does not fit."""
    saved = SavedAdapter.read(adapter.config_json, adapter.file)
    matrices = _quantized_matrices(headers, quantization)
    plain_shapes = {name: list(headers[name][1]) for name in saved_matrices.plain_names(headers, matrices)}
    sources = {name: name for name in [*plain_shapes, *matrices]}
    vocabulary = saved.vocabulary
    tied_pair = _tied_pair(sources) if adapter.is_base_tied and vocabulary else None
    if tied_pair:
        saved_table = next(name for name in tied_pair if name in sources)
        sources = dict.fromkeys(tied_pair, saved_table) | sources
    modules = match(saved.modules.values(), sources)
    if tied_pair:
        modules = lora.with_tied_tables(modules, *tied_pair)

    changes = {}
    for name, module in modules.items():
        inputs_first = adapter.has_inputs_first and module.a is not None and not is_table(name)
        change = Change(module, sources[name], _shape_of(module, saved.shapes, inputs_first), inputs_first)
        changes[name] = change
        if module.bias:
            bias = name.removesuffix("weight") + "bias"
            if bias not in plain_shapes:
                raise AdapterError(f"the adapter has {module.path}.bias, and its base has no such bias")
            changes[bias] = Change(SavedModule(module.path, weight=module.bias), bias, list(saved.shapes[module.bias]))
    if changed_table := next((change for name, change in changes.items() if is_table(name)), None):
        for name in filter(is_table, sources.keys() - changes.keys()):  # it keeps its values, but may lose rows
            changes[name] = Change(SavedModule(name.removesuffix(".weight")), sources[name], changed_table.shape)
    for name, change in changes.items():
        if change.source in plain_shapes:  # a quantized matrix shows its shape only when it is read
            _check_fit(name, change, plain_shapes[change.source])
    return changes


def merged_headers(adapter: MergedAdapter, headers: Headers, quantization: Quantization | None) -> Headers:
    """Return the headers that the merged model would have. A quantized matrix that is changed becomes a plain one."""
    changes = plan(adapter, headers, quantization)
    matrices = _quantized_matrices(headers, quantization)
    replaced = {part for name in changes.keys() & matrices.keys() for part in matrices[name].tensors.values()}
    kept = {name: header for name, header in headers.items() if name not in replaced}
    return kept | {name: ("F32", change.shape) for name, change in changes.items()}


def match(modules: Iterable[SavedModule], names: Collection[str]) -> dict[str, SavedModule]:
    """Return the modules by the names of their weights in the base's checkpoint."""
    indexes = [(key_of, _index(names, key_of)) for key_of in (_without_containers, _layer_and_module)]
    has_tower = any(map(lora.is_in_tower, names))
    matched: dict[str, SavedModule] = {}
    for module in modules:
        if lora.is_in_tower(module.path) and not has_tower:
            continue
        candidates = (index.get(key_of(f"{module.path}.weight"), []) for key_of, index in indexes)
        name = next((found[0] for found in candidates if len(found) == 1), None)
        if name is None or name in matched:
            raise AdapterError(f"the adapter changes {module.path}, which its base lacks: is it for another base?")
        matched[name] = module
    return matched


def _index(names: Iterable[str], key_of: Callable[[str], Hashable]) -> Mapping[Hashable, list[str]]:
    index = defaultdict(list)
    for name in names:
        index[key_of(name)].append(name)
    return index


def _without_containers(name: str) -> Hashable:
    return tuple(part for part in name.split(".") if part not in _CONTAINERS)


def _layer_and_module(name: str) -> Hashable:
    """Return what is left of a name when transformers has renamed the blocks around its module."""
    parts = name.split(".")
    return lora.is_in_tower(name), *filter(str.isdigit, parts), *parts[-2:]


def _quantized_matrices(headers: Headers, quantization: Quantization | None) -> dict[str, saved_matrices.SavedMatrix]:
    return saved_matrices.find(headers, quantization) if quantization and not quantization.at_load else {}


def _tied_pair(names: Collection[str]) -> tuple[str, str]:
    """Return the names of the embedding and the LM head, of which only one may have been saved."""
    tables = list(filter(is_table, names))
    if not tables:
        raise AdapterError("the adapter changes the embedding or the LM head, and the base has neither by a known name")
    prefix = "language_model." if tables[0].startswith("language_model.") else ""
    embedding = next(filter(_EMBEDDING.search, tables), f"{prefix}model.embed_tokens.weight")
    return embedding, next(filter(_HEAD.search, tables), f"{prefix}lm_head.weight")


def _shape_of(module: SavedModule, shapes: Shapes, inputs_first: bool) -> list[int]:
    """Return the shape of a module's weight, as the adapter's tensors have it."""
    if not (module.a and module.b):
        assert module.weight
        return list(shapes[module.weight])
    outputs, inputs = shapes[module.b][0], shapes[module.a][-1]
    lora.check_shapes(module, shapes, outputs, inputs, module.is_embedding)
    return [inputs, outputs] if module.is_embedding or inputs_first else [outputs, inputs]


def _check_fit(name: str, change: Change, base_shape: list[int]) -> None:
    is_resizable = is_table(name.removesuffix(".bias") + ".weight" if name.endswith(".bias") else name)
    if is_resizable and base_shape[1:] == change.shape[1:]:
        if change.shape[0] > base_shape[0] and not change.module.weight:
            raise AdapterError(
                f"the adapter was trained with {change.shape[0]} tokens and its base has {base_shape[0]}, but it does"
                f" not hold the new rows of {name}: save it with save_embedding_layers=True"
            )
    elif base_shape != change.shape:
        raise AdapterError(
            f"the adapter is for a {name} of {change.shape}, and the base's is {base_shape}: is it for another base?"
        )
