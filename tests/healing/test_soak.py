"""The soak itself runs on demand. These show that its checks can fail."""

import pytest

from bench.soak import REQUESTS, count_problems, ending_problems, growth_problems, incident_problems
from bench.soak_callers import Attempt


@pytest.mark.parametrize("key", ["others megabytes", "engine descriptors", "others threads"])
def test_a_leak_is_told_from_a_warm_up(key):
    assert not list(growth_problems([{key: 100 + min(second, 40)} for second in range(200)]))
    assert list(growth_problems([{key: 100 + second} for second in range(200)]))


def request_line(id, status):
    return {"target": REQUESTS, "request_id": id, "key": id, "status": status, "message": ""}


def test_a_request_that_ends_never_twice_or_wrongly_is_found():
    lines = [request_line(*end) for end in [("once", 200), ("twice", 200), ("twice", 200), ("wrongly", 500)]]
    attempts = [Attempt(id, "whole", 0, 1, {200}) for id in ("once", "twice", "wrongly", "never")]
    assert [problem.split()[0] for problem in ending_problems(lines, attempts, [])] == ["twice", "wrongly", "never"]
    assert not list(count_problems(lines, {"tgi_request_count": 4, "tgi_request_success": 4}))
    assert list(count_problems(lines, {"tgi_request_count": 4, "tgi_request_success": 3}))
    assert list(count_problems(lines, {"tgi_request_count": 5, "tgi_request_success": 5}))


def test_a_request_may_be_cut_only_while_a_worker_is_harmed():
    lines, attempts = [request_line("cut", 500)], [Attempt("cut", "whole", 10, 11, set(), ConnectionResetError())]
    assert [len(list(ending_problems(lines, attempts, [at]))) for at in (0, 10.5, 100)] == [1, 0, 1]


def test_a_missing_or_false_incident_a_blame_and_an_unexplained_loss_are_found():
    incident = {"message": "Incident", "process": "worker", "pid": 7, "blamed": [], "requests": ["cut"]}
    lines = [incident, request_line("cut", 500)]
    assert not list(incident_problems(lines, [("worker", 7)]))
    lines = [incident | {"blamed": ["cut"]}, request_line("other", 500)]
    problems = [problem.split()[1] for problem in incident_problems(lines, [("engine", 8)])]
    assert problems == ["incident", "false", "innocent", "lost"]
