"""Asynchronous endpoints, from `deploy --async` to `delete`."""

import json
from datetime import UTC, datetime, timedelta

import pytest
from botocore.stub import ANY, Stubber

from tests.infra.cloud import BUCKET, CPU_IMAGE, GPU_IMAGE, TOPIC

pytestmark = pytest.mark.slow

VARIANT = "endpoint/chat/variant/AllTraffic"
FOLDER = f"s3://{BUCKET}/mainstay-async/chat"
POLICIES = ["mainstay-concurrency", "mainstay-wake"]
# All that SageMaker's guide says it publishes for an asynchronous endpoint, with the dimensions of each.
OF_THE_QUEUE = {
    "ApproximateBacklogSize",
    "ApproximateBacklogSizePerInstance",
    "ApproximateAgeOfOldestRequest",
    "HasBacklogWithoutCapacity",
}
OF_THE_VARIANT = {
    *("Invocation4XXErrors", "Invocation5XXErrors", "ModelLatency", "TimeInBacklog", "TotalProcessingTime"),
    *("RequestDownloadFailures", "ResponseUploadFailures", "NotificationFailures", "ExpiredRequests"),
    *("RequestDownloadLatency", "ResponseUploadLatency", "InvocationFailures", "InvocationsProcesssed"),
    "InvocationsProcessed",  # the same, as users report it
}


def sagemaker_metrics(value):
    """Each metric of SageMaker's that a call names, at any depth, with the names of its dimensions."""
    if isinstance(value, dict):
        if value.get("Namespace") == "AWS/SageMaker":
            yield value["MetricName"], [dimension["Name"] for dimension in value["Dimensions"]]
        yield from sagemaker_metrics(json.loads(value.get("DashboardBody", "null")))
        yield from sagemaker_metrics(list(value.values()))
    elif isinstance(value, list | tuple):
        if value and value[0] == "AWS/SageMaker" and isinstance(value[-1], dict):
            yield value[1], value[2:-1:2]
        for inner in value:
            yield from sagemaker_metrics(inner)


def test_its_whole_life(cloud):
    command = (*cloud.new(), "--async", "--max-instances", "3", "--alarm-topic", TOPIC, "--backlog-alarm-seconds", 600)
    created = cloud.ok(*command)
    assert f"The answers go to {FOLDER}/outputs/" in created.out
    assert f"do not allow s3:PutObject on arn:aws:s3:::{BUCKET}/mainstay-async/chat/failures/*" in created.err
    assert cloud.config()["AsyncInferenceConfig"] == {
        "OutputConfig": {"S3OutputPath": f"{FOLDER}/outputs/", "S3FailurePath": f"{FOLDER}/failures/"},
        "ClientConfig": {"MaxConcurrentInvocationsPerInstance": 32},
    }
    environment = cloud.environment()
    assert (environment["MAINSTAY_INVOCATION_SECONDS"], environment["PAYLOAD_LIMIT"]) == ("0", "67108864")
    assert (cloud.scalable(), cloud.is_woken()) == ({VARIANT: (0, 3, POLICIES)}, True)
    kinds = {name.rpartition("/")[2] for name in cloud.alarms() if name.startswith("mainstay/")}
    assert kinds == {"errors", "5xx", "overloaded", "restarts", "degraded", "backlog", "expired", "wake"}
    assert ("RoutingConfig" in cloud.variant(), cloud.tags()["mainstay:format"]) == (False, "2")
    assert cloud.ok(*command).calls == cloud.ok("deploy", "chat").calls == []

    cloud.scale(0)
    updated = cloud.ok("deploy", "chat", "--env", "A=1")
    cloud.scale(0)
    cloud.ok("rollback", "chat")
    assert (cloud.gaps.fleets, "A" in cloud.environment(), cloud.is_woken()) == ([1, 1], False, True)
    backlog = cloud.alarms()["mainstay/chat/backlog"]
    assert (backlog["Threshold"], backlog["AlarmActions"]) == (600, [TOPIC])
    named = list(sagemaker_metrics(created.calls + updated.calls))
    assert {name for name, dimensions in named if dimensions == ["EndpointName"]} == OF_THE_QUEUE
    failure_share = {name for name, _ in sagemaker_metrics(cloud.alarms()["mainstay/chat/5xx"])}
    assert {"InvocationsProcessed", "InvocationsProcesssed"} <= failure_share
    for name, dimensions in named:
        assert name in OF_THE_QUEUE or (name in OF_THE_VARIANT and dimensions == ["EndpointName", "VariantName"])

    point = {"MetricName": "ApproximateBacklogSize", "Dimensions": [{"Name": "EndpointName", "Value": "chat"}]}
    point |= {"Value": 7, "Timestamp": datetime.now(UTC) - timedelta(minutes=1)}
    cloud.cloudwatch.put_metric_data(Namespace="AWS/SageMaker", MetricData=[point])
    status = cloud.ok("status", "chat").out
    assert ("7 waiting or running" in status, f"{FOLDER}/failures/" in status) == (True, True)
    assert "1 ml.g5.xlarge (async)" in cloud.ok("list").out
    assert "an asynchronous endpoint cannot stream" in cloud.refused("bench", "chat")

    cloud.s3.put_object(Bucket=BUCKET, Key="mainstay-async/chat/outputs/1.out", Body=b"{}")
    cloud.ok("delete", "chat", "--yes")
    assert cloud.inventory() == {f"{FOLDER}/outputs/1.out"}


def test_it_still_wakes_after_a_change_of_type_that_fails_and_not_with_a_fixed_count(cloud):
    cloud.ok(*cloud.new(), "--async", "--no-monitoring")
    cloud.scale(0)
    cloud.gaps.failures = ["Insufficient capacity."]
    assert cloud.run("deploy", "chat", "--instance-type", "g6.xlarge").status == 1
    assert (cloud.scalable(), cloud.is_woken()) == ({VARIANT: (0, 1, POLICIES)}, True)
    cloud.ok("deploy", "chat", "--instances", "2")
    assert (cloud.scalable(), cloud.alarms()) == ({}, {})
    assert cloud.endpoint()["ProductionVariants"][0]["CurrentInstanceCount"] == 2
    cloud.ok("deploy", "chat", "--scale-to-zero")
    assert (cloud.scalable(), cloud.is_woken(), cloud.gaps.components) == ({VARIANT: (0, 2, POLICIES)}, True, {})


def test_its_options_and_the_server_takes_as_many_calls_as_are_sent(cloud):
    cloud.s3.create_bucket(Bucket="results")
    new = (*cloud.new(), "--async", "--no-monitoring", "--env", "MAX_CONCURRENT_REQUESTS=8")
    assert "those over MAX_CONCURRENT_REQUESTS=8 would fail" in cloud.refused(*new, "--async-concurrency", 9)
    assert "there is no bucket typo" in cloud.refused(*new, "--async-output", "s3://typo")
    cloud.ok(*new, "--async-output", "s3://results/my answers", "--async-error-topic", TOPIC)
    queue = cloud.config()["AsyncInferenceConfig"]
    assert queue["ClientConfig"] == {"MaxConcurrentInvocationsPerInstance": 8}
    assert queue["OutputConfig"] == {
        "S3OutputPath": "s3://results/my answers/",
        "S3FailurePath": "s3://results/my answers/failures/",
        "NotificationConfig": {"ErrorTopic": TOPIC},
    }
    cloud.ok("deploy", "chat", "--async-output", "s3://results", "--async-error-topic=", "--async-concurrency", 200)
    output = {"S3OutputPath": "s3://results/", "S3FailurePath": "s3://results/failures/"}
    assert cloud.config()["AsyncInferenceConfig"]["OutputConfig"] == output
    assert cloud.environment()["MAX_CONCURRENT_REQUESTS"] == "200"


def test_what_does_not_go_with_it_is_refused(cloud):
    new = (*cloud.new(), "--skip-checks")
    for options, words in [
        (("--async-concurrency", 4), "--async-concurrency goes with --async"),
        (("--min-instances", 0, "--max-instances", 2), "--min-instances 0 goes with --async"),
        (("--backlog-alarm-seconds", 60), "goes with --async"),
        (("--async", "--routing", "random"), "share a queue"),
        (("--async", "--latency-alarm-seconds", 5), "a queue has --backlog-alarm-seconds"),
        (("--async", "--instances", 1, "--min-instances", 0), "pass one of them"),
        (("--async", "--async-output", "results/answers"), "must be an s3:// address"),
    ]:
        assert words in cloud.refused(*new, *options)
    serverless = ("deploy", "small", "--image", CPU_IMAGE, "--model", cloud.folder, "--role", "serving", "--serverless")
    assert "which a serverless one cannot" in cloud.refused(*serverless, "--async")


def test_copies_to_and_from_a_queue(cloud):
    cloud.tgi()
    cloud.ok("deploy", "chat", "--from-endpoint", "old", "--image", GPU_IMAGE, "--async", "--no-monitoring", "--yes")
    assert cloud.scalable()["endpoint/chat/variant/primary"] == (0, 6, POLICIES)
    assert cloud.s3.head_bucket(Bucket=BUCKET)
    assert "between real-time and asynchronous in place" in cloud.refused("deploy", "chat", "--no-async")

    twin = cloud.ok("deploy", "twin", "--from-endpoint", "chat", "--yes")
    assert ("chat" in json.dumps(twin.calls), cloud.is_woken("twin")) == (False, True)

    cloud.ok("deploy", "live", "--from-endpoint", "chat", "--no-async", "--yes")
    assert cloud.scalable()["endpoint/live/variant/primary"] == (1, 6, ["mainstay-concurrency"])
    assert not {"MAINSTAY_INVOCATION_SECONDS", "PAYLOAD_LIMIT"} & cloud.environment("live").keys()
    assert ("AsyncInferenceConfig" in cloud.config("live"), cloud.tags("live")["mainstay:format"]) == (False, "1")


def test_a_queue_that_is_given_back_to_tgi_still_wakes(cloud):
    cloud.tgi("chat", scaled=False, AsyncInferenceConfig={"OutputConfig": {"S3OutputPath": "s3://models/answers"}})
    cloud.ok("deploy", "--from-endpoint", "chat", "--image", GPU_IMAGE, "--scale-to-zero", "--no-monitoring", "--yes")
    cloud.ok("rollback", "chat")
    cloud.ok("delete", "chat", "--yes")
    assert (cloud.endpoint()["EndpointConfigName"], cloud.is_woken()) == ("chat-tgi", True)


def test_invoke_finds_that_it_is_one_and_uploads_beside_the_answers(cloud):
    cloud.tgi("chat", scaled=False, AsyncInferenceConfig={"OutputConfig": {"S3OutputPath": "s3://models/answers"}})
    cloud.scale(0)
    cloud.s3.put_object(Bucket="models", Key="answers/1.out", Body=b'[{"generated_text": "Hi"}]')
    before = cloud.objects()
    sent = {"EndpointName": "chat", "ContentType": "application/json", "InvocationTimeoutSeconds": 3600}
    with Stubber(getattr(cloud, "sagemaker-runtime")) as runtime:
        reply = {"InferenceId": "1", "OutputLocation": "s3://models/answers/1.out"}
        runtime.add_response("invoke_endpoint_async", reply, sent | {"InputLocation": ANY})
        result = cloud.ok("invoke", "chat", "long " * 30_000)
    assert (result.out, cloud.objects()) == ("Hi\n", before)
    assert result.sent("InvokeEndpointAsync")["InputLocation"].startswith("s3://models/mainstay-async/chat/inputs/")
    assert ("has scaled to zero" in result.err, "no path for failures" in result.err) == (True, True)
