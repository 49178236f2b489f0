"""What an update or a rollback must not lose or hide."""

import pytest

from infra.planning.variables import is_secret

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("scaling", [[], ["--max-instances", "9"]])
def test_a_rollback_to_another_instance_type_keeps_the_count(cloud, scaling):
    cloud.ok(*cloud.new(), *scaling)
    capacity = [{"VariantName": "AllTraffic", "DesiredInstanceCount": 8}]
    cloud.sagemaker.update_endpoint_weights_and_capacities(EndpointName="chat", DesiredWeightsAndCapacities=capacity)
    cloud.ok("deploy", "chat", "--instance-type", "ml.g6.xlarge")
    cloud.ok("rollback", "chat")
    assert cloud.endpoint()["ProductionVariants"][0]["CurrentInstanceCount"] == 8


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
    assert update(3, "--rollback-alarm", "", "--canary-percent", "0") == update(4) == ([], None)


def test_what_counts_as_a_secret():
    secrets = [("DB_PASS", "x"), ("GITHUB_PAT", "x"), ("A", "ghp_x"), ("OTLP_ENDPOINT", "https://h/x?token=1")]
    assert all(is_secret(*each) for each in secrets)
    assert not any(is_secret(*each) for each in [("MAX_TOTAL_TOKENS", "8"), ("PATH", "/bin"), ("A", "https://h/x")])
