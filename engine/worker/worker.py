"""A worker is all that one rank does on its device. Every rank gets the same calls, so the arguments are plain data."""

import gc
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mainstay.engine.attention.base import AttentionBackend, AttentionMetadata, PlannedAttention, Span
from mainstay.engine.attention.cpu import CpuAttention
from mainstay.engine.attention.paged import PagedAttention
from mainstay.engine.attention.registry import BACK_ENDS
from mainstay.engine.device.hardware import dtype_name
from mainstay.engine.device.transfers import upload
from mainstay.engine.distributed.collectives import TensorParallelGroup
from mainstay.engine.kept_memory.host import CacheHugePages
from mainstay.engine.kernels import selfcheck
from mainstay.engine.kernels.matmul import QUANTIZED_MATMUL, quantized_in
from mainstay.engine.kv_cache import storage
from mainstay.engine.kv_cache.spec import KVCacheConfig
from mainstay.engine.kv_cache.storage import KVCache
from mainstay.engine.layers.base import ForwardBatch
from mainstay.engine.layers.ops import with_fused
from mainstay.engine.models.base import Model
from mainstay.engine.worker import cpu_graphs, cuda_graphs
from mainstay.engine.worker.decode_graphs import Capture, DecodeGraphs


class WorkerConfig(NamedTuple):
    """The kernels that a worker uses, and the size of its KV cache."""

    attention: str
    page_tokens: int
    pages: int
    longest_context: int
    fused_kernels: tuple[str, ...] = ()
    graph_rows: tuple[int, ...] = ()  # the batch sizes whose decodes are CUDA graphs
    is_kept: bool = False  # the KV cache outlives this process, so each step gives checksums for the journal


class Batch(NamedTuple):
    """One step, as rank 0 sends it to every worker."""

    tokens: list[int]  # with a 0 in the place of each pending one
    spans: list[Span]
    output_indices: list[int]  # the tokens whose logits will be asked for
    # With overlap, some input tokens were sampled by the last step and are still on the device.
    pending_indices: Sequence[int] = ()  # their places in `tokens`
    pending_rows: Sequence[int] = ()  # and in `Worker.sampled`


class Worker:
    """Runs batches through one rank's model, between `open` and `close`."""

    attention: AttentionBackend[Any]  # set while it is open

    def __init__(
        self,
        model: Model,
        group: TensorParallelGroup,
        max_batch_size: int,
        beat: Callable[[], None],
        allocate_kept: Callable[[KVCacheConfig, torch.device], Tensor] = storage.allocate,
    ) -> None:
        self.model = model
        self.group = group
        # The last step's tokens. The model runner writes them on rank 0.
        self.sampled = torch.zeros(max_batch_size, dtype=torch.int32, device=model.hardware.device)
        self._beat = beat
        self._allocate_kept = allocate_kept
        self._is_kept = False
        self._fused_kernels: tuple[str, ...] = ()
        self._huge_pages: CacheHugePages | None = None
        # A CPU has finished a layer when the call returns. A GPU has only been handed it.
        self._on_layer: Callable[[], None] = (lambda: None) if model.hardware.is_gpu else beat
        self._graphs: DecodeGraphs | None = None
        self._hidden = torch.empty(0)

    @torch.inference_mode()
    def open(self, config: WorkerConfig) -> None:
        """Set up the kernels and the KV cache, and capture the graphs."""
        hardware = self.model.hardware
        for matmul in quantized_in(self.model.matmuls()):
            matmul.fused = QUANTIZED_MATMUL in config.fused_kernels
        cache_config = kv_cache_config(self.model, config)
        allocate = self._allocate_kept if config.is_kept else storage.allocate
        cache = KVCache(cache_config, allocate(cache_config, hardware.device))
        self._is_kept = config.is_kept
        self._fused_kernels = config.fused_kernels
        self._huge_pages = CacheHugePages(cache.tensors()) if config.is_kept and hardware.device.type == "cpu" else None
        self.attention = BACK_ENDS[config.attention](cache, hardware, with_fused(config.fused_kernels))
        if config.graph_rows:
            self._capture_graphs(config.graph_rows, cuda_graphs.capturer(self.model.forward, hardware), config)
        elif isinstance(self.attention, CpuAttention) and (capture := cpu_graphs.capturer(self.model, self._beat)):
            self._capture_graphs(cpu_graphs.BATCH_SIZES, capture, config)

    def close(self) -> None:
        """Free all device memory but the weights."""
        self.model.hardware.synchronize()
        self._graphs = None
        self._hidden = torch.empty(0)
        vars(self).pop("attention", None)
        gc.collect()
        torch.cuda.empty_cache()

    @torch.inference_mode()
    def forward(self, batch: Batch) -> Tensor | None:
        """Launch the forward pass, and keep its hidden states for `logits`.

        If the KV cache is kept, return the checksum of each token's slot.
        """
        if not self._is_kept:
            self._run_model(batch)
            return None
        slots = self.attention.slots_of(batch.spans)
        if self._huge_pages:
            pages = {slot // self.attention.page_tokens for slot in slots}
            self._huge_pages.cover(pages - {self.attention.cache.padding_page})
        self._run_model(batch)
        return self.checksums(slots)

    def checksums(self, slots: list[int]) -> Tensor:
        """Return a checksum of each slot. It is a sum over the ranks, so it also shows that all have written."""
        own = self.attention.checksums(slots)
        self._on_layer()
        return self.group.all_reduce(own)

    @torch.inference_mode()
    def logits(self, start: int, stop: int) -> Tensor:
        """Return the whole vocabulary's logits, for this range of the last batch's `output_indices`."""
        logits = self.group.all_gather(self.model.logits(self._hidden[start:stop]))
        self._on_layer()
        return logits

    @torch.inference_mode()
    def clear(self, pages: list[int]) -> None:
        self.attention.cache.clear(pages)

    def free_bytes(self, fraction: float) -> int:
        """Return the free GPU memory of the rank that has least."""
        self.model.hardware.synchronize()
        return self.group.all_reduce_min(self.model.hardware.free_bytes(fraction))

    def overhead_bytes(self) -> int:
        """Return what is in use on the GPU beside the weights, on the rank where that is most."""
        weight_bytes = {id(tensor): tensor.nbytes for tensor in self.model.named_tensors().values()}  # tied ones once
        hardware = self.model.hardware
        self.release_cached_memory()
        own_bytes = hardware.memory_bytes - hardware.free_bytes(fraction=1.0) - sum(weight_bytes.values())
        return max(-self.group.all_reduce_min(-own_bytes), 0)

    def cap_memory(self, fraction: float, spared_bytes: int, least_bytes: int) -> int:
        """Cap torch's allocator, and return the lowest cap of any rank."""
        return self.group.all_reduce_min(self.model.hardware.cap_allocator(fraction, spared_bytes, least_bytes))

    def release_cached_memory(self) -> None:
        self.model.hardware.synchronize()
        torch.cuda.empty_cache()

    def passes_self_check(self, kernel: str, fused_kernels: tuple[str, ...]) -> bool:
        """Return whether a fused kernel or an attention back end agrees with its reference, on every rank."""
        passes_here = selfcheck.passes(kernel, self.model, fused_kernels)
        self._beat()
        return bool(self.group.all_reduce_min(passes_here))

    def _run_model(self, batch: Batch) -> None:
        device = self.model.hardware.device
        spans = batch.spans
        input_ids = self._input_ids(batch)
        output_indices = upload(batch.output_indices, device)
        if self._graphs and self._graphs.can_run(spans):
            self._hidden = self._graphs.run(input_ids, spans)[output_indices]
            return
        positions = upload([position for span in spans for position in range(span.start, span.end)], device)
        use_long_rope = None
        if any(span.use_long_rope for span in spans):
            use_long_rope = upload([span.use_long_rope for span in spans for _ in range(span.size)], device)
        metadata = self.attention.plan(spans)
        self._hidden = self.model.forward(
            self._forward_batch(input_ids, positions, use_long_rope, metadata, output_indices)
        )

    def _input_ids(self, batch: Batch) -> Tensor:
        device = self.model.hardware.device
        input_ids = upload(batch.tokens, device)
        if batch.pending_indices:
            self.group.broadcast(self.sampled)
            indices, rows = upload([batch.pending_indices, batch.pending_rows], device)
            input_ids[indices] = self.sampled[rows]
        return input_ids

    def _forward_batch(
        self,
        input_ids: Tensor,
        positions: Tensor,
        use_long_rope: Tensor | None,
        metadata: AttentionMetadata,
        output_indices: Tensor | None = None,
    ) -> ForwardBatch:
        planned = PlannedAttention(self.attention, metadata)
        return ForwardBatch(
            input_ids=input_ids,
            positions=positions,
            use_long_rope=use_long_rope,
            output_indices=output_indices,
            attention_of=lambda layer: planned,
            ops=self.attention.ops,
            group=self.group,
            on_layer=self._on_layer,
            fused_kernels=self._fused_kernels,
        )

    def _capture_graphs(self, batch_sizes: Sequence[int], capture: Capture, config: WorkerConfig) -> None:
        assert isinstance(self.attention, PagedAttention)
        self._graphs = DecodeGraphs(
            batch_sizes,
            self.attention,
            config.longest_context,
            capture=lambda *inputs: capture(self._forward_batch(*inputs)),
            beat=self._beat,
        )


def kv_cache_config(model: Model, config: WorkerConfig) -> KVCacheConfig:
    """Return the KV cache that the model needs under this config's attention back end."""
    dtype = BACK_ENDS[config.attention].cache_dtype(model.hardware)
    return KVCacheConfig(model.cache_specs(dtype_name(dtype)), config.pages, config.page_tokens)
