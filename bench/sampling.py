"""The host's time for a GPU's decode step of 128 rows, greedy and sampled, with no card: `python -m bench.sampling`.

The engine loop, the model runner, the graphs' inputs and the sampler are the real ones. A card's work is left out: the
model computes nothing, the vocabulary is tiny, and Triton's launcher stops just short of each launch.
"""

import argparse
import time
from itertools import product
from statistics import median
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton.backends.compiler import GPUTarget
from triton.runtime import JITFunction, driver

from bench.report import report
from mainstay.engine.core.engine import Engine
from mainstay.engine.core.scheduler import Scheduler
from mainstay.engine.device.hardware import Hardware
from mainstay.engine.distributed.collectives import TensorParallelGroup
from mainstay.engine.distributed.tensor_parallel import TensorParallelRank
from mainstay.engine.kv_cache.manager import KVCacheManager
from mainstay.engine.layers.base import ForwardBatch
from mainstay.engine.models.base import Model
from mainstay.engine.protocol.config import RestartState
from mainstay.engine.protocol.heartbeat import Heartbeat
from mainstay.engine.protocol.messages import Sampling, Submit
from mainstay.engine.protocol.model_config import ModelConfig, RopeConfig
from mainstay.engine.sampling.operators import SAMPLER
from mainstay.engine.worker.model_runner import ModelRunner
from mainstay.engine.worker.worker import Worker, WorkerConfig

ROWS = 128
VOCAB_SIZE = 16
SHORT, LONG = 1000, 32_000
PAGE_TOKENS = (256, 32)  # FlashAttention's, and Triton's
GREEDY = Sampling()
SAMPLED = Sampling(temperature=0.7, top_p=0.9, repetition_penalty=1.1, presence_penalty=0.5, frequency_penalty=0.5)
STEPS_IN_A_ROUND = 16
_STEPS_BEFORE_TIMING = 8


class Case(NamedTuple):
    """What all the requests of one engine are like."""

    page_tokens: int
    context_tokens: int
    sampling: Sampling


class FreeModel(Model):
    """A model that computes nothing, as a graph's replay costs the host nearly nothing."""

    def __init__(self) -> None:
        self.config = ModelConfig(1, 16, 16, 1, 1, 16, VOCAB_SIZE, 2 * LONG, 1e-5, RopeConfig(1e4))
        self.rank = TensorParallelRank()
        self.hardware = Hardware(torch.device("cpu"), torch.float32)
        self.layers = ()
        self._hidden = torch.zeros(ROWS, VOCAB_SIZE)

    def forward(self, batch: ForwardBatch) -> Tensor:
        return self._hidden

    def logits(self, hidden: Tensor) -> Tensor:
        return hidden


def stop_short_of_launches() -> None:
    """Have Triton compile for an H100, and bind each launch's arguments, but run nothing."""
    driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: 0,
            get_current_stream=lambda device: 0,
            get_current_target=lambda: GPUTarget("cuda", 90, 32),
        )
    )
    run = JITFunction.run

    def run_nothing(kernel: Any, *arguments: Any, warmup: bool, **options: Any) -> None:
        run(kernel, *arguments, warmup=True, **options)
        if "ids" in kernel.arg_names:  # the draw, whose tokens the engine goes on with
            arguments[kernel.arg_names.index("ids")].zero_()

    JITFunction.run = run_nothing


def decoding_engine(case: Case, steps: int) -> Engine:
    """Return an engine with a full batch, which can decode for this many steps. The prompts share their pages."""
    new_tokens = steps + 2 * _STEPS_BEFORE_TIMING
    length = case.context_tokens + new_tokens
    pages = length // case.page_tokens + ROWS * (new_tokens // case.page_tokens + 3)
    worker = Worker(FreeModel(), TensorParallelGroup(), ROWS, lambda: None)
    worker.open(WorkerConfig("triton", case.page_tokens, pages, length, fused_kernels=(SAMPLER,), graph_rows=(ROWS,)))
    scheduler = Scheduler(KVCacheManager(worker.cache_config), 2 * LONG, ROWS)
    runner = ModelRunner(worker, VOCAB_SIZE)
    engine = Engine(scheduler, runner, Heartbeat(Heartbeat.blank(ROWS)), RestartState(), time.monotonic, overlap=True)
    engine.connect(0)
    prompt = [position % VOCAB_SIZE for position in range(case.context_tokens)]
    for number in range(1, ROWS + 1):
        engine.submit(0, Submit(number, number, number, prompt, len(prompt), length, sampling=case.sampling))
    for _ in range(_STEPS_BEFORE_TIMING):
        engine.step()
    return engine


def step_ms(engine: Engine) -> float:
    began = time.process_time()
    for _ in range(STEPS_IN_A_ROUND):
        engine.step()
    seconds = time.process_time() - began
    if len(engine.scheduler.running) != ROWS:
        raise RuntimeError("the batch was not full")
    return 1000 * seconds / STEPS_IN_A_ROUND


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=21, help="the cases take turns, and the median round counts")
    rounds = parser.parse_args().rounds
    torch.set_num_threads(1)
    stop_short_of_launches()
    for page_tokens in PAGE_TOKENS:
        cases = [Case(page_tokens, *rest) for rest in product((SHORT, LONG), (GREEDY, SAMPLED))]
        engines = [decoding_engine(case, rounds * STEPS_IN_A_ROUND) for case in cases]
        times = [list(map(step_ms, engines)) for _ in range(rounds)]
        greedy, sampled, long_greedy, long_sampled = map(median, zip(*times, strict=True))
        report(
            page_tokens=page_tokens,
            greedy_ms=round(greedy, 2),
            sampled_over_greedy=round(sampled / greedy, 2),
            long_sampled_over_long_greedy=round(long_sampled / long_greedy, 2),
            long_over_short_greedy=round(long_greedy / greedy, 2),
            long_over_short_sampled=round(long_sampled / sampled, 2),
        )


if __name__ == "__main__":
    main()
