"""The host's time for a step of 256 decodes, with a model that costs nothing: `python -m bench.scheduling`."""

import time
from collections.abc import Callable
from statistics import median

from bench.report import report
from mainstay.engine.core.engine import Engine
from mainstay.engine.core.runner import SampledToken, StepOutput
from mainstay.engine.core.scheduler import Scheduler
from mainstay.engine.core.sequence import Priority, ScheduledChunk, Sequence
from mainstay.engine.kv_cache.manager import KVCacheManager
from mainstay.engine.kv_cache.spec import KVCacheConfig
from mainstay.engine.protocol.config import RestartState
from mainstay.engine.protocol.heartbeat import Heartbeat
from mainstay.engine.protocol.messages import Submit

RUNNING, PROMPT_TOKENS, PAGE_TOKENS, STEPS = 256, 128, 32, 320
# Requests queued, and pages.
CASES = {
    "base": (256, 8192),
    "ten times the queue": (2560, 8192),
    "ten times the pool": (256, 81920),
    "a full pool": (256, 1024),
    "a full pool and ten times the queue": (2560, 1024),
}


class FreeRunner:
    """A model runner that computes nothing."""

    vocab_size = 1 << 20
    on_progress: Callable[[], None]

    def work(self, chunks: list[ScheduledChunk]) -> int:
        return len(chunks)

    def forward(self, chunks: list[ScheduledChunk]) -> None:
        pass

    def sample(self, chunks: list[ScheduledChunk], for_sampling: None) -> Callable[[], list[StepOutput]]:
        return lambda: [
            StepOutput([SampledToken(1)] if chunk.samples else [], checksums=[1] * chunk.size) for chunk in chunks
        ]

    def copy_pages(self, sources: list[int], targets: list[int]) -> None:
        pass

    def clear(self, pages: list[int]) -> None:
        pass


def _setting(queued: int, pages: int, running: int = RUNNING) -> tuple[Scheduler, list[Submit]]:
    numbers = range(1, running + queued + 1)
    requests = [Submit(n, n, n, [n] * PROMPT_TOKENS, PROMPT_TOKENS, PROMPT_TOKENS + 2 * STEPS) for n in numbers]
    kv_cache = KVCacheManager(KVCacheConfig([], pages, PAGE_TOKENS))
    return Scheduler(kv_cache, running * PROMPT_TOKENS, running), requests


def scheduler_step(queued: int, pages: int) -> Callable[[], None]:
    scheduler, requests = _setting(queued, pages)
    for request in requests:
        scheduler.add(Sequence(request, request.tokens, priority=Priority(arrival=request.ticket)))

    def step() -> None:
        chunks = scheduler.schedule()
        scheduler.on_launched(chunks)
        for chunk in chunks:
            scheduler.on_finished(chunk)
            written = chunk.sequence.tokens[chunk.start : chunk.end]
            scheduler.kv_cache.on_written(chunk.sequence, chunk.start, written, checksums=[])
            chunk.sequence.tokens.append(1)

    return step


def loaded_engine(queued: int, pages: int, running: int = RUNNING) -> Engine:
    scheduler, requests = _setting(queued, pages, running)
    engine = Engine(scheduler, FreeRunner(), Heartbeat(Heartbeat.blank(running)), RestartState(), time.monotonic)
    engine.connect(0)
    engine.receive(0, list(requests))
    return engine


def engine_step(queued: int, pages: int) -> Callable[[], object]:
    """Return the whole engine loop's step, with its heartbeat and its events."""
    return loaded_engine(queued, pages).step


def mean_ms(step: Callable[[], object]) -> float:
    step()  # the prompts
    began = time.process_time()
    for _ in range(STEPS):
        step()
    return (time.process_time() - began) * 1000 / STEPS


def main() -> None:
    for name, case in CASES.items():
        parts = {"scheduler_ms": scheduler_step, "engine_ms": engine_step}
        report(
            case=name,
            **{part: round(median(mean_ms(make(*case)) for _ in range(3)), 2) for part, make in parts.items()},
        )


if __name__ == "__main__":
    main()
