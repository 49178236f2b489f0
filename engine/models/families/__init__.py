"""The registry of model families: from the `model_type` of a config.json to a `ModelConfig`.

Every module here lists its model types in `MODEL_TYPES`, and is found by that alone. None may import torch, since
`mainstay deploy` reads a model with this code.
"""

import pkgutil
from collections.abc import Callable
from importlib import import_module

from msgspec import structs

from mainstay.engine.models.config import HfConfig, check_sizes
from mainstay.engine.models.families import llama
from mainstay.engine.protocol.model_config import ModelConfig

FAMILIES: dict[str, Callable[[HfConfig], ModelConfig]] = dict(llama.MODEL_TYPES)  # first in the list that users see
for _module in pkgutil.iter_modules(__path__):
    FAMILIES |= import_module(f"{__name__}.{_module.name}").MODEL_TYPES


def describe(config: HfConfig) -> ModelConfig:
    """Return the `ModelConfig` of a transformers config. Of a model with a vision tower, only the text part is read."""
    text_config = config.get_text_config()
    check_sizes(text_config)
    described = FAMILIES[config.model_type](text_config)
    return structs.replace(described, tied_embeddings=bool(config.tie_word_embeddings))
