"""The machine's software, and the card's own limits: memory bandwidth, matrix rate and copies from the host."""

import os
import platform
import shutil
import time
from collections.abc import Callable
from importlib.metadata import distributions

import torch

from bench.gpu.job import Job
from bench.report import report
from mainstay.engine.device import driver, gpus
from mainstay.engine.protocol.errors import StartError


def seconds(job: Job, work: Callable[[], object], repeats: int = 10) -> float:
    """Of one call, after one to warm up."""
    wait: Callable[[], None] = (lambda: None) if job.rehearsal else torch.cuda.synchronize
    work()
    wait()
    began = time.monotonic()
    for _ in range(repeats):
        work()
    wait()
    return (time.monotonic() - began) / repeats


def run(job: Job) -> None:
    wanted = ("torch", "triton", "flash-attn", "transformers", "numpy", "cuda-bindings")
    report(
        versions={each.name: each.version for each in distributions() if each.name.replace("_", "-") in wanted},
        python=platform.python_version(),
        kernel=platform.release(),
        driver=driver.version(),
        cuda=torch.version.cuda,
        compiler=shutil.which(os.environ.get("CC", "cc")),  # Triton needs one
    )
    try:
        report(gpus=(count := gpus.count()))
    except StartError as error:
        raise SystemExit(str(error)) from error
    if not count and not job.rehearsal:
        raise SystemExit("torch sees no GPU; --rehearse tries this without one")
    size, side, dtype = 1 << 24, 256, torch.float32
    if not job.rehearsal:
        size, side = 1 << 31, 8192
        dtype = torch.bfloat16 if torch.cuda.get_device_capability() >= (8, 0) else torch.float16
    source, target = torch.rand(2, size // 4, device=job.device)
    a, b = torch.randn(2, side, side, device=job.device, dtype=dtype)
    pageable = torch.ones(size // 4)
    pinned = pageable if job.rehearsal else pageable.pin_memory()
    report(
        name="cpu" if job.rehearsal else torch.cuda.get_device_name(),
        memory_bytes=0 if job.rehearsal else torch.cuda.mem_get_info()[1],
        # The better of a copy, counted both ways, and a plain read.
        memory_bytes_per_s=max(2 * size / seconds(job, lambda: target.copy_(source)), size / seconds(job, source.sum)),
        matrix_flops=2 * side**3 / seconds(job, lambda: a @ b),
        pinned_copy_bytes_per_s=size / seconds(job, lambda: target.copy_(pinned), 2),
        pageable_copy_bytes_per_s=size / seconds(job, lambda: target.copy_(pageable), 2),
    )
