"""Runs mixed steps, which have both decodes and chunks of prompts, as CUDA graphs.

A step is padded up to the next *bucket*: a number of tokens that has a graph. Only attention and the recurrent layers
know whose the tokens are, and they read that from buffers. So one graph serves any mix of sequences.
"""

from collections.abc import Callable, Sequence

import structlog
import torch
from torch import Tensor

from mainstay.engine.attention.base import AttentionMetadata, Span
from mainstay.engine.attention.paged import MixedPlan
from mainstay.engine.device.hardware import as_memory_error
from mainstay.engine.device.transfers import upload
from mainstay.engine.layers.recurrent import StateMetadata
from mainstay.engine.worker import image_inputs, state_runs
from mainstay.engine.worker.decode_graphs import Replay
from mainstay.engine.worker.state_runs import Run

log = structlog.get_logger(target="engine")

# Padding is computed like any token, so the buckets are close. A larger step keeps the GPU busy for about as long as
# the host takes to launch it, and overlap hides that. Several ranks are done sooner, so they have more buckets.
# From 512 rows a quantized matrix is widened, and the graphs would hold that memory, so one rank stops just short.
BUCKETS = (16, *range(32, 481, 32), 504)
MORE_BUCKETS_OF_RANKS = tuple(range(576, 1025, 64))
# An engine that serves before it has all its graphs captures one after this many steps.
STEPS_BETWEEN_CAPTURES = 32

# It takes the input ids, positions, LongRoPE flags, each layer group's attention metadata, and the states' metadata.
CaptureStep = Callable[[Tensor, Tensor, Tensor, Sequence[AttentionMetadata], StateMetadata | None], Replay]


def buckets(step_tokens: int, world_size: int) -> tuple[int, ...]:
    """Return the numbers of tokens that get a graph."""
    sizes = BUCKETS + MORE_BUCKETS_OF_RANKS if world_size > 1 else BUCKETS
    return tuple(sorted({min(size, step_tokens) for size in sizes}))


class MixedGraphs:
    """A graph for each bucket. It starts with none, so that a heal need not wait for them."""

    def __init__(
        self,
        sizes: Sequence[int],
        plans: list[MixedPlan],
        max_spans: int,
        has_states: bool,
        device: torch.device,
        capture: CaptureStep,
    ) -> None:
        """`plans` has one for each group of layers."""
        self._sizes = sizes
        self._plans = plans
        self._max_spans = max_spans
        self._has_states = has_states
        self._device = device
        self._capture = capture
        self._input_ids = torch.zeros(sizes[-1], dtype=torch.int32, device=device)
        self._rope_inputs = torch.zeros(2, sizes[-1], dtype=torch.int32, device=device)  # positions and LongRoPE flags
        self._state_metadata: dict[int, StateMetadata] = {}
        self._graphs: dict[int, Replay] = {}
        self._uncaptured = list(sizes)
        self._steps = 0
        self.is_paused = False

    def capture_next(self) -> bool:
        """Capture one graph, and return whether one was left. The largest is first, so the others fit in its memory."""
        if not self._uncaptured:
            return False
        size = self._uncaptured.pop()
        # A capture starts with a real run. With nothing but padding, that touches no request's page or state.
        for plan in self._plans:
            plan.fill([], size)
        if self._has_states:
            self._state_metadata[size] = state_runs.plan(self._padded([], size), self._device)
        metadata = [plan.metadata(size) for plan in self._plans]
        positions, use_long_rope = self._rope_inputs[:, :size]
        self._graphs[size] = self._capture(
            self._input_ids[:size], positions, use_long_rope, metadata, self._state_metadata.get(size)
        )
        return True

    def before_step(self, is_only_rank: bool) -> None:
        """Capture a missing graph now and then. Steps are counted, not timed, so all ranks do so at the same one."""
        self._steps += 1
        if not self._uncaptured or self._steps % STEPS_BETWEEN_CAPTURES:
            return
        try:
            with as_memory_error():
                self.capture_next()
        except MemoryError as error:
            if not is_only_rank:  # the others are waiting in a collective
                raise
            self._uncaptured.clear()
            log.warning("The GPU has no room for more graphs of mixed steps", error=str(error))

    def bucket_of(self, spans: list[Span]) -> int | None:
        """Return the size of the graph for this step, or None if it must run eagerly."""
        tokens = sum(span.size for span in spans)
        size = next((size for size in self._sizes if size >= tokens), None)
        return size if size in self._graphs and len(spans) <= self._max_spans and not self.is_paused else None

    def run(self, size: int, input_ids: Tensor, spans_of_groups: list[list[Span]], runs: Sequence[Run]) -> Tensor:
        """Return the final hidden state of each token, and then those of the padding."""
        spans = spans_of_groups[0]
        tokens = len(input_ids)
        self._input_ids[:tokens] = input_ids  # the padding keeps the ids and positions of an earlier step
        positions = image_inputs.rope_positions(spans, None)
        use_long_rope = [span.use_long_rope for span in spans for _ in range(span.size)]
        self._rope_inputs[:, :tokens] = upload([positions, use_long_rope], self._device)
        for plan, own_spans in zip(self._plans, spans_of_groups, strict=True):
            plan.fill(own_spans, size)
        if self._has_states:
            fresh = state_runs.plan(self._padded(runs, size), self._device)
            for buffer, values in zip(self._state_metadata[size], fresh, strict=True):
                buffer.copy_(values)
        return self._graphs[size]()

    def _padded(self, runs: Sequence[Run], size: int) -> list[Run]:
        """Add one run of the padding, which touches no state slot, and empty ones up to the graph's number."""
        padding = Run(size - sum(run.tokens for run in runs))
        return [*runs, padding, *[Run(0)] * (min(self._max_spans, size) - len(runs))]
