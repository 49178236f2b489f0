"""Decides whether a model's images are served, and describes its vision tower if so. `serve` and `deploy` share it."""

import json
import re
from itertools import product
from math import prod
from pathlib import Path
from typing import Any, cast

import msgspec
from msgspec import structs

from mainstay.engine.checkpoint import saved_matrices
from mainstay.engine.checkpoint.saved_matrices import Headers
from mainstay.engine.checkpoint.saved_sizes import sizes_of
from mainstay.engine.checkpoint.source import ConfigOverrides
from mainstay.engine.protocol.errors import StartError
from mainstay.engine.protocol.model_config import Quantization
from mainstay.engine.protocol.vision import FAMILIES, AnyFamily, VisionConfig
from mainstay.engine.protocol.vision.base import Family, NotServed, Saved

# A layer of a tower holds about this many values at once for each patch, by its MLP's width and by its own.
_LIVE_MLP_ROWS = 3
_LIVE_HIDDEN_ROWS = 16
_CHANNELS = 3
# With the key under which each has the image processor's settings.
_PROCESSOR_FILES = {"processor_config.json": "image_processor", "preprocessor_config.json": None}


def describe(
    config: Any,
    folders: list[Path],
    added_tokens: dict[int, str],
    headers: Headers,
    quantization: Quantization | None,
    overrides: ConfigOverrides,
) -> VisionConfig:
    """Return the tower that this transformers config has, or raise `NotServed`."""
    if overrides.language_model_only:
        raise NotServed("it is served with --language-model-only")
    processor_kwargs = json.loads(overrides.mm_processor_kwargs)
    family_class = FAMILIES.get(config.model_type)
    if family_class is None:
        raise NotServed(
            f"images are not built for the model type {config.model_type!r}, only for {', '.join(FAMILIES)}"
        )
    if unknown := sorted(processor_kwargs.keys() - set(family_class.ADJUSTABLE)):
        known = " and ".join(family_class.ADJUSTABLE) or "nothing"
        raise StartError(f"--mm-processor-kwargs has {unknown[0]}, but for this model it can set {known}")
    in_tower = re.compile(rf"(model\.)?({'|'.join(family_class.TOWER)})\.")
    tower_headers = {name: header for name, header in headers.items() if in_tower.match(name)}
    if not tower_headers:
        raise NotServed("its checkpoint has no weights for its vision tower")

    settings = _processor_settings(folders)
    try:
        family = _read_family(family_class, Saved(config, settings | processor_kwargs, added_tokens))
    except NotServed as error:
        if processor_kwargs:
            raise StartError(f"images cannot be served with this --mm-processor-kwargs: {error}") from error
        raise
    fields = {name: value for name, value in config.to_dict().items() if name != "quantization_config"}
    return VisionConfig(
        family=cast(AnyFamily, family),
        config_json=json.dumps(fields),
        processor_settings=settings,
        weights=_count_weights(tower_headers, quantization),
        activations=_activations(family, config.vision_config),
    )


def _processor_settings(folders: list[Path]) -> dict[str, Any]:
    """Return the image processor's. transformers 5 saves them within the processor's, and version 4 by themselves."""
    for folder, (name, key) in product(folders, _PROCESSOR_FILES.items()):
        if (folder / name).is_file():
            try:
                saved = msgspec.json.decode((folder / name).read_bytes(), type=dict[str, Any])
            except msgspec.DecodeError as error:
                raise NotServed(f"its {name} cannot be read: {error}") from error
            if isinstance(settings := saved.get(key) if key else saved, dict):
                return settings
    raise NotServed("its files lack the image processor's settings (preprocessor_config.json)")


def _read_family(family_class: type[Family], saved: Saved) -> Family:
    if not saved.setting("do_resize", True):
        raise NotServed("its image processor does not resize, which is not built")
    try:
        unchecked = family_class.read(saved)
        family = msgspec.convert(structs.asdict(unchecked), family_class)
        if min(*family.largest_size(), family.patches_at_once()) < 1:
            raise ValueError("a size is too small")
        family.layout(*family.largest_size())
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        raise NotServed(f"its image processor's settings cannot be read ({type(error).__name__}: {error})") from error
    if family.image_id >= saved.config.get_text_config().vocab_size:
        raise NotServed("its image token lies past its vocabulary")
    return family


def _count_weights(headers: Headers, quantization: Quantization | None) -> int:
    """Return how many weights these tensors stand for. A tower that was saved quantized is held unquantized."""
    if quantization is None or quantization.at_load:
        return sum(prod(shape) for _, shape in headers.values())
    matrices = saved_matrices.find(headers, quantization)
    shapes = [sizes_of(name, matrix, headers, quantization).shape for name, matrix in matrices.items()]
    return sum(map(prod, shapes)) + sum(
        prod(headers[name][1]) for name in saved_matrices.plain_names(headers, matrices)
    )


def _activations(family: Family, tower: Any) -> int:
    per_patch = _LIVE_MLP_ROWS * tower.intermediate_size + _LIVE_HIDDEN_ROWS * tower.hidden_size
    patches = family.patches_at_once()
    pixels = _CHANNELS * prod(family.largest_size())
    return int(patches * per_patch + 4 * pixels + (patches**2 if family.HAS_DENSE_MASK else 0))
