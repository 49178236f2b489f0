"""An adapter that is merged as the weights are read answers as peft's does."""

import shutil

import pytest
import torch
from msgspec import structs
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForImageTextToText

from mainstay.engine.device.hardware import Hardware
from mainstay.engine.distributed import tensor_parallel
from mainstay.engine.layers.linear import Linear
from mainstay.engine.loader.merging import MergingReader
from mainstay.engine.protocol.errors import StartError
from mainstay.engine.quantization.weight import Quantized
from tests.engine.checkpoints import Oracle, read, source
from tests.engine.lora.peft_adapters import PeftOracle, write_adapter
from tests.engine.models.test_families import TINY
from tests.engine.quantization.compare import held_bytes
from tests.engine.quantization.writers import save_pair
from tests.engine.starting import save_model, save_tokenizer, start
from tests.engine.vision import tiny

CPU_16_BITS = Hardware(torch.device("cpu"), torch.bfloat16)
TABLES = ["embed_tokens", "lm_head"]
ADAPTERS = {
    "plain": {},
    "pickled": {"as_pickle": True},
    "patterns": {"use_rslora": True, "rank_pattern": {"k_proj": 2}, "alpha_pattern": {r"1\.mlp\..*": 11}},
    "dora": {"use_dora": True, "target_modules": ["v_proj", "o_proj", "down_proj", *TABLES]},
    "embedding": {"target_modules": ["embed_tokens"]},
    "head": {"target_modules": ["lm_head"]},
    "tied by peft": {"target_modules": ["q_proj", "embed_tokens"], "ensure_weight_tying": True},
    "saved embedding": {"modules_to_save": ["embed_tokens", "norm"]},
    "more tokens": {"modules_to_save": TABLES, "tokens": 307},
    "fewer tokens": {"tokens": 291},
    "more tokens with lora": {"target_modules": ["up_proj", *TABLES], "tokens": 307},
}


@pytest.fixture(scope="module")
def bases(tmp_path_factory):
    return {tied: save_model(tmp_path_factory.mktemp("base"), tie_word_embeddings=tied) for tied in (False, True)}


def adapted(base, folder, tokens=None, **config):
    """Return an adapter, and peft's model of it."""

    def prepare(net):
        if tokens:
            net.resize_token_embeddings(tokens, mean_resizing=False)

    write_adapter(base, folder, prepare=prepare, **config)
    return folder, PeftOracle(base, folder, prepare)


@pytest.mark.parametrize("tied", [False, True], ids=["untied", "tied"])
@pytest.mark.parametrize("kind", ADAPTERS)
def test_each_kind_of_adapter_alone_and_over_two_ranks(bases, tmp_path, kind, tied):
    adapter, oracle = adapted(bases[tied], tmp_path, **ADAPTERS[kind])
    for shards in (1, 2):
        start(adapter, NUM_SHARD=shards).assert_answers_as(oracle)


@pytest.mark.parametrize("family", ["phi3", "gemma3", "qwen2"])
def test_fused_nested_and_biased_checkpoints(tmp_path, family):
    changes = {} if family == "phi3" else TINY[family]
    base = save_model(tmp_path / "base", family=family, **changes)
    saved = ["lm_head", "k_proj"] if family == "qwen2" else ["lm_head"]
    targets = ["qkv_proj", "gate_up_proj"] if family == "phi3" else ["q_proj", "down_proj"]
    adapter, oracle = adapted(base, tmp_path / "adapter", use_dora=True, target_modules=targets, modules_to_save=saved)
    start(adapter, NUM_SHARD=2).assert_answers_as(oracle)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "shards", "config"),
    [
        ("granite", 2, {"use_dora": True, "modules_to_save": TABLES, "tokens": 307}),
        ("granite", 1, {"target_modules": ["embed_tokens", "o_proj"]}),
        ("gpt2", 1, {"use_dora": True, "target_modules": ["c_attn", "c_proj"], "modules_to_save": ["wte"]}),
        ("mixtral", 1, {"target_modules": ["q_proj", "v_proj"]}),
    ],
)
def test_on_the_transformers_back_end(tmp_path, family, shards, config):
    base = save_model(tmp_path / "base", family=family, tie_word_embeddings=True)
    adapter, oracle = adapted(base, tmp_path / "adapter", **config)
    started = start(adapter, NUM_SHARD=shards)
    assert started.info.model_impl == "transformers"
    started.assert_answers_as(oracle)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*tie_word_embeddings")
@pytest.mark.parametrize("family", ["gemma3", "qwen3_vl"])
def test_a_vision_tower_and_an_untied_head_are_merged_as_peft_merges_them(tmp_path, family):
    base = tiny.save(tmp_path / "base", family)
    config = LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False, modules_to_save=["lm_head"])
    adapted_net = get_peft_model(AutoModelForImageTextToText.from_pretrained(base), config)
    adapted_net.save_pretrained(tmp_path / "adapter")
    net = adapted_net.merge_and_unload()
    net.config.tie_word_embeddings = False
    net.save_pretrained(shutil.copytree(base, tmp_path / "merged"))
    got, wanted = (start(tmp_path / name).load().named_tensors() for name in ("adapter", "merged"))
    assert any("tower" in name for name in wanted)
    torch.testing.assert_close(got, wanted)


@pytest.mark.slow
def test_a_checkpoint_that_was_saved_without_its_model_s_prefix(tmp_path):
    base = save_model(tmp_path / "base", family="gpt2")
    adapter, oracle = adapted(base, tmp_path / "adapter", target_modules=["c_attn"])
    tensors = load_file(base / "model.safetensors")
    save_file({name.removeprefix("transformer."): each for name, each in tensors.items()}, base / "model.safetensors")
    start(adapter).assert_answers_as(oracle)


def test_the_merged_model_is_held_and_run_as_its_base_is(tmp_path):
    folder = save_model(tmp_path / "base", tie_word_embeddings=True)
    Oracle(folder).net.bfloat16().save_pretrained(folder)
    adapter = write_adapter(folder, tmp_path / "adapter", target_modules=["k_proj", "down_proj"])
    base, merged = (start(each).load(hardware=CPU_16_BITS) for each in (folder, adapter))

    def forms(model):
        return {name: (each.dtype, each.shape) for name, each in model.named_tensors().items()}

    assert (merged.config, forms(merged), merged.can_replay()) == (base.config, forms(base), base.can_replay())


@pytest.mark.parametrize("method", ["eetq", "bitsandbytes-nf4"])
def test_quantize_rounds_the_merged_weights(bases, tmp_path, method):
    adapter, oracle = adapted(bases[False], tmp_path / "adapter")
    for module in oracle.net.modules():
        if hasattr(module, "lora_A"):
            module.merge()
    merged = shutil.copytree(bases[False], tmp_path / "merged")
    weights = {name.replace(".base_layer", ""): each for name, each in oracle.net.state_dict().items()}
    save_file({name: each for name, each in weights.items() if "lora_" not in name}, merged / "model.safetensors")
    got, wanted = (start(model, QUANTIZE=method, NUM_SHARD=2).logprobs() for model in (adapter, merged))
    torch.testing.assert_close(got, wanted, atol=1e-3, rtol=0)
    assert not torch.allclose(got, start(adapter).logprobs(), atol=1e-2)


@pytest.mark.parametrize("writer", ["nf4-double", "awq", "gptq"])
def test_a_quantized_base_loses_none_of_a_small_adapter_and_is_sized_for_that(tmp_path, writer, logs):
    quantized, plain = save_pair(tmp_path, writer)
    save_tokenizer(quantized)
    adapter, oracle = adapted(plain, tmp_path / "adapter", spread=0.02, target_modules=["v_proj", "down_proj"])
    for shards in (2, 1):
        started = start(adapter, MAINSTAY_BASE_MODEL=quantized, NUM_SHARD=shards)
        started.assert_answers_as(oracle)
    assert not torch.allclose(started.logprobs(), start(quantized).logprobs(), atol=1e-2)
    assert any("held unquantized" in line["event"] for line in logs)

    config = started.config
    with pytest.raises(StartError, match=r"held unquantized, unless you serve the base, .* in LORA_ADAPTERS"):
        started._replace(config=structs.replace(config, memory_bytes=1)).load()
    reader = source(quantized)
    model = read(config.model_config, MergingReader(reader, config.merged_adapter, config.quantization))
    held = [
        part for layer in model.layers for each in layer.modules() if isinstance(each, Linear) for part in each.weights
    ]
    assert any(isinstance(part, Quantized) for part in held)
    reckoned = tensor_parallel.weight_bytes(config.model_config, 4, 0, config.quantization)
    assert reckoned == pytest.approx(sum(map(held_bytes, held)), rel=0.03)


@pytest.mark.parametrize(
    ("other_base", "message"),
    [
        ({"num_hidden_layers": 1}, r"changes model\.layers\.1\..*, which its base lacks"),
        ({"intermediate_size": 128}, r"down_proj\.weight of \[64, 96\], and the base's is \[64, 128\]"),
    ],
)
def test_an_adapter_for_another_base_is_refused(bases, tmp_path, other_base, message):
    adapter = write_adapter(bases[False], tmp_path / "adapter")
    with pytest.raises(StartError, match=message):
        start(adapter, MAINSTAY_BASE_MODEL=save_model(tmp_path / "other", **other_base))


def edit_adapter(adapter, edit):
    file = adapter / "adapter_model.safetensors"
    save_file(edit(load_file(file)), file)


def test_new_tokens_whose_rows_were_not_saved_are_refused(bases, tmp_path):
    adapter, _ = adapted(bases[False], tmp_path, **ADAPTERS["more tokens with lora"])
    edit_adapter(adapter, lambda tensors: {name: each for name, each in tensors.items() if "base_layer" not in name})
    with pytest.raises(StartError, match=r"307 tokens and its base has 300, .* save_embedding_layers"):
        start(adapter)


def test_an_adapter_that_has_diverged_is_refused(bases, tmp_path):
    edit_adapter(
        write_adapter(bases[False], tmp_path), lambda tensors: {name: each / 0 for name, each in tensors.items()}
    )
    with pytest.raises(StartError, match="not finite"):
        start(tmp_path).load()
