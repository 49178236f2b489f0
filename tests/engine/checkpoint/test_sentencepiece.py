"""A checkpoint whose only tokenizer is a tokenizer.model."""

import io
import json
from pathlib import Path

import pytest
from sentencepiece import SentencePieceProcessor, SentencePieceTrainer
from transformers import AutoTokenizer

from mainstay.engine.protocol.errors import StartError
from tests.engine.checkpoints import save_tiny
from tests.engine.starting import start

LINES = Path(__file__).read_text().replace("<", "(").splitlines()  # with no control token
TEXTS = ["", "Hello  world", " a space first", "a\tb\n\nc ", "é 漢字 🙂 12345", *LINES]
PIECES = 400


def save_sentencepiece(folder, kind="bpe"):
    """Train one as Llama's was."""
    model = io.BytesIO()
    options = {"byte_fallback": True, "normalization_rule_name": "identity", "remove_extra_whitespaces": False}
    options |= {"vocab_size": PIECES, "model_type": kind, "num_threads": 1, "minloglevel": 2}
    SentencePieceTrainer.train(sentence_iterator=iter(LINES), model_writer=model, **options)
    (folder / "tokenizer.model").write_bytes(model.getvalue())
    return SentencePieceProcessor(model_proto=model.getvalue())


@pytest.fixture
def folder(tmp_path):
    return save_tiny(tmp_path, vocab_size=PIECES + 1)


@pytest.mark.parametrize("kind", ["bpe", "unigram"])
@pytest.mark.parametrize("config", [None, {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True}], ids=str)
def test_ids_and_text_are_sentencepiece_s(folder, kind, config):
    theirs = save_sentencepiece(folder, kind)
    if config:
        (folder / "tokenizer_config.json").write_text(json.dumps(config))
    _, info, ours = start(folder)
    assert (info.vocab_size, info.eos_ids, info.special_tokens["bos_token"]) == (PIECES, {2}, "<s>")
    for text in TEXTS:
        ids = ours.encode(text).ids
        assert (ids, ours.decode(ids)) == (theirs.encode(text, add_bos=bool(config)), text)


def test_ids_are_transformers_with_added_tokens_and_its_newer_spacing(folder):
    save_sentencepiece(folder)
    config = {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True, "legacy": False, "eos_token": "<|end|>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    (folder / "added_tokens.json").write_text(json.dumps({"<|end|>": PIECES}))
    _, info, ours = start(folder)
    theirs = AutoTokenizer.from_pretrained(folder)
    assert PIECES in info.eos_ids
    for text in ["<s>one<|end|>two</s> three", *TEXTS]:
        assert ours.encode(text).ids == theirs.encode(text)


@pytest.mark.parametrize("content", [b"", b"IQ== 0\nIg== 1\n"], ids=["empty", "tiktoken"])
def test_a_file_of_another_kind_is_refused(folder, content):
    (folder / "tokenizer.model").write_bytes(content)
    with pytest.raises(StartError, match=r"tokenizer\.model is no SentencePiece model"):
        start(folder)
