"""Captures a forward pass as a CUDA graph."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from mainstay.engine.device.hardware import Hardware
from mainstay.engine.layers.base import ForwardBatch
from mainstay.engine.worker.decode_graphs import Capture, Replay

DEFAULT_BATCH_SIZES = (1, 2, 4, *range(8, 64, 8), *range(64, 257, 16))


def batch_sizes(asked: Sequence[int] | None, max_batch_size: int) -> tuple[int, ...]:
    """Return the batch sizes that get a graph."""
    sizes = DEFAULT_BATCH_SIZES if asked is None else asked
    return tuple(sorted({min(size, max_batch_size) for size in sizes}))


def fewer(sizes: Sequence[int]) -> list[int]:
    """Return the batch sizes that get a second graph, for adapters. Each lengthens a start, so they about double."""
    kept = [sizes[-1]]
    for size in reversed(sizes):
        if 2 * size <= kept[0]:
            kept.insert(0, size)
    return kept


def capturer(forward: Callable[[ForwardBatch], Tensor], hardware: Hardware) -> Capture:
    """Return what captures `forward`. Off a GPU a replay is a plain call, which is how the tests reach this path."""
    if not hardware.is_gpu:
        return lambda batch: partial(forward, batch)
    # The graphs share their scratch memory, so a result must be read before the next replay.
    memory_pool = torch.cuda.graph_pool_handle()
    stream = torch.cuda.Stream()

    def capture(batch: ForwardBatch) -> Replay:
        # Once for real, because cuBLAS, NCCL and Triton set things up at first use, which a capture forbids.
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            forward(batch)
        graph = torch.cuda.CUDAGraph()
        # NCCL has a thread that polls the device meanwhile.
        with torch.cuda.graph(graph, memory_pool, stream, capture_error_mode="thread_local"):
            output = forward(batch)
        return _CudaGraph(graph, batch, output)

    return capture


@dataclass(frozen=True)
class _CudaGraph:
    graph: torch.cuda.CUDAGraph
    batch: ForwardBatch  # kept alive, since the graph has only its tensors' addresses
    output: Tensor

    def __call__(self) -> Tensor:
        self.graph.replay()
        return self.output
