"""The model runner: turns a scheduled step into a batch for the workers, and their logits into each chunk's output.

Nothing in a step waits for the device, except the function that `sample` returns.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from itertools import islice
from typing import NamedTuple

import torch
from torch import Tensor

from mainstay.engine.attention.base import Span
from mainstay.engine.core.runner import SampledToken, StepOutput
from mainstay.engine.core.sequence import ScheduledChunk, Sequence
from mainstay.engine.device.hardware import as_memory_error
from mainstay.engine.device.transfers import download, upload
from mainstay.engine.kv_cache.states import row_of
from mainstay.engine.protocol.model_config import AttentionShape
from mainstay.engine.sampling import operators, sampler, token_counts
from mainstay.engine.sampling.row import Row, rows_of
from mainstay.engine.sampling.sampler import Sampler, SamplerOutput
from mainstay.engine.sampling.token_counts import TokenCounts
from mainstay.engine.worker import image_inputs, layer_groups
from mainstay.engine.worker.state_runs import Run
from mainstay.engine.worker.worker import Batch, Worker

# Logits are as wide as the vocabulary, and sampling needs ten times their memory. So the LM head, whose weights are
# read at each call, takes this many rows, and its result is converted to float32 in slices of this many values.
HEAD_ROWS = 128
SLICE_LOGITS = 1 << 22
# Triton's sampling kernels work in place, and give each row to one multiprocessor, so they take more.
FUSED_SLICE_LOGITS = 5 << 22
# On a CPU the heartbeat follows each slice.
CPU_SLICE_LOGITS = 1 << 20
# Reading a context for one query is bound by memory, and takes about as long as attending to it with this many.
_FREE_QUERIES = 16
# A recurrent layer does about this many multiplications with each number of its state, for each token.
_PRODUCTS_PER_STATE_NUMBER = 4
# Kept slots are verified in slices of about this size, with a heartbeat after each.
_VERIFIED_BYTES = 512 << 20


class _Forwarded(NamedTuple):
    """What sampling needs of a forward pass."""

    scored: list[range]  # for each chunk, the positions that give prompt logprobs
    places: list[slice]  # where the checksums of each chunk's tokens and drafts are
    snapshot_counts: list[int]  # of each chunk, if the model has recurrent layers
    checksums: Tensor | None  # as `Worker.forward` gives them


class _PromptLogprob(NamedTuple):
    logprob: float
    top_ids: list[int]
    top_logprobs: list[float]


class ModelRunner:
    """The engine loop's `Runner`. It lives on rank 0, which alone samples."""

    def __init__(self, worker: Worker, vocab_size: int) -> None:
        self.worker = worker
        self.vocab_size = vocab_size
        self.on_progress: Callable[[], None] = lambda: None
        config = worker.model.config
        self._hardware = worker.model.hardware
        # Costs, as a share of one token's matmuls.
        weights = config.layers * config.layer_weights
        pair_products: Counter[int] = Counter()  # for a pair of a query and a key, by window
        state_numbers = 0
        for shape in config.cache_shapes:
            if isinstance(shape, AttentionShape):
                pair_products[shape.window] += shape.heads * (shape.head_size + (shape.latent_size or shape.head_size))
            else:
                state_numbers += math.prod(shape.shape)
        self._tokens_per_pair = {window: products / weights for window, products in pair_products.items()}
        self._tokens_per_scan = state_numbers * _PRODUCTS_PER_STATE_NUMBER / weights
        count_slots = token_counts.slot_count(len(worker.sampled), vocab_size, self._hardware)
        counts = TokenCounts(count_slots, vocab_size, self._hardware.device)
        self._sampler = Sampler(operators.choose(self._hardware, worker.fused_kernels), counts)
        self._sampled_rows: dict[Sequence, int] = {}  # each sequence's place in `worker.sampled`
        # A rank that gave up on a step would leave the others waiting in a collective, so then all are replaced.
        self._catch_out_of_memory: Callable[[], AbstractContextManager[None]] = (
            as_memory_error if worker.model.rank.world_size == 1 else nullcontext
        )

    def work(self, chunks: list[ScheduledChunk]) -> int:
        tokens = 0
        all_pairs = 0
        for chunk in chunks:
            size = chunk.size + len(chunk.sequence.draft_tokens)
            tokens += size
            all_pairs += max(size, _FREE_QUERIES) * chunk.end
        extra_tokens = max(tokens, _FREE_QUERIES * len(chunks)) * self._tokens_per_scan
        for window, tokens_per_pair in self._tokens_per_pair.items():
            pairs = sum(_pairs_in_window(chunk, window) for chunk in chunks) if window else all_pairs
            extra_tokens += pairs * tokens_per_pair
        return tokens + int(extra_tokens)

    def forward(self, chunks: list[ScheduledChunk]) -> _Forwarded:
        scored = list(map(_scored_positions, chunks))
        batch, places = self._build_batch(chunks, scored)
        snapshot_counts = []
        if self.worker.states:
            snapshots = [_snapshot_rows(chunk.sequence) for chunk in chunks]
            snapshot_counts = list(map(len, snapshots))
            runs = list(map(_run, sorted(chunks, key=_decodes_first)))
            batch = batch._replace(runs=runs, snapshots=[row for rows in snapshots for row in rows])
        with self._catch_out_of_memory():
            return _Forwarded(scored, places, snapshot_counts, self.worker.forward(batch))

    def _build_batch(self, chunks: list[ScheduledChunk], scored: list[range]) -> tuple[Batch, list[slice]]:
        """Lay the step's tokens end to end, and return them with each chunk's place.

        The outputs are those that sample, and then those that score a prompt.
        """
        tokens: list[int] = []
        spans: list[Span] = []
        pending_indices: list[int] = []
        pending_rows: list[int] = []
        index_of_position_0: dict[Sequence, int] = {}
        in_order = sorted(chunks, key=_decodes_first)
        for sequence, start, end in in_order:
            pages = sequence.tables[0].pages
            index_of_position_0[sequence] = len(tokens) - start
            if end <= len(sequence.tokens):
                tokens += sequence.tokens[start:end]
            else:
                pending_indices.append(len(tokens))
                pending_rows.append(self._sampled_rows[sequence])
                tokens.append(0)
            images = sequence.request.images
            rope_offset = image_inputs.rope_offset(images, start) if images else 0
            spans.append(Span(start, end, pages, sequence.use_long_rope, rope_offset))
            # Each draft is a decode of its own, so that a graph can run it. A layer stores all keys before it reads.
            for position, draft_token in enumerate(sequence.draft_tokens, end):
                tokens.append(draft_token)
                rope_offset = image_inputs.rope_offset(images, position)
                spans.append(Span(position, position + 1, pages, sequence.use_long_rope, rope_offset))

        output_indices: list[int] = []
        for chunk in chunks:
            if chunk.samples:
                last_token = index_of_position_0[chunk.sequence] + chunk.end - 1
                output_indices += range(last_token, last_token + 1 + len(chunk.sequence.draft_tokens))
        for chunk, positions in zip(chunks, scored, strict=True):
            output_indices += [index_of_position_0[chunk.sequence] + position for position in positions]
        tables = len(self.worker.cache_config.windows)
        places = []
        for sequence, start, end in chunks:
            offset = index_of_position_0[sequence]
            places.append(slice((offset + start) * tables, (offset + end + len(sequence.draft_tokens)) * tables))
        more_spans = self._more_spans(in_order, spans) if tables > 1 else ()
        batch = Batch(tokens, spans, output_indices, pending_indices, pending_rows, more_spans)
        if any(chunk.sequence.adapter_slot is not None for chunk in chunks):
            batch = batch._replace(adapter_slots=[sequence.adapter_slot for sequence in _owners(in_order)])
        if any(chunk.sequence.request.images for chunk in chunks):
            plan, self.worker.features[:] = image_inputs.plan(in_order)
            batch = batch._replace(images=plan)
        return batch, places

    def _more_spans(self, chunks: list[ScheduledChunk], spans: list[Span]) -> list[list[Span]]:
        """Return the chunks' spans for each page table but the first."""
        config = self.worker.cache_config
        owners = _owners(chunks)
        return [
            [
                layer_groups.shortened(span, sequence.tables[table].pages, window, config.page_tokens)
                for span, sequence in zip(spans, owners, strict=True)
            ]
            for table, window in enumerate(config.windows[1:], 1)
        ]

    @torch.inference_mode()
    def sample(self, chunks: list[ScheduledChunk], forwarded: _Forwarded) -> Callable[[], list[StepOutput]]:
        scored, places, snapshot_counts, checksums = forwarded
        rows_of_chunks = [rows_of(chunk.sequence) if chunk.samples else [] for chunk in chunks]
        rows = [row for own_rows in rows_of_chunks for row in own_rows]
        with self._catch_out_of_memory():
            prompt_tensors = self._score_prompts(chunks, scored, first_output=len(rows))
            slices = self._sample_rows(rows)
            tensors = prompt_tensors + [tensor for _, output in slices for tensor in output]
            # Never an empty list: even a step with nothing to bring back is waited for.
            tensors.append(self.worker.sampled[:0] if checksums is None else checksums)
            wait_for_tensors = download(tensors, self._hardware.device)
        self._sampled_rows = {row.sequence: index for index, row in enumerate(rows) if not row.drafts}
        prompt_tensor_count = len(prompt_tensors)
        rows_of_slices = [own_rows for own_rows, _ in slices]

        def wait_for_outputs() -> list[StepOutput]:
            on_host = iter(wait_for_tensors())
            prompt_logprobs = _read_prompt_logprobs(list(islice(on_host, prompt_tensor_count)))
            sampled: list[SampledToken | None] = []
            for own_rows in rows_of_slices:
                output = SamplerOutput(*islice(on_host, len(SamplerOutput._fields)))
                sampled += sampler.read_tokens(output, own_rows)
            unread = iter(sampled)
            outputs = [
                _step_output(
                    chunk.sequence, list(islice(prompt_logprobs, len(positions))), list(islice(unread, len(own_rows)))
                )
                for chunk, positions, own_rows in zip(chunks, scored, rows_of_chunks, strict=True)
            ]
            slot_checksums = next(on_host).long().tolist()
            for step_output, place in zip(outputs, places, strict=True):
                step_output.checksums = slot_checksums[place]
            if snapshot_count := sum(snapshot_counts):
                snapshot_checksums = iter(slot_checksums[-snapshot_count:])
                for step_output, count in zip(outputs, snapshot_counts, strict=True):
                    step_output.snapshot_checksums = list(islice(snapshot_checksums, count))
            return outputs

        return wait_for_outputs

    def read_checksums(self, slots: list[int], table: int = 0) -> list[int]:
        """Return the present checksum of each of these slots of one page table. This waits for the device."""
        config = self.worker.cache_config
        slot_bytes = config.page_bytes // config.page_tokens
        return self._in_slices(lambda part: self.worker.checksums(part, table), slots, slot_bytes)

    def read_state_checksums(self, slots: list[int]) -> list[int]:
        """Return the same for state slots."""
        rows = list(map(row_of, slots))
        return self._in_slices(self.worker.state_checksums, rows, self.worker.cache_config.state_bytes)

    def _in_slices(self, read: Callable[[list[int]], Tensor], slots: list[int], slot_bytes: int) -> list[int]:
        at_once = max(_VERIFIED_BYTES // max(slot_bytes, 1), 1)
        checksums: list[int] = []
        for start in range(0, len(slots), at_once):
            checksums += read(slots[start : start + at_once]).tolist()
            self.on_progress()
        return checksums

    def copy_pages(self, sources: list[int], targets: list[int]) -> None:
        self.worker.copy_pages(sources, targets)

    def clear(self, pages: list[int]) -> None:
        self.worker.clear(pages)

    def _sample_rows(self, rows: list[Row]) -> list[tuple[list[Row], SamplerOutput]]:
        """Sample a token for each row, and return each slice of the rows with its output."""
        slices = []
        for part, logits in self._logits(first_output=0, rows=len(rows)):
            output = self._sampler.sample(logits, rows[part], rows)
            self.worker.sampled[part] = output.ids
            slices.append((rows[part], output))
        return slices

    def _score_prompts(self, chunks: list[ScheduledChunk], scored: list[range], first_output: int) -> list[Tensor]:
        """Return the logprob of the token after each scored position, and the ids and logprobs of the best there."""
        next_tokens = [
            chunk.sequence.tokens[position + 1]
            for chunk, positions in zip(chunks, scored, strict=True)
            for position in positions
        ]
        if not next_tokens:
            return []
        device = self._hardware.device
        top_tokens = min(max(chunk.sequence.request.sampling.top_tokens for chunk in chunks), self.vocab_size)
        scores = torch.empty(len(next_tokens), device=device)
        top_ids, top_logprobs = scores.new_empty(2, len(next_tokens), top_tokens, dtype=torch.float64)
        for part, logits in self._logits(first_output, rows=len(next_tokens)):
            ids = upload(next_tokens[part], device, torch.int64)
            logprobs = logits.log_softmax(-1)
            scores[part] = logprobs.gather(1, ids[:, None])[:, 0]
            top_logprobs[part], top_ids[part] = logprobs.topk(top_tokens)
        return [scores, top_ids, top_logprobs]

    def _logits(self, first_output: int, rows: int) -> Iterator[tuple[slice, Tensor]]:
        """Yield the float32 logits of `rows` outputs from `first_output` on, each slice with its place among those."""
        slice_logits = CPU_SLICE_LOGITS if self._hardware.device.type == "cpu" else SLICE_LOGITS
        if operators.SAMPLER in self.worker.fused_kernels:
            slice_logits = FUSED_SLICE_LOGITS
        slice_rows = max(slice_logits // self.vocab_size, 1)
        for start in range(0, rows, HEAD_ROWS):
            stop = min(start + HEAD_ROWS, rows)
            logits = self.worker.logits(first_output + start, first_output + stop)
            for offset in range(0, len(logits), slice_rows):
                part = logits[offset : offset + slice_rows, : self.vocab_size]
                yield slice(start + offset, start + offset + len(part)), part.float()
                self.on_progress()


def _decodes_first(chunk: ScheduledChunk) -> tuple[bool, int]:
    return chunk.size > 1, chunk.end


def _owners(chunks: list[ScheduledChunk]) -> list[Sequence]:
    """Return the sequence of each of the chunks' spans."""
    return [sequence for sequence, _, _ in chunks for _ in range(1 + len(sequence.draft_tokens))]


def _pairs_in_window(chunk: ScheduledChunk, window: int) -> int:
    size = chunk.size + len(chunk.sequence.draft_tokens)
    return max(size, _FREE_QUERIES) * min(chunk.end, window + size)


def _run(chunk: ScheduledChunk) -> Run:
    """Return a chunk's run. A warm-up's sequence has no state slots: it starts from zeros and writes nothing."""
    tokens = chunk.size + len(chunk.sequence.draft_tokens)
    state = chunk.sequence.state
    if state is None:
        return Run(tokens)
    targets = [(write.tokens - 1 - chunk.start, row_of(write.slot)) for write in state.planned]
    return Run(tokens, row_of(state.slot), targets)


def _snapshot_rows(sequence: Sequence) -> list[int]:
    return [row_of(write.slot) for write in sequence.state.planned if write.is_snapshot] if sequence.state else []


def _scored_positions(chunk: ScheduledChunk) -> range:
    unscored = chunk.sequence.unscored
    return range(max(chunk.start, unscored.start), min(chunk.end, unscored.stop))


def _read_prompt_logprobs(tensors: list[Tensor]) -> Iterator[_PromptLogprob]:
    if not tensors:
        return iter(())
    scores, top_ids, top_logprobs = tensors
    return map(_PromptLogprob, scores.tolist(), top_ids.long().tolist(), top_logprobs.tolist())


def _step_output(sequence: Sequence, scores: list[_PromptLogprob], sampled: list[SampledToken | None]) -> StepOutput:
    """Return one chunk's output. Its tokens end with the first one that differs from its draft."""
    output = StepOutput(prompt_logprobs=[score.logprob for score in scores])
    if top_tokens := sequence.request.sampling.top_tokens:
        output.prompt_top = [tuple(zip(ids, logprobs, strict=True))[:top_tokens] for _, ids, logprobs in scores]
    output.finite = all(map(math.isfinite, output.prompt_logprobs))
    for token, draft_token in zip(sampled, (*sequence.draft_tokens, None), strict=False):
        if token is None:
            output.finite = False
            break
        output.tokens.append(token)
        if token.id != draft_token:
            break
    if sequence.grammar and sequence.grammar.error:
        output.error = f"the constraint could not be followed further: {sequence.grammar.error}"
    return output
