"""Rank 0's calls, as the other ranks receive them."""

from multiprocessing import Pipe
from types import SimpleNamespace

from mainstay.engine.distributed.rpc import BroadcastProxy


def test_a_call_is_serialized_once_for_all_the_ranks():
    class Batch:
        serialized = 0

        def __reduce__(self):
            self.serialized += 1
            return list, ((1, 2),)

    receivers, senders = zip(*(Pipe(duplex=False) for _ in range(7)), strict=True)
    proxy = BroadcastProxy(SimpleNamespace(forward=lambda batch: batch.serialized), SimpleNamespace(pipes=senders))
    assert proxy.forward(Batch()) == 1
    assert [pipe.recv() for pipe in receivers] == [("forward", ([1, 2],))] * 7
