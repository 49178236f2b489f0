"""An endpoint that is created after a try that was refused, or after it has failed."""

import itertools

import pytest

from mainstay.infra.planning import autoscaling

pytestmark = pytest.mark.slow


def count(cloud):
    return cloud.endpoint()["ProductionVariants"][0]["CurrentInstanceCount"]


def test_a_second_try_starts_the_count_that_it_asks_for(cloud):
    command = (*cloud.new(), "--no-monitoring", "--instances")
    cloud.denied = {"CreateEndpoint"}
    assert cloud.run(*command, 8).status == 1
    cloud.denied, cloud.gaps.failures = set(), ["Insufficient capacity."]
    assert (cloud.run(*command, 4).status, count(cloud)) == (1, 4)
    cloud.ok("deploy", "chat", "--instances", 2)
    assert count(cloud) == 2
    assert cloud.ok(*command, 2).calls == []


def fail(cloud):
    cloud.gaps.backend.endpoints["chat"].endpoint_status = "Failed"


def test_an_endpoint_that_has_served_is_made_anew_only_when_asked_and_as_it_was(cloud):
    cloud.ok(*cloud.new(), "--no-monitoring", "--tag", "team=search")
    cloud.ok("deploy", "chat", "--env", "A=1", "--max-instances", 9)
    cloud.scale(8)
    cloud.scaling.put_scaling_policy(
        **autoscaling.target("chat", "instances", "AllTraffic"),
        PolicyName="mine",
        PolicyType="StepScaling",
        StepScalingPolicyConfiguration=autoscaling.wake_policy()["StepScalingPolicyConfiguration"],
    )
    scalable, tags = cloud.scalable(), cloud.tags()
    fail(cloud)
    asked = cloud.run("deploy", "chat")
    assert (asked.status, asked.calls) == (1, [])
    for words in ("starts 8 of ml.g5.xlarge", "which you must put into their alarms: mine", "pass --yes"):
        assert words in asked.err

    cloud.denied = {"CreateEndpoint"}
    assert "DeleteEndpoint" in cloud.run("deploy", "chat", "--yes").operations
    cloud.denied = set()
    cloud.ok("deploy", "chat")
    assert (count(cloud), cloud.scalable(), cloud.tags().keys()) == (8, scalable, tags.keys())
    assert cloud.environment()["A"] == "1"
    assert cloud.ok("deploy", "chat").calls == []
    cloud.ok("rollback", "chat")
    assert (count(cloud), "A" in cloud.environment()) == (8, False)


@pytest.mark.parametrize("change", [("--max-instances", 2), ("--instances", 2), ("--env", "A=1")])
def test_any_sign_of_having_served_brings_the_question(cloud, change):
    cloud.ok(*cloud.new(), "--no-monitoring")
    cloud.ok("deploy", "chat", *change)
    fail(cloud)
    assert "pass --yes" in cloud.refused("deploy", "chat")


def test_a_remake_that_fails_is_no_release_to_return_to(cloud):
    first = cloud.ok(*cloud.new(), "--no-monitoring", "--max-instances", 2, "--json").json["release"]
    fail(cloud)
    cloud.gaps.failures = ["The container did not pass the ping health check."]
    assert cloud.run("deploy", "chat", "--env", "A=bad", "--yes").status == 1
    cloud.ok("deploy", "chat", "--env", "A=1", "--yes")
    assert cloud.ok("status", "chat", "--json").json["previous_release"] == first


def test_a_remake_that_is_given_up_can_be_deleted(cloud):
    cloud.ok(*cloud.new(), "--no-monitoring")
    fail(cloud)
    cloud.denied = {"CreateEndpoint"}
    assert cloud.run("deploy", "chat").status == 1
    assert cloud.run("deploy", "chat", "--instances", 2, "--tag", "a=1").status == 1
    cloud.ok("delete", "chat", "--yes")
    assert cloud.inventory() == set()


@pytest.mark.parametrize("kind", [(), ("--scale-to-zero", "--memory-mb", 5000)])
def test_a_remake_can_be_interrupted_after_any_change(cloud, kind):
    cloud.ok(*cloud.new(), *kind, "--max-instances", 4, "--no-monitoring", "--tag", "team=search")
    cloud.ok("deploy", "chat", "--env", "A=1", "--bake-seconds", 0)
    cloud.scale(3)

    def state():
        component = cloud.gaps.components.get("chat", {})
        size = (component["RuntimeConfig"], component["Specification"]) if kind else count(cloud)
        return size, cloud.scalable(), cloud.tags().keys(), cloud.environment()

    before = state()
    fail(cloud)
    cloud.ok("deploy", "chat", "--yes")
    assert state() == before
    inventory, history = cloud.inventory(), cloud.tags()["mainstay:history"]
    for changes in itertools.count(1):
        fail(cloud)
        if cloud.run("deploy", "chat", "--yes", stop_after=changes).status == 0:
            break
        cloud.ok("deploy", "chat", "--yes")
        assert (state(), cloud.inventory(), cloud.tags()["mainstay:history"]) == (before, inventory, history), changes
