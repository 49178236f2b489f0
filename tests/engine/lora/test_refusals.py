"""An adapter that cannot be served fails its own request, with a line that names the cause."""

import json
import shutil

import pytest
import torch
from msgspec import structs
from safetensors.torch import load_file, save_file

from mainstay.engine.checkpoint import lora
from mainstay.engine.lora.placing import Placer
from mainstay.engine.protocol.adapter import CONFIG_FILE, WEIGHT_FILES
from tests.engine.checkpoints import load, real_engine, save_tiny
from tests.engine.fakes import ids, run, submit
from tests.engine.lora.peft_adapters import PeftOracle, stored, write_adapter

SAFETENSORS, PICKLE = WEIGHT_FILES
Q_PROJ = "base_model.model.model.layers.0.self_attn.q_proj"


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("base"), attention_bias=True)


@pytest.fixture(scope="module")
def good(base, tmp_path_factory):
    return write_adapter(base, tmp_path_factory.mktemp("good"))


@pytest.fixture(scope="module")
def refusal(base, good):
    """Gives the message for an adapter, and checks that a request beside it was served."""
    engine, wanted = real_engine(load(base), loras=2), PeftOracle(base, good).greedy([5, 6], 3)

    def message_for(adapter):
        [failure], served = run(engine, submit([5, 6], 3, adapter=adapter), submit([5, 6], 3, adapter=stored(good)))
        assert (failure.message.isprintable(), ids(served)) == (True, wanted)
        return failure.message

    return message_for


@pytest.fixture
def copy(good, tmp_path):
    return shutil.copytree(good, tmp_path / "copy")


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"bias": "all"}, "`bias` other than none is not supported"),
        ({"bias": "lora_only"}, "`bias` other than none is not supported"),
        ({"lora_bias": True}, "sets lora_bias, which is not supported"),
        ({"trainable_token_indices": [3]}, "sets trainable_token_indices"),
        ({"layer_replication": [(0, 2), (1, 2)]}, "sets layer_replication"),
        ({"alora_invocation_tokens": [3], "task_type": "CAUSAL_LM"}, "sets alora_invocation_tokens"),
        ({"target_modules": [], "target_parameters": ["q_proj.weight"]}, "sets target_parameters"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights 'pissa', which changes the base"),
        ({"init_lora_weights": "olora"}, "init_lora_weights 'olora', which changes the base"),
        ({"modules_to_save": ["input_layernorm"]}, "replaces model.layers.0.input_layernorm, and `modules_to_save`"),
        ({"r": 129}, "has rank 129, and --max-lora-rank is 128"),
        ({"prepare": lambda net: net.resize_token_embeddings(304)}, "a vocabulary of 304, and the base's is 300"),
        ({"prepare": lambda net: net.resize_token_embeddings(280)}, "a vocabulary of 280, and the base's is 300"),
    ],
)
def test_what_peft_can_write_and_is_not_built(base, refusal, tmp_path, config, cause):
    assert cause in refusal(stored(write_adapter(base, tmp_path, **config)))


@pytest.mark.parametrize(
    ("sizes", "cause"),
    [
        ({"num_hidden_layers": 3}, "changes model.layers.2.mlp.down_proj, and this model has no such layer"),
        ({"intermediate_size": 32}, "has shape [4, 32], but this model calls for [4, 96]: is it for another base?"),
    ],
)
def test_an_adapter_for_another_base(refusal, tmp_path, sizes, cause):
    assert cause in refusal(stored(write_adapter(save_tiny(tmp_path / "base", **sizes), tmp_path / "adapter")))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"peft_type": "IA3"}, "peft_type 'IA3', and only LORA is supported"),
        ({"use_what_comes_next": True}, "sets use_what_comes_next"),
        ({"arrow_config": {"top_k": 3}}, "sets arrow_config"),
        ({"r": "4"}, "Expected `int`, got `str` - at `$.r`"),
        ({"r": 8}, "has rank 8 in adapter_config.json, but tensors of [4, 96] and [64, 4]"),
        ({"use_dora": True}, "has no lora_magnitude_vector for"),
        ({"lora_alpha": 1e300}, "are not all finite"),
        ({"rank_pattern": {"(": 4}}, "has the pattern '(', which cannot be used"),
        ({"rank_pattern": {"(.|..|.?)*(.|..|.?)*\\1\\2!": 4}}, "which cannot be used"),
    ],
)
def test_a_wrong_config(refusal, copy, change, cause, monkeypatch):
    if "!" in str(change):
        monkeypatch.setattr(lora, "_PATTERN_SECONDS", 0.01)
    (copy / CONFIG_FILE).write_text(json.dumps(json.loads((copy / CONFIG_FILE).read_text()) | change))
    assert cause in refusal(stored(copy))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda tensors: tensors.clear(), "the adapter has no tensors"),
        (lambda tensors: tensors.pop(f"{Q_PROJ}.lora_B.weight"), "no lora_B for model.layers.0.self_attn.q_proj"),
        (lambda tensors: tensors[f"{Q_PROJ}.lora_A.weight"][0].fill_(torch.nan), "q_proj are not all finite"),
        (lambda tensors: tensors.update({f"{Q_PROJ}.lora_A.weight": torch.ones(0)}), "but tensors of [0] and"),
        (lambda tensors: tensors.update({f"{Q_PROJ}.lora_E": torch.ones(4)}), "lora_E' is of a kind that is not"),
        (lambda tensors: tensors.update({"a\nb.weight": torch.ones(4)}), "is of a kind that is not"),
        (lambda tensors: tensors.update({"steps": torch.tensor(4)}), "'steps' in adapter_model.safetensors is no"),
    ],
)
def test_wrong_tensors(refusal, copy, change, cause):
    tensors = {name: tensor.clone() for name, tensor in load_file(copy / SAFETENSORS).items()}
    change(tensors)
    save_file(tensors, copy / SAFETENSORS)
    assert cause in refusal(stored(copy))


@pytest.mark.parametrize("name", [CONFIG_FILE, SAFETENSORS])
@pytest.mark.parametrize("kept_bytes", [0, 200])
def test_a_file_that_was_cut_short(refusal, copy, name, kept_bytes):
    (copy / name).write_bytes((copy / name).read_bytes()[:kept_bytes])
    assert f"{name} cannot be read" in refusal(stored(copy))


def test_a_pattern_for_each_of_many_modules_is_compiled_once(monkeypatch):
    compiled, compile_anew = [], lora.regex.compile
    monkeypatch.setattr(lora.regex, "compile", lambda text: (compiled.append(text), compile_anew(text))[1])
    ranks = {f"many.{number}.q_proj": number + 1 for number in range(20)}
    shapes = {f"{path}.lora_{half}.weight": [rank, rank] for path, rank in ranks.items() for half in "AB"}
    modules = lora.saved_modules(lora.LoraConfig(rank_pattern=ranks), shapes)
    assert {path: module.scaling for path, module in modules.items()} == {path: 8 / ranks[path] for path in ranks}
    assert len(compiled) == len(ranks)


def test_a_pickle_s_code_is_not_run(refusal, copy):
    class Touching:
        def __reduce__(self):
            return (copy / "touched").touch, ()

    (copy / SAFETENSORS).unlink()
    torch.save({"a": Touching()}, copy / PICKLE)
    assert f"{PICKLE} cannot be read" in refusal(stored(copy))
    assert not (copy / "touched").exists()


def test_a_stored_copy_that_is_damaged_or_gone(base, refusal, tmp_path):
    adapter = stored(write_adapter(base, tmp_path, seed=1))
    assert "cannot be read: No such file" in refusal(structs.replace(adapter, path=str(tmp_path / "gone")))
    (tmp_path / "store").write_bytes((tmp_path / "store").read_bytes()[:-4] + bytes(4))
    assert "stored copy is damaged" in refusal(adapter)


def test_a_lack_of_memory_for_it(base, refusal, tmp_path, monkeypatch):
    place = Placer.place
    monkeypatch.setattr(Placer, "place", lambda *given: place(*given) if len(given[1].modules) > 2 else bytes(2**60))
    assert "could not be loaded: MemoryError" in refusal(
        stored(write_adapter(base, tmp_path, target_modules=["q_proj"]))
    )
