"""Ctrl-C after every single change, each time followed by the same command, must end as an undisturbed run does."""

import pytest

from tests.infra.cloud import GPU_IMAGE, TOKEN
from tests.infra.gaps import types_of

pytestmark = pytest.mark.slow


def outcome(cloud, name):
    """Whatever follows from the name is left out, so that two endpoints can be compared."""
    release = cloud.model(name)["ModelName"]
    tags = {key: value.replace(release, "RELEASE").replace(name, "NAME") for key, value in cloud.tags(name).items()}
    kinds = sorted(each.split()[0].partition(":")[0] for each in cloud.inventory() if name in each)
    scaling = [found for target, found in cloud.scalable().items() if name in target]
    return cloud.endpoint(name)["EndpointStatus"], types_of(cloud.variant(name)), tags, kinds, scaling


def stutter(cloud, *command):
    """A repeated run may undo and redo a few steps, so it is allowed more each time that it gets nowhere new."""
    allowed, stops, since_update = 1, set(), []
    while (result := cloud.run(*command, stop_after=allowed)).status == 130:
        assert "run the same command again" in result.err
        allowed = allowed + 1 if result.calls[-1] in since_update else 1
        since_update = [] if result.operations[-1] == "UpdateEndpoint" else [*since_update, result.calls[-1]]
        stops.add(result.operations[-1])
    assert result.status == 0, result.err
    return stops


@pytest.mark.parametrize(
    "options",
    [
        ("--max-instances", "3", "--env", f"HF_TOKEN={TOKEN}"),
        ("--scale-to-zero",),
        ("--scale-to-zero", "--instance-type", "g6.xlarge,g5.xlarge"),
        ("--async",),
    ],
)
def test_a_creation_and_a_deletion(cloud, options):
    calm = cloud.ok(*cloud.new("calm"), *options, "--no-monitoring")
    kept = cloud.inventory()
    assert stutter(cloud, *cloud.new("rough"), *options, "--no-monitoring") == set(calm.operations) - {
        "PutObject",
        "CreateBucket",
    }
    assert outcome(cloud, "rough") == outcome(cloud, "calm")
    stutter(cloud, "delete", "rough", "--yes")
    assert cloud.inventory() == kept


@pytest.mark.parametrize("copies", [0, 1])
def test_an_update_of_a_component_with_fewer_than_two_copies(cloud, copies):
    for name in ("calm", "rough"):
        cloud.ok(*cloud.new(name), "--scale-to-zero", "--no-monitoring")
        cloud.scale(copies, name)
    change = ("--env", "A=1", "--bake-seconds", "15")
    cloud.ok("deploy", "calm", *change)
    stutter(cloud, "deploy", "rough", *change)
    assert cloud.tags("rough").keys() == cloud.tags("calm").keys()
    assert outcome(cloud, "rough")[3:] == outcome(cloud, "calm")[3:]
    assert cloud.environment("rough")["A"] == "1"
    assert cloud.ok("status", "rough", "--json").json["scaling"]["suspended"] == {}


def test_a_queue_at_zero_instances_that_moves_to_other_types_and_back(cloud):
    cloud.ok(*cloud.new(), "--async", "--no-monitoring")
    scaling = cloud.scalable()
    for command, types in [
        (("deploy", "chat", "--instance-type", "g6.xlarge,g5.xlarge"), ["ml.g6.xlarge", "ml.g5.xlarge"]),
        (("rollback", "chat"), ["ml.g5.xlarge"]),
    ]:
        cloud.scale(0)
        assert "DeregisterScalableTarget" in stutter(cloud, *command)
        assert (types_of(cloud.variant()), cloud.scalable(), cloud.is_woken()) == (types, scaling, True)
    assert cloud.gaps.fleets == [1, 1]


def test_a_rolling_update_into_a_reservation(cloud):
    cloud.ok(*cloud.new(), "--instances", "2", "--no-monitoring")
    stutter(cloud, "deploy", "chat", "--reservation", cloud.reserve(), "--rolling-percent", "50")
    assert "CapacityReservationConfig" in cloud.variant()
    assert "RollingUpdatePolicy" in cloud.endpoint()["LastDeploymentConfig"]
    assert (cloud.gaps.fleets, cloud.alarms()) == ([2], {})


def test_a_takeover_that_sets_the_users_scaling_aside_and_its_rollback(cloud):
    options = ("--image", GPU_IMAGE, "--instance-type", "ml.g6.xlarge", "--no-monitoring", "--yes")
    cloud.tgi("calm")
    cloud.tgi("rough")
    scaling = cloud.scalable()
    calm = cloud.ok("deploy", "--from-endpoint", "calm", *options)
    assert stutter(cloud, "deploy", "--from-endpoint", "rough", *options) == set(calm.operations)
    assert outcome(cloud, "rough") == outcome(cloud, "calm")
    stutter(cloud, "rollback", "rough")
    assert (cloud.endpoint("rough")["EndpointConfigName"], cloud.scalable()) == ("rough-tgi", scaling)


def test_an_update_that_is_turned_back_while_nobody_waits_is_reported_and_not_sent_again(cloud):
    cloud.ok(*cloud.new(), "--no-monitoring")
    cloud.ok("deploy", "chat", "--env", "A=1")
    command = ("deploy", "chat", "--env", "A=2")
    cloud.gaps.failures = ["An alarm fired."]
    assert cloud.run(*command, stop_after=5).operations[-1] == "UpdateEndpoint"
    again = cloud.run(*command)
    assert (again.status, again.calls) == (1, [])
    assert "was rolled back" in again.err

    cloud.gaps.failures = ["An alarm fired."]
    assert cloud.run(*command, stop_after=3).operations[-1] == "UpdateEndpoint"
    assert "already back" in cloud.ok("rollback", "chat").out
    assert cloud.environment()["A"] == "1"
