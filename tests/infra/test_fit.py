"""deploy repeats some facts of the server's and of AWS's. Each is held to its source here."""

import json
import re
from pathlib import Path

import botocore.session
import pytest
from moto.ec2.models.instance_types import INSTANCE_TYPES
from safetensors import safe_open

from container import arguments, checkpoint, hub, quantization, settings
from engine import split
from engine.gpus import LEAST_DRIVER
from engine.settings import StartError
from infra.account import models
from infra.planning import fit, instances, quantized, sizing, variables
from infra.planning.instances import GIB, MIB, machine
from infra.problem import Problem
from tests.infra.cloud import LLAMA_8B, LLAMA_70B, SMALL
from tests.models import save_tiny


def shape(config):
    return fit.read_shape(json.dumps(config).encode(), "the model")


def test_the_variables_and_files_are_the_servers():
    assert set(variables.UNSUPPORTED) == set(settings.UNSUPPORTED)
    assert set(variables.WITHOUT_EFFECT) == set(settings.WITHOUT_EFFECT)
    for setting, names in {
        "model_id": variables.MODEL,
        "revision": variables.REVISION,
        "quantize": variables.QUANTIZE,
        "num_shard": variables.SHARDS,
        "max_input_tokens": variables.INPUT_TOKENS,
        "invocation_seconds": [variables.INVOCATION_SECONDS],
        "cloudwatch_endpoint": [variables.METRICS_ENDPOINT],
        "cloudwatch_release": [variables.METRICS_RELEASE],
    }.items():
        assert arguments.variables(setting) == list(names)
    assert variables.HUB_TOKEN == arguments.HUB_TOKEN_VARIABLES


@pytest.mark.parametrize(
    "change",
    [
        {},
        *({"model_type": t} for t in ("mistral", "qwen2", "qwen3", "gemma2")),
    ],
)
def test_the_same_models_are_refused_as_by_the_server(tmp_path, change):
    def accepts(read):
        try:
            read()
        except (Problem, StartError):
            return False
        return True

    (tmp_path / "config.json").write_text(json.dumps(LLAMA_8B | change))
    assert accepts(lambda: shape(LLAMA_8B | change)) == accepts(lambda: checkpoint.read_config(tmp_path))


@pytest.mark.parametrize("change", [{}, {"tie_word_embeddings": True, "head_dim": 24}])
def test_parameters_are_counted_as_a_real_checkpoint_has_them(tmp_path, change):
    with safe_open(save_tiny(tmp_path, **change) / "model.safetensors", "pt") as file:
        real = sum(file.get_tensor(name).numel() for name in file.keys())  # noqa: SIM118
    assert fit.read_shape((tmp_path / "config.json").read_bytes(), "tiny").parameters == real


def test_a_sharded_checkpoint_uploads_its_shards_and_no_other_weights(tmp_path):
    save_tiny(tmp_path, max_shard_size="100KB")
    (tmp_path / "tokenizer.json").write_text("{}")
    wanted = sorted(tmp_path.iterdir())
    (tmp_path / "consolidated.safetensors").touch()
    assert sorted(models.folder_files(tmp_path)) == wanted
    next(tmp_path.glob("model-00002-*")).unlink()
    with pytest.raises(Problem, match="has no model-00002"):
        models.folder_files(tmp_path)


@pytest.mark.parametrize(
    "names",
    [
        ["model.safetensors", "consolidated.safetensors"],
        ["model-1.safetensors", "model-2.safetensors", "._model-1.safetensors", "training_args.safetensors"],
        ["outer/inner/model.safetensors", "outer/inner/checkpoint-5/config.json"],
    ],
)
def test_the_weights_are_found_where_the_server_finds_them(tmp_path, names):
    for path in (tmp_path / name for name in names):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
    for name in ("config.json", "tokenizer.json"):
        (tmp_path / names[0]).with_name(name).touch()
    chosen = settings.Settings(model_id=str(tmp_path))
    theirs = hub.weight_files(hub.locate(chosen), chosen)
    assert [str(path) for path in models.folder_files(tmp_path) if path.suffix == ".safetensors"] == theirs


@pytest.mark.parametrize("config", [SMALL, LLAMA_8B, LLAMA_8B | {"num_attention_heads": 48, "num_key_value_heads": 12}])
def test_a_model_is_split_as_the_engine_splits_it(tmp_path, config):
    config = config | {"hidden_size": 64 * config["num_attention_heads"]}
    (tmp_path / "config.json").write_text(json.dumps(config))
    theirs, ours = checkpoint.describe(checkpoint.read_config(tmp_path)), shape(config)
    for gpus in range(1, 17):
        assert ours.splits(gpus) == split.can_split(theirs, gpus)
        assert ours.most_shards(gpus) == split.count_ranks(theirs, None, gpus)


def test_the_images_are_labelled_with_the_cuda_that_deploy_expects():
    dockerfile = (Path(__file__).parents[2] / "Dockerfile").read_text()
    cpu, *gpus = re.findall(rf'LABEL {sizing.CUDA_LABEL}="(.*)"', dockerfile)
    assert (cpu, gpus[-1]) == (sizing.NO_CUDA, sizing.DEFAULT_CUDA)  # the last target is the default
    assert [cuda.partition(".")[0] for cuda in gpus] == list(sizing.AMIS) == list(LEAST_DRIVER)


def test_instance_types_agree_with_ec2s_catalogue():
    model = botocore.session.get_session().get_service_model("sagemaker")
    types = model.shape_for("ProductionVariantInstanceType").enum
    assert set(instances.GPU_MACHINES) <= set(types)
    assert set(sizing.AMIS.values()) <= set(model.shape_for("ProductionVariantInferenceAmiVersion").enum)
    for name in types:
        if name.startswith(("ml.inf", "ml.trn", "ml.dl1", "ml.p2", "ml.p3", "ml.p6e")):
            with pytest.raises(Problem, match="does not run on"):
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
        (LLAMA_8B, "g5.xlarge", {"MAX_TOTAL_TOKENS": " 32768 ", "SM_NUM_GPUS": ""}, "about 38,165 tokens"),
        (
            LLAMA_8B,
            "g5.xlarge",
            {"MAX_TOTAL_TOKENS": "65536"},
            "MAX_TOTAL_TOKENS asks for 65,536. It would fit ml.g7.2x",
        ),
        (LLAMA_8B, "g5.xlarge", {"MAX_INPUT_LENGTH": "65535"}, "MAX_INPUT_LENGTH asks for 65,536"),
        (LLAMA_8B, "g5.xlarge", {"DTYPE": "FP32"}, "does not fit"),
        (LLAMA_8B, "g5.xlarge", {"CUDA_MEMORY_FRACTION": "0.5"}, "does not fit"),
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
        (SMALL, "g5.xlarge", {"SM_NUM_GPUS": "4"}, "SM_NUM_GPUS is 4, but ml.g5.xlarge has 1"),
        (SMALL, "g5.xlarge", {"MAX_TOTAL_TOKENS": "9000"}, "the model's context is 8192"),
        (SMALL, "g5.xlarge", {"MAX_TOTAL_TOKENS": "4k"}, "MAX_TOTAL_TOKENS must be a whole number"),
        (SMALL, "g5.xlarge", {"MAX_TOTAL_TOKENS": "100", "MAX_INPUT_TOKENS": "100"}, "must be below the total"),
        (SMALL, "g5.xlarge", {"MAX_TOTAL_TOKENS": "100", "MAX_BATCH_TOTAL_TOKENS": "50"}, "less than the 100"),
        (SMALL | {"num_attention_heads": 0}, "g5.xlarge", {}, "not positive"),
        (SMALL | {"hidden_size": "big"}, "g5.xlarge", {}, "cannot be read"),
    ],
)
def test_what_fits(config, instance, environment, verdict):
    try:
        said = fit.check(shape(config), machine(f"ml.{instance}"), environment)
    except Problem as problem:
        said = str(problem)
    assert verdict in said


def test_kv_heads_are_repeated_over_more_shards():
    two_heads, eight_gpus = shape(LLAMA_8B | {"num_key_value_heads": 2}), machine("ml.g5.48xlarge")
    found = fit.estimate(two_heads, eight_gpus, {}, 8)
    assert found.pool_tokens == (found.usable_bytes - found.weight_bytes) // (2 * 32 * 128 * 2)


def test_time_outs_grow_with_the_model_up_to_sagemakers_limit():
    assert [fit.startup_seconds(gib * GIB, container_fetches=True) for gib in (1, 15, 131)] == [660, 1260, 3600]
    assert [fit.startup_seconds(gib * GIB, container_fetches=False) for gib in (15, 131)] == [780, 1980]
    assert [fit.download_seconds(gib * GIB) for gib in (15, 131, 750)] == [960, 3300, 3600]


def assert_sized_as_by_the_server(folder, quantize=None):
    form = quantization.choose(quantize, quantization.read(folder))
    ours = models.in_folder(sorted(folder.iterdir()), checked=True).shape
    environment, theirs = {"QUANTIZE": quantize or ""}, checkpoint.describe(checkpoint.read_config(folder))
    assert quantized.served(ours.saved_form, environment) == (form.method, form.bits, form.group)
    for shards in (1, 2):
        own, plain = split.local(theirs, shards), ours.parameters * 2 // shards
        saved = split.weight_bytes(own, 2) - split.weight_bytes(own, 2, quantization=form)
        assert fit.estimate(ours, machine("ml.g5.12xlarge"), environment, shards).weight_bytes == plain - saved
