"""Speculative decoding: fills a small step with draft tokens, which the same forward pass verifies.

A draft only decides which positions a step computes. Each token is still sampled from its own logits and noise, so the
output is the same with or without it.
"""

from mainstay.engine.core.scheduler import Scheduler
from mainstay.engine.core.sequence import ScheduledChunk, Sequence

# Up to about this many tokens a step is bound by reading the weights, so one token more costs next to nothing.
FREE_STEP_TOKENS = {"cpu": 16, "cuda": 64}


class Speculator:
    """Gives each decode at most `max_draft_tokens`, while the step has fewer than `free_step_tokens` in all."""

    def __init__(self, scheduler: Scheduler, max_draft_tokens: int, free_step_tokens: int) -> None:
        self._scheduler = scheduler
        self._max_draft_tokens = max_draft_tokens
        self._free_step_tokens = free_step_tokens

    def has_proposals(self) -> bool:
        """Return whether the next step is likely to have drafts."""
        running = self._scheduler.running
        return len(running) < self._free_step_tokens and any(
            not sequence.grammar and sequence.proposer.propose(sequence.tokens, max_tokens=1) for sequence in running
        )

    def propose(self, chunks: list[ScheduledChunk]) -> None:
        """Set the draft tokens of a scheduled step. Each is sampled as a row of its own, and none needs a new page."""
        scheduler = self._scheduler
        spare_tokens = min(self._free_step_tokens, scheduler.step_tokens) - sum(chunk.size for chunk in chunks)
        spare_rows = scheduler.max_batch_size - len(chunks)
        room = min(spare_tokens, spare_rows)
        for chunk in chunks:
            sequence = chunk.sequence
            sequence.draft_tokens = ()
            if room > 0 and _can_speculate(chunk):
                max_tokens = min(
                    self._max_draft_tokens,
                    room,
                    scheduler.kv_cache.slots_after(sequence, chunk.end),
                    sequence.request.max_length - 1 - chunk.end,
                )
                sequence.draft_tokens = tuple(sequence.proposer.propose(sequence.tokens, max_tokens))
                room -= len(sequence.draft_tokens)


def accept_drafts(sequence: Sequence, sampled_tokens: int) -> tuple[int, ...]:
    """Count the accepted drafts as computed, and return them. They are all of a step's sampled tokens but the last."""
    accepted = sequence.draft_tokens[: sampled_tokens - 1]
    sequence.proposer.record(len(sequence.draft_tokens), len(accepted), length=len(sequence.tokens) + sampled_tokens)
    sequence.computed += len(accepted)
    sequence.draft_tokens = ()
    return accepted


def _can_speculate(chunk: ScheduledChunk) -> bool:
    """Return whether it is a plain decode. A grammar cannot take a token back, and a suspect must fail where it did."""
    sequence = chunk.sequence
    is_decode = chunk.size == 1 and chunk.end == len(sequence.tokens)
    return is_decode and not (sequence.grammar or sequence.suspect_key or sequence.in_flight)
