"""What an update or a rollback must not lose or hide."""

import copy
import json

import botocore.session
import pytest
from botocore.loaders import create_loader

from mainstay.infra.planning.variables import is_secret
from tests.infra.cloud import CPU_IMAGE, GPU_IMAGE, clients, documented_policy

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("scaling", [[], ["--max-instances", "9"]])
def test_a_rollback_to_another_instance_type_keeps_the_count(cloud, scaling):
    cloud.ok(*cloud.new(), *scaling)
    cloud.scale(8)
    cloud.ok("deploy", "chat", "--instance-type", "ml.g6.xlarge")
    cloud.ok("rollback", "chat")
    assert cloud.gaps.fleets == [8, 8]
    assert cloud.endpoint()["ProductionVariants"][0]["CurrentInstanceCount"] == 8


def test_a_type_that_was_used_before_starts_with_the_count_that_is_wanted_now(cloud):
    cloud.ok(*cloud.new(), "--no-monitoring")
    for size, count in [("g6.xlarge", 1), ("g5.xlarge", 1), ("g6.xlarge", 6), ("g5.xlarge", 6), ("g6.xlarge", 2)]:
        cloud.ok("deploy", "chat", "--instance-type", size, "--instances", count)
    assert cloud.gaps.fleets == [1, 1, 6, 6, 2]
    assert cloud.ok("deploy", "chat", "--instance-type", "g6.xlarge", "--instances", 2).calls == []


def test_an_endpoint_with_no_instance_proves_its_release_on_one(cloud):
    cloud.tgi("chat", AsyncInferenceConfig={"OutputConfig": {"S3OutputPath": "s3://models/answers"}}, scaled=False)
    cloud.scale(0)
    cloud.ok("deploy", "--from-endpoint", "chat", "--image", GPU_IMAGE, "--yes")
    assert cloud.gaps.fleets == [1]


def test_a_canary_is_one_that_sagemaker_takes(cloud):
    cloud.ok(*cloud.new(), "--no-monitoring")

    def canary(*options):
        sent = cloud.ok("deploy", "chat", *options).sent("UpdateEndpoint")["DeploymentConfig"]
        return cloud.gaps.fleets[-1], sent["BlueGreenUpdatePolicy"]["TrafficRoutingConfiguration"].get("CanarySize")

    quarter, one = {"Type": "CAPACITY_PERCENT", "Value": 25}, {"Type": "INSTANCE_COUNT", "Value": 1}
    assert canary("--instances", "4", "--canary-percent", "25", "--env", "A=1") == (4, quarter)
    assert canary("--instances", "1", "--env", "A=2") == (4, quarter)
    assert canary("--env", "A=3") == (1, None)
    assert canary("--min-instances", "4", "--max-instances", "8", "--env", "A=4") == (4, quarter)
    assert canary("--instances", "3", "--instance-type", "g6.xlarge", "--canary-percent", "50") == (3, one)


def test_the_alarm_on_sagemakers_count_sees_calls_that_got_no_answer(cloud):
    cloud.ok(*cloud.new())
    *counts, share = cloud.alarms()["mainstay/chat/5xx"]["Metrics"]

    def fires(**sums):
        values = {each["Id"]: sums.get(each["MetricStat"]["Metric"]["MetricName"]) for each in counts}
        return eval(share["Expression"], {"FILL": lambda value, filler: value or filler}, values) >= 0.05

    assert fires(Invocations=20, InvocationModelErrors=20)
    assert fires(Invocations=20, InvocationModelErrors=6, Invocation4XXErrors=5)
    assert not fires(Invocations=20, InvocationModelErrors=20, Invocation4XXErrors=20)


def test_a_kms_key_is_not_said_to_cover_a_local_disk(cloud):
    command = (*cloud.new(), "--kms-key", "alias/models", "--dry-run")
    assert "does not encrypt the local disk of ml.g5.xlarge" in cloud.ok(*command).err
    assert "does not encrypt" not in cloud.ok(*command, "--image", CPU_IMAGE, "--instance-type", "m5.xlarge").err


def test_the_documented_policy_passes_auto_scalings_check_which_names_no_alarm():
    statements = json.loads(documented_policy())["Statement"]
    anywhere = {action for each in statements if each["Resource"] == "*" for action in each["Action"]}
    assert {f"cloudwatch:{action}" for action in ("PutMetricAlarm", "DeleteAlarms", "DescribeAlarms")} <= anywhere
    assert {"sagemaker:DescribeEndpoint", "sagemaker:UpdateEndpointWeightsAndCapacities"} <= anywhere


@pytest.fixture
def older_botocore(tmp_path, moto_url):
    """A SageMaker client whose model lacks some fields of today's."""
    session = botocore.session.get_session()
    model = copy.deepcopy(session.get_component("data_loader").load_service_model("sagemaker", "service-2"))
    for shape in model["shapes"].values():
        for field in ("TracingConfig", "EnableDetailedObservability", "ContainerMetricsConfig", "InstancePools"):
            shape.get("members", {}).pop(field, None)
    folder = tmp_path / "models/sagemaker" / model["metadata"]["apiVersion"]
    folder.mkdir(parents=True)
    (folder / "service-2.json").write_text(json.dumps(model))
    session = botocore.session.get_session()
    session.register_component("data_loader", create_loader(str(tmp_path / "models")))
    return session.create_client("sagemaker", endpoint_url=moto_url)


def test_settings_that_this_botocore_does_not_know_are_kept(cloud, older_botocore, monkeypatch):
    tracing = {"EnableTracing": True, "InitialSamplingPercentage": 5}
    scraped = {"MetricsEndpoints": [{"MetricsEndpointPath": "/metrics", "MetricPublishFrequencyInSeconds": 10}]}
    cloud.tgi(scaled=False, TracingConfig=tracing, container={"ContainerMetricsConfig": scraped})
    cloud.tgi("pooled", scaled=False, variant={"InstancePools": [{"InstanceType": "ml.g6.xlarge", "Priority": 1}]})
    command = ("deploy", "--image", GPU_IMAGE, "--no-monitoring", "--yes", "--from-endpoint")
    with monkeypatch.context() as patch:
        patch.setitem(clients, ("sagemaker", "us-east-1"), older_botocore)
        assert "TracingConfig" not in cloud.config("old")
        cloud.ok(*command, "old")
        assert cloud.ok(*command, "old").calls == []
        cloud.ok(*command, "pooled")
    assert cloud.variant("pooled")["InstancePools"] == [{"InstanceType": "ml.g6.xlarge", "Priority": 1}]
    config = cloud.config("old")
    assert (config["TracingConfig"], config["MetricsConfig"]) == (tracing, {"EnableDetailedObservability": False})
    assert cloud.model("old")["PrimaryContainer"]["ContainerMetricsConfig"] == scraped


@pytest.mark.parametrize("status", ["OutOfService", "UpdateRollbackFailed"])
def test_an_endpoint_that_is_not_serving_is_no_success(cloud, status):
    release = cloud.ok(*cloud.new(), "--json").json["release"]
    cloud.gaps.backend.endpoints["chat"].endpoint_status = status
    assert f"chat is {status}" in cloud.refused("deploy", "chat")
    assert f"chat is {status}" in cloud.refused("rollback", "chat", "--to", release)
    cloud.ok("deploy", "chat", "--env", "RETRY=1")


def test_the_canary_and_the_user_s_alarms_carry_over_until_they_are_dropped(cloud):
    alarm = {"MetricName": "m", "Namespace": "n", "EvaluationPeriods": 1, "ComparisonOperator": "LessThanThreshold"}
    cloud.cloudwatch.put_metric_alarm(AlarmName="mine", **alarm)
    cloud.ok(*cloud.new(), "--instances", "4")

    def update(value, *flags):
        sent = cloud.ok("deploy", "chat", "--env", f"A={value}", *flags).sent("UpdateEndpoint")["DeploymentConfig"]
        alarms = [each["AlarmName"] for each in sent["AutoRollbackConfiguration"]["Alarms"]]
        canary = sent["BlueGreenUpdatePolicy"]["TrafficRoutingConfiguration"].get("CanarySize", {})
        return alarms[3:], canary.get("Value")

    assert update(1, "--rollback-alarm", "mine", "--canary-percent", "25") == update(2) == (["mine"], 25)
    cloud.ok("rollback", "chat")
    assert update(2) == (["mine"], 25)
    assert update(3, "--rollback-alarm", "", "--canary-percent", "0") == update(4) == ([], None)

    for alarm, percent, kept in [("mine", 25, (["mine"], 25)), ("", 0, ([], None))]:
        alone = ("deploy", "chat", "--rollback-alarm", alarm, "--canary-percent", percent)
        assert cloud.ok(*alone).operations == ["AddTags"]
        assert cloud.ok(*alone).calls == []
        assert update(percent) == kept


def test_what_counts_as_a_secret():
    secrets = [("DB_PASS", "x"), ("GITHUB_PAT", "x"), ("A", "ghp_x"), ("OTLP_ENDPOINT", "https://h/x?token=1")]
    assert all(is_secret(*each) for each in secrets)
    assert not any(is_secret(*each) for each in [("MAX_TOTAL_TOKENS", "8"), ("PATH", "/bin"), ("A", "https://h/x")])
