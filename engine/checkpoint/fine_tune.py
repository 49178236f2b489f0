"""Finds the base of a model that is a LoRA adapter: beside it, or where the adapter or a setting says.

Weights that lie beside an adapter may also be the result of merging it. `merge_evidence` tells which they are.
"""

import os
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import PurePosixPath
from typing import NamedTuple

import structlog

from mainstay.engine.checkpoint import lora, model_files, tensor_headers, weight_files
from mainstay.engine.checkpoint.source import ModelLocation, ModelSource
from mainstay.engine.protocol.adapter import CONFIG_FILE
from mainstay.engine.protocol.errors import StartError

log = structlog.get_logger(target="fetch")

_BASE_SETTING = "--base-model (or MAINSTAY_BASE_MODEL)"
_MERGE_SETTING = "--merge-adapter (or MAINSTAY_MERGE_ADAPTER)"
_HUB_ID = re.compile(r"\w[\w.-]*(/[\w.-]+)?")
_IN_HUB_CACHE = re.compile(r"/models--(?P<repository>[^/]+)/snapshots/(?P<commit>[0-9a-f]{40})/?$")
_MANY_ADAPTERS = "adapters"  # the folder in which LMI keeps those that requests name


Finder = Callable[[ModelSource], ModelLocation]


class Parts(NamedTuple):
    """What a model id holds. It has a `model`, or else a `base` that is yet to be found."""

    model: ModelLocation | None
    adapter: ModelLocation | None = None
    base: ModelSource | None = None


def split(found: ModelLocation, source: ModelSource, find: Finder) -> Parts:
    """Return the model and the adapter to serve of all that was found under a model id.

    `find` is called for the adapter's base if only that can show whether the model has the adapter in it.
    """
    layout = model_files.find_layout(source.model_id, found.paths) if not found.gguf else model_files.ONLY_A_MODEL
    model = None if layout.model is None else _enter(found, layout.model)
    adapter_path = _choose_adapter(layout, source)
    if adapter_path is None:
        if source.base_model:
            raise StartError(f"{_BASE_SETTING} is set, but {source.model_id!r} has no adapter to merge into that")
        return Parts(model)
    adapter = _enter(found, adapter_path)
    if source.base_model or model is None or _has_only_a_value_head(model):
        return Parts(None, adapter, _base_source(adapter, source))
    is_declared_base = layout.model != adapter_path and model.folder.name in model_files.BASE_FOLDERS
    if not (source.merge_adapter or is_declared_base) and _is_merged(model, adapter, source, find):
        log.info("The weights have the adapter merged in already, so it is passed over", adapter=str(adapter.folder))
        return Parts(model)
    return Parts(model, adapter)


def join(parts: Parts, find: Finder) -> ModelLocation:
    """Return the model with its adapter, if it has one. `find` is called for a base that is elsewhere."""
    model = parts.model
    if parts.base:
        try:
            model = _find_base(parts.base, find)
        except StartError as error:
            raise StartError(f"the adapter's base cannot be used: {error}. {_BASE_SETTING} names another") from error
    assert model
    return model._replace(adapter=parts.adapter)


def _enter(found: ModelLocation, path: PurePosixPath) -> ModelLocation:
    """Return the location of a subfolder, with its small files fetched."""
    location = found.subfolder(path)
    if path.parts:
        log.info("Found a model's files in a subfolder", folder=str(location.folder))
        location.fetch(model_files.SMALL)
    return location


def _choose_adapter(layout: model_files.Layout, source: ModelSource) -> PurePosixPath | None:
    if layout.model is None:
        if source.merge_adapter is False:
            raise StartError(f"{_MERGE_SETTING} is false, but {source.model_id!r} holds only an adapter")
        return layout.adapters[0]
    if source.merge_adapter is False or not layout.adapters:
        return None
    first = layout.adapters[0]
    if layout.model.is_relative_to(first):
        return first
    if source.ignores_inner_adapters and not source.merge_adapter:
        return None
    if len(layout.adapters) > 1 or (first.parent.name == _MANY_ADAPTERS and not source.merge_adapter):
        listed = ", ".join(repr(str(path)) for path in layout.adapters[:5])
        raise StartError(
            f"{source.model_id!r} holds a model, and LoRA adapters in {listed}. List them in LORA_ADAPTERS for requests"
            f" to choose from, or name one as the model, or set {_MERGE_SETTING} to false for the model alone"
        )
    return first


def _has_only_a_value_head(model: ModelLocation) -> bool:
    """Return whether its weights are only the pytorch_model.bin in which trl keeps an adapter's value head."""
    if [path for path in model.paths if "/" not in path and model_files.is_weights(path)] != [
        model_files.PICKLE_SINGLE
    ]:
        return False
    return not tensor_headers.read(weight_files.fetch(model))


def _is_merged(model: ModelLocation, adapter: ModelLocation, source: ModelSource, find: Finder) -> bool:
    """Return whether the model's weights have the adapter in them, or stop if nothing shows that."""
    doubt = "their values do not show whether they have it merged in"
    verdict = None
    try:
        verdict = _weigh_evidence(model, adapter, source, find)
    except StartError as error:
        doubt = f"the two cannot be compared: {error}"
    if verdict is None:
        raise StartError(
            f"{source.model_id!r} holds a LoRA adapter beside a model's weights, and {doubt}. Set {_MERGE_SETTING} to"
            " true if they are the adapter's base, or to false to serve them as they are"
        )
    return verdict


def _weigh_evidence(model: ModelLocation, adapter: ModelLocation, source: ModelSource, find: Finder) -> bool | None:
    from mainstay.engine.checkpoint import merge_evidence  # numpy would slow the commands on a user's machine

    evidence = merge_evidence.Evidence(model, adapter)
    if evidence.adds_nothing():
        return False
    if (verdict := evidence.by_projection()) is not None:
        return verdict
    if not evidence.can_compare():
        return None
    with suppress(StartError):  # the original is out of reach, or is another model
        original = find(_base_source(adapter, source))
        # If the adapter names these very weights as its base, a merge may have been saved over them.
        is_the_model = original.folder == model.folder or (original.sha and original.sha == model.sha)
        if not (is_the_model or original.gguf):
            log.info("Comparing the weights with the adapter's base", base=str(original.folder))
            return evidence.by_original(original)
    return None


def _read_config(adapter: ModelLocation) -> lora.LoraConfig:
    with weight_files.unreadable_explained():
        return lora.read_config((adapter.folder / CONFIG_FILE).read_bytes())


def _base_source(adapter: ModelLocation, source: ModelSource) -> ModelSource:
    config = _read_config(adapter)
    name, revision = _split_revision(source.base_model) if source.base_model else _recorded_base(config, source)
    pinned_name, pinned_commit = _split_revision(source.base_pin or "")
    return source._replace(
        model_id=name,
        revision=pinned_commit if pinned_name == name else revision,
        base_model=None,
        merge_adapter=False if source.base_model else None,  # weights that the user names are taken as they are
        ignores_inner_adapters=True,
    )


def _split_revision(name: str) -> tuple[str, str | None]:
    repository, _, revision = name.partition("@")
    return (repository, revision) if revision and _HUB_ID.fullmatch(repository) else (name, None)


def _recorded_base(config: lora.LoraConfig, source: ModelSource) -> tuple[str, str | None]:
    """Return the name and the revision of the base that the trainer loaded."""
    name = config.base_model_name_or_path or ""
    if _HUB_ID.fullmatch(name) or (source.sees_server_paths and os.path.exists(name)):  # noqa: PTH110
        return name, config.revision
    if cached := _IN_HUB_CACHE.search(name):
        return cached["repository"].replace("--", "/"), cached["commit"]
    problem = f"names its base as {name!r}, a path on the trainer's machine" if name else "does not name its base"
    raise StartError(
        f"the adapter {source.model_id!r} {problem}: set {_BASE_SETTING} to the base's Hub id, folder or s3:// address,"
        f" or put the base in a folder {model_files.BASE_FOLDERS[0]!r} inside the adapter's"
    )


def _find_base(source: ModelSource, find: Finder) -> ModelLocation:
    found = find(source)
    if found.gguf:
        raise StartError(f"{source.model_id!r} is a GGUF model, into which no adapter is merged")
    is_only_an_adapter = model_files.find_layout(source.model_id, found.paths).model is None
    if is_only_an_adapter or (parts := split(found, source, find)).adapter:
        raise StartError(f"{source.model_id!r} is an adapter itself, and only one is merged")
    assert parts.model
    return parts.model
