"""Memory profiling: runs the step that needs the most GPU memory, to size the KV cache and then to prove that size."""

from array import array
from typing import NamedTuple

import structlog

from mainstay.engine.core.sequence import PageTable, ScheduledChunk, Sequence
from mainstay.engine.device.hardware import as_memory_error
from mainstay.engine.kv_cache.capacity import longest_context
from mainstay.engine.protocol.config import EngineConfig
from mainstay.engine.protocol.errors import StartError
from mainstay.engine.protocol.messages import Capacity, Sampling, Submit
from mainstay.engine.sampling import token_counts
from mainstay.engine.worker import image_memory
from mainstay.engine.worker.model_runner import HEAD_ROWS, ModelRunner
from mainstay.engine.worker.worker import Worker, WorkerConfig, kv_cache_config

log = structlog.get_logger(target="engine")

# For what one step cannot show: the allocator's leftovers from steps of other sizes, and kernels loaded later.
MARGIN_BYTES = 768 << 20
# The part of it that torch's allocator may not take, since the driver loads those kernels into it.
DRIVER_BYTES = MARGIN_BYTES // 2
# A spare engine takes what this one does before its first step, and this much for its self-check and its warm-up.
SPARE_MARGIN_BYTES = 256 << 20
# More than this is taken to be another program's, on the same GPU.
MAX_OVERHEAD_BYTES = 3 << 30

_COSTLIEST_SAMPLING = Sampling(
    temperature=1.0,
    top_k=50,
    top_p=0.9,
    typical_p=0.9,
    min_p=0.01,
    repetition_penalty=1.1,
    top_tokens=5,
    raw_logprobs=True,
)
_SHORT_CONTEXT_TOKENS = 1024


class MemoryProfile(NamedTuple):
    """What a GPU has room for, on the rank that has least."""

    cache_bytes: int  # what the worst step, the largest image and the CUDA graphs leave free
    spare_bytes: int  # what a spare engine would take of that


def worst_step(
    step_tokens: int, max_batch_size: int, context_tokens: int, page_tokens: int, pages: range = range(1)
) -> list[ScheduledChunk]:
    """Return a full token budget in a full batch, all of it sampling.

    It uses one of `pages` for each page table, and no state slot, so any KV cache holds it.
    """

    def chunk(size: int, length: int) -> ScheduledChunk:
        request = Submit(
            ticket=0,
            key=0,
            fingerprint=0,
            tokens=[],
            prompt_length=length,
            max_length=length + 1,
            sampling=_COSTLIEST_SAMPLING,
            score_prompt=size > 1,
        )
        tables = [
            PageTable(number, array("i", [page]) * -(-length // page_tokens)) for number, page in enumerate(pages)
        ]
        sequence = Sequence(request, tokens=[0] * length, tables=tables)
        sequence.prompt_logprobs = [0.0] * max(length - 2 * HEAD_ROWS, 0)  # more to score would take no more memory
        return ScheduledChunk(sequence, length - size, length)

    decodes = min(max_batch_size, step_tokens) - 1
    short_context = min(context_tokens, _SHORT_CONTEXT_TOKENS)
    chunks = [chunk(1, context_tokens if index == 0 else short_context) for index in range(decodes)]
    tokens_left = step_tokens - decodes
    while tokens_left:
        chunks.append(chunk(min(tokens_left, context_tokens), context_tokens))
        tokens_left -= chunks[-1].size
    return chunks[-max_batch_size:]


def measure(worker: Worker, config: EngineConfig, worker_config: WorkerConfig, step_tokens: int) -> MemoryProfile:
    """Capture the graphs and run the worst step, on a KV cache of a few pages."""
    free_bytes = worker.free_bytes(config.cuda_memory_fraction)
    context = config.max_total_tokens or config.model_config.context_tokens
    context = min(context, config.pool_tokens or context)  # a given pool bounds it, even with windows
    worker_config = worker_config._replace(state_slots=0)
    cache = kv_cache_config(worker.model, worker_config)
    if cache.token_bytes:
        pool_tokens = free_bytes // cache.token_bytes
        context = longest_context(pool_tokens, context, cache.page_tokens, cache.windows, step_tokens)
    context = max(context, 2)
    image_bytes = image_memory.measure(worker, config, step_tokens, context)
    try:
        with as_memory_error():
            worker.open(worker_config._replace(longest_context=context))
            while worker.capture_mixed_graph():
                pass
            scratch_bytes = worker.attention.scratch_bytes(worker.model.config)
            spare_bytes = min(worker.overhead_bytes(), MAX_OVERHEAD_BYTES) + max(SPARE_MARGIN_BYTES, scratch_bytes)
            spare_bytes += token_counts.table_bytes(config.max_batch_size, config.vocab_size, worker.model.hardware)
            _run_worst_step(worker, config, step_tokens, context)
    except MemoryError as error:
        raise StartError(
            f"the weights leave {free_bytes >> 20} MiB of the {worker.model.hardware.name}, too little for a step of"
            f" {step_tokens} tokens in {config.max_batch_size} requests: lower --max-batch-prefill-tokens or"
            " --max-batch-size, or use more GPUs (--num-shard) or larger ones"
        ) from error
    left_bytes = worker.free_bytes(config.cuda_memory_fraction) - image_bytes - scratch_bytes - MARGIN_BYTES
    worker.close()
    return MemoryProfile(left_bytes, spare_bytes)


def prove_cache(worker: Worker, config: EngineConfig, capacity: Capacity, is_first: bool) -> int:
    """Run the worst step beside the real KV cache, of which it touches only the padding page.

    That also loads a prefill's kernels while there is room for them, and before a caller waits for them. A replacement
    engine keeps the contexts short, and goes on if the step does not fit: smaller steps are better than no engine.
    It ends by capping torch's allocator, and returns the cap.
    """
    context = capacity.max_total_tokens if is_first else min(capacity.max_total_tokens, capacity.step_tokens)
    try:
        with as_memory_error():
            _run_worst_step(worker, config, capacity.step_tokens, context)
    except MemoryError as error:
        if is_first:
            raise StartError(
                f"a step of {capacity.step_tokens} tokens ran out of the {capacity.device_name}'s memory beside a KV"
                f" pool of {capacity.pool_tokens}: lower --max-batch-total-tokens or --cuda-memory-fraction"
            ) from error
        if capacity.shards > 1:  # the other ranks are waiting in a collective
            raise
        log.warning("The GPU has less memory free than the first engine had", error=str(error))
    # The step read slots that were never written, and may have left NaN.
    worker.clear(list(worker.cache_config.padding_pages))
    return worker.cap_memory(config.cuda_memory_fraction, DRIVER_BYTES + capacity.spare_bytes, 0)


def cap_promoted(worker: Worker, config: EngineConfig, capacity: Capacity) -> None:
    """Cap a promoted spare's allocator. The driver may not yet have freed all that the last engine held."""
    worker.cap_memory(config.cuda_memory_fraction, DRIVER_BYTES + capacity.spare_bytes, capacity.allocator_bytes)


def _run_worst_step(worker: Worker, config: EngineConfig, step_tokens: int, context_tokens: int) -> None:
    if not any(worker.attention.copies_context(shape.score_cap) for shape in worker.model.config.attention_shapes):
        context_tokens = min(context_tokens, step_tokens)  # a longer one would take time, and no more memory
    cache = worker.cache_config
    chunks = worst_step(step_tokens, config.max_batch_size, context_tokens, cache.page_tokens, cache.padding_pages)
    runner = ModelRunner(worker, config.vocab_size)  # so its token counts are measured with the step
    worker.pause_mixed_graphs(True)  # any step may have to run eagerly, in memory other than the graphs'
    try:
        wait_for_outputs = runner.sample(chunks, runner.forward(chunks))
        wait_for_outputs()
    finally:
        worker.pause_mixed_graphs(False)
