"""A step grows only for a prompt that has it to itself."""

import pytest

from mainstay.engine.kv_cache import capacity
from mainstay.engine.protocol.config import EngineConfig, RestartState, Suspect
from tests.engine.fakes import Layers, expected, fake_engine, ids, run, submit


def sizes(*requests, before_step=lambda rows: None, **options):
    engine = fake_engine(**{"pages": 200, "step_tokens": 16, "grown_step_tokens": 32} | options)
    engine.connect(0)
    engine.runner.before_step = before_step
    assert list(map(ids, run(engine, *requests))) == list(map(expected, requests))
    return [[row.size for row in rows] for rows in engine.runner.steps]


@pytest.mark.parametrize("overlap", [False, True])
def test_a_prompt_alone_takes_larger_steps(overlap):
    assert sizes(submit([1] * 90, 2), overlap=overlap) == [[32], [32], [26], [1]]


def test_a_step_does_not_grow_over_a_second_prompt():
    assert sizes(submit([1] * 20, 1), submit([2] * 20, 1)) == [[20], [20]]
    assert sizes(submit([1] * 10, 1), submit([2] * 10, 1)) == [[10, 6], [4]]


def test_it_grows_only_once_a_stream_has_ended():
    assert sizes(submit([1], 3), submit([2] * 90, 1)) == [[1, 15], [1, 15], [1, 15], [32], [13]]


def test_and_once_a_short_request_has_passed():
    assert sizes(submit([1] * 80, 1), submit([2] * 12, 2)) == [[8, 8], [12, 4], [15, 1], [32], [13]]


def test_a_window_has_no_pages_for_it():
    assert sizes(submit([1] * 40, 1), layers=Layers((0, 8))) == [[16], [16], [8]]


def test_a_suspect_s_steps_stay_small():
    request = submit([1] * 40, 1)
    restart_state = RestartState(suspects={request.key: Suspect(request.fingerprint, 40)})
    assert sizes(request, restart_state=restart_state) == [[16], [16], [8]]


def test_so_do_those_after_one_has_run_out_of_memory(logs):
    def run_out_of_memory(rows):
        if rows[0].size > 16:
            raise MemoryError

    assert sizes(submit([1] * 40, 1), before_step=run_out_of_memory) == [[32]] + [[8]] * 5


@pytest.mark.parametrize(("device", "given", "grown"), [("cpu", None, 512), ("cpu", 256, 256), ("cuda", None, 4096)])
def test_neither_the_user_s_budget_nor_a_gpu_s_grows(device, given, grown):
    config = EngineConfig(None, [], 1, 1, 0, 1, step_tokens=given)
    assert capacity.grown_step_tokens(config, device) == grown
