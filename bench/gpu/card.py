"""The card's own limits, measured: memory bandwidth, matrix rate, and the rate of a copy from the host."""

import time
from collections.abc import Callable
from importlib.metadata import distributions

import torch

from bench.gpu.job import Job
from bench.report import report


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
    if torch.cuda.is_available() == job.rehearsal:
        hide = "--rehearse is for a CPU; hide the GPU with CUDA_VISIBLE_DEVICES=''"
        raise SystemExit(hide if job.rehearsal else "torch sees no GPU; --rehearse tries this without one")
    size, side, dtype = 1 << 24, 256, torch.float32
    if not job.rehearsal:
        size, side = 1 << 31, 8192
        dtype = torch.bfloat16 if torch.cuda.get_device_capability() >= (8, 0) else torch.float16
    source, target = torch.rand(2, size // 4, device=job.device)
    a, b = torch.randn(2, side, side, device=job.device, dtype=dtype)
    pageable = torch.ones(size // 4)
    pinned = pageable if job.rehearsal else pageable.pin_memory()
    wanted = ("torch", "triton", "flash-attn", "transformers")
    report(
        name="cpu" if job.rehearsal else torch.cuda.get_device_name(),
        memory_bytes=0 if job.rehearsal else torch.cuda.mem_get_info()[1],
        versions={each.name: each.version for each in distributions() if each.name.replace("_", "-") in wanted},
        # The better of a copy, counted both ways, and a plain read.
        memory_bytes_per_s=max(2 * size / seconds(job, lambda: target.copy_(source)), size / seconds(job, source.sum)),
        matrix_flops=2 * side**3 / seconds(job, lambda: a @ b),
        pinned_copy_bytes_per_s=size / seconds(job, lambda: target.copy_(pinned), 2),
        pageable_copy_bytes_per_s=size / seconds(job, lambda: target.copy_(pageable), 2),
    )
