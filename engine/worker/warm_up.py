"""Warm-ups: each runs one request through an engine loop of its own, which leaves nothing in the journal."""

import time
from dataclasses import replace

from mainstay.engine.core.adapter_slots import AdapterSlots
from mainstay.engine.core.engine import Engine
from mainstay.engine.core.scheduler import Scheduler
from mainstay.engine.core.server import PREPARING_TURN_SECONDS
from mainstay.engine.kv_cache.manager import KVCacheManager
from mainstay.engine.protocol.adapter import Adapter
from mainstay.engine.protocol.config import RestartState
from mainstay.engine.protocol.errors import StartError
from mainstay.engine.protocol.heartbeat import Heartbeat
from mainstay.engine.protocol.messages import Failure, Sampling, Submit
from mainstay.engine.worker.model_runner import ModelRunner

_CLIENT = 0


def on_padding_page(runner: ModelRunner, heartbeat: Heartbeat, overlap: bool) -> None:
    """Run a request of one token. It touches no page and no state slot that a request may hold."""
    config = runner.worker.cache_config
    kv_cache = KVCacheManager(replace(config, pages=config.pages + 1, state_slots=0))
    kv_cache.pool.take(config.pool_pages)  # all the others
    _run(kv_cache, runner, heartbeat, overlap, prompt_tokens=1)


def on_empty_cache(runner: ModelRunner, heartbeat: Heartbeat, overlap: bool, prompt_tokens: int) -> None:
    """Run a longer prompt in one step. It overwrites pages, so only the first engine may."""
    _run(KVCacheManager(runner.worker.cache_config), runner, heartbeat, overlap, prompt_tokens)


def under_adapters(
    runner: ModelRunner, heartbeat: Heartbeat, slots: AdapterSlots, adapters: dict[str, Adapter]
) -> None:
    """Run a request of one token under each adapter. This overwrites pages too."""
    for name, adapter in adapters.items():
        kv_cache = KVCacheManager(runner.worker.cache_config)
        refusal = f"the adapter {name!r} in LORA_ADAPTERS cannot be served"
        _run(kv_cache, runner, heartbeat, overlap=False, prompt_tokens=1, slots=slots, adapter=adapter, refusal=refusal)


def _run(
    kv_cache: KVCacheManager,
    runner: ModelRunner,
    heartbeat: Heartbeat,
    overlap: bool,
    prompt_tokens: int,
    slots: AdapterSlots | None = None,
    adapter: Adapter | None = None,
    refusal: str = "the model failed its first request",
) -> None:
    scheduler = Scheduler(kv_cache, step_tokens=prompt_tokens, max_batch_size=1)
    engine = Engine(scheduler, runner, heartbeat, RestartState(), time.monotonic, overlap, adapter_slots=slots)
    request = Submit(
        ticket=1,
        key=0,
        fingerprint=0,
        tokens=[index % runner.vocab_size for index in range(prompt_tokens)],
        prompt_length=prompt_tokens,
        max_length=prompt_tokens + 1,
        sampling=Sampling(temperature=1.0, top_p=0.9, logprobs=True),
        adapter=adapter,
    )
    engine.connect(_CLIENT)
    engine.submit(_CLIENT, request)
    while scheduler.waiting or scheduler.running or engine.preparations.waiting:
        if engine.preparations.waiting:
            time.sleep(PREPARING_TURN_SECONDS)
        for event in engine.step().get(_CLIENT, []):
            if isinstance(event, Failure):
                raise StartError(f"{refusal}: {event.message}")
    heartbeat.set(resumed=False)  # a slow warm-up has outlasted the wait for resumed requests
