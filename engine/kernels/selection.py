"""Chooses the kernels for the first engine and all after it: the best that fit and that pass their self-check."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import structlog
import torch

from mainstay.engine.attention.base import Span
from mainstay.engine.attention.paged import PagedAttention
from mainstay.engine.attention.registry import BACK_ENDS
from mainstay.engine.device.hardware import Hardware
from mainstay.engine.kernels import experts_check, matmul_check, selfcheck
from mainstay.engine.kernels.lora import LORA
from mainstay.engine.kernels.matmul import quantized_in
from mainstay.engine.kv_cache import capacity
from mainstay.engine.layers.experts import GROUPED_MATMUL
from mainstay.engine.lora.batch import RowSlots
from mainstay.engine.protocol.config import EngineConfig
from mainstay.engine.protocol.crash_notes import CrashNotes
from mainstay.engine.protocol.errors import FP8_NEEDS_A_GPU, StartError
from mainstay.engine.protocol.model_config import ModelConfig
from mainstay.engine.sampling.operators import SAMPLER
from mainstay.engine.worker import cuda_graphs, mixed_graphs
from mainstay.engine.worker.worker import Batch, Worker, WorkerConfig

log = structlog.get_logger(target="engine")

# The attention back ends, best first.
_ON_A_GPU = ("triton-cudnn", "triton-flash", "flash-attn", "torch-flash", "triton", "gather")
_ONLY_ON_A_CPU = ("native", "in-place")
_ON_A_CPU = (*_ONLY_ON_A_CPU, "gather")

_GRAPHS = "cuda-graphs"
_LORA_GRAPHS = "lora-graphs"
_MIXED_GRAPHS = "mixed-graphs"
_TEST_PAGES = 3
_TEST_BUCKET = 8
# Rounding adds up over the layers, and a padded matmul may round differently. A wrong input gives about 1.
_GRAPH_TOLERANCE = 0.2


class Selection(NamedTuple):
    """The kernels that were chosen, and those that fit but failed their self-check."""

    worker_config: WorkerConfig  # with a KV cache of only a few pages
    failed: tuple[str, ...]


def candidates(config: EngineConfig, model_config: ModelConfig, hardware: Hardware) -> list[str]:
    """Return the attention back ends to try, best first."""
    names = list(_ON_A_GPU if hardware.is_gpu else _ON_A_CPU)
    if hardware.kv_cache_dtype and not (hardware.is_gpu or config.attention):
        raise StartError(FP8_NEEDS_A_GPU)
    if asked := config.attention:
        if objection := BACK_ENDS[asked].objection(model_config, hardware):
            raise StartError(f"--attention-backend {asked} cannot be used: {objection}")
        names = names[names.index(asked) :] if asked in names else [asked, *names]
    if not config.custom_kernels:
        names = [name for name in names if not BACK_ENDS[name].is_custom]
    objections = {name: BACK_ENDS[name].objection(model_config, hardware) for name in names}
    unfit = {name: objection for name, objection in objections.items() if objection}
    if unfit:
        log.info("Some attention back ends do not fit", reasons=unfit)
    return [name for name in names if name not in unfit]


def select(worker: Worker, config: EngineConfig, crash_notes: CrashNotes) -> Selection:
    """Choose the fused kernels, the attention back end and the sizes of CUDA graph, in that order."""
    hardware = worker.model.hardware
    back_ends = candidates(config, worker.model.config, hardware)
    failed = []

    def check(kernel: str, run_check: Callable[[], bool]) -> bool:
        passed = _check_unless_it_crashed(crash_notes, kernel, run_check)
        if not passed:
            failed.append(kernel)
        return passed

    def passes(kernel: str, fused_kernels: tuple[str, ...] = ()) -> bool:
        return check(kernel, partial(worker.passes_self_check, kernel, fused_kernels))

    uses_triton = config.custom_kernels and (hardware.is_gpu or "triton" in back_ends) and not hardware.triton_objection
    fused_kernels = tuple(filter(passes, _fused_candidates(worker, config))) if uses_triton else ()

    attention = next((name for name in back_ends if passes(name, fused_kernels)), None)
    if attention is None:
        raise StartError(f"no attention back end passed its self-check on the {hardware.name}: {', '.join(back_ends)}")
    page_tokens = BACK_ENDS[attention].best_page_tokens
    worker_config = WorkerConfig(
        attention=attention,
        page_tokens=page_tokens,
        pages=_TEST_PAGES,
        longest_context=_TEST_PAGES * page_tokens,
        fused_kernels=fused_kernels,
    )

    is_paged_on_a_gpu = issubclass(BACK_ENDS[attention], PagedAttention) and attention in _ON_A_GPU
    can_capture = is_paged_on_a_gpu and worker.group.stays_on_device and worker.model.can_capture(fused_kernels)
    graph_rows = cuda_graphs.batch_sizes(config.graph_rows, config.max_batch_size) if can_capture else ()
    without_lora = worker_config._replace(fused_kernels=tuple(name for name in fused_kernels if name != LORA))
    if graph_rows and check(_GRAPHS, partial(_graphs_pass, worker, without_lora)):
        if LORA in fused_kernels and not check(_LORA_GRAPHS, partial(_lora_graphs_pass, worker, worker_config)):
            worker_config = without_lora  # so that only the steps with adapters lose their graphs
        graph_tokens = _buckets(worker, config, without_lora)
        if graph_tokens and check(_MIXED_GRAPHS, partial(_mixed_graphs_pass, worker, without_lora, graph_tokens[-1])):
            worker_config = worker_config._replace(graph_tokens=graph_tokens)
        worker_config = worker_config._replace(graph_rows=graph_rows)
    return Selection(worker_config, tuple(failed))


def confirm(worker: Worker, worker_config: WorkerConfig) -> None:
    """Check again the kernels that a replacement engine inherits. This also loads them from Triton's cache."""
    if worker_config.attention in _ONLY_ON_A_CPU:  # nothing is loaded, and there is no device that could have gone bad
        return
    for kernel in (*worker_config.fused_kernels, worker_config.attention):
        if not worker.passes_self_check(kernel, worker_config.fused_kernels):
            raise RuntimeError(f"{kernel} passed its self-check on the first engine, and has failed it on this one")


def _fused_candidates(worker: Worker, config: EngineConfig) -> list[str]:
    names = selfcheck.fused_operators(worker.model.config)
    names += matmul_check.candidates(quantized_in(worker.model.matmuls()), config.quantization)
    if experts_check.is_candidate(worker.model):
        names.append(GROUPED_MATMUL)
    if worker.adapters:
        names.append(LORA)
    return [*names, SAMPLER]


def _buckets(worker: Worker, config: EngineConfig, worker_config: WorkerConfig) -> tuple[int, ...]:
    """Return the sizes of the graphs of mixed steps. There are none if the back end's prefill cannot be captured."""
    worker.open(worker_config)
    assert isinstance(worker.attention, PagedAttention)
    can_capture = worker.attention.fixed_plan(max_tokens=1, max_rows=1, longest_context=1) is not None
    worker.close()
    step_tokens = capacity.largest_step(config, worker.model.hardware.device.type)
    return mixed_graphs.buckets(step_tokens, config.shards) if can_capture else ()


def _check_unless_it_crashed(crash_notes: CrashNotes, kernel: str, run_check: Callable[[], bool]) -> bool:
    """Run a check. A bad kernel may kill the process: then its note stays, and the next engine does not try it."""
    note = crash_notes / f"checking-{kernel}"
    if note.exists():
        log.error("A kernel failed its self-check", kernel=kernel, reason="the engine that tried it crashed or hung")
        return False
    note.touch()
    passed = run_check()
    note.unlink()
    return passed


def _lora_graphs_pass(worker: Worker, worker_config: WorkerConfig) -> bool:
    """Return whether the graphs for steps with adapters pass too, with a random adapter on one row of three."""
    worker.load_random_adapter(0)
    passed = _graphs_pass(worker, worker_config, adapter_slots=(0, None, None))
    worker.unload_adapter(0)
    return passed


def _graphs_pass(worker: Worker, worker_config: WorkerConfig, adapter_slots: RowSlots = ()) -> bool:
    """Return whether padded, replayed decodes of the whole model give the logits of eager ones.

    The second decode reads the keys, values and recurrent states that the first wrote, with its rows in another order.
    """
    prefill = Batch(tokens=[1, 2, 3, 4, 5], spans=[Span(0, 2, pages=[2]), Span(0, 3, pages=[0])], output_indices=[])
    first_spans = [Span(0, 1, pages=[1]), Span(2, 3, pages=[2]), Span(3, 4, pages=[0])]
    second_spans = [Span(span.end, span.end + 1, span.pages) for span in reversed(first_spans)]
    results = []
    for graph_rows in ((4,), ()):  # the graph first, or it might find in reused memory what it had failed to write
        worker.open(worker_config._replace(graph_rows=graph_rows))
        worker.forward(prefill)
        logits = []
        for spans, slots in ((first_spans, adapter_slots), (second_spans, adapter_slots[::-1])):
            worker.forward(Batch(tokens=[6, 7, 8], spans=spans, output_indices=[0, 1, 2], adapter_slots=slots))
            logits.append(worker.logits(0, 3).cpu())
        results.append(torch.cat(logits))
        worker.close()
    return _agree(_LORA_GRAPHS if adapter_slots else _GRAPHS, *results)


def _mixed_graphs_pass(worker: Worker, worker_config: WorkerConfig, largest: int) -> bool:
    """Return whether padded, replayed mixed steps give the logits of eager ones, and the largest can be captured.

    Each step has another mix, and reads what the last wrote. No step has more sequences than a batch may.
    """
    steps = [
        [Span(0, 2, pages=[2]), Span(0, 3, pages=[0])],
        [Span(2, 3, pages=[2]), Span(3, 7, pages=[0])],
        [Span(7, 8, pages=[0]), Span(3, 5, pages=[2])],
    ]
    if worker.max_batch_size == 1:
        steps = [[span] for spans in steps for span in spans]
    results = []
    for graph_rows in ((1,), ()):
        sizes = tuple(sorted({_TEST_BUCKET, largest}))
        worker.open(worker_config._replace(graph_rows=graph_rows, graph_tokens=sizes))
        while worker.capture_mixed_graph():
            pass
        logits = []
        for number, spans in enumerate(steps, 1):
            indices = list(range(sum(span.size for span in spans)))
            worker.forward(Batch([number + index for index in indices], spans, output_indices=indices))
            logits.append(worker.logits(0, len(indices)).cpu())
        results.append(torch.cat(logits))
        worker.close()
    return _agree(_MIXED_GRAPHS, *results)


def _agree(kernel: str, replayed: torch.Tensor, eager: torch.Tensor) -> bool:
    """Return whether a graph's logits are those of eager steps, and log it if not."""
    if not eager.isfinite().all():  # that is the model's fault, and the warm-up request will report it
        return True
    error = selfcheck.distance(replayed, eager)
    if error > _GRAPH_TOLERANCE:
        log.error("A kernel failed its self-check", kernel=kernel, reason=f"its logits are off by {error:.2g}")
    return error <= _GRAPH_TOLERANCE
