import json
import random

import pytest
import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer

from mainstay.engine.checkpoint import hf_config
from mainstay.engine.checkpoint.source import ModelLocation
from mainstay.engine.protocol.errors import StartError
from mainstay.engine.protocol.messages import PromptScores
from tests.engine.checkpoints import Oracle, load, real_engine, save_tiny
from tests.engine.fakes import ids, run, submit

LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}


def assert_matches_transformers(folder):
    prompt, oracle = random.Random(0).choices(range(300), k=90), Oracle(folder)
    [events] = run(real_engine(load(folder), step_tokens=40), submit(prompt, 12, score_prompt=True))
    [scores] = [event.logprobs for event in events if isinstance(event, PromptScores)]
    assert scores == pytest.approx(oracle.scores(prompt), abs=1e-3)
    assert ids(events) == oracle.greedy(prompt, 12)


def test_a_tied_checkpoint_that_has_only_the_head(tmp_path):
    file = save_tiny(tmp_path, tie_word_embeddings=True) / "model.safetensors"
    tensors = load_file(file)
    tensors["lm_head.weight"] = tensors.pop("model.embed_tokens.weight")
    save_file(tensors, file, {"format": "pt"})
    assert_matches_transformers(tmp_path)


def test_the_tokenizer_is_that_of_the_file_with_a_bos_where_the_config_asks(smol, tmp_path):
    text, theirs = "b\n\n1 a.bar 2024", Tokenizer.from_file(str(smol / "tokenizer.json"))
    config = hf_config.read_config(smol)
    assert hf_config.read_tokenizer(ModelLocation(smol), config)[0].encode(text).ids == theirs.encode(text).ids
    theirs.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "tokenizer_config.json").write_text('{"add_bos_token": true, "bos_token": "<|im_start|>"}')
    assert hf_config.read_tokenizer(ModelLocation(tmp_path), config)[0].encode(text).ids == [
        1,
        *theirs.encode(text).ids,
    ]


def edit_config(folder, **changes):
    config = json.loads((folder / "config.json").read_text()) | changes
    (folder / "config.json").write_text(json.dumps({key: value for key, value in config.items() if value is not None}))


@pytest.mark.parametrize(
    "changes",
    [
        {"max_shard_size": "50KB"},
        {"tie_word_embeddings": True},
        {"attention_bias": True, "mlp_bias": True},
        {"head_dim": 24, "num_key_value_heads": 1},
        {"num_key_value_heads": 4},
        {"rope_parameters": LLAMA3 | {"rope_theta": 500000.0}},
        {"rope_parameters": {"rope_type": "linear", "factor": 4.0, "rope_theta": 1000.0}},
    ],
    ids=str,
)
def test_every_llama_variant_matches_transformers(tmp_path, changes):
    assert_matches_transformers(save_tiny(tmp_path, **changes))


def test_the_older_spelling_of_rotary_settings_is_read(tmp_path):
    edit_config(save_tiny(tmp_path), rope_parameters=None, rope_theta=500000.0, rope_scaling=LLAMA3)
    assert load(tmp_path).config.rotary.rope_theta == 500000.0
    assert_matches_transformers(tmp_path)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"num_hidden_layers": 3}, "no tensor model.layers.2"),
        ({"num_hidden_layers": 1}, "9 tensors that config.json leaves no place for"),
        ({"intermediate_size": 128}, r"has shape \[64, 96\], but config.json calls for \[64, 128\]"),
        ({"model_type": "bloom"}, "'bloom' is not supported: it uses ALiBi"),
        ({"hidden_act": "gelu"}, "'gelu' is not supported"),
        ({"quantization_config": {"quant_method": "hqq"}}, "'hqq' is not supported"),
        ({"rope_parameters": {"rope_type": "dynamic", "factor": 0.5, "rope_theta": 1e4}}, "factor of at least 1"),
    ],
)
def test_a_config_that_cannot_be_honoured_is_refused(tmp_path, changes, message):
    edit_config(save_tiny(tmp_path), **changes)
    with pytest.raises(StartError, match=message):
        load(tmp_path)


def test_a_cut_file_is_refused(tmp_path):
    file = save_tiny(tmp_path) / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-100])
    with pytest.raises(StartError, match=r"model\.safetensors is not a whole"):
        load(tmp_path)


def test_integer_weights_are_not_taken_for_numbers(tmp_path):
    file = save_tiny(tmp_path) / "model.safetensors"
    tensors = {name: tensor.to(torch.int8) for name, tensor in load_file(file).items()}
    save_file(tensors, file)
    with pytest.raises(StartError, match="int8"):
        load(tmp_path)
