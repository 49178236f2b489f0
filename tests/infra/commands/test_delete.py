import pytest

from tests.infra.cloud import BUCKET, GPU_IMAGE, ROLE, TOKEN

pytestmark = pytest.mark.slow


def test_only_what_carries_the_tag_goes(cloud):
    cloud.tgi()
    cloud.ok(*cloud.new("chat-2"))
    cloud.sagemaker.create_model(
        ModelName="chat-0123456789", ExecutionRoleArn=ROLE, PrimaryContainer={"Image": GPU_IMAGE}
    )
    alarm = {"MetricName": "m", "Namespace": "n", "EvaluationPeriods": 1, "ComparisonOperator": "LessThanThreshold"}
    cloud.cloudwatch.put_metric_alarm(AlarmName="mainstay/chat/mine", **alarm)
    cloud.s3.put_object(Bucket=BUCKET, Key="mainstay/123456789012/us-east-1/chat/notes.txt", Body=b"mine")
    others = cloud.inventory()
    cloud.ok(*cloud.new(), "--max-instances", "2")
    cloud.ok(*cloud.new(), "--bucket", "s3://models/")

    assert "pass --yes" in cloud.refused("delete", "chat")
    assert "leaves it and all that it uses alone" in cloud.refused("delete", "old", "--yes")
    dry = cloud.ok("delete", "chat", "--dry-run")
    assert dry.calls == []
    done = cloud.ok("delete", "chat", "--yes")
    assert len(done.calls) == len([line for line in dry.out.splitlines() if not line.startswith("wait")])
    assert cloud.inventory() == others
    assert cloud.ok("delete", "chat", "--json").json["changed"] is False


def test_a_dashboard_or_alarm_of_the_users_is_not_overwritten(cloud):
    cloud.cloudwatch.put_dashboard(DashboardName="mainstay_us-east-1_chat", DashboardBody="{}")
    assert "mainstay_us-east-1_chat exists without the tag" in cloud.refused(*cloud.new())
    assert cloud.ok("delete", "chat", "--yes").calls == []


def test_an_endpoint_whose_model_has_gone_can_be_deleted(cloud):
    cloud.ok(*cloud.new(), "--max-instances", "2")
    cloud.sagemaker.delete_model(ModelName=cloud.model()["ModelName"])
    assert "no longer exists" in cloud.refused("deploy", "chat")
    cloud.ok("delete", "chat", "--yes")
    assert cloud.inventory() == set()


def test_another_component_on_the_endpoint_stops_it(cloud):
    cloud.ok(*cloud.new(), "--scale-to-zero", "--no-monitoring")
    cloud.sagemaker.create_inference_component(
        InferenceComponentName="lodger",
        EndpointName="chat",
        Specification={"ModelName": cloud.model()["ModelName"]},
        RuntimeConfig={"CopyCount": 1},
    )
    assert "also serves lodger" in cloud.refused("delete", "chat", "--yes")


def test_a_takeover_that_failed_is_cleared_up_and_tgi_goes_on_serving(cloud):
    cloud.tgi()
    theirs, cloud.gaps.failures = cloud.inventory(), ["An alarm fired."]
    assert cloud.run("deploy", "--from-endpoint", "old", "--image", GPU_IMAGE, "--yes").status == 1
    assert "goes on serving" in cloud.ok("delete", "old", "--yes").out
    assert cloud.inventory() == theirs


def test_a_model_that_another_endpoint_runs_stops_it(cloud):
    cloud.ok(*cloud.new())
    cloud.sagemaker.create_endpoint(EndpointName="theirs", EndpointConfigName=cloud.endpoint()["EndpointConfigName"])
    assert "the endpoint theirs also runs chat-" in cloud.refused("delete", "chat", "--yes")


def test_every_other_use_of_a_model_an_upload_or_a_secret_stops_it(cloud):
    cloud.ok(*cloud.new(), "--no-monitoring", "--env", f"HF_TOKEN={TOKEN}")
    ours, container = cloud.model()["ModelName"], cloud.model()["PrimaryContainer"]
    for name, parts in {
        "plain": {},
        "same-upload": {"ModelDataSource": container["ModelDataSource"]},
        "same-secret": {"Environment": container["Environment"]},
    }.items():
        cloud.sagemaker.create_model(
            ModelName=name, ExecutionRoleArn=ROLE, PrimaryContainer={"Image": GPU_IMAGE} | parts
        )
    hosted = {"VariantName": "AllTraffic", "InstanceType": "ml.g5.xlarge", "InitialInstanceCount": 1}
    plain = hosted | {"ModelName": "plain"}
    pool = {"InstanceType": "ml.g6.xlarge", "Priority": 1, "ModelNameOverride": ours}
    pooled = {"VariantName": "AllTraffic", "ModelName": "plain", "InitialInstanceCount": 1, "InstancePools": [pool]}
    for name, variant, more, words in [
        ("shadow", plain, {"ShadowProductionVariants": [hosted | {"ModelName": ours}]}, f"also runs {ours}"),
        (
            "pool",
            pooled,
            {},
            f"also runs {ours}",
        ),
        ("upload", hosted | {"ModelName": "same-upload"}, {}, "also reads s3://"),
        ("secret", hosted | {"ModelName": "same-secret"}, {}, "also reads arn:aws:secretsmanager"),
        ("component", hosted, {"ExecutionRoleArn": ROLE}, f"also runs {ours}"),
    ]:
        cloud.sagemaker.create_endpoint_config(EndpointConfigName=name, ProductionVariants=[variant], **more)
        cloud.sagemaker.create_endpoint(EndpointName=name, EndpointConfigName=name)
        cloud.gaps.finish()
        if name == "component":
            cloud.sagemaker.create_inference_component(
                InferenceComponentName="lodger",
                EndpointName=name,
                Specification={"ModelName": ours},
                RuntimeConfig={"CopyCount": 1},
            )
        assert f"the endpoint {name} {words}" in cloud.refused("delete", "chat", "--yes")
        del cloud.gaps.backend.endpoints[name]

    cloud.sagemaker.update_endpoint(EndpointName="chat", EndpointConfigName="upload")
    assert "the endpoint chat also reads s3://" in cloud.refused("delete", "chat", "--yes")
