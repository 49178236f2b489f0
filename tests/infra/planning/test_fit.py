"""Whether a model fits. deploy repeats some facts of the image's and of AWS's, and each is held to its source here."""

import json
import re
import tempfile
from pathlib import Path

import botocore.session
import pytest
import torch
from moto.ec2.models.instance_types import INSTANCE_TYPES
from safetensors import safe_open
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from mainstay.container.config.settings import Settings
from mainstay.engine.device.gpus import MIN_DRIVER
from mainstay.engine.protocol.errors import StartError
from mainstay.infra.aws import models
from mainstay.infra.errors import CommandError
from mainstay.infra.planning import fit, instances, sizing, variables
from mainstay.infra.planning.instances import GIB, MIB, machine
from tests import ROOT
from tests.engine.checkpoints import save_tiny
from tests.engine.vision import tiny
from tests.infra.cloud import LLAMA_8B, LLAMA_70B, SMALL, checkpoint


def verdict_on(config, instance, environment):
    try:
        with tempfile.TemporaryDirectory() as folder:
            settings, _ = variables.server_settings(environment)
            _, weights, _ = models.in_folder(checkpoint(Path(folder), config), settings, checked=True)
        return fit.check(weights.config, weights.quantization, machine(f"ml.{instance}"), settings)
    except (CommandError, StartError) as refusal:
        return str(refusal)


@pytest.mark.parametrize("change", [{}, {"tie_word_embeddings": True, "head_dim": 24}])
def test_weights_are_counted_as_a_real_checkpoint_has_them(tmp_path, change):
    with safe_open(save_tiny(checkpoint(tmp_path), **change) / "model.safetensors", "pt") as file:
        real = sum(file.get_tensor(name).numel() for name in file.keys() if "norm" not in name)  # noqa: SIM118
    model_config = models.in_folder(tmp_path, Settings(), checked=True)[1].config
    assert fit.estimate(model_config, None, machine("ml.g5.xlarge"), Settings(), 1).weight_bytes == 2 * real


def test_a_sharded_checkpoint_uploads_its_shards_and_no_other_weights(tmp_path):
    (checkpoint(tmp_path) / "model.safetensors").unlink()
    wanted = sorted(save_tiny(tmp_path, max_shard_size="100KB").iterdir())
    (tmp_path / "consolidated.safetensors").touch()
    assert sorted(models.in_folder(tmp_path, Settings(), checked=True)[0].values()) == wanted


def test_the_images_are_labelled_with_the_cuda_that_deploy_expects():
    dockerfile = (ROOT / "Dockerfile").read_text()
    cpu, *gpus = re.findall(rf'LABEL {sizing.CUDA_LABEL}="(.*)"', dockerfile)
    assert (cpu, gpus[-1]) == (sizing.NO_CUDA, sizing.DEFAULT_CUDA)  # the last target is the default
    assert [cuda.partition(".")[0] for cuda in gpus] == list(sizing.AMIS) == list(MIN_DRIVER)


def test_instance_types_agree_with_ec2s_catalogue():
    model = botocore.session.get_session().get_service_model("sagemaker")
    types = model.shape_for("ProductionVariantInstanceType").enum
    assert set(instances.GPU_MACHINES) <= set(types)
    assert set(sizing.AMIS.values()) <= set(model.shape_for("ProductionVariantInferenceAmiVersion").enum)
    for name in types:
        if name.startswith(("ml.inf", "ml.trn", "ml.dl1", "ml.p2", "ml.p3", "ml.p6e")):
            with pytest.raises(CommandError, match="does not run on"):
                machine(name)
            continue
        ours, theirs = machine(name), INSTANCE_TYPES[name.removeprefix("ml.")]
        (gpu,) = theirs.get("GpuInfo", {}).get("Gpus", [{"Count": 0, "MemoryInfo": {"SizeInMiB": 0}}])
        assert ours.memory_bytes == theirs["MemoryInfo"]["SizeInMiB"] * MIB, name
        assert (ours.gpus, instances.has_local_disk(name)) == (gpu["Count"], theirs["InstanceStorageSupported"]), name
        assert (ours.architecture == "arm64") == ("arm64" in theirs["ProcessorInfo"]["SupportedArchitectures"]), name
        # The catalogue gives a T4's memory before what ECC takes.
        assert ours.gpu_bytes == (gpu["MemoryInfo"]["SizeInMiB"] - 1024 * ("g4dn" in name)) * MIB, name


@pytest.mark.parametrize(
    ("config", "instance", "environment", "verdict"),
    [
        (LLAMA_8B, "g5.xlarge", {}, "The model fits ml.g5.xlarge: its weights take 15.0 of the 19.6 GiB usable"),
        (LLAMA_8B, "g5.xlarge", {"MAX_TOTAL_TOKENS": " 32768 ", "SM_NUM_GPUS": ""}, "about 38,144 tokens"),
        (
            LLAMA_8B,
            "g5.xlarge",
            {"MAX_TOTAL_TOKENS": "65536"},
            "MAX_TOTAL_TOKENS asks for 65,536. It would fit ml.g7.2x",
        ),
        (LLAMA_8B, "g5.xlarge", {"MAX_INPUT_LENGTH": "65535"}, "MAX_INPUT_TOKENS asks for 65,536"),
        (LLAMA_8B, "g5.xlarge", {"DTYPE": "FP32"}, "does not fit"),
        (LLAMA_8B, "g5.xlarge", {"CUDA_MEMORY_FRACTION": "0.5"}, "does not fit"),
        (LLAMA_8B, "g5.xlarge", {"LORA_ADAPTERS": "a/b", "MAINSTAY_LORA_MEMORY_MIB": "5000"}, "does not fit"),
        (LLAMA_8B, "g4dn.xlarge", {}, "does not fit"),
        (LLAMA_8B, "m5.2xlarge", {}, "The model fits"),
        (LLAMA_8B, "m5.xlarge", {}, "does not fit"),
        (
            LLAMA_70B,
            "g5.48xlarge",
            {},
            "The model fits ml.g5.48xlarge: its weights take 16.4 of the 19.6 GiB usable on each",
        ),
        (LLAMA_70B, "g5.48xlarge", {"NUM_SHARD": "4"}, "does not fit"),
        (LLAMA_70B, "g5.48xlarge", {"SHARDED": "false"}, "does not fit"),
        (LLAMA_70B | {"num_hidden_layers": 8000}, "p5.48xlarge", {}, "No instance type would hold it"),
        (SMALL, "g5.12xlarge", {}, "It uses only 3 of the 4 GPUs."),
        (SMALL, "g5.xlarge", {"SM_NUM_GPUS": "4"}, "is 4, but only 1 of the GPUs"),
        (SMALL, "g5.xlarge", {"MAX_TOTAL_TOKENS": "9000"}, "the model's context is 8192"),
        (SMALL, "g5.xlarge", {"MAX_TOTAL_TOKENS": "4k"}, "MAX_TOTAL_TOKENS must be a whole number"),
        (
            SMALL,
            "g5.xlarge",
            {"MAX_TOTAL_TOKENS": "100", "MAX_INPUT_TOKENS": "100"},
            "must be below --max-total-tokens",
        ),
        (SMALL, "g5.xlarge", {"MAX_TOTAL_TOKENS": "100", "MAX_BATCH_TOTAL_TOKENS": "50"}, "Given: 100 and 50"),
        (SMALL | {"num_attention_heads": 0}, "g5.xlarge", {}, "cannot be read"),
        (SMALL | {"hidden_size": "big"}, "g5.xlarge", {}, "cannot be read"),
    ],
)
def test_what_fits(config, instance, environment, verdict):
    assert verdict in verdict_on(config, instance, environment)


def test_kv_heads_are_repeated_over_more_shards(tmp_path):
    _, weights, _ = models.in_folder(
        checkpoint(tmp_path, LLAMA_8B | {"num_key_value_heads": 2}), Settings(), checked=True
    )
    found = fit.estimate(weights.config, None, machine("ml.g5.48xlarge"), Settings(), 8)
    assert found.pool_tokens == (found.usable_bytes - found.weight_bytes) // (2 * 32 * 128 * 2) // 32 * 32


def test_listed_adapters_take_their_share_of_the_cache(tmp_path):
    _, weights, _ = models.in_folder(checkpoint(tmp_path, LLAMA_8B), Settings(), checked=True)
    listed, _ = variables.server_settings({"LORA_ADAPTERS": "a/b"})
    plain, less = (
        fit.estimate(weights.config, None, machine("ml.g5.xlarge"), each, 1) for each in (Settings(), listed)
    )
    assert less.pool_tokens == pytest.approx(0.95 * plain.pool_tokens, abs=64)


def test_time_outs_grow_with_the_model_up_to_sagemakers_limit():
    assert [fit.startup_seconds(gib * GIB, container_fetches=True) for gib in (1, 15, 131)] == [660, 1260, 3600]
    assert [fit.startup_seconds(gib * GIB, container_fetches=False) for gib in (15, 131)] == [780, 1980]
    assert [fit.download_seconds(gib * GIB) for gib in (15, 131, 750)] == [960, 3300, 3600]


def full_size(folder, model_type, mxfp4=False):
    """The type's default model, which is its publisher's, in a sparse file of the true size."""
    config = AutoConfig.for_model(model_type)
    with torch.device("meta"):
        shapes = {name: each.shape for name, each in AutoModelForCausalLM.from_config(config).state_dict().items()}
    tensors = {name: ("BF16", list(shape)) for name, shape in shapes.items()}
    for name in [name for name in tensors if mxfp4 and re.search(r"experts\.\w+_proj$", name)]:
        experts, inputs, outputs = tensors.pop(name)[1]
        tensors[f"{name}_blocks"] = ("U8", [experts, outputs, inputs // 32, 16])
        tensors[f"{name}_scales"] = ("U8", [experts, outputs, inputs // 32])
    quantized = {"quantization_config": {"quant_method": "mxfp4"}} if mxfp4 else {}
    write_sparse(checkpoint(folder, config.to_dict() | quantized), tensors)
    weights = models.in_folder(folder, Settings(), checked=True)[1]
    return weights.config, weights.quantization


def write_sparse(folder, tensors):
    header, size = {}, 0
    for name, (dtype, shape) in tensors.items():
        start, size = size, size + torch.Size(shape).numel() * (1 if dtype == "U8" else 2)
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [start, size]}
    encoded = json.dumps(header).encode()
    with (folder / "model.safetensors").open("wb") as file:
        file.write(len(encoded).to_bytes(8, "little") + encoded)
        file.truncate(8 + len(encoded) + size)


def test_a_vision_tower_and_its_largest_image_are_counted(tmp_path):
    """The sizes are those of Qwen3-VL-8B."""
    kind = tiny.KINDS["qwen3_vl"]
    text = {"num_hidden_layers": 36, "intermediate_size": 12288, "num_key_value_heads": 8}
    config = AutoConfig.for_model("qwen3_vl", text_config=text, vision_config={"out_hidden_size": 4096}, **kind.whole)
    with torch.device("meta"):
        tensors = AutoModelForImageTextToText.from_config(config).state_dict()
    folder = checkpoint(tmp_path, config.to_dict())
    write_sparse(folder, {name: ("BF16", list(each.shape)) for name, each in tensors.items()})
    tiny.new_tokenizer(kind).save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text(json.dumps({"size": {"longest_edge": 4096 * 4096}}))
    card = machine("ml.g5.xlarge")

    def described(**environment):
        settings, _ = variables.server_settings(environment)
        return models.in_folder(folder, settings, checked=True)[1].config, None, card, settings

    whole = described()
    weight_bytes = 2 * sum(each.numel() for each in tensors.values())
    assert fit.estimate(*whole, 1).weight_bytes == pytest.approx(weight_bytes, rel=1e-3)
    with pytest.raises(CommandError, match=r"does not fit .* 4\.\d GiB are set aside to encode an image"):
        fit.check(*whole)
    assert "fits" in fit.check(*described(MAX_INPUT_TOKENS="4096"))
    assert "fits" in fit.check(*described(MAINSTAY_MM_PROCESSOR_KWARGS='{"max_pixels": 1048576}'))
    assert "fits" in fit.check(*described(MAINSTAY_LANGUAGE_MODEL_ONLY="true"))


def test_gpt_oss_120b_fits_one_h100_at_its_published_size(tmp_path):
    config, quantization = full_size(tmp_path, "gpt_oss", mxfp4=True)
    found = fit.estimate(config, quantization, machine("ml.p5.4xlarge"), Settings(), 1)
    assert found.weight_bytes / 1e9 == pytest.approx(65.3, abs=0.2)
    assert found.longest_context == 131072
    with pytest.raises(CommandError, match=r"does not fit ml\.g6e\.xlarge"):
        fit.check(config, quantization, machine("ml.g6e.xlarge"), Settings())


def test_a_hybrid_s_cache_counts_only_its_attention_layers(tmp_path):
    config, _ = full_size(tmp_path, "qwen3_next")
    found = fit.estimate(config, None, machine("ml.p5.48xlarge"), Settings(), 8)
    assert found.weight_bytes / 1e9 == pytest.approx(159.3 / 8, rel=0.02)
    token_bytes = 12 * 2 * 256 * 2  # 12 layers of 48, each with one KV head on a rank
    assert 0.9 < found.pool_tokens * token_bytes / (found.usable_bytes - found.weight_bytes) < 1


def test_a_model_that_is_not_served_is_refused_before_anything_is_created():
    assert "it picks its keys with a sparse indexer" in verdict_on({"model_type": "deepseek_v32"}, "p5.48xlarge", {})
