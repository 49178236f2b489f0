"""Picks the kernels that the first engine and all after it will use: the best that fit and pass their self-check."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import structlog

from mainstay.engine.attention import BACK_ENDS
from mainstay.engine.attention.base import Span
from mainstay.engine.attention.paged import PagedAttention
from mainstay.engine.device.hardware import Hardware
from mainstay.engine.kernels import selfcheck
from mainstay.engine.layers.linear import FUSED_PRODUCT, quantized_in
from mainstay.engine.layers.ops import Operators
from mainstay.engine.protocol.config import EngineConfig
from mainstay.engine.protocol.crash_notes import CrashNotes
from mainstay.engine.protocol.errors import StartError
from mainstay.engine.protocol.model_config import ModelConfig
from mainstay.engine.worker.cuda_graphs import useful_rows
from mainstay.engine.worker.worker import Batch, Worker, WorkerConfig

log = structlog.get_logger(target="engine")

_ON_A_GPU = ("flash-attn", "torch-flash", "triton", "gather")
_ONLY_ON_A_CPU = ("native", "in-place")
_ON_A_CPU = (*_ONLY_ON_A_CPU, "gather")
# Rounding adds up over the layers, and a padded product may round differently. A wrong input gives about 1.
_GRAPH_TOLERANCE = 0.2


class Selection(NamedTuple):
    layout: WorkerConfig  # with the least of pools
    failed: tuple[str, ...]  # the kernels that fit, and did not pass


def candidates(settings: EngineConfig, shape: ModelConfig, hardware: Hardware) -> list[str]:
    """The back ends to try, best first."""
    names = list(_ON_A_GPU if hardware.is_gpu else _ON_A_CPU)
    if asked := settings.attention:
        if objection := BACK_ENDS[asked].objection(shape, hardware):
            raise StartError(f"--attention-backend {asked} cannot be used: {objection}")
        names = [asked, *(names[names.index(asked) + 1 :] if asked in names else names)]
    if not settings.custom_kernels:
        names = [name for name in names if not BACK_ENDS[name].is_custom]
    objections = {name: BACK_ENDS[name].objection(shape, hardware) for name in names}
    if passed_over := {name: objection for name, objection in objections.items() if objection}:
        log.info("Some attention back ends do not fit", reasons=passed_over)
    return [name for name in names if name not in passed_over]


def select(shard: Worker, settings: EngineConfig, notes: CrashNotes) -> Selection:
    hardware = shard.model.hardware
    names = candidates(settings, shard.model.shape, hardware)
    failed = []

    def holds(kernel: str, check: Callable[[], bool]) -> bool:
        if not (passed := _survives(notes, kernel, check)):
            failed.append(kernel)
        return passed

    def passes(kernel: str, fused: tuple[str, ...] = ()) -> bool:
        return holds(kernel, partial(shard.passes, kernel, fused))

    can_fuse = settings.custom_kernels and (hardware.is_gpu or "triton" in names) and not hardware.triton_objection
    kernels = [*Operators._fields, *[FUSED_PRODUCT] * bool(quantized_in(shard.model.linears))]
    fused = tuple(filter(passes, kernels)) if can_fuse else ()
    attention = next((name for name in names if passes(name, fused)), None)
    if attention is None:
        raise StartError(f"no attention back end passed its self-check on the {hardware.name}: {', '.join(names)}")
    back_end = BACK_ENDS[attention]
    layout = WorkerConfig(attention, back_end.best_page_tokens, 3, 3 * back_end.best_page_tokens, fused)
    has_graphs = issubclass(back_end, PagedAttention) and attention not in _ON_A_CPU and shard.can_capture
    rows = useful_rows(settings.graph_rows, settings.max_rows) if has_graphs else ()
    if rows and holds("cuda-graphs", partial(_graphs_pass, shard, layout)):
        layout = layout._replace(graph_rows=rows)
    return Selection(layout, tuple(failed))


def confirm(shard: Worker, layout: WorkerConfig) -> None:
    """For a replacement, which must use what it inherits. This also loads the kernels from their cache."""
    if layout.attention in _ONLY_ON_A_CPU:  # nothing is loaded, and there is no device that could have gone bad
        return
    for kernel in (*layout.fused_kernels, layout.attention):
        if not shard.passes(kernel, layout.fused_kernels):
            raise RuntimeError(f"{kernel} passed its self-check on the first engine, and has failed it on this one")


def _survives(notes: CrashNotes, kernel: str, check: Callable[[], bool]) -> bool:
    """A bad kernel may take the whole process with it. Then the note stays, and the next engine does not try."""
    note = notes / f"checking-{kernel}"
    if note.exists():
        log.error("A kernel failed its self-check", kernel=kernel, reason="the engine that tried it crashed or hung")
        return False
    note.touch()
    passed = check()
    note.unlink()
    return passed


def _graphs_pass(shard: Worker, layout: WorkerConfig) -> bool:
    """Whether a padded, replayed decode of the whole model gives the logits of a plain one."""
    results = []
    for rows in ((), (4,)):
        shard.open(layout._replace(graph_rows=rows))
        shard.forward(Batch([1, 2, 3, 4, 5], [Span(0, 2, [2]), Span(0, 3, [0])], []))
        shard.forward(Batch([6, 7, 8], [Span(0, 1, [1]), Span(2, 3, [2]), Span(3, 4, [0])], [0, 1, 2]))
        results.append(shard.logits(0, 3).cpu())
        shard.close()
    plain, replayed = results
    # Logits that are NaN without a graph are the model's trouble, which the first request will report.
    if not plain.isfinite().all() or (error := selfcheck.distance(replayed, plain)) <= _GRAPH_TOLERANCE:
        return True
    log.error("A kernel failed its self-check", kernel="cuda-graphs", reason=f"its logits are off by {error:.2g}")
    return False
