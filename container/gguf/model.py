"""All that the engine and the handler need to know of a GGUF model."""

from typing import NamedTuple

from msgspec import structs
from tokenizers import Tokenizer

from container.gguf import config, header, tokenizer
from container.hub import Source
from engine.settings import Architecture, GgufLayout
from handler.settings import ModelCard


class Model(NamedTuple):
    architecture: Architecture
    tokenizer: Tokenizer
    card: ModelCard
    saved_dtype: str | None
    layout: GgufLayout


def read(source: Source, files: list[str]) -> Model:
    found = header.read(files)
    shape = config.describe(found)
    backend, card = tokenizer.read(found.metadata, shape.vocab_size)
    card = structs.replace(card, sha=source.sha, pipeline_tag=source.pipeline_tag)
    return Model(shape, backend, card, config.saved_dtype(found), config.layout(found, shape))
