"""The soak itself runs on demand. These show that its checks can fail."""

from types import SimpleNamespace

import pytest

from bench.soak import ending_problems, growth_problems


@pytest.mark.parametrize("key", ["others megabytes", "engine descriptors", "others threads"])
def test_a_leak_is_told_from_a_warm_up(key):
    assert not list(growth_problems([{key: 100 + min(second, 40)} for second in range(200)]))
    assert list(growth_problems([{key: 100 + second} for second in range(200)]))


def test_a_request_that_ends_never_twice_or_wrongly_is_found():
    ends = [("once", 200), ("twice", 200), ("twice", 200), ("wrongly", 500)]
    lines = [{"request_id": id, "status": status, "message": ""} for id, status in ends]
    metrics = {"tgi_request_count": 4, "tgi_request_success": 3}
    server = SimpleNamespace(logged=lambda **_: lines, metrics=lambda: metrics)
    problems = ending_problems(server, {id: {200} for id in ("once", "twice", "wrongly", "never")})
    assert [problem.split()[0] for problem in problems] == ["twice", "wrongly", "never", "4"]
