"""The bounds on what concurrent requests hold."""

from concurrent.futures import ThreadPoolExecutor
from threading import Event

import pytest

from mainstay.handler.errors import Dropped, Invalid
from mainstay.handler.input.images import limits, loader
from mainstay.handler.input.images.budget import Budget
from tests.handler.input.images.files import data_url, load, picture, png, request_for, saved


def test_a_small_amount_does_not_pass_a_large_one_that_waits():
    budget = Budget(10)
    is_waiting = Event()

    def borrow_all():
        with budget.borrowed(10, is_waiting.set):
            return "served"

    with ThreadPoolExecutor(1) as pool:
        with budget.borrowed(5, lambda: True):
            large = pool.submit(borrow_all)
            assert is_waiting.wait(60)
            with pytest.raises(Dropped), budget.borrowed(1, lambda: True):
                pass
        assert large.result(60) == "served"
    with budget.borrowed(10, lambda: True):  # which would raise if any had been kept
        pass


def test_a_large_request_waits_for_the_pixels_of_another_and_a_small_one_does_not(monkeypatch):
    monkeypatch.setattr(limits, "MAX_REQUEST_PIXELS", 4000)
    monkeypatch.setattr(loader, "SMALL_REQUEST_PIXELS", 2000)
    images = loader.ImageLoader()
    url = data_url(saved(picture()))
    with pytest.raises(Invalid, match="truncated"):  # a failure gives its pixels back
        load(data_url(png(50, 80)), loader=images)
    with ThreadPoolExecutor(1) as pool:
        with images.loaded([request_for(url, url)], lambda: False):
            large = pool.submit(load, url, url, loader=images)
            assert len(load(url, loader=images)) == 1
            with pytest.raises(TimeoutError):
                large.result(0.3)
        assert len(large.result(60)) == 2
