"""`--from-endpoint` from LMI and from AWS's vLLM image, and later deploys of what it made."""

import io
import tarfile

import pytest

from mainstay.container.config.arguments import parse
from tests.infra.cloud import GPU_IMAGE, SMALL

pytestmark = pytest.mark.slow

REGISTRY = "763104351884.dkr.ecr.us-east-1.amazonaws.com"
LMI_15 = "djl-inference:0.33.0-lmi15.0.0-cu128"
LMI_20 = "djl-inference:0.36.0-lmi20.0.0-cu128-v1.0"
VLLM = "vllm:0.11-gpu-py312"
COMMAND = ("deploy", "--image", GPU_IMAGE, "--yes", "--no-monitoring", "--from-endpoint")
TOO_LONG = SMALL.get("max_position_embeddings", 2048) + 1


def endpoint(cloud, name, image, variables, files=None, archive=None, **more):
    """An endpoint whose data is a model with `files` beside it, or else an `archive` of files."""
    container = {"Image": f"{REGISTRY}/{image}", "Environment": variables}
    cloud.s3.create_bucket(Bucket="models")
    if files is not None:
        for key, content in ({path.name: path.read_bytes() for path in cloud.folder.iterdir()} | files).items():
            cloud.s3.put_object(Bucket="models", Key=f"{name}/{key}", Body=content)
        data = {"S3Uri": f"s3://models/{name}/", "S3DataType": "S3Prefix", "CompressionType": "None"}
    if archive is not None:
        packed = io.BytesIO()
        with tarfile.open(fileobj=packed, mode="w:gz") as tar:
            for key, text in archive.items():
                member = tarfile.TarInfo(key)
                member.size = len(text)
                tar.addfile(member, io.BytesIO(text.encode()))
        cloud.s3.put_object(Bucket="models", Key=f"{name}.tar.gz", Body=packed.getvalue())
        data = {"S3Uri": f"s3://models/{name}.tar.gz", "S3DataType": "S3Object", "CompressionType": "Gzip"}
    if (files, archive) != (None, None):
        container["ModelDataSource"] = {"S3DataSource": data}
    cloud.tgi(name, scaled=False, container=container, **more)


def test_the_format_is_pinned_by_the_version_and_the_properties(cloud):
    properties = "option.model_id=s3://models/llama/\noption.tgi_compat=true\noption.tensor_parallel_degree=1\n"
    archive = {"./mymodel/serving.properties": properties}
    unread = {"SM_VLLM_DTYPE": "x", "MAX_INPUT_LENGTH": "8", "SM_NUM_GPUS": "4"}
    endpoint(cloud, "old", LMI_15, unread, archive=archive, variant={"InstanceType": "ml.g5.12xlarge"})
    told = cloud.ok(*COMMAND, "old").err
    for words in ("The model is s3://models/llama/.", "the rolling format of LMI 15", "on 1 of the 4 GPUs"):
        assert words in told
    pinned = {"MAINSTAY_LMI_VERSION": "15", "MAINSTAY_LMI_FORMAT": "rolling", "MAINSTAY_LMI_TGI_COMPAT": "true"}
    assert cloud.environment("old") == pinned
    assert cloud.ok(*COMMAND, "old").calls == []
    cloud.ok("rollback", "old")
    assert cloud.environment("old") == unread
    cloud.ok("deploy", "old", "--image", GPU_IMAGE, "--no-monitoring")
    assert cloud.environment("old") == pinned

    cloud.ok("deploy", "old", "--model", "s3://models/llama/")
    settings, _ = parse([], cloud.environment("old"))
    assert (settings.lmi_format, settings.lmi_tgi_compat) == ("rolling", True)

    endpoint(cloud, "new", LMI_20, {"OPTION_MODEL_ID": "s3://models/llama/"})
    cloud.ok(*COMMAND, "new")
    assert cloud.environment("new")["MAINSTAY_LMI_FORMAT"] == "async"
    cloud.ok("deploy", "new", "--model", cloud.folder)
    assert "OPTION_MODEL_ID" not in cloud.environment("new")


def test_what_cannot_be_kept_is_refused_before_anything_is_made(cloud):
    for name, image, variables, files, words in [
        ("code", LMI_20, {}, {"model.py": ""}, "/opt/ml/model/model.py may change requests"),
        ("long", LMI_20, {}, {"serving.properties": f"option.max_model_len={TOO_LONG}"}, "the model's context is"),
        ("dynamic", LMI_15, {"OPTION_ROLLING_BATCH": "disable"}, None, "dynamic batching are not served"),
        ("odd", LMI_20, {"OPTION_ODD": "1"}, None, "To do without, pass --unset OPTION_ODD"),
        ("ancient", "djl-inference:0.26.0-deepspeed0.12.6-cu121", {}, None, "LMI 10 and later"),
        ("mirror", "llm:1", {"OPTION_DTYPE": "fp16"}, None, "pass --env MAINSTAY_LMI_VERSION=N"),
        ("key", VLLM, {"SM_VLLM_API_KEY": "hunter2"}, None, "pass --unset SM_VLLM_API_KEY"),
        ("jinja", VLLM, {"SM_VLLM_CHAT_TEMPLATE": "examples/t.jinja"}, None, "reads examples/t.jinja from its image"),
    ]:
        endpoint(cloud, name, image, variables, files)
        assert words in cloud.refused(*COMMAND, name)
    cloud.ok(*COMMAND, "mirror", "--env", "MAINSTAY_LMI_VERSION=16", "--dry-run")
    cloud.ok(*COMMAND, "code", "--env", "MAINSTAY_IGNORED_OPTIONS=model.py", "--dry-run")


def test_data_that_cannot_be_read_leaves_the_format_to_the_server(cloud):
    endpoint(cloud, "old", LMI_20, {}, {"serving.properties": "option.rolling_batch=vllm"})
    cloud.denied = {"ListObjectsV2"}
    assert "any serving.properties or model.py in it is not checked" in cloud.ok(*COMMAND, "old", "--skip-checks").err
    assert cloud.environment("old") == {"MAINSTAY_LMI_VERSION": "20"}


def test_vllm_s_model_and_defaults_are_kept_and_tgi_gets_none_of_lmi_s(cloud):
    endpoint(cloud, "vllm", VLLM, {"HF_MODEL_ID": "passed/over", "OPTION_DTYPE": "fp32"})
    assert "The model is s3://models/llama/." in cloud.ok(*COMMAND, "vllm").err
    assert cloud.environment("vllm") == {"SM_VLLM_GENERATION_CONFIG": "auto"}
    settings, _ = parse([], cloud.environment("vllm"), str(cloud.folder))
    assert (settings.model_id, settings.lmi_format, settings.num_shard) == (str(cloud.folder), None, 1)

    endpoint(cloud, "tgi", "tgi:3", {"OPTION_DTYPE": "fp32"}, {"serving.properties": "option.odd=1"})
    cloud.ok(*COMMAND, "tgi")
    assert cloud.environment("tgi") == {"MAINSTAY_IGNORED_OPTIONS": "serving.properties"}


def test_a_folder_of_this_machine_is_uploaded_with_its_properties(cloud):
    properties = cloud.folder / "serving.properties"
    properties.write_text(f"option.max_model_len={TOO_LONG}")
    assert "the model's context is" in cloud.refused(*cloud.new())
    properties.write_text("option.model_id=owner/other")
    assert "names the model owner/other" in cloud.refused(*cloud.new(), "--env", "OPTION_DTYPE=fp16")
    properties.write_text("option.max_model_len=64")
    cloud.ok(*cloud.new(), "--no-monitoring")
    assert [key for key in cloud.objects() if key.endswith("/serving.properties")]
