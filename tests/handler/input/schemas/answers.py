"""What becomes of an answer under a schema, with a tokenizer of single bytes."""

from functools import cache

from bench import schemas as bench
from mainstay.engine.protocol.model_info import ModelInfo
from mainstay.handler.input.tokenizer import Tokenizer
from tests.handler.tools.families import byte_tokenizer


@cache
def tokenizer():
    backend = byte_tokenizer([], special=False)
    return Tokenizer(backend, ModelInfo(None, None, backend.get_vocab_size(), frozenset({256}), None, {}))


def grammar_of(schema):
    return bench.grammar_of(schema, tokenizer())


def outcomes(schema, *values):
    grammar = grammar_of(schema)
    return [bench.outcome(grammar, value) for value in values]
