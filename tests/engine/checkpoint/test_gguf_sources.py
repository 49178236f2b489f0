"""Finding a GGUF model, reading its tokenizer, and serving it."""

import pytest

from bench.server import Server
from mainstay.engine.checkpoint import model_files
from mainstay.engine.checkpoint.gguf import tokenizer as gguf_tokenizer
from mainstay.engine.protocol.errors import StartError
from tests.engine.checkpoint.test_sources import (
    COMMIT,
    archive,
    bucket,  # noqa: F401
    contents,
    fetch,
    fetched_offline,
    lay,
    under,
)
from tests.engine.checkpoints import Oracle
from tests.engine.gguf_files import save_gguf, vocabulary
from tests.infra.conftest import moto_url, no_aws  # noqa: F401

PARTS = ["m-Q8_0-00001-of-00002.gguf", "m-Q8_0-00002-of-00002.gguf"]
BESIDE = ["README.md", "config.json", "mmproj-F16.gguf", "._m-Q4_K.gguf"]
SEVERAL = ["m-Q4_K.gguf", "m-Q4_K_M.gguf", "m-BF16.gguf", "m.f16.gguf", *(f"Q8_0/{each}" for each in PARTS), *BESIDE]


@pytest.mark.parametrize(
    ("wanted", "files"),
    [("q4_k", SEVERAL[:1]), ("m-Q4_K_M.gguf", SEVERAL[1:2]), ("F16", SEVERAL[3:4]), ("Q8_0", SEVERAL[4:6])],
)
def test_one_of_several_is_chosen_by_its_type_or_name(wanted, files):
    assert model_files.find_gguf("a/b", SEVERAL, "", wanted) == files


def test_a_model_that_is_there_both_whole_and_split():
    assert model_files.find_gguf("a/b", [*PARTS, "m-Q8_0.gguf"], "", "Q8_0") == ["m-Q8_0.gguf"]


def test_safetensors_come_first_unless_a_gguf_is_named():
    paths = ["model.safetensors", "m-Q4_0.gguf"]
    assert [model_files.find_gguf("a/b", paths, "", wanted) for wanted in ("", "Q4_0")] == [[], paths[1:]]
    with pytest.raises(StartError, match=r"no GGUF file for 'Q9'; it has m-Q4_0\.gguf"):
        model_files.find_gguf("a/b", paths, "", "Q9")


def test_a_folder_or_any_part_names_the_model(tmp_path):
    lay(tmp_path, dict.fromkeys([*PARTS, *BESIDE], ""))
    assert fetch(tmp_path) == fetch(tmp_path / PARTS[1]) == (tmp_path, PARTS)
    (tmp_path / PARTS[1]).rename(tmp_path / "other.gguf")
    for model, message in [("", "holds 2 GGUF models"), (PARTS[0], f"has no {PARTS[1]}$"), ("x.gguf", "is no file")]:
        with pytest.raises(StartError, match=message):
            fetch(tmp_path / model)


def test_a_gguf_beside_an_adapter_is_served_only_by_its_name(tmp_path):
    lay(tmp_path, dict.fromkeys(["m.gguf", "adapter_config.json", "adapter_model.bin"], ""))
    with pytest.raises(StartError, match="holds a LoRA adapter"):
        fetch(tmp_path)
    assert fetch(tmp_path / "m.gguf") == (tmp_path, ["m.gguf"])


def test_a_hub_id_names_its_type_after_a_colon(tmp_path):
    files = {"refs/main": COMMIT, **under(f"snapshots/{COMMIT}/", dict.fromkeys(SEVERAL, "w"))}
    snapshot = lay(tmp_path / "models--a--b", files) / "snapshots" / COMMIT
    assert fetched_offline(tmp_path, "a/b:Q8_0").split() == [str(snapshot / name) for name in SEVERAL[4:6]]


def test_only_the_named_model_comes_from_s3(bucket):  # noqa: F811
    bucket.put(under("a/", dict.fromkeys(SEVERAL, "w")) | {"b/model.tar.gz": archive({"m.gguf": "w"})})
    for key, files in [("/a/m-Q4_K.gguf", SEVERAL[:1]), ("/a/Q8_0", PARTS), ("/b/model.tar.gz", ["m.gguf"])]:
        folder, weights = bucket.fetch(key)
        assert sorted(contents(folder)) == weights == files
    for key, message in [("/a", "holds 5 GGUF models"), ("/a/x.gguf", "there is no object")]:
        with pytest.raises(StartError, match=message):
            bucket.fetch(key)


def test_its_tokenizer_is_the_original_s(tokenizer):
    metadata = vocabulary(tokenizer)
    metadata["tokenizer.ggml.tokens"] += ["[PAD49152]"]
    ours, info = gguf_tokenizer.read(metadata, 49153)
    text = "<|im_start|>user\nIt's 12345 km  to Zürich 🙂\n\n\t x=1;<|im_end|>"
    assert ours.encode(text).ids == tokenizer.encode(text)
    assert ours.decode(tokenizer.encode(text), skip_special_tokens=False) == text
    assert (info.vocab_size, info.eos_ids, info.chat_template) == (49152, {0, 2}, tokenizer.chat_template)
    with pytest.raises(StartError, match=r"\(tokenizer\.ggml\.pre\) 'new' is not supported"):
        gguf_tokenizer.read(metadata | {"tokenizer.ggml.pre": "new"}, 49153)


def test_sentencepiece_merges_by_score_and_falls_back_to_bytes():
    tokens = ["<unk>", "<s>", "</s>", "<0x21>", "▁", "a", "b", "▁a", "ab"]
    given = {"model": "llama", "tokens": tokens, "scores": [0] * 7 + [-2, -1], "token_type": [2, 3, 3, 6] + [1] * 5}
    ours, info = gguf_tokenizer.read({f"tokenizer.ggml.{key}": value for key, value in given.items()}, 9)
    assert ours.encode("ab a!</s>").ids == [1, 4, 8, 7, 3, 2]
    assert (ours.decode([4, 8, 7, 3]), info.eos_ids) == ("ab a!", {2})


@pytest.mark.slow
def test_it_serves_a_chat_over_two_ranks(tiny, tokenizer, tmp_path):
    [file] = save_gguf(tiny, tmp_path / "tiny.gguf", metadata=vocabulary(tokenizer))
    messages = [{"role": "user", "content": "Hi"}]
    with Server("--model-id", file, "--dtype", "float32", "--num-shard", "2") as server:
        reply = server.call("/invocations", {"messages": messages, "max_tokens": 6, "temperature": 0}).json
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert reply["choices"][0]["message"]["content"] == tokenizer.decode(Oracle(tiny).greedy(prompt, 6))
