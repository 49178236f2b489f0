"""The spare engine on a GPU: when there is one, what it costs, and that its start harms nothing."""

import os
from dataclasses import replace
from functools import partial

import pytest
import torch
from safetensors.torch import load_file
from structlog.testing import capture_logs

from mainstay.engine.kv_cache.storage import KVCache
from mainstay.engine.protocol.config import RestartState
from mainstay.engine.worker import memory_profile, spare
from tests.engine.checkpoints import CPU
from tests.engine.kept_memory.stand_in import Machine, needs_no_gpu, new_request, serve

pytestmark = needs_no_gpu

TOKEN_BYTES = 512  # of the tiny model
ROOM_TOKENS = 20_480
TOO_COSTLY = "it would cost 500 of the KV cache's 10000 tokens; --spare-engine true accepts that"
TOO_SMALL = "it would leave the KV cache less than the 9902 tokens that were asked for"
EXCLUSIVE = "a GPU's compute mode allows only one process"


@pytest.fixture
def machine(tmp_path):
    with Machine(tmp_path) as machine:
        yield machine


def decide(settings, hardware, cost_tokens, keeps_memory=True):
    """Return whether there is a spare beside a KV cache of 10,000 tokens, and the reasons logged against it."""
    with capture_logs() as lines:
        is_wanted = spare.is_wanted(settings, hardware, keeps_memory, cost_tokens, room_tokens=10_000)
    return is_wanted, [line["reason"] for line in lines]


@pytest.mark.parametrize(
    ("changes", "cost_tokens", "switches", "expected"),
    [
        ({}, 499, {}, (True, [])),
        ({}, 500, {}, (False, [TOO_COSTLY])),
        ({"spare_engine": True}, 5000, {}, (True, [])),
        ({"spare_engine": False}, 1, {}, (False, [])),
        ({}, 1, {"exclusive": 0}, (False, [EXCLUSIVE])),
        ({"spare_engine": True}, 1, {"exclusive": 0}, (False, [EXCLUSIVE])),
        ({"shards": 2}, 1, {"exclusive": 1}, (False, [EXCLUSIVE])),
        ({"shards": 1}, 1, {"exclusive": 1}, (True, [])),
        ({"pool_tokens": 5000}, 5000, {}, (True, [])),
        ({"pool_tokens": 9902}, 99, {}, (False, [TOO_SMALL])),
        ({"max_total_tokens": 9902}, 99, {}, (False, [TOO_SMALL])),
        ({"max_input_tokens": 9901}, 99, {}, (False, [TOO_SMALL])),
        ({"max_input_tokens": 9900}, 99, {}, (True, [])),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_gpu_has_a_spare_where_it_is_cheap_or_asked_for(machine, changes, cost_tokens, switches, expected):
    settings = machine.settings(**{"pool_tokens": None} | changes)
    assert machine.run(partial(decide, settings, machine.card, cost_tokens), **switches) == expected


def test_a_cpu_has_a_spare_only_if_asked_and_with_kept_memory(machine):
    asked = machine.settings(spare_engine=True)
    assert decide(machine.settings(), CPU, 1) == (False, [])
    assert decide(asked, CPU, 1) == (True, [])
    assert decide(asked, CPU, 1, keeps_memory=False) == (False, ["it needs kept memory"])


@pytest.mark.parametrize(
    ("spare_tokens", "changes", "has_spare", "pool_tokens"),
    [
        (960, {}, True, ROOM_TOKENS - 960),
        (1024, {}, False, ROOM_TOKENS),
        (1024, {"spare_engine": True}, True, ROOM_TOKENS - 1024),
        (1024, {"pool_tokens": 512}, True, 512),
        (960, {"pool_tokens": ROOM_TOKENS}, False, ROOM_TOKENS),
    ],
    ids=str,
)
def test_the_cache_and_the_allocator_leave_a_spare_its_room(
    machine, monkeypatch, spare_tokens, changes, has_spare, pool_tokens
):
    settings = machine.settings(**{"pool_tokens": None} | changes)
    margin_bytes = 100 * TOKEN_BYTES
    monkeypatch.setattr(memory_profile, "SPARE_MARGIN_BYTES", margin_bytes)
    counts_bytes = 4 * settings.max_batch_size * settings.vocab_size
    overhead_bytes = spare_tokens * TOKEN_BYTES - margin_bytes - counts_bytes
    free_bytes = memory_profile.MARGIN_BYTES + ROOM_TOKENS * TOKEN_BYTES
    weight_bytes = 4 * sum(weight.numel() for weight in load_file(settings.weight_files[0]).values())
    machine.card = replace(machine.card, free=[free_bytes], memory_bytes=weight_bytes + overhead_bytes + free_bytes)

    def start():
        engine, capacity = machine.start(settings)
        return capacity, engine.runner.worker.model.hardware.spared

    capacity, spared = machine.run(start)
    spare_bytes = spare_tokens * TOKEN_BYTES if has_spare else 0
    assert (capacity.has_spare, capacity.spare_bytes, capacity.pool_tokens) == (has_spare, spare_bytes, pool_tokens)
    assert spared == [memory_profile.DRIVER_BYTES + spare_bytes]


def read_cache(machine):
    with machine.context.stores.kv_cache.peek() as stored:
        return bytearray(os.pread(stored.descriptors[0], int(stored.data), 0))


def test_a_spare_s_start_writes_only_to_the_padding_page(machine):
    settings = machine.settings(spare_engine=True)

    def serve_first():
        engine, capacity = machine.start(settings)
        serve(engine, new_request(), until_length=80)
        return capacity, engine.runner.worker.attention.cache.config

    capacity, cache_config = machine.run(serve_first)
    before = bytearray([0x3C]) * len(read_cache(machine))  # so that writing zeros, or the same keys again, would show
    with machine.context.stores.kv_cache.peek() as stored:
        os.pwrite(stored.descriptors[0], before, 0)
    journal = machine.context.journal_file.read_bytes()

    def start_spare():
        seen = []

        def look():
            seen.extend([read_cache(machine), machine.context.journal_file.read_bytes()])
            return RestartState(capacity, trusts_memory=True)

        machine.start(settings, capacity, wait_for_promotion=look)
        return seen

    after, journal_after = machine.run(start_spare)
    old, new = (KVCache(cache_config, torch.frombuffer(each, dtype=torch.uint8)) for each in (before, after))
    for old_pages, new_pages in zip(old.tensors(), new.tensors(), strict=True):
        changed_pages = (old_pages != new_pages).flatten(1).any(1).nonzero().flatten().tolist()
        assert changed_pages == [old.padding_page]
    assert journal_after == journal


def test_a_promoted_spare_finds_what_was_computed_while_it_waited(machine):
    settings = machine.settings(spare_engine=True)

    def answer_undisturbed():
        engine, capacity = machine.start(settings)
        return capacity, serve(engine, new_request()).tokens

    capacity, expected = machine.run(answer_undisturbed)
    machine.context.journal_file.write_bytes(b"")  # or the answer's pages would be found there

    def serve_and_die():
        engine, _ = machine.start(settings, capacity)
        return serve(engine, new_request(), until_length=85)

    def take_over():
        interrupted = []

        def wait_for_promotion():
            interrupted.append(machine.run(serve_and_die))
            return RestartState(capacity, trusts_memory=True)

        engine, _ = machine.start(settings, capacity, wait_for_promotion=wait_for_promotion)
        return serve(engine, *interrupted).tokens, engine.heartbeat.read(), engine.runner.worker.model.hardware.spared

    tokens, progress, spared = machine.run(take_over)
    assert tokens == expected
    assert (progress.kept_tokens, progress.recomputed_tokens) == (84, 0)
    assert spared == [memory_profile.DRIVER_BYTES + capacity.spare_bytes]  # which leaves room for the next spare
