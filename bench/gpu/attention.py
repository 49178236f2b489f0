"""The time of one attention layer on each back end: ragged decodes, a short chunk on a long prefix, and a prefill."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from importlib import import_module

import torch

from bench.gpu import weights
from bench.gpu.card import seconds
from bench.gpu.job import Job, attempt
from bench.report import report
from bench.server import Json
from mainstay.engine.attention.base import AttentionLayer, Span
from mainstay.engine.attention.registry import BACK_ENDS
from mainstay.engine.device import gpus, hardware
from mainstay.engine.device.hardware import Hardware
from mainstay.engine.kernels import selfcheck
from mainstay.engine.kv_cache import fp8
from mainstay.engine.protocol.config import EngineConfig

# Each sequence's new tokens and its whole context.
_STEPS = {
    "short_decodes": [(1, 256)] * 64,
    "short_decodes_and_a_long_one": [(1, 256)] * 64 + [(1, 32_000)],
    "short_chunk_on_a_long_prefix": [(16, 32_000)],
    "long_prefill": [(4096, 32_000)],
}
_REHEARSAL_DIVISOR = 128
_ON_A_GPU = [(name, None) for name in ("triton-cudnn", "triton-flash", "flash-attn", "torch-flash", "triton")]
_WITH_FP8 = [("triton", torch.float8_e4m3fn), ("triton", torch.float8_e5m2)]


def _microseconds(job: Job, run: Callable[[], object]) -> float:
    if job.rehearsal:
        return round(1e6 * seconds(job, run, repeats=1), 1)
    return round(1000 * float(import_module("triton.testing").do_bench_cudagraph(run)), 1)


def _time(job: Job, name: str, card: Hardware, first: AttentionLayer, step: list[tuple[int, int]]) -> float:
    """Time a second layer, since the first also makes the step's plan."""
    page_tokens = BACK_ENDS[name].best_page_tokens
    spans = []
    pages = 0
    for size, end in step:
        own_pages = range(pages, pages + -(-end // page_tokens))
        spans.append(Span(end - size, end, list(own_pages)))
        pages = own_pages.stop
    second = replace(first, index=1)
    back_end = selfcheck.with_new_cache(BACK_ENDS[name], [first, second], card, pages, page_tokens)
    for cached in back_end.cache.tensors():
        numbers = torch.randn(cached.shape, device=card.device, dtype=card.activations)
        fp8.write(cached, torch.arange(len(cached), device=card.device), numbers)
    tokens = sum(span.size for span in spans)
    q = torch.randn(tokens, first.heads, first.head_size, device=card.device, dtype=card.activations)
    metadata = back_end.plan(spans)
    back_end.attend(q, first, metadata)
    return _microseconds(job, partial(back_end.attend, q, second, metadata))


def measure(job: Job) -> None:
    config, saved_dtype = weights.describe(job)
    if not config.is_native:
        return
    card = hardware.detect(EngineConfig(config, [], 1, 1, 0, 1, saved_dtype=saved_dtype, gpus=gpus.count()))
    layer = replace(AttentionLayer.of(config, 0), window=0)
    divisor = _REHEARSAL_DIVISOR if job.rehearsal else 1
    steps = {label: [(-(-size // divisor), end // divisor) for size, end in step] for label, step in _STEPS.items()}
    times: Json = {}
    for name, kind in [("gather", torch.float8_e4m3fn)] if job.rehearsal else _ON_A_GPU + _WITH_FP8:
        varied = replace(card, kv_cache_dtype=kind)
        label = f"{name}, {hardware.dtype_name(kind)}" if kind else name
        if not BACK_ENDS[name].objection(config, varied):
            with attempt(f"attention, {label}"):
                times[label] = {case: _time(job, name, varied, layer, step) for case, step in steps.items()}
                report(attention_microseconds=times)
