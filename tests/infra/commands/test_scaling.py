import pytest

from tests.infra.cloud import GPU_IMAGE, ROLE

pytestmark = pytest.mark.slow

VARIANT = "endpoint/chat/variant/AllTraffic"


def test_autoscaling_is_set_changed_and_removed_without_new_containers(cloud):
    first = cloud.ok(*cloud.new(), "--min-instances", "2", "--max-instances", "4")
    assert cloud.variant()["InitialInstanceCount"] == 2
    assert cloud.scalable() == {VARIANT: (2, 4, ["mainstay-concurrency"])}
    policy = first.sent("PutScalingPolicy")["TargetTrackingScalingPolicyConfiguration"]
    assert (policy["TargetValue"], policy["PredefinedMetricSpecification"]["PredefinedMetricType"]) == (
        16,
        "SageMakerVariantConcurrentRequestsPerModelHighResolution",
    )
    assert cloud.ok("deploy", "chat", "--max-instances", "8").operations == ["RegisterScalableTarget"]
    assert cloud.ok("deploy", "chat", "--target-concurrency", "4").operations == ["PutScalingPolicy"]

    capacity = [{"VariantName": "AllTraffic", "DesiredInstanceCount": 7}]
    cloud.sagemaker.update_endpoint_weights_and_capacities(EndpointName="chat", DesiredWeightsAndCapacities=capacity)
    assert cloud.ok("deploy", "chat").calls == []
    cloud.ok("deploy", "chat", "--env", "A=1")
    assert cloud.endpoint()["ProductionVariants"][0]["CurrentInstanceCount"] == 7

    cloud.ok("deploy", "chat", "--instances", "1")
    assert (cloud.scalable(), cloud.endpoint()["ProductionVariants"][0]["CurrentInstanceCount"]) == ({}, 1)


def test_scaling_comes_back_after_a_change_of_type_whether_it_fails_succeeds_or_is_undone(cloud):
    cloud.tgi("chat")
    scaling = cloud.scalable()
    command = ("deploy", "--from-endpoint", "chat", "--image", GPU_IMAGE, "--instance-type", "g6.xlarge", "--yes")
    cloud.gaps.failures = ["Insufficient capacity."]
    assert cloud.run(*command).status == 1
    assert (cloud.variant()["InstanceType"], cloud.scalable()) == ("ml.g5.2xlarge", scaling)
    cloud.ok(*command)
    assert (cloud.variant()["InstanceType"], cloud.scalable()) == ("ml.g6.xlarge", scaling)
    cloud.ok("rollback", "chat")
    assert (cloud.variant()["InstanceType"], cloud.scalable()) == ("ml.g5.2xlarge", scaling)
    assert not [key for key in cloud.tags() if key.startswith("mainstay:scaling")]


def test_scale_to_zero_through_its_whole_life(cloud):
    command = (*cloud.new(), "--scale-to-zero", "--max-instances", "2", "--subnets=subnet-1", "--security-groups=sg-1")
    created = cloud.ok(*command)
    assert "Callers must pass InferenceComponentName=chat." in created.out
    config, first = created.sent("CreateEndpointConfig"), cloud.model()["ModelName"]
    assert (config["ExecutionRoleArn"], config["VpcConfig"]["Subnets"]) == (ROLE, ["subnet-1"])
    assert "ModelName" not in config["ProductionVariants"][0]
    assert config["ProductionVariants"][0]["ManagedInstanceScaling"] == {
        "Status": "ENABLED",
        "MinInstanceCount": 0,
        "MaxInstanceCount": 3,
    }
    assert created.sent("CreateInferenceComponent")["Specification"] == {
        "ModelName": first,
        "ComputeResourceRequirements": {"MinMemoryRequiredInMb": 1024, "NumberOfAcceleratorDevicesRequired": 1},
        "StartupParameters": {
            "ModelDataDownloadTimeoutInSeconds": 660,
            "ContainerStartupHealthCheckTimeoutInSeconds": 660,
        },
    }
    assert cloud.scalable() == {"inference-component/chat": (0, 2, ["mainstay-concurrency", "mainstay-wake"])}
    policies = cloud.scaling.describe_scaling_policies(ServiceNamespace="sagemaker")["ScalingPolicies"]
    wake = cloud.alarms()["mainstay/chat/wake"]
    assert wake["AlarmActions"] == [each["PolicyARN"] for each in policies if each["PolicyType"] == "StepScaling"]
    assert (wake["MetricName"], wake["Threshold"]) == ("NoCapacityInvocationFailures", 1)
    assert cloud.ok(*command).calls == cloud.ok("deploy", "chat").calls == []

    cloud.gaps.failures, cloud.gaps.container_log = ["An alarm fired."], ["out of memory"]
    failed = cloud.run("deploy", "chat", "--env", "A=1")
    assert f"the component chat was rolled back, and still serves {first}" in failed.err
    assert failed.err.endswith("out of memory\n")
    cloud.scale(2)
    updated = cloud.ok("deploy", "chat", "--env", "A=2")
    assert "UpdateEndpoint" not in updated.operations
    assert len(updated.sent("UpdateInferenceComponent")["DeploymentConfig"]["AutoRollbackConfiguration"]["Alarms"]) == 3
    cloud.ok("rollback", "chat")
    assert cloud.model()["ModelName"] == first

    widened = cloud.ok("deploy", "chat", "--max-instances", "4")
    assert "UpdateInferenceComponent" not in widened.operations
    assert len(widened.sent("UpdateEndpoint")["DeploymentConfig"]["AutoRollbackConfiguration"]["Alarms"]) == 3
    assert "cannot change in place" in cloud.refused("deploy", "chat", "--instance-type", "ml.g6.xlarge")
    cloud.ok("delete", "chat", "--yes")
    assert cloud.inventory() == set()
