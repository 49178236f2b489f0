"""An endpoint that is created after a try that was refused, or after it has failed."""

import pytest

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
