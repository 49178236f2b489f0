import io

import pytest

from tests.infra.cloud import CPU_IMAGE, GPU_IMAGE, ROLE, TOKEN

pytestmark = pytest.mark.slow

TGI_SCALING = (2, 6, ["busy", "mornings"])


class Terminal(io.StringIO):
    def isatty(self):
        return True


def test_a_tgi_endpoint_is_taken_over_in_place_and_can_be_given_back(cloud, monkeypatch):
    capture = {
        "InitialSamplingPercentage": 5,
        "DestinationS3Uri": "s3://models/c",
        "CaptureOptions": [{"CaptureMode": "Input"}],
    }
    cloud.tgi(DataCaptureConfig=capture)
    before, theirs = cloud.model("old"), cloud.inventory() - {"endpoint old"}
    assert "pass --from-endpoint old to take it over" in cloud.refused(*cloud.new("old"))
    assert "does not run Mainstay yet, so pass --image" in cloud.refused("deploy", "--from-endpoint", "old")
    assert "did not make old" in cloud.refused("rollback", "old")
    command = ("deploy", "--from-endpoint", "old", "--image", GPU_IMAGE)
    assert "pass --yes" in cloud.refused(*command)

    monkeypatch.setattr("sys.stdin", Terminal("\ny\n"))
    declined = cloud.run(*command)
    assert (declined.status, declined.calls) == (1, [])
    for words in (
        "InferenceAmiVersion: (none) -> al2023-ami-sagemaker-inference-gpu-4-1",
        "have no effect: MESSAGES_API_ENABLED",
        "CloudFormation stack legacy",
        "--env MAINSTAY_SINGLE_TENANT=true shares all",
        "Take over old and update it? [y/N]",
    ):
        assert words in declined.err
    result = cloud.ok(*command, "--json")
    assert TOKEN not in result.out + result.err
    assert {change["setting"] for change in result.json["changes"]} == {
        "Image",
        "InferenceAmiVersion",
        "RoutingConfig.RoutingStrategy",
        "ModelDataDownloadTimeoutInSeconds",
        "Environment.MAINSTAY_CLOUDWATCH_ENDPOINT",
        "Alarms.LatencySeconds",
    }
    after, config = cloud.model("old"), cloud.config("old")
    assert before["PrimaryContainer"]["Environment"].items() < cloud.environment("old").items()
    assert (after["ExecutionRoleArn"], after["VpcConfig"]) == (ROLE, before["VpcConfig"])
    assert after["PrimaryContainer"]["ModelDataSource"] == before["PrimaryContainer"]["ModelDataSource"]
    assert (config["KmsKeyId"], config["DataCaptureConfig"]) == ("alias/models", capture)
    assert cloud.tags("old")["team"] == "search"
    assert cloud.scalable() == {"endpoint/old/variant/primary": TGI_SCALING}
    assert cloud.ok(*command).calls == []

    cloud.ok("deploy", "old", "--env", "A=1")
    cloud.ok("deploy", "old", "--env", "A=2")
    cloud.ok("rollback", "old", "--to", "old-tgi")
    assert cloud.endpoint("old")["EndpointConfigName"] == "old-tgi"
    assert "does not run Mainstay yet" in cloud.refused("deploy", "old", "--env", "A=1")
    cloud.ok("delete", "old", "--yes")
    assert cloud.inventory() == theirs | {"endpoint old"}
    assert not [key for key in cloud.tags("old") if key.startswith("mainstay:")]


def test_a_copy_beside_it_leaves_the_old_endpoint_alone(cloud):
    where = cloud.tgi()
    step = {"AdjustmentType": "ChangeInCapacity", "StepAdjustments": [{"ScalingAdjustment": 1}]}
    cloud.scaling.put_scaling_policy(
        **where, PolicyName="steps", PolicyType="StepScaling", StepScalingPolicyConfiguration=step
    )
    theirs, command = cloud.inventory(), ("deploy", "chat", "--from-endpoint", "old", "--image", GPU_IMAGE, "--yes")
    result = cloud.ok(*command)
    assert "The step policy steps is not copied" in result.err
    assert cloud.scalable()["endpoint/chat/variant/primary"] == TGI_SCALING
    metric = result.sent("PutScalingPolicy")["TargetTrackingScalingPolicyConfiguration"][
        "CustomizedMetricSpecification"
    ]
    assert metric["Dimensions"] == [{"Name": "EndpointName", "Value": "chat"}]
    assert [key for key in cloud.tags() if not key.startswith("mainstay:")] == ["team"]
    assert "mainstay:endpoint" not in cloud.tags("old")
    cloud.ok("deploy", "chat", "--env", "A=1", "--max-instances", "20")
    assert cloud.ok(*command).calls == []
    cloud.ok("delete", "chat", "--yes")
    assert cloud.inventory() == theirs

    retype = ("deploy", "--from-endpoint", "old", "--image", GPU_IMAGE, "--instance-type", "ml.g6.xlarge", "--yes")
    assert "cut the step policy steps from its alarms" in cloud.refused(*retype)


def test_what_cannot_be_carried_over_is_refused(cloud):
    command = ("deploy", "chat", "--image", GPU_IMAGE, "--yes", "--from-endpoint")
    assert "there is no endpoint typo in us-east-1" in cloud.refused(*command, "typo")
    cloud.tgi("awq", env={"HF_MODEL_QUANTIZE": "exl2"}, scaled=False)
    assert "HF_MODEL_QUANTIZE must be one of awq" in cloud.refused(*command, "awq")
    variants = [{"VariantName": name, "ModelName": "awq-tgi", "InstanceType": "ml.g5.xlarge"} for name in "ab"]
    cloud.tgi("split", ProductionVariants=variants, scaled=False)
    assert "several variants" in cloud.refused(*command, "split")
    cloud.ok(*cloud.new("ours"))
    assert "would go when that is deleted" in cloud.refused(*command, "ours")
    theirs = cloud.ok(*cloud.new("theirs"), "--no-monitoring", "--json").json["release"]
    assert "is not a release of ours" in cloud.refused("rollback", "ours", "--to", theirs)


def test_an_asynchronous_endpoint_keeps_its_long_calls(cloud):
    queue = {"OutputConfig": {"S3OutputPath": "s3://models/answers"}}
    cloud.tgi(scaled=False, AsyncInferenceConfig=queue)
    cloud.ok("deploy", "--from-endpoint", "old", "--image", GPU_IMAGE, "--yes")
    assert cloud.config("old")["AsyncInferenceConfig"] == queue
    assert cloud.environment("old")["MAINSTAY_INVOCATION_SECONDS"] == "0"


def test_a_copy_can_be_of_another_kind(cloud):
    cloud.tgi()
    cloud.ok("deploy", "idle", "--from-endpoint", "old", "--image", GPU_IMAGE, "--scale-to-zero", "--yes")
    assert cloud.scalable()["inference-component/idle"] == (0, 6, ["mainstay-concurrency", "mainstay-wake"])
    assert cloud.variant("idle")["InitialInstanceCount"] == 1
    cloud.ok("deploy", "awake", "--from-endpoint", "idle", "--no-scale-to-zero", "--yes")
    assert cloud.scalable()["endpoint/awake/variant/primary"] == (1, 6, ["mainstay-concurrency"])
    assert cloud.environment("awake")["MAINSTAY_CLOUDWATCH_ENDPOINT"] == "awake"
    assert "ExecutionRoleArn" not in cloud.config("awake")

    small = ("deploy", "small", "--from-endpoint", "old", "--image", CPU_IMAGE, "--serverless", "--yes")
    assert "would have VpcConfig" in cloud.refused(*small)
    assert "takes no S3 prefix" in cloud.refused(*small, "--subnets=", "--security-groups=")
    cloud.ok(*small, "--subnets=", "--security-groups=", "--model", cloud.folder)
    assert "InstanceType" not in cloud.variant("small")


def test_another_server_is_not_taken_over(cloud):
    registry = "763104351884.dkr.ecr.us-east-1.amazonaws.com"
    command = ("deploy", "--image", GPU_IMAGE, "--yes", "--from-endpoint")
    for name, image, variables, words in [
        ("sglang", "sglang:0.5-gpu-py312", {}, "runs SGLang (the image"),
        ("vllm", "vllm-openai:v0.11.0", {}, "runs a build of vLLM that is not AWS's"),
        ("toolkit", "huggingface-pytorch-inference:2.6", {}, "runs an inference toolkit"),
        ("mirror", "llm:1", {"SM_SGLANG_DTYPE": "half"}, "runs SGLang (it sets SM_SGLANG_DTYPE)"),
        ("tei", "tei:2.0.1-tei1.7.0-gpu", {"SM_NUM_GPUS": "1"}, "runs TEI (the image"),
        ("cpp", "llama-cpp-server:latest", {"SM_NUM_GPUS": "1"}, "runs llama.cpp (the image"),
        ("ollama", "ollama:1", {"SM_NUM_GPUS": "1"}, "runs Ollama (the image"),
        ("gpus", "llm:1", {"SM_NUM_GPUS": "1"}, "pass --assume-tgi"),
        ("unknown", "llm:1", {}, "pass --assume-tgi"),
    ]:
        cloud.tgi(name, scaled=False, container={"Image": f"{registry}/{image}", "Environment": variables})
        assert words in cloud.refused(*command, name)
    assert "runs SGLang" in cloud.refused(*command, "sglang", "copy", "--assume-tgi")
    cloud.ok(*command, "unknown", "--assume-tgi")
    cloud.tgi("renamed", scaled=False, container={"Image": f"{registry}/llm:1"})
    cloud.ok(*command, "renamed", "--dry-run")


@pytest.mark.parametrize("rolling", [True, False])
def test_a_rolling_or_linear_policy_is_kept(cloud, rolling):
    step = {"Type": "CAPACITY_PERCENT", "Value": 25}
    linear = {"Type": "LINEAR", "LinearStepSize": step, "WaitIntervalInSeconds": 120}
    if rolling:
        kind, policy = "RollingUpdatePolicy", {"MaximumBatchSize": step, "WaitIntervalInSeconds": 120}
        policy["RollbackMaximumBatchSize"] = {"Type": "CAPACITY_PERCENT", "Value": 50}
    else:
        kind, policy = "BlueGreenUpdatePolicy", {"TrafficRoutingConfiguration": linear, "TerminationWaitInSeconds": 900}
    cloud.tgi(scaled=False, variant={"InitialInstanceCount": 4})
    cloud.gaps.backend.endpoints["old"].last_deployment = {kind: policy}

    def is_kept(*command):
        return policy.items() <= cloud.ok(*command).sent("UpdateEndpoint")["DeploymentConfig"][kind].items()

    cloud.ok("deploy", "copy", "--from-endpoint", "old", "--image", GPU_IMAGE, "--yes", "--no-monitoring")
    assert is_kept("deploy", "copy", "--env", "A=1")
    takeover = ("deploy", "--from-endpoint", "old", "--image", GPU_IMAGE, "--yes", "--no-monitoring")
    assert is_kept(*takeover)
    assert (kind in cloud.ok("rollback", "old").sent("UpdateEndpoint").get("DeploymentConfig", {})) == rolling
    assert is_kept(*takeover)
    cloud.scale(1, "old")
    assert "needs two instances, so this update moves all at once" in cloud.ok("deploy", "old", "--env", "A=1").err
    assert is_kept("deploy", "old", "--env", "A=2", "--instances", "4")
    assert not [key for key in cloud.tags("old") if key.startswith("mainstay:guard")]


def test_a_model_from_the_registry_is_taken_over(cloud):
    cloud.tgi(scaled=False)
    packaged = cloud.model("old")["PrimaryContainer"]
    del packaged["Mode"]
    package = cloud.sagemaker.create_model_package(
        ModelPackageName="llama", InferenceSpecification={"Containers": [packaged]}
    )["ModelPackageArn"]
    container = {"ModelPackageName": package, "Environment": {"MAX_INPUT_LENGTH": "1000"}}
    cloud.sagemaker.delete_model(ModelName="old-tgi")
    cloud.sagemaker.create_model(ModelName="old-tgi", ExecutionRoleArn=ROLE, Containers=[container])

    cloud.ok("deploy", "--from-endpoint", "old", "--image", GPU_IMAGE, "--yes")
    after = cloud.model("old")["PrimaryContainer"]
    assert (after["ModelDataSource"], "ModelPackageName" in after) == (packaged["ModelDataSource"], False)
    assert (packaged["Environment"] | container["Environment"]).items() < after["Environment"].items()
    cloud.ok("rollback", "old")
    assert cloud.endpoint("old")["EndpointConfigName"] == "old-tgi"
