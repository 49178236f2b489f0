"""An adapter as the model: its base is found wherever it is, and gets the adapter exactly once."""

import json
import os
import shutil
import signal
from types import SimpleNamespace

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file, save_file

from bench.server import Server
from mainstay.container.quantize import command as quantize
from mainstay.engine.checkpoint import fine_tune, identity, merge_evidence, resolve
from mainstay.engine.checkpoint.source import ModelSource
from mainstay.engine.protocol.errors import StartError
from tests.engine.checkpoint.test_identity import CHANGED, overwrite_and_keep_the_time, rename_over
from tests.engine.checkpoint.test_sources import bucket, lay, moto_url, no_aws  # noqa: F401
from tests.engine.checkpoints import Oracle
from tests.engine.lora.peft_adapters import PeftOracle, write_adapter
from tests.engine.starting import save_model, save_tokenizer, start

TRAINERS_PATH = "/opt/ml/input/data/llama"
COMMIT = "1" * 40


def name_base(adapter, name, **fields):
    file = adapter / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"base_model_name_or_path": name} | fields))
    return adapter


def train(folder, dtype=torch.float32, base=None, **config):
    """A base, an adapter whose base is out of reach, the two merged by peft, and peft's answers."""
    base = base or save_model(folder / "base")
    adapter = write_adapter(base, folder / "adapter", **config)
    PeftModel.from_pretrained(Oracle(base).net, adapter).merge_and_unload().to(dtype).save_pretrained(folder / "merged")
    save_tokenizer(folder / "merged")
    oracle = PeftOracle(base, adapter)
    return SimpleNamespace(
        base=base, adapter=name_base(adapter, TRAINERS_PATH), merged=folder / "merged", oracle=oracle
    )


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    return train(tmp_path_factory.mktemp("trained"))


def arrange(folder, trained, **places):
    """Copy the base, the adapter or the merged weights to these places in a folder."""
    for what, place in places.items():
        shutil.copytree(getattr(trained, what), folder / place, dirs_exist_ok=True)
    return folder


LAYOUTS = [
    {"base": "", "adapter": ""},
    {"merged": "", "adapter": ""},
    {"base": "", "adapter": "lora"},
    {"merged": "", "adapter": "loras/legal"},
    {"base": "base", "adapter": ""},
    {"merged": "merged", "adapter": ""},
    {"base": "out/llama", "adapter": "out/adapter"},
    {"merged": "final", "adapter": "checkpoint-500"},
    {"merged": "", "adapter": "checkpoint-500"},
    {"base": "base_model", "merged": "", "adapter": ""},
]


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
def test_weights_beside_an_adapter_get_it_exactly_once(trained, tmp_path, layout):
    start(arrange(tmp_path, trained, **layout)).assert_answers_as(trained.oracle)


@pytest.mark.parametrize("layout", [LAYOUTS[0], LAYOUTS[3], LAYOUTS[4], LAYOUTS[6]], ids=str)
def test_the_same_from_an_archive_and_from_s3(trained, tmp_path, bucket, layout):  # noqa: F811
    folder = arrange(tmp_path / "model", trained, **layout)
    archive = shutil.make_archive(tmp_path / "model", "gztar", folder)
    bucket.put({f"job/{file.relative_to(folder)}": file.read_bytes() for file in folder.rglob("*") if file.is_file()})
    bucket.client.upload_file(archive, bucket.name, "model.tar.gz")
    for model_id in (archive, f"s3://{bucket.name}/job", f"s3://{bucket.name}/model.tar.gz"):
        start(model_id, HUGGINGFACE_HUB_CACHE=bucket.cache).assert_answers_as(trained.oracle)


@pytest.mark.parametrize(("dtype", "config"), [(torch.bfloat16, {}), (torch.float16, {"use_dora": True})], ids=str)
def test_a_merge_is_recognized_in_16_bits(tmp_path, dtype, config):
    trained = train(tmp_path, dtype, **config)
    for weights, merges in (("base", True), ("merged", False)):
        folder = arrange(tmp_path / f"with {weights}", trained, **{weights: "", "adapter": ""})
        if config and not merges:  # DoRA has rescaled the change, so it takes the original to tell
            name_base(folder, str(trained.base))
        assert (start(folder).config.merged_adapter is not None) == merges


def rescale(adapter, factor):
    """Multiply each of an adapter's changes by `factor(number)`."""
    tensors = load_file(adapter / "adapter_model.safetensors")
    for number, name in enumerate(name for name in sorted(tensors) if "lora_B" in name):
        tensors[name] = tensors[name] * factor(number)
    save_file(tensors, adapter / "adapter_model.safetensors")
    return adapter


@pytest.mark.parametrize("factor", [lambda _: 0.85, lambda number: 0.85 + 0.3 * (number % 2)], ids=["less", "uneven"])
def test_training_that_went_on_from_a_merge_and_the_same_way_is_not_passed_over(trained, tmp_path, factor):
    folder = rescale(arrange(tmp_path, trained, merged="", adapter=""), factor)
    for base in (TRAINERS_PATH, trained.base):  # with the second, it is another checkpoint than the merged one
        with pytest.raises(StartError, match="do not show whether"):
            start(name_base(folder, str(base)))
    assert start(name_base(folder, str(trained.merged))).config.merged_adapter


def test_a_merge_of_an_early_checkpoint_is_not_taken_for_the_base(trained, tmp_path):
    with pytest.raises(StartError, match="do not show whether"):
        start(rescale(arrange(tmp_path, trained, merged="", adapter=""), lambda _: 5))


def test_only_an_adapter_that_is_zero_throughout_is_harmless(trained, tmp_path, monkeypatch):
    zero = rescale(arrange(tmp_path / "zero", trained, merged="", adapter=""), lambda _: 0)
    start(zero).assert_answers_as(trained.oracle)
    monkeypatch.setattr(merge_evidence, "_SAMPLED_MATRICES", 1)
    with pytest.raises(StartError, match="do not show whether"):
        start(rescale(arrange(tmp_path / "zero where sampled", trained, merged="", adapter=""), bool))


def test_a_merge_that_was_saved_over_the_base_that_the_adapter_names_does_not_get_it_twice(tmp_path):
    folder = arrange(tmp_path / "overwritten", train(tmp_path, spread=0.002), merged="", adapter="")
    with pytest.raises(StartError, match="do not show whether"):
        start(name_base(folder, str(folder)))


@pytest.mark.parametrize("side", ["outputs", "inputs"])
def test_a_merge_of_an_adapter_that_cuts_directions_out_is_not_taken_for_the_base(trained, tmp_path, side):
    folder = arrange(tmp_path, trained, base="", adapter="")
    weights, tensors = load_file(folder / "model.safetensors"), load_file(folder / "adapter_model.safetensors")
    for a in [name for name in tensors if "lora_A" in name]:
        b, name = a.replace("lora_A", "lora_B"), a.removeprefix("base_model.model.").replace(".lora_A", "")
        directions = torch.linalg.qr(tensors[b] if side == "outputs" else tensors[a].T).Q.contiguous()
        if side == "outputs":
            tensors[b], tensors[a] = directions, -directions.T @ weights[name]
        else:
            tensors[b], tensors[a] = -weights[name] @ directions, directions.T.contiguous()
        weights[name] = weights[name] + tensors[b] @ tensors[a]
    save_file(weights, folder / "model.safetensors")
    save_file(tensors, folder / "adapter_model.safetensors")
    with pytest.raises(StartError, match="do not show whether"):
        start(name_base(folder, TRAINERS_PATH, lora_alpha=4))
    assert start(name_base(folder, str(trained.base))).config.merged_adapter is None


def test_a_pickled_adapter_beside_a_copy_of_its_base_in_16_bits(trained, tmp_path):
    Oracle(trained.base).net.bfloat16().save_pretrained(arrange(tmp_path, trained, base=""))
    assert start(
        name_base(write_adapter(trained.base, tmp_path, as_pickle=True), str(trained.base))
    ).config.merged_adapter


def test_an_adapter_too_faint_to_find_needs_its_original_or_the_setting(tmp_path):
    trained = train(tmp_path, spread=0.002)
    for weights, merges in (("base", True), ("merged", False)):
        folder = arrange(tmp_path / f"with {weights}", trained, **{weights: "", "adapter": ""})
        with pytest.raises(StartError, match=r"do not show whether .* --merge-adapter .* true if .* or to false"):
            start(folder)
        for setting in (True, False):
            assert (start(folder, MAINSTAY_MERGE_ADAPTER=setting).config.merged_adapter is not None) == setting
        assert (start(name_base(folder, str(trained.base))).config.merged_adapter is not None) == merges


def test_a_merge_that_rounding_has_mostly_undone_is_not_taken_for_the_base(tmp_path):
    base = save_model(tmp_path / "base")
    Oracle(base).net.bfloat16().save_pretrained(base)
    trained = train(tmp_path, torch.bfloat16, base, spread=0.0005)
    with pytest.raises(StartError, match="do not show whether"):
        start(name_base(arrange(tmp_path / "both", trained, merged="", adapter=""), str(base)))


def test_weights_that_hold_half_of_the_adapter_are_neither(trained, tmp_path):
    folder = name_base(arrange(tmp_path, trained, merged="", adapter=""), TRAINERS_PATH, lora_alpha=12)
    with pytest.raises(StartError, match="do not show whether"):
        start(folder)


def test_a_config_without_its_adapter_s_weights_is_not_passed_over(trained, tmp_path):
    (arrange(tmp_path, trained, base="", adapter="") / "adapter_model.safetensors").unlink()
    with pytest.raises(StartError, match=r"but no adapter_model\.safetensors\. Set --merge-adapter"):
        start(tmp_path)


def test_adapters_for_requests_are_not_merged(trained, tmp_path):
    arrange(tmp_path, trained, base="", adapter="adapters/legal")
    with pytest.raises(StartError, match=r"adapters in 'adapters/legal'\. List them in LORA_ADAPTERS"):
        start(tmp_path)
    assert resolve.locate(ModelSource(str(tmp_path), ignores_inner_adapters=True)).adapter is None
    name_base(tmp_path / "adapters/legal", str(tmp_path))
    start(tmp_path / "adapters/legal").assert_answers_as(trained.oracle)


def test_trl_s_value_head_and_a_copy_of_the_config_are_no_base(trained, tmp_path):
    name_base(arrange(tmp_path, trained, adapter=""), str(trained.base))
    shutil.copy(trained.base / "config.json", tmp_path)
    start(tmp_path).assert_answers_as(trained.oracle)
    torch.save({"v_head.summary.weight": torch.ones(1, 64)}, tmp_path / "pytorch_model.bin")
    start(tmp_path).assert_answers_as(trained.oracle)


@pytest.mark.parametrize(
    ("recorded", "settings", "wanted"),
    [
        ("a/b", {}, ("a/b", "v1")),
        ("gpt2", {}, ("gpt2", "v1")),
        (f"/nowhere/hub/models--a--b-c/snapshots/{COMMIT}/", {}, ("a/b-c", COMMIT)),
        (TRAINERS_PATH, {"base_model": "c/d"}, ("c/d", None)),
        (None, {"base_model": "c/d@refs/pr/1"}, ("c/d", "refs/pr/1")),
        ("a/b", {"base_model": "s3://bucket/me@home"}, ("s3://bucket/me@home", None)),
        ("a/b", {"base_pin": f"a/b@{COMMIT}"}, ("a/b", COMMIT)),
        ("a/b", {"base_pin": f"c/d@{COMMIT}"}, ("a/b", "v1")),
    ],
)
def test_which_base_is_asked_for(trained, tmp_path, recorded, settings, wanted):
    name_base(arrange(tmp_path, trained, adapter=""), recorded, revision="v1")
    source = ModelSource(str(tmp_path), revision="the adapter's", **settings)
    base = fine_tune.split(resolve.find(source), source, resolve.find).base
    assert (base.model_id, base.revision) == wanted


def test_a_base_that_is_out_of_reach_is_named_with_the_way_out(trained, tmp_path):
    with pytest.raises(StartError, match=f"{TRAINERS_PATH}', a path on the trainer's machine: set --base-model"):
        start(trained.adapter)
    start(trained.adapter, MAINSTAY_BASE_MODEL=trained.base).assert_answers_as(trained.oracle)
    with pytest.raises(StartError, match="is an adapter itself"):
        start(name_base(arrange(tmp_path, trained, adapter=""), str(tmp_path)))
    with pytest.raises(StartError, match="holds only an adapter"):
        start(trained.adapter, MAINSTAY_MERGE_ADAPTER=False)


def test_the_adapter_s_own_tokenizer_template_and_generation_config_come_first(trained, tmp_path):
    base = lay(arrange(tmp_path / "a", trained, base=""), {"chat_template.jinja": "the base's"})
    lay(base, {"generation_config.json": '{"eos_token_id": 5, "top_k": 3}'})
    adapter = name_base(arrange(tmp_path / "b", trained, adapter=""), str(base))
    info = start(adapter).info
    assert (info.vocab_size, info.chat_template, info.eos_ids, info.sampling) == (300, "the base's", {5}, {"top_k": 3})
    save_tokenizer(adapter, tokens=290)
    assert (start(adapter).info.vocab_size, start(adapter).info.chat_template) == (290, "the base's")
    info = start(lay(adapter, {"chat_template.jinja": "its own", "generation_config.json": '{"eos_token_id": 7}'})).info
    assert (info.chat_template, info.eos_ids, info.sampling) == ("its own", {7}, {})


def test_a_later_load_gets_the_same_adapter_or_none(trained, tmp_path):
    file = arrange(tmp_path / "a", trained, adapter="") / "adapter_model.safetensors"
    other = write_adapter(trained.base, tmp_path / "b", seed=1) / file.name
    started = start(file.parent, MAINSTAY_BASE_MODEL=trained.base)
    overwrite_and_keep_the_time(file, other)
    with pytest.raises(StartError, match=CHANGED):
        started.load()
    overwrite_and_keep_the_time(file, trained.adapter / file.name)
    held = identity.hold(started.config.identities)
    shutil.rmtree(file.parent)
    started.assert_answers_as(trained.oracle)
    for descriptor in held:
        os.close(descriptor)


def test_quantize_does_not_take_the_base_for_the_fine_tune(trained, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    adapter = name_base(arrange(tmp_path / "a", trained, adapter=""), str(trained.base))
    assert quantize.main([str(adapter), str(tmp_path / "out"), "--calibration", __file__]) == 1
    assert "holds a LoRA adapter, which `mainstay quantize` does not take" in capsys.readouterr().err


@pytest.mark.slow
def test_a_server_gives_peft_s_tokens_on_a_base_of_pickles_and_after_a_cold_heal(tiny, tokenizer, tmp_path):
    base = shutil.copytree(tiny, tmp_path / "base", ignore=shutil.ignore_patterns("*.safetensors"))
    torch.save(Oracle(tiny).net.state_dict(), base / "pytorch_model.bin")
    adapter = name_base(write_adapter(tiny, tmp_path / "adapter", use_dora=True), str(base))
    wanted = PeftOracle(tiny, adapter).greedy(tokenizer.encode("Say: Hello"), 8)
    template = "Say: {{ messages[0].content }}"
    chat = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 8, "temperature": 0}

    def answers():
        reply = server.call("/generate", {"inputs": "Say: Hello", "parameters": {"max_new_tokens": 8, "details": True}})
        text = server.call("/v1/chat/completions", chat).json["choices"][0]["message"]["content"]
        return [token["id"] for token in reply.json["details"]["tokens"]], text.strip()

    options = ("--dtype", "float32", "--keep-memory", "false", "--chat-template", template)
    with Server("--model-id", str(adapter), *options) as server:
        assert answers() == (wanted, tokenizer.decode(wanted).strip())
        other = write_adapter(tiny, tmp_path / "other", seed=1, use_dora=True)
        rename_over(adapter / "adapter_model.safetensors", other / "adapter_model.safetensors")
        shutil.rmtree(base)
        os.kill(server.settled()["standby_pid"], signal.SIGKILL)
        server.line("Incident", engine_pid=server.signal_engine(signal.SIGKILL))
        assert answers()[0] == wanted
