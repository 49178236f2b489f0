from concurrent.futures import ThreadPoolExecutor
from threading import Event

import pytest

from mainstay.handler.errors import Dropped, PastDeadline
from mainstay.handler.input.lanes import Lanes
from tests.handler.input_pipeline import InputPipeline


def too_late():
    raise PastDeadline("Too late")


def test_a_large_job_holds_up_only_its_like_and_one_that_is_given_up_never_runs():
    lanes, begun, release, done = Lanes(10), Event(), Event(), []
    with ThreadPoolExecutor(1) as pool:
        pool.submit(lanes.run, lambda: begun.set() or release.wait(60), 200, lambda: False)
        assert begun.wait(60)
        for size in (10, 11, 60):
            lanes.run(lambda size=size: done.append(size), size, lambda: False)
        answers = iter([False, True])
        with pytest.raises(Dropped):
            lanes.run(lambda: done.append("left"), 200, lambda: next(answers))
        with pytest.raises(PastDeadline):
            lanes.run(lambda: done.append("late"), 200, too_late)
        release.set()
    lanes.run(lambda: done.append("next"), 200, lambda: False)
    assert done == [10, 11, 60, "next"]


def test_a_deadline_ends_the_wait_for_a_long_prompt_or_a_large_grammar(tokenizer):
    pipeline = InputPipeline(tokenizer)
    long, chat = {"prompt": "tide " * 25_000}, {"messages": [{"role": "user", "content": "Hi"}] * 5000}
    for body in (long, chat, {"prompt": "a", "guided_choice": list(map(str, range(5000)))}):
        with pytest.raises(PastDeadline):
            pipeline.all(body, too_late)
