"""All that the engine and the handler need to know of a GGUF model."""

from typing import NamedTuple

from msgspec import structs
from tokenizers import Tokenizer

from mainstay.engine.checkpoint.gguf import config, header, tokenizer
from mainstay.engine.checkpoint.source import ModelLocation
from mainstay.engine.protocol.model_config import GgufLayout, ModelConfig
from mainstay.engine.protocol.model_info import ModelInfo


class GgufModel(NamedTuple):
    model_config: ModelConfig
    tokenizer: Tokenizer
    card: ModelInfo
    saved_dtype: str | None
    layout: GgufLayout


def read(source: ModelLocation, files: list[str]) -> GgufModel:
    found = header.read(files)
    shape = config.describe(found)
    backend, card = tokenizer.read(found.metadata, shape.vocab_size)
    card = structs.replace(card, sha=source.sha, pipeline_tag=source.pipeline_tag)
    return GgufModel(shape, backend, card, config.saved_dtype(found), config.layout(found, shape))
