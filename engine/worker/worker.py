"""A worker is all that one rank does on its device. Every rank gets the same calls, so the arguments are plain data."""

import gc
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mainstay.engine.attention.base import AttentionBackend, AttentionLayer, AttentionMetadata, PlannedAttention, Span
from mainstay.engine.attention.cpu import CpuAttention
from mainstay.engine.attention.paged import PagedAttention, PagedMetadata
from mainstay.engine.attention.registry import BACK_ENDS
from mainstay.engine.attention.two_way import TwoWayAttention
from mainstay.engine.core.adapter_slots import LoadResult
from mainstay.engine.device.hardware import dtype_name
from mainstay.engine.device.transfers import upload
from mainstay.engine.distributed.collectives import TensorParallelGroup
from mainstay.engine.kept_memory.host import CacheHugePages
from mainstay.engine.kernels import selfcheck
from mainstay.engine.kernels.matmul import quantized_in
from mainstay.engine.kv_cache import layout, storage
from mainstay.engine.kv_cache.checksums import MODULUS
from mainstay.engine.kv_cache.spec import KVCacheConfig, RecurrentStateSpec
from mainstay.engine.kv_cache.states import StateCache, row_of
from mainstay.engine.layers import recurrent
from mainstay.engine.layers.base import BatchAdapters, ForwardBatch
from mainstay.engine.layers.ops import with_fused
from mainstay.engine.layers.recurrent import RecurrentStates, StateMetadata
from mainstay.engine.lora.batch import EagerAdapters, GraphAdapters, RowSlots
from mainstay.engine.lora.slots import AdapterLimits, DeviceSlots
from mainstay.engine.models.base import Model
from mainstay.engine.protocol.adapter import Adapter
from mainstay.engine.worker import cpu_graphs, cuda_graphs, image_inputs, layer_groups, state_runs
from mainstay.engine.worker.decode_graphs import Capture, DecodeGraphs, DecodeInputs, Replay
from mainstay.engine.worker.image_inputs import ImagePlan
from mainstay.engine.worker.layer_groups import LayerGroup
from mainstay.engine.worker.mixed_graphs import MixedGraphs
from mainstay.engine.worker.state_runs import GraphRuns, Run


class WorkerConfig(NamedTuple):
    """The kernels that a worker uses, and the size of its KV cache."""

    attention: str
    page_tokens: int
    pages: int
    longest_context: int
    fused_kernels: tuple[str, ...] = ()
    graph_rows: tuple[int, ...] = ()  # the batch sizes whose decodes are CUDA graphs
    is_kept: bool = False  # the KV cache outlives this process, so each step gives checksums for the journal
    state_slots: int | None = None  # if the model has recurrent layers; None is two for each page
    graph_tokens: tuple[int, ...] = ()  # the numbers of tokens whose mixed steps are CUDA graphs; needs `graph_rows`


class Batch(NamedTuple):
    """One step, as rank 0 sends it to every worker.

    A check that has no cache manager may leave out `more_spans` and `runs`. Each page of its spans then stands for one
    in every table, and each span's first page for two state slots.
    """

    tokens: list[int]  # with a 0 in the place of each pending one
    spans: list[Span]  # with the first page table
    output_indices: list[int]  # the tokens whose logits will be asked for
    # With overlap, some input tokens were sampled by the last step and are still on the device.
    pending_indices: Sequence[int] = ()  # their places in `tokens`
    pending_rows: Sequence[int] = ()  # and in `Worker.sampled`
    more_spans: Sequence[list[Span]] = ()  # the same spans, for each further page table
    runs: Sequence[Run] = ()  # if the model has recurrent layers
    snapshots: Sequence[int] = ()  # those of the runs' targets that need a checksum
    adapter_slots: RowSlots = ()  # of each span, if any has an adapter
    images: ImagePlan | None = None  # if any of the tokens stands for one


class Worker:
    """Runs batches through one rank's model, between `open` and `close`."""

    # These are set while it is open.
    cache_config: KVCacheConfig
    attention: AttentionBackend[Any]  # the back end of the first group of layers, which is usually the only one

    def __init__(
        self,
        model: Model,
        group: TensorParallelGroup,
        max_batch_size: int,
        beat: Callable[[], None],
        allocate_kept: Callable[[KVCacheConfig, torch.device], Tensor] = storage.allocate,
        adapter_limits: AdapterLimits | None = None,
    ) -> None:
        self.model = model
        self.group = group
        self.adapters = DeviceSlots(model, group, adapter_limits) if adapter_limits else None
        # The last step's tokens. The model runner writes them on rank 0.
        self.sampled = torch.zeros(max_batch_size, dtype=torch.int32, device=model.hardware.device)
        # The features of the next batch's images, in the order of its rows. The same holds for these.
        self.features: list[Tensor] = []
        self.max_batch_size = max_batch_size
        self._beat = beat
        self._allocate_kept = allocate_kept
        self._is_kept = False
        self.fused_kernels: tuple[str, ...] = ()
        self.layer_groups: list[LayerGroup] = []
        self.states: StateCache | None = None
        self._group_of_layer: dict[int, int] = {}
        self._recurrent_ops = recurrent.RecurrentOperators()
        self._slots_of_checks: dict[int, int] = {}
        self._huge_pages: list[CacheHugePages] = []  # for each group of layers, and then for the states
        # A CPU has finished a layer when the call returns. A GPU has only been handed it.
        self._on_layer: Callable[[], None] = (lambda: None) if model.hardware.is_gpu else beat
        self._graphs: DecodeGraphs | None = None
        self._more_graph_inputs: list[DecodeInputs] = []  # for each further group of layers
        self._graph_runs: GraphRuns | None = None
        # Steps with adapters have graphs of their own, so that the others launch nothing for them.
        self._adapter_graphs: DecodeGraphs | None = None
        self._graph_adapters: GraphAdapters | None = None
        self._mixed_graphs: MixedGraphs | None = None
        self._output_slots: RowSlots = ()
        self._hidden = torch.empty(0)

    @torch.inference_mode()
    def open(self, config: WorkerConfig) -> None:
        """Set up the kernels and the KV cache, and capture the graphs of decodes."""
        hardware = self.model.hardware
        for matmul in quantized_in(self.model.matmuls()):
            matmul.use(config.fused_kernels)
        cache_config = self.cache_config = kv_cache_config(self.model, config)
        allocate = self._allocate_kept if config.is_kept else storage.allocate
        buffer = allocate(cache_config, hardware.device)
        self._is_kept = config.is_kept
        self.fused_kernels = config.fused_kernels
        back_end = partial(BACK_ENDS[config.attention], hardware=hardware, ops=with_fused(config.fused_kernels))
        groups = self.layer_groups = layer_groups.build(cache_config, buffer, back_end)
        self._group_of_layer = {layer: number for number, group in enumerate(groups) for layer in group.layers}
        self.attention = groups[0].back_end
        if cache_config.state_bytes:
            self.states = StateCache(cache_config, buffer)
            self._recurrent_ops = recurrent.operators(hardware, config.fused_kernels)
        self._huge_pages = []
        if config.is_kept and hardware.device.type == "cpu":
            self._huge_pages = [CacheHugePages(group.back_end.cache.tensors()) for group in groups]
            self._huge_pages.append(CacheHugePages(list(self.states.layers.values()) if self.states else []))
        if self.adapters:
            self.adapters.choose_kernel(config.fused_kernels)
        if config.graph_rows:
            capture = cuda_graphs.capturer(self.model.forward, hardware)
            self._capture_graphs(config.graph_rows, capture, config)
            self._mixed_graphs = self._plan_mixed_graphs(capture, config) if config.graph_tokens else None
        elif isinstance(self.attention, CpuAttention) and (record := cpu_graphs.capturer(self.model, self._beat)):
            self._capture_graphs(cpu_graphs.BATCH_SIZES, record, config)

    @torch.inference_mode()
    def capture_mixed_graph(self) -> bool:
        """Capture the next graph of mixed steps, and return whether one was left. Steps capture the rest in time."""
        captured = self._mixed_graphs is not None and self._mixed_graphs.capture_next()
        self._beat()
        return captured

    def pause_mixed_graphs(self, is_paused: bool) -> None:
        if self._mixed_graphs:
            self._mixed_graphs.is_paused = is_paused

    def close(self) -> None:
        """Free all device memory but the weights."""
        self.model.hardware.synchronize()
        self._graphs = None
        self._more_graph_inputs = []
        self._graph_runs = None
        self._adapter_graphs = None
        self._graph_adapters = None
        self._mixed_graphs = None
        self._hidden = torch.empty(0)
        self.layer_groups = []
        self.states = None
        vars(self).pop("attention", None)
        gc.collect()
        torch.cuda.empty_cache()

    @torch.inference_mode()
    def forward(self, batch: Batch) -> Tensor | None:
        """Launch the forward pass, and keep its hidden states for `logits`.

        If the KV cache is kept, return the checksum of each token's slot in each page table, and then those of the
        snapshots. A checksum is a sum over the ranks, so it also shows that all have written.
        """
        batch = self._completed(batch)
        if not self._is_kept:
            self._run_model(batch)
            return None
        spans = self._spans_of_groups(batch)
        slots = [group.back_end.slots_of(own) for group, own in zip(self.layer_groups, spans, strict=True)]
        if self._huge_pages:
            self._cover_with_huge_pages(slots, batch.runs)
        self._run_model(batch)
        checksums = self._own_checksums(self.layer_groups, slots)
        if self.states and batch.snapshots:
            checksums = torch.cat([checksums, self.states.checksums(list(batch.snapshots))])
        return self._sum_over_ranks(checksums)

    def checksums(self, slots: list[int], table: int = 0) -> Tensor:
        """Return a checksum of each of these slots of the pool, in the layers of one page table."""
        groups = [group for group in self.layer_groups if group.table == table]
        return self._sum_over_ranks(self._own_checksums(groups, [group.own_slots(slots) for group in groups]))

    def state_checksums(self, rows: list[int]) -> Tensor:
        assert self.states
        return self._sum_over_ranks(self.states.checksums(rows))

    @torch.inference_mode()
    def logits(self, start: int, stop: int) -> Tensor:
        """Return the whole vocabulary's logits, for this range of the last batch's `output_indices`."""
        hidden = self._hidden[start:stop]
        if self.adapters and self._output_slots:
            own_logits = self.model.adapted_logits(hidden, EagerAdapters(self.adapters, self._output_slots[start:stop]))
        else:
            own_logits = self.model.logits(hidden)
        logits = self.group.all_gather(own_logits)
        self._on_layer()
        return logits

    @torch.inference_mode()
    def copy_pages(self, sources: list[int], targets: list[int]) -> None:
        """Copy a page of the pool for each page table, in the order of the tables."""
        for group in self.layer_groups:
            source, target = group.own_pages([sources[group.table], targets[group.table]])
            group.back_end.cache.copy_page(source, target)

    @torch.inference_mode()
    def clear(self, pages: list[int]) -> None:
        """Fill these pages of the pool with zeros."""
        for group in self.layer_groups:
            group.back_end.cache.clear(group.own_pages(pages))

    def load_adapter(self, adapter: Adapter, slot: int, room_bytes: int) -> None:
        """Start loading an adapter, on another thread."""
        assert self.adapters
        self.adapters.load(adapter, slot, room_bytes)

    @torch.inference_mode()
    def load_random_adapter(self, slot: int) -> None:
        assert self.adapters
        self.adapters.load_random(slot)

    @torch.inference_mode()
    def finish_adapter(self) -> LoadResult | None:
        assert self.adapters
        return self.adapters.finish()

    @torch.inference_mode()
    def unload_adapter(self, slot: int) -> None:
        assert self.adapters
        self.adapters.unload(slot)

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
        passes_here = selfcheck.passes(kernel, self.model, fused_kernels, self.adapters)
        self._beat()
        return bool(self.group.all_reduce_min(passes_here))

    def _completed(self, batch: Batch) -> Batch:
        """Return the batch, with what a check has left out."""
        if self.states and not batch.runs:
            batch = batch._replace(runs=list(map(self._run_of_a_check, batch.spans)))
        config = self.cache_config
        tables = len(config.tables)
        if tables < 2 or batch.more_spans:
            return batch

        def in_table(span: Span, table: int) -> list[int]:
            return [page * tables + table for page in span.pages]

        more_spans = [
            [layer_groups.shortened(span, in_table(span, table), window, config.page_tokens) for span in batch.spans]
            for table, window in enumerate(config.windows[1:], 1)
        ]
        spans = [span._replace(pages=in_table(span, 0)) for span in batch.spans]
        return batch._replace(spans=spans, more_spans=more_spans)

    def _run_of_a_check(self, span: Span) -> Run:
        """Return a run whose state alternates between the two slots that its first page stands for."""
        page = span.pages[0]
        source = self._slots_of_checks[page] if span.start else None
        target = self._slots_of_checks[page] = 2 * page + 1 if source == 2 * page else 2 * page
        return Run(span.size, row_of(source), [(span.size - 1, row_of(target))])

    def _spans_of_groups(self, batch: Batch) -> list[list[Span]]:
        spans_of_tables = [batch.spans, *batch.more_spans]
        return [group.own_spans(spans_of_tables[group.table]) for group in self.layer_groups]

    def _cover_with_huge_pages(self, slots: list[list[int]], runs: Sequence[Run]) -> None:
        config = self.cache_config
        for group, huge_pages, own_slots in zip(self.layer_groups, self._huge_pages, slots, strict=False):
            end_of_pool = config.pool_pages * group.parts * config.page_tokens
            huge_pages.cover({slot // config.page_tokens for slot in own_slots if slot < end_of_pool})
        if runs:
            self._huge_pages[-1].cover(row for run in runs for _, row in run.targets)

    def _own_checksums(self, groups: list[LayerGroup], slots: list[list[int]]) -> Tensor:
        """Return this rank's checksums of each group's slots, by token and then by page table."""
        if len(groups) == 1:
            return groups[0].back_end.checksums(slots[0])
        by_table: dict[int, Tensor] = {}
        for group, own_slots in zip(groups, slots, strict=True):
            checksums = group.back_end.checksums(own_slots)
            by_table[group.table] = (3 * by_table[group.table] + checksums) % MODULUS if group.part else checksums
        return torch.stack(list(by_table.values()), 1).flatten()

    def _sum_over_ranks(self, checksums: Tensor) -> Tensor:
        self._on_layer()
        return self.group.all_reduce(checksums)

    def _run_model(self, batch: Batch) -> None:
        device = self.model.hardware.device
        mixed = self._mixed_graphs
        if mixed:
            mixed.before_step(is_only_rank=self.model.rank.world_size == 1)
        spans = batch.spans
        spans_of_groups = self._spans_of_groups(batch)
        input_ids = self._input_ids(batch)
        output_indices = upload(batch.output_indices, device)
        adapters = self._adapters_of(batch)
        graphs = self._adapter_graphs if adapters else self._graphs
        if graphs and graphs.can_run(spans) and not batch.images:
            size = graphs.padded_size(len(spans))
            if adapters and self._graph_adapters:
                self._graph_adapters.fill(adapters, input_ids)
            for inputs, own_spans in zip(self._more_graph_inputs, spans_of_groups[1:], strict=True):
                inputs.fill(own_spans, size)
            if self._graph_runs:
                self._graph_runs.fill(batch.runs, size)
            self._hidden = graphs.run(input_ids, spans_of_groups[0])[output_indices]
            return
        if mixed and not (adapters or batch.images) and (bucket := mixed.bucket_of(spans)):
            self._hidden = mixed.run(bucket, input_ids, spans_of_groups, batch.runs)[output_indices]
            return
        positions = upload(image_inputs.rope_positions(spans, batch.images), device)
        use_long_rope = None
        if any(span.use_long_rope for span in spans):
            use_long_rope = upload([span.use_long_rope for span in spans for _ in range(span.size)], device)
        metadata = [group.back_end.plan(own) for group, own in zip(self.layer_groups, spans_of_groups, strict=True)]
        state_metadata = state_runs.plan(batch.runs, device) if self.states else None
        model_input = self._forward_batch(
            input_ids, positions, use_long_rope, metadata, state_metadata, adapters, output_indices
        )
        if batch.images:
            self._plan_two_way(batch.images, spans_of_groups, metadata)
            images = image_inputs.rows_on_device(batch.images, self.features, self.model.hardware, self.group)
            self.features.clear()
            model_input = replace(model_input, images=images)
        self._hidden = self.model.forward(model_input)

    def _plan_two_way(self, images: ImagePlan, spans: list[list[Span]], metadata: list[AttentionMetadata]) -> None:
        """Add to each group of layers' metadata the images whose tokens attend to each other both ways."""
        vision = self.model.config.vision
        if vision and images.blocks:
            for group, own_spans, own in zip(self.layer_groups, spans, metadata, strict=True):
                own.two_way = TwoWayAttention(images.blocks, own_spans, group.back_end, vision.family.is_two_way)

    def _adapters_of(self, batch: Batch) -> EagerAdapters | None:
        """Return the adapters of a batch's tokens, and note those of its outputs for `logits`."""
        if not (self.adapters and batch.adapter_slots):
            self._output_slots = ()
            return None
        spans = zip(batch.spans, batch.adapter_slots, strict=True)
        token_slots = [slot for span, slot in spans for _ in range(span.size)]
        self._output_slots = [token_slots[index] for index in batch.output_indices]
        return EagerAdapters(self.adapters, token_slots, self._output_slots)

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
        metadata: Sequence[AttentionMetadata],
        state_metadata: StateMetadata | None,
        adapters: BatchAdapters | None,
        output_indices: Tensor | None = None,
    ) -> ForwardBatch:
        """Return the model's input. `metadata` has each group of layers' own."""
        plans = [PlannedAttention(group.back_end, own) for group, own in zip(self.layer_groups, metadata, strict=True)]
        group_of_layer = self._group_of_layer

        def attention_of(layer: AttentionLayer) -> PlannedAttention:
            return plans[group_of_layer[layer.index]]

        states = None
        if self.states and state_metadata:
            states = RecurrentStates(self.states.layers, state_metadata, self._recurrent_ops)
        return ForwardBatch(
            input_ids=input_ids,
            positions=positions,
            use_long_rope=use_long_rope,
            output_indices=output_indices,
            attention_of=attention_of,
            ops=self.attention.ops,
            group=self.group,
            on_layer=self._on_layer,
            states=states,
            fused_kernels=self.fused_kernels,
            adapters=adapters,
        )

    def _capture_graphs(self, batch_sizes: Sequence[int], capture: Capture, config: WorkerConfig) -> None:
        assert isinstance(self.attention, PagedAttention)
        largest = batch_sizes[-1]
        self._more_graph_inputs = []
        for group in self.layer_groups[1:]:
            assert isinstance(group.back_end, PagedAttention)
            context = config.longest_context
            if group.table and (window := self.cache_config.windows[group.table]):
                context = min(context, layer_groups.longest_shortened(window, config.page_tokens))
            self._more_graph_inputs.append(DecodeInputs(group.back_end, largest, context))
        self._graph_runs = GraphRuns(largest, self.model.hardware.device) if self.states else None

        def capture_one(
            adapters: BatchAdapters | None, ids: Tensor, positions: Tensor, use_long_rope: Tensor, first: PagedMetadata
        ) -> Replay:
            assert first.decodes
            size, width = first.decodes.page_table.shape
            metadata = [first, *(inputs.metadata(size, width) for inputs in self._more_graph_inputs)]
            state_metadata = self._graph_runs.metadata(size) if self._graph_runs else None
            return capture(self._forward_batch(ids, positions, use_long_rope, metadata, state_metadata, adapters))

        graphs = partial(
            DecodeGraphs, attention=self.attention, longest_context=config.longest_context, beat=self._beat
        )
        self._graphs = graphs(batch_sizes, capture=partial(capture_one, None))
        if self.adapters and self.adapters.kernel:
            self._graph_adapters = GraphAdapters(self.adapters, largest)
            sizes = cuda_graphs.fewer(batch_sizes) if config.graph_rows else batch_sizes
            self._adapter_graphs = graphs(sizes, capture=partial(capture_one, self._graph_adapters))

    def _plan_mixed_graphs(self, capture: Capture, config: WorkerConfig) -> MixedGraphs:
        largest = config.graph_tokens[-1]
        max_spans = min(self.max_batch_size, largest)
        plans = []
        for group in self.layer_groups:
            assert isinstance(group.back_end, PagedAttention)
            plan = group.back_end.fixed_plan(largest, max_spans, config.longest_context)
            assert plan
            plans.append(plan)
        return MixedGraphs(
            config.graph_tokens,
            plans,
            max_spans,
            has_states=self.states is not None,
            device=self.model.hardware.device,
            capture=lambda ids, positions, use_long_rope, metadata, states: capture(
                self._forward_batch(ids, positions, use_long_rope, metadata, states, adapters=None)
            ),
        )


def kv_cache_config(model: Model, config: WorkerConfig) -> KVCacheConfig:
    """Return the KV cache that the model needs under this config's attention back end."""
    specs = model.cache_specs(dtype_name(BACK_ENDS[config.attention].cache_dtype(model.hardware)))
    state_slots = 2 * config.pages if config.state_slots is None else config.state_slots
    if not any(isinstance(spec, RecurrentStateSpec) for spec in specs):
        state_slots = 0
    return layout.arrange(specs, config.pages, config.page_tokens, model.config.context_tokens, state_slots)
