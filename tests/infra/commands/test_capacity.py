"""Instance pools, rolling updates and capacity reservations."""

import pytest

from tests.infra.cloud import CPU_IMAGE, GPU_IMAGE, LLAMA_8B, REGISTRY, checkpoint
from tests.infra.gaps import types_of

pytestmark = pytest.mark.slow


def test_pools_are_added_to_an_endpoint_that_scales_and_rolled_back(cloud):
    cloud.ok(*cloud.new(), "--max-instances", "4", "--no-monitoring")
    cloud.scale(3)
    scaling = cloud.scalable()
    command = ("deploy", "chat", "--instance-type", "g6.xlarge, ml.g5.xlarge")
    pooled = cloud.ok(*command)
    assert all(f"The model fits ml.{name}.xlarge" in pooled.err for name in ("g6", "g5"))
    variant = cloud.variant()
    assert variant["InstancePools"] == [
        {"InstanceType": "ml.g6.xlarge", "Priority": 1},
        {"InstanceType": "ml.g5.xlarge", "Priority": 2},
    ]
    assert (variant["VariantInstanceProvisionTimeoutInSeconds"], cloud.tags()["mainstay:format"]) == (1200, "2")
    assert cloud.ok(*command).calls == cloud.ok("deploy", "chat").calls == []
    assert "3 of 3 (0 ml.g6.xlarge, 3 ml.g5.xlarge)" in cloud.ok("status", "chat").out
    assert "3 ml.g6.xlarge, ml.g5.xlarge" in cloud.ok("list").out
    cloud.ok("rollback", "chat")
    assert (types_of(cloud.variant()), cloud.scalable(), cloud.gaps.fleets) == (["ml.g5.xlarge"], scaling, [3, 3])


def test_every_type_must_suit(cloud, tmp_path):
    cloud.push("cuda12", "12.8")
    large = checkpoint(tmp_path / "large", LLAMA_8B)
    for options, words in [
        (("g6.xlarge,g4dn.xlarge", "--model", large), "does not fit ml.g4dn.xlarge"),
        (("g5.12xlarge,g6.xlarge", "--model", large, "--env", "SM_NUM_GPUS=4"), "on ml.g6.xlarge, --num-shard"),
        (("g6.xlarge,g7e.2xlarge", "--image", f"{REGISTRY}:cuda12"), "no driver for the GPUs of ml.g7e.2xlarge"),
        (("g6.xlarge,c7i.xlarge", "--skip-checks"), "only one of ml.g6.xlarge and ml.c7i.xlarge has a GPU"),
        (("c7i.xlarge,c7g.xlarge", "--image", CPU_IMAGE), "ml.c7g.xlarge is arm64"),
        (("g6.xlarge,ml.g6.xlarge",), "up to 5 different types"),
        (("g5.xlarge,g5.2xlarge,g5.4xlarge,g6.xlarge,g6.2xlarge,g6.4xlarge",), "up to 5 different types"),
        (("g6.xlarge,g5.xlarge", "--reservation", cloud.reserve()), "a reservation is for one instance type"),
    ]:
        assert words in cloud.refused(*cloud.new(), "--instance-type", *options)


def test_a_component_has_a_specification_for_each_type(cloud):
    def needs():
        specifications = cloud.gaps.components["chat"]["Specifications"]
        return {each["InstanceType"]: sorted(each["ComputeResourceRequirements"].values()) for each in specifications}

    command = (*cloud.new(), "--scale-to-zero", "--instance-type", "g6e.xlarge,g5.12xlarge", "--no-monitoring")
    cloud.ok(*command)
    first = needs()
    assert first == {"ml.g6e.xlarge": [1, 1024], "ml.g5.12xlarge": [4, 1024]}
    assert cloud.ok(*command).calls == []
    assert "below the 32768 of ml.g6e.xlarge" in cloud.refused("deploy", "chat", "--memory-mb", 40000)

    cloud.s3.create_bucket(Bucket="adapters")
    cloud.s3.put_object(Bucket="adapters", Key="a.tar.gz")
    adapter = {"BaseInferenceComponentName": "chat", "Container": {"ArtifactUrl": "s3://adapters/a.tar.gz"}}
    cloud.sagemaker.create_inference_component(InferenceComponentName="sql", EndpointName="chat", Specification=adapter)
    cloud.ok("deploy", "chat", "--memory-mb", 2000, "--bake-seconds", 0)
    assert needs() == {"ml.g6e.xlarge": [1, 2000], "ml.g5.12xlarge": [4, 2000]}
    cloud.ok("rollback", "chat")
    assert (needs(), cloud.ok("deploy", "chat").calls) == (first, [])
    assert list(cloud.ok("status", "chat", "--json").json["adapters"]) == ["sql"]


def test_pools_are_taken_over_in_their_order_unless_they_have_models_of_their_own(cloud):
    pools = [{"InstanceType": "ml.g5.xlarge", "Priority": 4}, {"InstanceType": "ml.g6.xlarge", "Priority": 2}]
    cloud.tgi("old", scaled=False, variant={"InstancePools": pools})
    cloud.tgi("mixed", scaled=False, variant={"InstancePools": [pools[0] | {"ModelNameOverride": "old-tgi"}]})
    command = ("deploy", "--image", GPU_IMAGE, "--no-monitoring", "--yes", "--from-endpoint")
    assert "a model for each instance type" in cloud.refused(*command, "mixed")
    cloud.ok(*command, "old")
    assert cloud.variant("old")["InstancePools"] == pools
    assert cloud.ok("status", "old", "--json").json["instance_type"] == "ml.g6.xlarge"


def test_a_rolling_update_and_its_rollback_need_one_batch_more(cloud):
    def batches(*command):
        policy = cloud.ok(*command).sent("UpdateEndpoint")["DeploymentConfig"]["RollingUpdatePolicy"]
        assert policy["RollbackMaximumBatchSize"] == policy["MaximumBatchSize"]
        return *policy["MaximumBatchSize"].values(), policy["WaitIntervalInSeconds"]

    new = (*cloud.new(), "--no-monitoring", "--rolling-percent", 50)
    assert "needs two instances or more" in cloud.refused(*new)
    assert "copies always roll" in cloud.refused(*new, "--scale-to-zero")
    assert "pass one" in cloud.refused(*new, "--instances", 4, "--canary-percent", 25)
    assert "from 5 to 50" in cloud.refused(*new, "--rolling-percent", 4)
    cloud.ok(*new, "--max-instances", 20)
    assert "all at once, to a second instance" in cloud.ok("deploy", "chat", "--env", "A=1").err
    cloud.scale(4)
    assert batches("deploy", "chat", "--env", "A=2") == ("CAPACITY_PERCENT", 50, 300)
    assert cloud.ok("deploy", "chat", "--rolling-percent", 50).calls == []
    cloud.scale(3)
    assert batches("rollback", "chat") == ("INSTANCE_COUNT", 1, 0)
    cloud.scale(20)
    slowly = ("--rolling-percent", 5, "--bake-seconds", 1800)
    assert "would outlast the 8 hours" in cloud.refused("deploy", "chat", "--env", "A=3", *slowly)
    sent = cloud.ok("deploy", "chat", "--env", "A=3", "--rolling-percent", 0).sent("UpdateEndpoint")
    assert "BlueGreenUpdatePolicy" in sent["DeploymentConfig"]


def test_a_reservation_must_hold_the_endpoint(cloud):
    new = (*cloud.new(), "--no-monitoring", "--instances", 3, "--reservation")
    plan = cloud.reserve()
    for arn, words in [
        (cloud.reserve("late", Status="Scheduled"), "is Scheduled"),
        (cloud.reserve("jobs", TargetResources=["training-job"]), "not for endpoints"),
        (cloud.reserve("other", instance_type="ml.p5.48xlarge"), "is for ml.p5.48xlarge, and not ml.g5.xlarge"),
        (cloud.reserve("small", count=2), "has 2 instances, and the endpoint could have 3"),
        (cloud.reserve("busy", AvailableInstanceCount=1), "has 1 free instances"),
        (plan + "-typo", "there is no training plan plan-typo"),
        (plan.replace("us-east-1", "eu-west-1"), "is in eu-west-1"),
        ("cr-0123456789", "must be a training plan's ARN"),
    ]:
        assert words in cloud.refused(*new, arn)
    cloud.ok(*new, plan)
    reservation = {"CapacityReservationPreference": "capacity-reservations-only", "MlReservationArn": plan}
    assert cloud.variant()["CapacityReservationConfig"] == reservation
    assert f"{plan}, with 1 free" in cloud.ok("status", "chat").out
    update = ("deploy", "chat", "--env", "A=1", "--dry-run")
    assert "starts 3 beside the old instances, and the reservation has 1 free" in cloud.ok(*update).err
    assert "beside the old instances" not in cloud.ok(*update, "--rolling-percent", 25).err

    cloud.reserve(Status="Expired")
    assert "--reservation '' moves to on-demand" in cloud.refused(*update)
    cloud.ok("deploy", "chat", "--reservation", "")
    assert "CapacityReservationConfig" not in cloud.variant()
