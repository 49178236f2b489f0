import json
import re
import shutil
import tarfile
from io import BytesIO

import pytest

from bench.server import MODEL
from tests.infra.cloud import (
    BUCKET,
    CPU_IMAGE,
    GPU_IMAGE,
    LLAMA_70B,
    REGISTRY,
    ROLE,
    SMALL,
    TOKEN,
    TOPIC,
    checkpoint,
    weights,
)

pytestmark = pytest.mark.slow

ALARMS = {f"mainstay/chat/{kind}" for kind in ("errors", "5xx", "overloaded", "latency", "restarts", "degraded")}


def test_a_folder_becomes_an_endpoint_and_a_second_run_does_nothing(cloud):
    (cloud.folder / "optimizer.pt").write_bytes(b"not for serving")
    command = (*cloud.new(), "--env", "MAX_TOTAL_TOKENS=4096", "--tag", "team=search", "--alarm-topic", TOPIC)
    first = cloud.ok(*command)
    assert "Uploading model.safetensors: 100%" in first.err

    release, container = cloud.endpoint()["EndpointConfigName"], cloud.model()["PrimaryContainer"]
    prefix = container["ModelDataSource"]["S3DataSource"]["S3Uri"]
    assert cloud.objects() == [prefix + name for name in ("config.json", "model.safetensors", "tokenizer.json")]
    assert container["Image"].startswith(f"{REGISTRY}@sha256:")
    assert container["Environment"] == {
        "HF_MODEL_ID": "/opt/ml/model",
        "MAX_TOTAL_TOKENS": "4096",
        "MAINSTAY_CLOUDWATCH_ENDPOINT": "chat",
        "MAINSTAY_CLOUDWATCH_RELEASE": release,
    }
    assert cloud.model()["ExecutionRoleArn"] == ROLE
    assert first.sent("CreateEndpointConfig")["ProductionVariants"] == [
        {
            "VariantName": "AllTraffic",
            "ModelName": release,
            "InstanceType": "ml.g5.xlarge",
            "InitialInstanceCount": 1,
            "InferenceAmiVersion": "al2023-ami-sagemaker-inference-gpu-4-1",
            "RoutingConfig": {"RoutingStrategy": "LEAST_OUTSTANDING_REQUESTS"},
            "ContainerStartupHealthCheckTimeoutInSeconds": 660,
            "ModelDataDownloadTimeoutInSeconds": 660,
        }
    ]
    assert cloud.tags()["team"] == "search"
    assert {name: alarm["AlarmActions"] for name, alarm in cloud.alarms().items()} == {name: [TOPIC] for name in ALARMS}

    for again in (command, ("deploy", "chat")):
        result = cloud.ok(*again)
        assert (result.calls, result.out) == ([], f"Nothing to do: chat already serves {release}.\n")


def test_a_dry_run_prints_the_calls_that_the_real_run_makes_and_no_secret(cloud, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    command = (*cloud.new(), "--env", "HF_TOKEN", "--env", "PROXY=http://me:pw@proxy", "--max-instances", "3")
    text, dry = cloud.ok(*command, "--dry-run"), cloud.ok(*command, "--dry-run", "--json")
    assert text.calls == dry.calls == []
    real = cloud.ok(*command)
    assert cloud.server_environment()["HF_TOKEN"] == TOKEN
    for result in (text, dry, real, cloud.ok("status", "chat"), cloud.ok("status", "chat", "--json")):
        assert TOKEN not in result.out + result.err
        assert "me:pw" not in result.out + result.err

    planned = [step for step in dry.json["steps"] if "call" in step]
    assert [line.split()[0] for line in text.out.splitlines() if "wait" not in line[:4]] == [s["call"] for s in planned]
    del real.sent("CreateSecret")["ClientRequestToken"]  # botocore adds it
    sent = json.dumps([parameters for operation, parameters in real.calls if operation != "PutObject"])
    hidden = sent.replace(json.dumps(real.sent("CreateSecret")["SecretString"]), '"<hidden>"')
    hidden = hidden.replace(cloud.endpoint()["EndpointArn"], "<the ARN of the new endpoint>")
    assert [step["parameters"] for step in planned if step["call"] != "s3.upload_file"] == json.loads(hidden)


def test_a_gguf_model_from_a_file_or_from_s3(cloud):
    parts = [cloud.folder / f"m-0000{part}-of-00002.gguf" for part in (1, 2)]
    parts[0].write_bytes(b"GGUF")
    assert f"has no {parts[1].name}" in cloud.refused(*cloud.new(), "--model", parts[0])
    parts[1].write_bytes(b"GGUF")
    cloud.ok(*cloud.new(), "--model", parts[0], "--skip-checks")  # which would read the files' headers
    uploaded = cloud.objects()
    assert [uri.rpartition("/")[2] for uri in uploaded] == [part.name for part in parts]
    assert "one part of a model" in cloud.refused("deploy", "chat", "--model", uploaded[0])

    cloud.s3.put_object(Bucket=BUCKET, Key="m.gguf", Body=b"GGUF")
    command = ("deploy", "chat", "--model", f"s3://{BUCKET}/m.gguf", "--skip-checks")
    cloud.ok(*command)
    source = cloud.model()["PrimaryContainer"]["ModelDataSource"]["S3DataSource"]
    assert (source["S3Uri"], source["S3DataType"]) == (f"s3://{BUCKET}/m.gguf", "S3Object")
    assert "Nothing to do" in cloud.ok(*command).out


def test_a_dry_run_needs_no_account(cloud, monkeypatch):
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    assert "sagemaker.create_endpoint {" in cloud.ok(*cloud.new(), "--dry-run").out
    assert cloud.actions == set()


def test_an_update_is_blue_green_under_alarms_that_see_only_the_new_release(cloud):
    cloud.ok(
        *cloud.new(), "--env", "A=1", "--env", "B=2", "--subnets", "subnet-1, subnet-2", "--security-groups", "sg-1"
    )
    cloud.cloudwatch.put_metric_alarm(
        AlarmName="mine", MetricName="m", Namespace="n", EvaluationPeriods=1, ComparisonOperator="LessThanThreshold"
    )
    result = cloud.ok("deploy", "chat", "--env", "A=x=y", "--unset", "B", "--rollback-alarm", "mine")
    release = cloud.endpoint()["EndpointConfigName"]
    assert "Environment.A: 1 -> x=y\n  Environment.B: 2 -> (none)\n" in result.err
    assert (cloud.environment()["A"], "B" in cloud.environment()) == ("x=y", False)
    assert cloud.model()["VpcConfig"] == {"Subnets": ["subnet-1", "subnet-2"], "SecurityGroupIds": ["sg-1"]}

    guards = [parameters for operation, parameters in result.calls if operation == "PutMetricAlarm"]
    metrics = [query["MetricStat"]["Metric"] for query in guards[0]["Metrics"][:-1]] + guards[1:]
    assert [each["MetricName"] for each in metrics] == [
        "InvocationModelErrors",
        "Invocation4XXErrors",
        "Invocations",
        "ServerErrors",
        "EngineRestarts",
    ]
    assert all(release in [dimension["Value"] for dimension in each["Dimensions"]] for each in metrics)
    assert result.sent("UpdateEndpoint")["DeploymentConfig"] == {
        "BlueGreenUpdatePolicy": {
            "TrafficRoutingConfiguration": {"Type": "ALL_AT_ONCE", "WaitIntervalInSeconds": 300},
            "TerminationWaitInSeconds": 180,
            "MaximumExecutionTimeoutInSeconds": 6840,
        },
        "AutoRollbackConfiguration": {
            "Alarms": [{"AlarmName": each["AlarmName"]} for each in [*guards, {"AlarmName": "mine"}]]
        },
    }
    assert set(cloud.alarms()) == ALARMS | {"mine"}


def test_new_weights_of_the_same_size_and_a_tag_pushed_again_are_changes(cloud):
    cloud.ok(*cloud.new())
    (cloud.folder / "model.safetensors").write_bytes(weights(1))
    assert [each["setting"] for each in cloud.ok(*cloud.new(), "--json").json["changes"]] == [
        "ModelDataSource.S3DataSource.S3Uri"
    ]
    digest = cloud.push("gpu", "12.4")
    cloud.ok(*cloud.new())
    assert cloud.model()["PrimaryContainer"]["Image"] == digest
    assert cloud.variant()["InferenceAmiVersion"] == "al2-ami-sagemaker-inference-gpu-3-1"


def test_what_needs_no_new_containers_gets_none(cloud):
    cloud.ok(
        *cloud.new(), "--tag", "a=1", "--startup-seconds", "120", "--ami-version", "al2-ami-sagemaker-inference-gpu-2"
    )
    assert cloud.ok("deploy", "chat", "--instances", "3").operations == ["UpdateEndpointWeightsAndCapacities"]
    assert cloud.ok("deploy", "chat", "--tag", "b=2", "--untag", "a").operations == ["DeleteTags", "AddTags"]
    assert cloud.ok("deploy", "chat", "--latency-alarm-seconds", "2.5").sent("PutMetricAlarm")["Threshold"] == 2500
    assert cloud.ok("deploy", "chat", "--alarm-topic", TOPIC).operations == ["PutMetricAlarm"] * len(ALARMS)
    assert cloud.ok("deploy", "chat").calls == []

    canary = cloud.ok("deploy", "chat", "--env", "A=1", "--canary-percent", "34").sent("UpdateEndpoint")
    assert canary["DeploymentConfig"]["BlueGreenUpdatePolicy"]["TrafficRoutingConfiguration"]["Type"] == "CANARY"
    assert cloud.endpoint()["ProductionVariants"][0]["CurrentInstanceCount"] == 3
    assert cloud.variant()["ContainerStartupHealthCheckTimeoutInSeconds"] == 120
    assert cloud.variant()["InferenceAmiVersion"] == "al2-ami-sagemaker-inference-gpu-2"

    cloud.gaps.failures = ["No capacity."]
    assert "has 3 instances, and not 9: No capacity." in cloud.run("deploy", "chat", "--instances", "9").err


def test_monitoring_can_be_turned_off_and_stays_off(cloud):
    cloud.ok(*cloud.new())
    cloud.ok("deploy", "chat", "--no-monitoring")
    assert cloud.config()["MetricsConfig"] == {"EnableDetailedObservability": False}
    assert not [name for name in cloud.inventory() if name.startswith(("alarm", "dashboard"))]
    assert list(cloud.environment()) == ["HF_MODEL_ID"]
    assert cloud.ok("deploy", "chat").calls == cloud.ok("deploy", "chat", "--no-monitoring").calls == []
    cloud.ok("deploy", "chat", "--monitoring")
    assert "MetricsConfig" not in cloud.config()


def test_a_failed_start_shows_the_reason_and_the_log_and_can_be_mended(cloud):
    cloud.gaps.failures = ["The primary container did not pass the ping health check."]
    last = json.dumps({"level": "ERROR", "message": f"the token {TOKEN} \x1b[31mwas refused"})
    cloud.gaps.container_log = [*(f"line {number}" for number in range(30)), last]
    result = cloud.run(*cloud.new(), "--env", f"HF_TOKEN={TOKEN}", "--max-instances", "4", "--json")
    assert result.status == 1
    assert (
        result.json["error"] == "the endpoint chat is Failed: The primary container did not pass the ping health check."
    )
    assert len(result.json["log"]) == 20
    assert result.err.endswith("i-1 ERROR the token <hidden> \\x1b[31mwas refused\n")
    assert "`mainstay deploy` makes it anew" in cloud.refused("rollback", "chat")

    cloud.ok("deploy", "chat", "--unset", "HF_TOKEN")
    assert cloud.endpoint()["EndpointStatus"] == "InService"
    assert cloud.scalable() == {"endpoint/chat/variant/AllTraffic": (1, 4, ["mainstay-concurrency"])}


def test_a_rolled_back_update_is_a_failure_and_its_alarms_do_not_doom_the_next(cloud):
    cloud.ok(*cloud.new())
    first = cloud.endpoint()["EndpointConfigName"]
    cloud.gaps.failures = ["An alarm fired."]
    result = cloud.run("deploy", "chat", "--env", "A=1")
    assert result.status == 1
    assert f"the endpoint chat was rolled back, and still serves {first}: An alarm fired." in result.err
    assert "(none: no container started" in result.err
    cloud.cloudwatch.set_alarm_state(AlarmName="mainstay/chat/rollback-5xx", StateValue="ALARM", StateReason="errors")
    retry = cloud.ok("deploy", "chat", "--env", "A=1")
    assert retry.operations.index("DeleteAlarms") < retry.operations.index("PutMetricAlarm")
    assert cloud.environment()["A"] == "1"


def test_rollback_returns_once_and_skips_a_release_that_never_went_live(cloud):
    first = cloud.ok(*cloud.new(), "--json").json["release"]
    assert "no release before" in cloud.refused("rollback", "chat")
    cloud.gaps.failures = ["An alarm fired."]
    cloud.run("deploy", "chat", "--env", "A=bad")
    second = cloud.ok("deploy", "chat", "--env", "A=2", "--instances", "2", "--json").json["release"]
    assert cloud.ok("status", "chat", "--json").json["previous_release"] == first
    assert cloud.ok("rollback", "chat", "--dry-run").calls == []

    assert "DeploymentConfig" not in cloud.ok("rollback", "chat").sent("UpdateEndpoint")
    assert cloud.endpoint()["EndpointConfigName"] == first
    assert cloud.endpoint()["ProductionVariants"][0]["CurrentInstanceCount"] == 2
    again = cloud.ok("rollback", "chat")
    assert (again.calls, "already back" in again.out) == ([], True)
    cloud.ok("rollback", "chat", "--to", second)
    assert cloud.environment()["A"] == "2"

    cloud.ok("deploy", "chat", "--env", "A=3")
    cloud.gaps.failures = ["An alarm fired."]
    assert cloud.run("deploy", "chat", "--env", "A=bad").status == 1
    assert "UpdateEndpoint" not in cloud.ok("rollback", "chat").operations
    assert cloud.environment()["A"] == "3"
    assert "is not a release of chat" in cloud.refused("rollback", "chat", "--to", "chat-0123456789")


def test_a_hub_model_is_checked_and_not_uploaded(cloud):
    cloud.ok(*cloud.new(), "--env", "HF_MODEL_REVISION=v1")
    result = cloud.ok("deploy", "chat", "--model", MODEL)
    assert "The model fits ml.g5.xlarge: its weights take 0.3 of" in result.err
    assert "PutObject" not in result.operations
    assert "ModelDataSource" not in cloud.model()["PrimaryContainer"]
    assert cloud.environment()["HF_MODEL_ID"] == MODEL
    assert re.fullmatch("[0-9a-f]{40}", cloud.environment()["HF_MODEL_REVISION"])


def test_a_model_in_s3_is_checked_there(cloud):
    cloud.tgi(scaled=False)
    cloud.ok(*cloud.new(), "--model", "s3://models/llama")
    assert cloud.model()["PrimaryContainer"]["ModelDataSource"]["S3DataSource"]["S3Uri"] == "s3://models/llama/"
    assert "nothing is under 's3://models/other/'" in cloud.refused("deploy", "chat", "--model", "s3://models/other")
    assert "The model fits" in cloud.ok("deploy", "chat", "--model", "s3://models", "--dry-run").err
    assert "cannot be read" in cloud.refused("deploy", "chat", "--model", "s3://nothing/llama")
    cloud.s3.put_object(Bucket="models", Key="llama/")
    assert "empty folder object s3://models/llama/" in cloud.refused("deploy", "chat")
    packed = shutil.make_archive(cloud.folder.with_name("packed"), "gztar", cloud.folder)
    cloud.s3.upload_file(packed, "models", "model.tar.gz")
    assert "is an archive" in cloud.ok("deploy", "chat", "--model", "s3://models/model.tar.gz").err
    assert cloud.model()["PrimaryContainer"]["ModelDataUrl"] == "s3://models/model.tar.gz"


def test_serverless_gets_an_archive_of_real_files(cloud, tmp_path):
    (cloud.folder / "model.safetensors").rename(tmp_path / "blob")
    (cloud.folder / "model.safetensors").symlink_to(tmp_path / "blob")  # as in the Hub's cache
    command = ("deploy", "chat", "--image", CPU_IMAGE, "--model", cloud.folder, "--role", ROLE, "--serverless")
    assert cloud.ok(*command, "--memory-mb", "3072").sent("CreateEndpointConfig")["ProductionVariants"] == [
        {
            "VariantName": "AllTraffic",
            "ModelName": cloud.model()["ModelName"],
            "ServerlessConfig": {"MemorySizeInMB": 3072, "MaxConcurrency": 5},
        }
    ]
    key = cloud.model()["PrimaryContainer"]["ModelDataUrl"].removeprefix(f"s3://{BUCKET}/")
    with tarfile.open(fileobj=BytesIO(cloud.s3.get_object(Bucket=BUCKET, Key=key)["Body"].read())) as archive:
        assert archive.getnames() == ["config.json", "tokenizer.json", "model.safetensors"]
        assert archive.extractfile("model.safetensors").read() == weights(0)
    assert cloud.ok(*command).calls == []
    assert "DeploymentConfig" not in cloud.ok("deploy", "chat", "--max-concurrency", "9").sent("UpdateEndpoint")
    assert "does not fit a serverless endpoint of 1024 MB" in cloud.refused(*command, "--memory-mb", "1024")
    assert "this is the GPU image" in cloud.refused(*command, "--image", GPU_IMAGE)
    assert "cannot change from serverless to instances" in cloud.refused(
        "deploy", "chat", "--instance-type", "c5.xlarge"
    )


def test_long_names_that_begin_alike_stay_apart(cloud):
    one, two = "A" * 62 + "1", "A" * 62 + "2"
    cloud.ok(*cloud.new(one), "--no-monitoring")
    kept = cloud.inventory()
    cloud.ok(*cloud.new(two), "--max-instances", "2")
    cloud.ok("delete", two, "--yes")
    assert cloud.inventory() == kept


def test_mistakes_are_refused_before_anything_is_made(cloud, tmp_path):
    cloud.push("arm", "13.0", architecture="arm64")
    cloud.push("future", "14.0")
    cloud.make_role("for-lambda", "lambda.amazonaws.com")
    pointer, no_weights = checkpoint(tmp_path / "pointer"), checkpoint(tmp_path / "bin")
    (pointer / "model.safetensors").write_text("version https://git-lfs.github.com/spec/v1\n")
    (no_weights / "model.safetensors").rename(no_weights / "optimizer.bin")
    cases = [
        (
            ("--model", checkpoint(tmp_path / "big", LLAMA_70B)),
            "It would fit ml.g6e.12xlarge or ml.g6.48xlarge",
        ),
        (
            ("--model", checkpoint(tmp_path / "t5", SMALL | {"model_type": "t5"})),
            "the model type 't5' is not supported",
        ),
        (("--model", pointer), "run `git lfs pull`"),
        (("--model", no_weights), "has no model.safetensors and no pytorch_model.bin"),
        (("--model", "./nowhere"), "there is no such folder"),
        (("--model", cloud.folder / "config.json"), "is a file"),
        (("--model", "not a/hub/id"), "is not a folder, an s3:// address or a Hub id"),
        (("--instance-type", "ml.g5.12xlarge", "--env", "SM_NUM_GPUS=4"), "pass --unset SM_NUM_GPUS"),
        (("--instance-type", "ml.g5.huge"), "must be one of SageMaker's"),
        (("--instance-type", "ml.p3.2xlarge"), "does not run on ml.p3.2xlarge"),
        (("--image", CPU_IMAGE), "this is the CPU image"),
        (("--image", f"{REGISTRY}:arm"), "built for arm64"),
        (("--image", f"{REGISTRY}:future"), "pass --ami-version"),
        (("--image", f"{REGISTRY}:typo"), "push it first"),
        (("--image", f"{REGISTRY}-typo:gpu"), "push it first"),
        (("--image", GPU_IMAGE.replace("us-east-1", "eu-west-1")), "the image is in eu-west-1"),
        (("--image", "mainstay:latest"), "must be in ECR"),
        (("--role", "typo"), "there is no role typo"),
        (("--role", "for-lambda"), "add sagemaker.amazonaws.com to its trust policy"),
        (("--role", "arn:aws:iam::999999999999:role/serving"), "is not in the account"),
        (("--bucket", "typo"), "there is no bucket typo"),
        (("--env", "HF_MODEL_ID=other/model"), "both name the model"),
        (("--env", "QUANTIZE=awq"), "pass --unset QUANTIZE"),
        (("--env", "LORA_ADAPTERS=a=b@c@d"), "pass --unset LORA_ADAPTERS"),
        (("--env", "NOT_EXPORTED_ANYWHERE"), "is not set in this shell"),
        (("--env", "A=" + "é" * 513), "1024 bytes"),
        (("--tag", "mainstay:endpoint=other"), "reserved"),
        ([f"--tag=k{number}=v" for number in range(48)], "AWS allows 50"),
        (("--subnets", "subnet-1"), "both --subnets and --security-groups"),
        (("--subnets", ",".join(f"subnet-{n}" for n in range(17)), "--security-groups", "sg-1"), "at most 16"),
        (("--subnets", "subnet-1", "--security-groups", ",".join(f"sg-{n}" for n in range(6))), "and 5 --security"),
        (("--instances", "2", "--max-instances", "4"), "pass one of them"),
        (("--min-instances", "3", "--max-instances", "2"), "must be at most --max-instances"),
        (("--target-concurrency", "8"), "needs --max-instances"),
        (("--target-concurrency", "nan"), "must be a number"),
        (("--serverless",), "--instance-type does not apply to a serverless endpoint"),
        (("--memory-mb", "2048"), "goes with --serverless or --scale-to-zero"),
        (("--scale-to-zero", "--memory-mb", "16384"), "must be below the 16384 of ml.g5.xlarge"),
        (("--no-monitoring", "--alarm-topic", TOPIC), "needs --monitoring"),
        (("--rollback-alarm", "typo"), "there is no alarm 'typo'"),
        (("--canary-percent", "10"), "two instances or more"),
        (("--hf-token=" + TOKEN,), "unrecognized arguments: --hf-token (see"),
    ]
    refusals = [(words, cloud.refused(*cloud.new(), *options)) for options, words in cases]
    assert [(words, line) for words, line in refusals if words not in line] == []
    assert "pass --image, --model, --role, --instance-type" in cloud.refused("deploy", "chat")
    assert "inner hyphens" in cloud.refused("deploy", "my_endpoint")
    assert "hf_" not in cloud.refused("deploy", "--env", "A=1", "hf_" + "x" * 34)
    assert cloud.inventory() == set()


@pytest.mark.parametrize("cuda", [None, "13.0"])
def test_an_image_without_a_label_or_unchecked_gets_the_ami_of_todays_build(cloud, cuda):
    cloud.push("other", cuda, note="other")
    cloud.ok(*cloud.new(), "--image", f"{REGISTRY}:other", *(["--skip-checks"] if cuda else []))
    assert cloud.variant()["InferenceAmiVersion"] == "al2023-ami-sagemaker-inference-gpu-4-1"


def test_the_cuda_12_image_is_refused_on_cards_that_its_ami_has_no_driver_for(cloud):
    cloud.push("cuda12", "12.8", note="cuda12")
    on_blackwell = [*cloud.new(), "--image", f"{REGISTRY}:cuda12", "--instance-type", "ml.g7e.2xlarge"]
    assert "pass the CUDA 13 image" in cloud.refused(*on_blackwell)
    cloud.ok(*on_blackwell, "--ami-version", "al2023-ami-sagemaker-inference-gpu-4-1")
    assert cloud.variant()["InferenceAmiVersion"] == "al2023-ami-sagemaker-inference-gpu-4-1"
