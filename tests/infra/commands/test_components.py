"""Updates of an endpoint that scales to zero."""

import pytest
from moto.cloudwatch.models import cloudwatch_backends

from mainstay.infra.aws import uploads, waiting
from tests.infra.cloud import CPU_IMAGE, REGISTRY, ROLE, weights
from tests.infra.gaps import ACCOUNT, REGION

pytestmark = pytest.mark.slow


def needs(cloud, name="chat"):
    return cloud.gaps.components[name]["Specification"]["ComputeResourceRequirements"]


def test_a_copy_reserves_little_memory_and_keeps_what_it_was_given(cloud):
    cloud.ok(*cloud.new(), "--scale-to-zero", "--instance-type", "g6e.xlarge", "--no-monitoring")
    assert needs(cloud)["MinMemoryRequiredInMb"] == 1024
    assert "MemoryMb: 1024 -> 5000" in cloud.ok("deploy", "chat", "--memory-mb", "5000").err
    cloud.gaps.components["chat"]["Specification"]["DataCacheConfig"] = {"EnableCaching": False}
    sent = cloud.ok("deploy", "chat", "--env", "A=1").sent("UpdateInferenceComponent")["Specification"]
    assert (needs(cloud)["MinMemoryRequiredInMb"], sent["DataCacheConfig"]) == (5000, {"EnableCaching": False})

    on_cpus = ("--image", CPU_IMAGE, "--instance-type", "m5.xlarge", "--model", cloud.folder, "--yes")
    cloud.ok("deploy", "cpu", "--from-endpoint", "chat", *on_cpus)
    assert needs(cloud, "cpu") == {"MinMemoryRequiredInMb": 16384 // 3}


def test_with_no_copy_every_update_is_proved_by_one(cloud):
    cloud.ok(*cloud.new(), "--scale-to-zero", "--no-monitoring")
    cloud.scale(0)
    cloud.gaps.failures = ["The container did not pass the ping health check."]
    failed = cloud.run("deploy", "chat", "--env", "A=bad")
    assert (failed.status, failed.out) == (1, "")
    assert cloud.ok("status", "chat", "--json").json["scaling"]["suspended"] == {}

    for command in (("deploy", "chat", "--env", "A=1"), ("rollback", "chat"), ("deploy", "chat", "--max-instances", 4)):
        cloud.scale(0)
        result = cloud.ok(*command)
        states = [sent["SuspendedState"] for operation, sent in result.calls if operation == "RegisterScalableTarget"]
        assert states == [{"DynamicScalingInSuspended": True}, {"DynamicScalingInSuspended": False}]
        assert cloud.gaps.components["chat"]["RuntimeConfig"]["CurrentCopyCount"] == 1


def test_a_lone_copy_is_watched_and_rolled_back_from_here(cloud, monkeypatch):
    first = cloud.ok(*cloud.new(), "--scale-to-zero", "--json").json["release"]
    watch = waiting.for_alarm

    def interrupt(aws, step):
        raise KeyboardInterrupt

    monkeypatch.setattr(waiting, "for_alarm", interrupt)
    assert cloud.run("deploy", "chat", "--env", "A=bad").status == 130
    assert cloud.environment()["A"] == "bad"

    def fire(aws, step):
        cloudwatch_backends[ACCOUNT][REGION].alarms["mainstay/chat/rollback-5xx"].state_value = "ALARM"
        return watch(aws, step)

    monkeypatch.setattr(waiting, "for_alarm", fire)
    result = cloud.run("deploy", "chat", "--env", "A=bad")
    assert f"was rolled back, and still serves {first}: mainstay/chat/rollback-5xx fired" in result.err
    assert (result.status, cloud.model()["ModelName"]) == (1, first)
    assert "UpdateInferenceComponent" not in cloud.ok("deploy", "chat").operations
    assert "mainstay:baking" not in cloud.tags()


def test_a_release_that_is_failing_does_not_turn_back_its_fix(cloud):
    cloud.ok(*cloud.new(), "--scale-to-zero", "--max-instances", "2")
    cloud.scale(2)
    cloud.cloudwatch.set_alarm_state(AlarmName="mainstay/chat/5xx", StateValue="ALARM", StateReason="errors")
    sent = cloud.ok("deploy", "chat", "--env", "A=1").sent("UpdateInferenceComponent")["DeploymentConfig"]
    watching = [each["AlarmName"] for each in sent["AutoRollbackConfiguration"]["Alarms"]]
    assert watching == ["mainstay/chat/rollback-errors", "mainstay/chat/rollback-restarts"]


def test_a_component_that_failed_is_made_anew_only_when_asked(cloud):
    cloud.gaps.failures = [None, "Not enough hardware resources."]
    assert "the component chat is Failed: Not enough hardware" in cloud.run(*cloud.new(), "--scale-to-zero").err
    status = cloud.ok("status", "chat", "--json").json
    assert status["component_status"] == "Failed"
    adapter = {"InferenceComponentName": "legal", "Specification": {"BaseInferenceComponentName": "chat"}}
    cloud.gaps.components["legal"] = cloud.gaps.components["chat"] | adapter
    assert "pass --yes" in cloud.refused("deploy", "chat", "--tag", "a=1")
    assert "pass --yes" in cloud.refused("rollback", "chat", "--to", status["release"])
    assert "are not made anew: legal" in cloud.ok("deploy", "chat", "--env", "A=1", "--yes").err
    assert cloud.gaps.components["chat"]["InferenceComponentStatus"] == "InService"
    assert cloud.scalable() == {"inference-component/chat": (0, 1, ["mainstay-concurrency", "mainstay-wake"])}


def test_an_odd_number_of_copies_is_rolled_through(cloud):
    cloud.ok(*cloud.new(), "--scale-to-zero", "--max-instances", 5, "--no-monitoring")
    for copies, batch in [(3, 1), (5, 2)]:
        cloud.scale(copies)
        sent = cloud.ok("deploy", "chat", "--env", f"A={copies}").sent("UpdateInferenceComponent")["DeploymentConfig"]
        assert sent["RollingUpdatePolicy"]["MaximumBatchSize"] == {"Type": "COPY_COUNT", "Value": batch}


def running(cloud):
    return cloud.gaps.components["chat"]["RuntimeConfig"]["CurrentCopyCount"]


@pytest.mark.parametrize("kind", [("--scale-to-zero",), ()])
def test_what_scaling_starts_during_an_upload_is_kept_and_watched(cloud, monkeypatch, kind):
    cloud.ok(*cloud.new(), *kind, "--max-instances", 4, "--no-monitoring")
    cloud.scale(0 if kind else 1)
    (cloud.folder / "model.safetensors").write_bytes(weights(1))
    send = uploads.send
    monkeypatch.setattr(uploads, "send", lambda aws, step: (send(aws, step), cloud.scale(4)))
    result = cloud.ok("deploy", "chat", "--model", cloud.folder, *([] if kind else ["--min-instances", 2]))
    sent = result.sent("UpdateInferenceComponent" if kind else "UpdateEndpoint")
    assert sent["DeploymentConfig"]["AutoRollbackConfiguration"]["Alarms"]
    assert (running(cloud) if kind else cloud.endpoint()["ProductionVariants"][0]["CurrentInstanceCount"]) == 4


@pytest.mark.parametrize(("before", "after"), [(0, 4), (4, 2), (4, 0)])
def test_the_copies_are_counted_again_after_the_fleets_update(cloud, monkeypatch, before, after):
    cloud.ok(*cloud.new(), "--scale-to-zero", "--max-instances", 4, "--no-monitoring")
    cloud.scale(before)
    wait = waiting.wait

    def scale_meanwhile(aws, step, since):
        wait(aws, step, since)
        if step.resource == "endpoint":
            cloud.scale(after)

    monkeypatch.setattr(waiting, "wait", scale_meanwhile)
    cloud.ok("deploy", "chat", "--env", "A=1", "--max-instances", 6)
    assert running(cloud) == max(after, 1)


def test_a_component_that_is_made_anew_has_as_many_copies(cloud):
    cloud.ok(*cloud.new(), "--scale-to-zero", "--max-instances", 4, "--no-monitoring")
    cloud.scale(3)
    cloud.gaps.components["chat"]["InferenceComponentStatus"] = "Failed"
    cloud.denied = {"CreateInferenceComponent"}
    assert cloud.run("deploy", "chat", "--yes").status == 1
    cloud.denied = set()
    cloud.ok("deploy", "chat")
    assert (running(cloud), "mainstay:copies" in cloud.tags()) == (3, False)


def hosting(cloud):
    """All of a release that is not in its model."""
    config, variant = cloud.config(), cloud.variant()
    where = config["ExecutionRoleArn"], config.get("VpcConfig"), variant["InferenceAmiVersion"]
    return *where, variant["RoutingConfig"], cloud.gaps.components["chat"]["Specification"]


@pytest.fixture
def elsewhere(cloud):
    """The options of a release that differs in all of that."""
    cloud.make_role("other", "sagemaker.amazonaws.com")
    cloud.push("cu12", "12.8")
    network = ("--role", "other", "--subnets", "subnet-1", "--security-groups", "sg-1", "--routing", "random")
    return *network, "--image", f"{REGISTRY}:cu12", "--memory-mb", 5000, "--startup-seconds", 60, "--bake-seconds", 0


def test_a_rollback_restores_the_instances_and_the_component_too(cloud, elsewhere):
    cloud.ok(*cloud.new(), "--scale-to-zero", "--no-monitoring")
    first = hosting(cloud)
    release = cloud.ok("deploy", "chat", *elsewhere, "--max-instances", 4, "--json").json["release"]
    cloud.ok("deploy", "chat", "--routing", "prefix-aware", "--bake-seconds", 0)
    second = hosting(cloud)
    cloud.ok("rollback", "chat")
    assert hosting(cloud) == first
    assert cloud.variant()["ManagedInstanceScaling"]["MaxInstanceCount"] == 6
    assert cloud.ok("rollback", "chat").calls == cloud.ok("deploy", "chat").calls == []
    cloud.ok("rollback", "chat", "--to", release)
    assert hosting(cloud) == second


def test_instances_that_came_with_a_release_that_was_turned_back_are_seen(cloud, elsewhere):
    cloud.ok(*cloud.new(), "--scale-to-zero", "--no-monitoring")
    first = hosting(cloud)
    cloud.gaps.failures = [None, "The container did not pass the ping health check."]
    assert cloud.run("deploy", "chat", *elsewhere).status == 1
    planned = cloud.ok("deploy", "chat", "--role", "serving", "--dry-run")
    assert (f"other -> {ROLE}" in planned.err, "update_endpoint" in planned.out) == (True, True)
    assert "chat is back on" in cloud.ok("rollback", "chat").out
    assert hosting(cloud) == first


def test_a_release_with_no_record_gets_its_role_back_and_says_what_stays(cloud, elsewhere):
    cloud.ok(*cloud.new(), "--scale-to-zero", "--no-monitoring")
    arn = cloud.model()["ModelArn"]
    cloud.ok("deploy", "chat", *elsewhere)
    cloud.sagemaker.delete_tags(ResourceArn=arn, TagKeys=["mainstay:config", "mainstay:component:0"])
    assert "the memory and the time-outs stay as they are now" in cloud.ok("rollback", "chat").err
    assert (hosting(cloud)[:2], needs(cloud)["MinMemoryRequiredInMb"]) == ((ROLE, None), 5000)
