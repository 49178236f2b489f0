"""`deploy` refuses what `serve` would, before it makes anything and in the server's words, wherever the model is."""

import json
import os
import shutil
import subprocess
import sys
import tarfile

import pytest
from tokenizers import Tokenizer
from tokenizers.models import BPE

from mainstay.engine.kv_cache import capacity
from mainstay.engine.protocol.errors import StartError
from mainstay.infra.aws import stand_ins
from tests.engine import starting
from tests.engine.checkpoint.test_sources import lay, under
from tests.engine.checkpoints import save_tiny
from tests.engine.gguf_files import save_gguf
from tests.infra.cloud import CPU_IMAGE

pytestmark = pytest.mark.slow

AWQ = {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "gemm"}
INDEX = json.dumps({"weight_map": {"a": "model-1.safetensors"}})
ADAPTER = {"adapter_config.json": "{}", "adapter_model.safetensors": "w"}
TOOL_TEMPLATE = "additional_chat_templates/tool_use.jinja"
GGUF_TOKENIZER = {"tokenizer.ggml.model": "llama", "tokenizer.ggml.tokens": ["a", "b", "c"]}
GGUF_TOKENIZER["tokenizer.ggml.scores"] = [0.0, -1.0, -2.0]

# What the refusal says, and what brings it about. A file of None is removed.
REFUSED = {
    "MAX_CONCURRENT_REQUESTS must be a whole number": {"env": {"MAX_CONCURRENT_REQUESTS": "lots"}},
    "DTYPE must be one of": {"env": {"DTYPE": "int8"}},
    "MAINSTAY_STANDBY must be true or false": {"env": {"MAINSTAY_STANDBY": "maybe"}},
    "CUDA_GRAPHS must be batch sizes": {"env": {"CUDA_GRAPHS": "true"}},
    "CORS_ALLOW_ORIGIN must be origins": {"env": {"CORS_ALLOW_ORIGIN": "example.com"}},
    "QUANTIZE must be one of": {"env": {"QUANTIZE": "exl2"}},
    "ROPE_SCALING must be one of": {"env": {"ROPE_SCALING": "yarn"}},
    "template with an error in line 1": {"env": {"MAINSTAY_CHAT_TEMPLATE": "{% for %}"}},
    "has no adapter to merge": {"env": {"MAINSTAY_BASE_MODEL": "a/b"}},
    "their values differ": {"env": {"MAX_INPUT_TOKENS": "10", "MAX_INPUT_LENGTH": "11"}},
    "--sharded is false": {"env": {"SHARDED": "false", "NUM_SHARD": "2"}},
    "rules out": {"env": {"DISABLE_CUSTOM_KERNELS": "1", "MAINSTAY_ATTENTION_BACKEND": "triton"}},
    "can be split only": {"env": {"NUM_SHARD": "3"}},
    "the model's context is 2048": {"env": {"MAX_TOTAL_TOKENS": "4096"}},
    "must be below the total of 64": {"env": {"MAX_INPUT_TOKENS": "100", "MAX_BATCH_TOTAL_TOKENS": "64"}},
    "the checkpoint is not quantized": {"env": {"QUANTIZE": "awq"}},
    "already quantized as awq": {"env": {"QUANTIZE": "eetq"}, "config": {"quantization_config": AWQ}},
    "'t5' is not supported": {"config": {"model_type": "t5"}},
    "'relu' is not supported": {"config": {"hidden_act": "relu"}},
    "factor of at least 1": {"config": {"rope_scaling": {"rope_type": "dynamic", "factor": 0.5}}},
    "both directions": {"config": {"model_type": "gemma2", "use_bidirectional_attention": True}},
    "num_hidden_layers must be a positive": {"config": {"num_hidden_layers": 0}},
    "cannot be shared evenly": {"config": {"num_key_value_heads": 3}},
    "zero_point of False": {"config": {"quantization_config": AWQ | {"zero_point": False}}},
    "'llm-awq' is not supported": {"config": {"quantization_config": AWQ | {"backend": "llm-awq"}}},
    "pack_dtype 'int16'": {"config": {"quantization_config": {"quant_method": "gptq", "pack_dtype": "int16"}}},
    "'e5m2' is not supported": {"config": {"quantization_config": {"quant_method": "fp8", "fmt": "e5m2"}}},
    "config.json cannot be read": {"files": {"config.json": "{"}},
    "holds a LoRA adapter": {"files": ADAPTER},
    "has no tokenizer.json": {"files": {"tokenizer.json": None}},
    "has no model.safetensors": {"files": {"model.safetensors": None, "optimizer.bin": "w"}},
    "not a whole file of torch.save": {"files": {"model.safetensors": None, "pytorch_model.bin": "w"}},
    "is not a list of shards": {"files": {"model.safetensors.index.json": "[]"}},
    "has no model-1.safetensors": {"files": {"model.safetensors": None, "model.safetensors.index.json": INDEX}},
    "tokenizer cannot be read": {"files": {"tokenizer.json": "{}"}},
    "generation_config.json cannot be read": {"files": {"generation_config.json": "{"}},
    "is not a whole safetensors file": {"files": {"model.safetensors": "<html>Not found</html>"}},
    "Git LFS pointer": {"files": {"model.safetensors": "version https://git-lfs.github.com/spec/v1"}},
    "mixture of experts": {"gguf": {"llama.expert_count": 8}},
    "tokenizer 'bert' is not supported": {"gguf": {"tokenizer.ggml.model": "bert"}},
    "already quantized as gguf": {"gguf": {}, "env": {"QUANTIZE": "eetq"}},
}
ACCEPTED = [
    {},
    {"gguf": {}},
    {"env": {"QUANTIZE": "eetq", "MAX_TOTAL_TOKENS": " 2048 ", "NUM_SHARD": "2"}},
    {"env": {"MAX_TOTAL_TOKENS": "__MAEVE_EMPTY_STRING_PLACEHOLDER__", "HOSTNAME": "box"}},
    {"files": under("checkpoint-5/", ADAPTER)},
]


@pytest.fixture(scope="module")
def sound(tmp_path_factory):
    folder = save_tiny(tmp_path_factory.mktemp("sound"))
    return lay(folder, {"tokenizer.json": Tokenizer(BPE({"a": 0, "b": 1, "c": 2}, [])).to_str()})


def make(sound, folder, env=(), config=(), files=(), gguf=None):
    """Return the model's folder, and its variables."""
    if gguf is not None:
        folder.mkdir()
        save_gguf(sound, folder / "m.gguf", metadata=GGUF_TOKENIZER | gguf)
        return folder, dict(env)
    shutil.copytree(sound, folder)
    lay(folder, {"config.json": json.dumps(json.loads((sound / "config.json").read_text()) | dict(config))})
    for name, text in dict(files).items():
        if text is None:
            (folder / name).unlink()
        else:
            lay(folder, {name: text})
    return folder, dict(env)


def start(folder, env):
    """Go through the server's start on a CPU, as far as the engine's limits."""
    config = starting.start(folder, **env).config
    hardware = {"device": "cpu", "device_name": "cpu", "dtype": "float32", "attention": "native"}
    return capacity.size_kv_cache(config, free_bytes=1 << 32, token_bytes=512, page_tokens=32, **hardware)


def deploy(cloud, model, env=()):
    given = [f"--env={name}={value}" for name, value in dict(env).items()]
    return (*cloud.new(), "--image", CPU_IMAGE, "--instance-type", "ml.m5.xlarge", "--model", model, *given)


def test_what_the_server_refuses_deploy_refuses(cloud, sound, tmp_path, monkeypatch):
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")  # with no account to look at, each run is quick
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    for number, (words, case) in enumerate(REFUSED.items()):
        folder, env = make(sound, tmp_path / str(number), **case)
        with pytest.raises(StartError, match=words) as refusal:
            start(folder, env)
        assert str(refusal.value) in cloud.refused(*deploy(cloud, folder, env), "--dry-run")


def test_nothing_is_made_before_a_refusal(cloud, sound, tmp_path):
    for number, words in enumerate(["MAX_CONCURRENT_REQUESTS must be a whole number", "zero_point of False"]):
        assert words in cloud.refused(*deploy(cloud, *make(sound, tmp_path / str(number), **REFUSED[words])))
    assert cloud.inventory() == set()


def test_what_the_server_takes_deploy_takes(cloud, sound, tmp_path):
    for number, case in enumerate(ACCEPTED):
        folder, env = make(sound, tmp_path / str(number), **case)
        assert start(folder, env).max_total_tokens == 2048
        result = cloud.ok(*deploy(cloud, folder, env), "--dry-run", "--json")
        assert ("The model fits" in result.err, result.json["dry_run"]) == (True, True)


def put(cloud, folder, key):
    cloud.s3.create_bucket(Bucket="models")
    if key.endswith(".tar.gz"):
        packed = shutil.make_archive(folder.with_name("packed"), "gztar", folder)
        cloud.s3.upload_file(packed, "models", key)
    else:
        for file in folder.iterdir():
            cloud.s3.upload_file(str(file), "models", f"{key}/{file.name}")
    return f"s3://models/{key}"


@pytest.mark.parametrize("ending", ["", ".tar.gz"])
def test_a_model_in_s3_is_read_in_the_same_way(cloud, sound, tmp_path, ending):
    refusals = [
        "holds a LoRA adapter",
        "'relu' is not supported",
        "is not a whole safetensors file",
        "mixture of experts",
    ]
    for number, words in enumerate(refusals):
        uri = put(cloud, make(sound, tmp_path / str(number), **REFUSED[words])[0], f"{number}{ending}")
        said = cloud.refused(*deploy(cloud, uri))
        assert (words in said, "mainstay-" in said) == (True, False)  # it names no temporary folder
    for name, case in {"plain": {}, "gguf": {"gguf": {}}}.items():
        uri = put(cloud, make(sound, tmp_path / name, **case)[0], name + ending)
        assert "The model fits" in cloud.ok(*deploy(cloud, uri), "--dry-run").err


def test_an_adapter_is_not_left_behind_by_an_unchecked_upload(cloud):
    assert "holds a LoRA adapter" in cloud.refused(*deploy(cloud, lay(cloud.folder, ADAPTER)), "--skip-checks")


def test_the_additional_templates_are_uploaded(cloud, tmp_path):
    lay(cloud.folder, {TOOL_TEMPLATE: "tools"})
    cloud.ok(*cloud.new())
    prefix = cloud.model()["PrimaryContainer"]["ModelDataSource"]["S3DataSource"]["S3Uri"]
    assert prefix + TOOL_TEMPLATE in cloud.objects()
    cloud.ok("deploy", "small", "--image", CPU_IMAGE, "--model", cloud.folder, "--role", "serving", "--serverless")
    bucket, key = stand_ins.split_uri(cloud.model("small")["PrimaryContainer"]["ModelDataUrl"])
    cloud.s3.download_file(bucket, key, tmp_path / "model.tar.gz")
    with tarfile.open(tmp_path / "model.tar.gz") as packed:
        assert TOOL_TEMPLATE in packed.getnames()


@pytest.mark.parametrize("case", [{}, {"gguf": {}}])
def test_deploy_reads_a_model_without_the_serve_extra(sound, tmp_path, case):
    folder, _ = make(sound, tmp_path / "model", **case)
    absent = ["flask", "gunicorn", "llguidance", "prometheus_client", "psutil", "torch", "triton"]
    script = f"import sys; sys.modules.update(dict.fromkeys({absent}))\n"
    script += "from mainstay.container import cli; sys.exit(cli.main())"
    where = ["--image", CPU_IMAGE, "--role", "serving", "--instance-type", "ml.m5.xlarge"]
    command = [sys.executable, "-c", script, "deploy", "chat", "--model", folder, *where, "--dry-run", "--json"]
    no_account = {name: value for name, value in os.environ.items() if "ACCESS_KEY" not in name}
    done = subprocess.run(command, env=no_account, capture_output=True, text=True)
    assert (done.returncode, "The model fits" in done.stderr, "torch" in done.stderr.lower()) == (0, True, False), done
    assert json.loads(done.stdout)["steps"]


def test_no_command_imports_transformers_to_start():
    commands = ("commands.deploy", "commands.invoke", "commands.status", "local.command")
    modules = ", ".join(f"mainstay.infra.{each}" for each in commands)
    script = f"import sys, mainstay.container.cli, {modules}\n"
    script += "print(*{'numpy', 'torch', 'transformers'} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == []
