"""The format_1 files hold the calls with which version 0.1 built accounts. They are never rewritten: every later
version must be able to read, update, roll back and delete what those calls made."""

import json
from pathlib import Path

import pytest
from botocore import xform_name

from tests.infra.cloud import TOPIC

QUEUE = {"AsyncInferenceConfig": {"OutputConfig": {"S3OutputPath": "s3://models/answers"}}}


def replay(cloud, file_name):
    cloud.push("0.1", "13.0", reads_secrets=False)
    for service, operation, parameters in json.loads(Path(__file__).with_name(file_name).read_text()):
        if operation == "PutObject":  # the recorded files are stand-ins, which the server would not load
            parameters = parameters | {"Body": (cloud.folder / Path(parameters["Key"]).name).read_bytes()}
        getattr(getattr(cloud, service), xform_name(operation))(**parameters)
        cloud.gaps.finish()


@pytest.fixture
def account(cloud):
    replay(cloud, "format_1.json")
    return cloud


def test_an_endpoint_that_was_left_in_the_middle_of_a_change_of_type(account):
    status = account.ok("status", "chat", "--json").json
    assert (status["managed"], status["instance_type"], status["scaling_set_aside"]) == (True, "ml.g6.xlarge", True)
    account.ok("deploy", "chat")
    assert account.endpoint()["EndpointConfigName"] == status["release"]
    assert account.scalable()["endpoint/chat/variant/AllTraffic"] == (2, 5, ["mainstay-concurrency"])
    assert account.alarms()["mainstay/chat/latency"]["Threshold"] == 3000
    account.ok("rollback", "chat")
    assert account.variant()["InstanceType"] == "ml.g5.xlarge"


@pytest.mark.slow
def test_endpoints_that_were_taken_over_from_tgi(cloud):
    """0.1 took both over, and then updated `live` with a canary. It knew nothing of a queue's alarms."""
    cloud.tgi("live")
    cloud.tgi("queue", scaled=False, **QUEUE)
    of_tgi = cloud.inventory()
    replay(cloud, "format_1_takeovers.json")
    for name in ("live", "queue"):
        release = cloud.ok("status", name, "--json").json["release"]
        environment = cloud.environment(name)
        cloud.ok("deploy", name)
        assert cloud.endpoint(name)["EndpointConfigName"] == release  # an upgrade alone starts no containers
        cloud.ok("deploy", name, "--env", "A=2", "--instance-type", "g6.2xlarge,g5.2xlarge")
        assert (cloud.environment(name)["A"], cloud.tags(name)["mainstay:format"]) == ("2", "2")
        cloud.ok("rollback", name)
        assert (cloud.endpoint(name)["EndpointConfigName"], cloud.environment(name)) == (release, environment)
    alarms = cloud.alarms()
    assert (alarms["mainstay/queue/backlog"]["AlarmActions"], "mainstay/queue/latency" in alarms) == ([TOPIC], False)
    cloud.ok("rollback", "live", "--to", "live-tgi")
    for name in ("live", "queue"):
        cloud.ok("delete", name, "--yes")
    assert cloud.inventory() == of_tgi - {"endpoint queue"}


def test_an_endpoint_that_scales_to_zero_and_the_deletion_of_both(account):
    assert account.ok("status", "idle", "--json").json["kind"] == "scale-to-zero"
    assert account.ok("deploy", "idle").operations == ["PutMetricAlarm"]  # the replayed wake policy has another ARN
    account.ok("deploy", "idle", "--env", "A=1")
    needs = account.gaps.components["idle"]["Specification"]["ComputeResourceRequirements"]
    assert needs["MinMemoryRequiredInMb"] == 8192
    assert account.environment("idle")["A"] == "1"
    assert account.environment("idle")["MAINSTAY_ADAPTER_ROUTES"] == "true"  # which the first deploy left alone
    account.ok("deploy", "idle", "--memory-mb", "2000")
    account.ok("rollback", "idle", "--to", "idle-951c8bb174")
    assert account.gaps.components["idle"]["Specification"]["ComputeResourceRequirements"] == needs
    assert "A" not in account.environment("idle")
    for name in ("chat", "idle"):
        account.ok("delete", name, "--yes")
    assert account.inventory() == set()


def test_a_later_format_is_refused_and_not_misread(cloud):
    cloud.ok(*cloud.new(), "--no-monitoring")
    cloud.sagemaker.add_tags(
        ResourceArn=cloud.endpoint()["EndpointArn"], Tags=[{"Key": "mainstay:format", "Value": "3"}]
    )
    for command in (("deploy", "chat"), ("rollback", "chat"), ("delete", "chat", "--yes")):
        assert "reads formats up to 2: upgrade it" in cloud.refused(*command)
