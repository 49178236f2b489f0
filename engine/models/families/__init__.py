"""The registry of native model families: from the `model_type` of a config.json to a `ModelConfig`.

Every module here lists its model types in `MODEL_TYPES`, and is found by that alone. None may import torch, since
`mainstay deploy` reads a model with this code.
"""

import pkgutil
from collections.abc import Callable
from importlib import import_module

from msgspec import structs

from mainstay.engine.models import generic
from mainstay.engine.models.config import HfConfig, check_sizes
from mainstay.engine.protocol.errors import StartError
from mainstay.engine.protocol.model_config import TRANSFORMERS, ModelConfig

FAMILIES: dict[str, Callable[[HfConfig], ModelConfig]] = {}
for _module in pkgutil.iter_modules(__path__):
    FAMILIES |= import_module(f"{__name__}.{_module.name}").MODEL_TYPES


def describe(config: HfConfig, model_impl: str = "auto") -> ModelConfig:
    """Return the `ModelConfig` of a transformers config. Of a model with a vision tower, only the text part is read."""
    has_family = config.model_type in FAMILIES
    if model_impl == "native" and not has_family:
        raise StartError(f"--model-impl is native, but only these model types have one: {', '.join(FAMILIES)}")
    if model_impl == TRANSFORMERS or not has_family:
        return generic.describe(config)
    text_config = config.get_text_config()
    check_sizes(text_config)
    described = FAMILIES[config.model_type](text_config)
    return structs.replace(described, tied_embeddings=bool(config.tie_word_embeddings))
