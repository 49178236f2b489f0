"""Measures how much of a GPU is left for the KV pool, and proves the pool, by the step that needs the most memory."""

import structlog

from mainstay.engine.core.scheduler import ScheduledChunk, Sequence
from mainstay.engine.protocol.config import EngineConfig
from mainstay.engine.protocol.errors import StartError
from mainstay.engine.protocol.messages import Capacity, Sampling, Submit
from mainstay.engine.worker.model_runner import HEAD_ROWS, ModelRunner, as_memory_error
from mainstay.engine.worker.worker import Worker, WorkerConfig

log = structlog.get_logger(target="engine")

# For what one step cannot show: the allocator's leftovers from steps of other sizes, and kernels loaded later.
MARGIN_BYTES = 768 << 20
# The part of it that torch's allocator may not take, since the driver loads those kernels into it.
DRIVER_BYTES = MARGIN_BYTES // 2

_COSTLIEST = Sampling(1.0, top_k=50, top_p=0.9, typical_p=0.9, min_p=0.01, repetition_penalty=1.1, top_tokens=5)


def worst_step(step_tokens: int, max_rows: int, context_tokens: int, page_tokens: int) -> list[ScheduledChunk]:
    """A full budget in as many rows as there can be, each sampling. All lie on one page, so any pool holds it."""

    def row(size: int, length: int) -> ScheduledChunk:
        request = Submit(0, 0, 0, [], length, length + 1, sampling=_COSTLIEST, score_prompt=size > 1)
        sequence = Sequence(request, [0] * length, pages=[0] * -(-length // page_tokens))
        sequence.prompt_logprobs = [0.0] * max(length - 2 * HEAD_ROWS, 0)
        return ScheduledChunk(sequence, length - size, length)

    decodes = min(max_rows, step_tokens) - 1
    rows = [row(1, context_tokens), *(row(1, min(context_tokens, 1024)) for _ in range(decodes - 1))][:decodes]
    left = step_tokens - decodes
    while left:
        rows.append(row(min(left, context_tokens), context_tokens))
        left -= rows[-1].size
    return rows[-max_rows:]


def room_for_pool(
    shard: Worker, settings: EngineConfig, layout: WorkerConfig, step_tokens: int, token_bytes: int
) -> int:
    """In bytes, on the rank that has least. The graphs are recorded too, since they keep memory of their own."""
    at_most = shard.free_bytes(settings.cuda_memory_fraction)
    context = settings.max_total_tokens or settings.model_config.context_tokens
    context = max(min(context, at_most // token_bytes, settings.pool_tokens or context), 2)
    try:
        with as_memory_error():
            shard.open(layout._replace(longest_tokens=context))
            _run_worst_step(shard, settings, step_tokens, context)
    except MemoryError as error:
        raise StartError(
            f"the weights leave {at_most >> 20} MiB of the {shard.model.hardware.name}, too little for a step of"
            f" {step_tokens} tokens in {settings.max_rows} requests: lower --max-batch-prefill-tokens or"
            " --max-batch-size, or use more GPUs (--num-shard) or larger ones"
        ) from error
    room = shard.free_bytes(settings.cuda_memory_fraction) - MARGIN_BYTES
    shard.close()
    return room


def prove_pool(shard: Worker, settings: EngineConfig, capacity: Capacity, first: bool) -> None:
    """Run the worst step beside the real pool, and then cap torch's allocator.

    That also loads a prefill's kernels while there is room for them, and before a caller waits for them. A replacement
    keeps the contexts short, and goes on if the step does not fit: smaller steps are better than no engine.
    """
    context = capacity.max_total_tokens if first else min(capacity.max_total_tokens, capacity.step_tokens)
    try:
        with as_memory_error():
            _run_worst_step(shard, settings, capacity.step_tokens, context)
    except MemoryError as error:
        if first:
            raise StartError(
                f"a step of {capacity.step_tokens} tokens ran out of the {capacity.device_name}'s memory beside a KV"
                f" pool of {capacity.pool_tokens}: lower --max-batch-total-tokens or --cuda-memory-fraction"
            ) from error
        if capacity.shards > 1:  # the other ranks are waiting in a collective
            raise
        log.warning("The GPU has less memory free than the first engine had", error=str(error))
    shard.clear([0])  # the step read slots that were never written, and may have left NaN
    shard.cap_memory(settings.cuda_memory_fraction, DRIVER_BYTES)


def _run_worst_step(shard: Worker, settings: EngineConfig, step_tokens: int, context_tokens: int) -> None:
    runner = ModelRunner(shard, settings.token_ids)
    longest = context_tokens if shard.attention.copies_context else min(context_tokens, step_tokens)
    rows = worst_step(step_tokens, settings.max_rows, longest, shard.attention.page_tokens)
    runner.sample(rows, runner.forward(rows))()
