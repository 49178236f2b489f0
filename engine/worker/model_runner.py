"""Turns a planned step into a batch, and the model's answer into outcomes. The host waits once a step."""

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from itertools import islice

import torch
from torch import Tensor

from mainstay.engine.attention.base import Span
from mainstay.engine.core.engine import SampledToken, StepOutput
from mainstay.engine.core.scheduler import ScheduledChunk, Sequence
from mainstay.engine.device.hardware import is_out_of_memory
from mainstay.engine.device.transfers import download, upload
from mainstay.engine.sampling.sampler import Chosen, choose, picks
from mainstay.engine.worker.worker import Batch, Worker

# Logits are as wide as the vocabulary, and the filters need ten times their memory. So the head, whose weights are read
# at each call, takes this many rows, and its result is widened and used in slices of this many values.
HEAD_ROWS = 128
SLICE_LOGITS = 1 << 22
# A CPU sorts this many in a fifth of a second, and shows the watchdog its progress after each slice.
CPU_SLICE_LOGITS = 1 << 20
# A logit that is sorted costs about as much as this many weights do.
WEIGHTS_A_SORTED_LOGIT = 10_000


@contextmanager
def as_memory_error() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if is_out_of_memory(error):
            torch.cuda.empty_cache()  # if it was the driver that found none, what torch keeps for reuse is the cure
            raise MemoryError(str(error)) from error
        raise


def _scored(row: ScheduledChunk) -> range:
    unscored = row.sequence.unscored
    return range(max(row.start, unscored.start), min(row.end, unscored.stop))


def _supposed(sequence: Sequence) -> list[Sequence]:
    """The sequence as it is, and as it would be after each of its guesses."""
    guesses = sequence.guesses
    return [sequence, *(replace(sequence, tokens=[*sequence.tokens, *guesses[: at + 1]]) for at in range(len(guesses)))]


def _outcome(
    sequence: Sequence, scores: list[tuple[float, list[int], list[float]]], made: list[SampledToken | None]
) -> StepOutput:
    outcome = StepOutput(prompt_logprobs=[score for score, _, _ in scores])
    if wanted := sequence.request.sampling.top_tokens:
        outcome.prompt_top = [tuple(zip(ids, values, strict=True))[:wanted] for _, ids, values in scores]
    outcome.finite = all(map(math.isfinite, outcome.prompt_logprobs))
    for pick, guess in zip(made, (*sequence.guesses, None), strict=False):
        if pick is None:
            outcome.finite = False
            break
        outcome.picks.append(pick)
        if pick.id != guess:
            break
    if sequence.guide and sequence.guide.error:
        outcome.error = f"the constraint could not be followed further: {sequence.guide.error}"
    return outcome


class ModelRunner:
    def __init__(self, shard: Worker, token_ids: int) -> None:
        self.shard = shard
        self.token_ids = token_ids
        self._device, shape = shard.model.hardware.device, shard.model.shape
        self._context_per_token = shape.layer_weights / (2 * shape.heads * shape.head_size)
        self._tokens_a_sort = token_ids * WEIGHTS_A_SORTED_LOGIT / (shape.layers * shape.layer_weights)
        self.on_progress: Callable[[], None] = lambda: None
        self._choosing: dict[Sequence, int] = {}
        # A rank that gave up on a step would leave the others waiting in a collective, so then all are replaced.
        self._guard: Callable[[], AbstractContextManager[None]] = (
            as_memory_error if shard.model.share.ranks == 1 else nullcontext
        )

    def work(self, rows: list[ScheduledChunk]) -> int:
        # Reading a context for one token is bound by memory, and takes about as long as attending to it with 16.
        sizes = [end - start + len(sequence.guesses) for sequence, start, end in rows]
        attended = sum(max(size, 16) * row.end for size, row in zip(sizes, rows, strict=True))
        sorts = sum(row.sequence.request.sampling.typical_p < 1 and row.samples for row in rows)
        return sum(sizes) + int(attended / self._context_per_token + sorts * self._tokens_a_sort)

    def forward(self, rows: list[ScheduledChunk]) -> list[range]:
        """Returns, for each row, the positions that score its prompt."""
        tokens, spans = list[int](), list[Span]()
        shift = {}  # from a position in a sequence to its index in the step
        for sequence, start, end in sorted(rows, key=lambda row: (row.size > 1, row.end)):
            shift[sequence] = len(tokens) - start
            tokens += sequence.tokens[start:end] if end <= len(sequence.tokens) else [~self._choosing[sequence]]
            spans.append(Span(start, end, sequence.pages, sequence.long))
            # As a decode of its own, so that a graph can run it: a layer stores all keys before it reads any.
            for position, guess in enumerate(sequence.guesses, end):
                tokens.append(guess)
                spans.append(Span(position, position + 1, sequence.pages, sequence.long))
        scored = [_scored(row) for row in rows]
        last = [(shift[row.sequence] + row.end - 1, len(row.sequence.guesses)) for row in rows if row.samples]
        wanted = [index + ahead for index, guesses in last for ahead in range(guesses + 1)]
        wanted += [shift[row.sequence] + position for row, own in zip(rows, scored, strict=True) for position in own]
        with self._guard():
            self.shard.forward(Batch(tokens, spans, wanted))
        return scored

    @torch.inference_mode()
    def sample(self, rows: list[ScheduledChunk], scored: list[range]) -> Callable[[], list[StepOutput]]:
        supposed = [_supposed(row.sequence) if row.samples else [] for row in rows]
        sampling = [each for own in supposed for each in own]
        following = [row.sequence.tokens[at + 1] for row, own in zip(rows, scored, strict=True) for at in own]
        top_tokens = max((row.sequence.request.sampling.top_tokens for row in rows), default=0)
        with self._guard():
            results = self._score(len(sampling), following, min(top_tokens, self.token_ids)) if following else []
            first_chosen, slices = len(results), []
            for part, logits in self._logits(0, len(sampling)):
                chosen = choose(logits, sampling[part], self.shard.model.hardware.has_native)
                self.shard.chosen[part] = chosen.ids
                results += chosen
                slices.append(sampling[part])
            wait = download(results or [self.shard.chosen[:0]], self._device)
        self._choosing = {sequence: index for index, sequence in enumerate(sampling)}

        def outcomes() -> list[StepOutput]:
            got = wait()
            unread = iter(got[first_chosen:])
            made = (pick for own in slices for pick in picks(Chosen(*islice(unread, len(Chosen._fields))), own))
            listed = (got[0].tolist(), got[1].long().tolist(), got[2].tolist()) if following else ([], [], [])
            scores = zip(*listed, strict=True)
            return [
                _outcome(row.sequence, list(islice(scores, len(own))), list(islice(made, len(choosing))))
                for row, own, choosing in zip(rows, scored, supposed, strict=True)
            ]

        return outcomes

    def clear(self, pages: list[int]) -> None:
        self.shard.clear(pages)

    def _score(self, first: int, following: list[int], top_tokens: int) -> list[Tensor]:
        """Each following token's logprob, and the ids and logprobs of the best in its place."""
        scores = torch.empty(len(following), device=self._device)
        top_ids, top_logprobs = scores.new_empty(2, len(following), top_tokens, dtype=torch.float64)
        for part, logits in self._logits(first, len(following)):
            ids = upload(following[part], self._device, torch.int64)
            logprobs = logits.log_softmax(-1)
            scores[part] = logprobs.gather(1, ids[:, None])[:, 0]
            top_logprobs[part], top_ids[part] = logprobs.topk(top_tokens)
        return [scores, top_ids, top_logprobs]

    def _logits(self, first: int, rows: int) -> Iterator[tuple[slice, Tensor]]:
        """Yield the float32 logits of `rows` wanted tokens from `first` on, each slice with its place among those."""
        slice_logits = CPU_SLICE_LOGITS if self._device.type == "cpu" else SLICE_LOGITS
        slice_rows = max(slice_logits // self.token_ids, 1)
        for start in range(0, rows, HEAD_ROWS):
            logits = self.shard.logits(first + start, first + min(start + HEAD_ROWS, rows))
            for at in range(0, len(logits), slice_rows):
                part = logits[at : at + slice_rows, : self.token_ids]
                yield slice(start + at, start + at + len(part)), part.float()
                self.on_progress()
