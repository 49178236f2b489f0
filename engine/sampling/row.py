"""A row of a step's logits."""

from dataclasses import dataclass

from mainstay.engine.core.sequence import Sequence
from mainstay.engine.protocol.messages import Sampling


@dataclass(slots=True)
class Row:
    """A sequence whose next token is to be sampled, as it would be after these draft tokens."""

    sequence: Sequence
    params: Sampling
    position: int  # of that token
    drafts: tuple[int, ...] = ()


def rows_of(sequence: Sequence) -> list[Row]:
    """Return the sequence as it is, and then as it would be after each of its draft tokens."""
    params = sequence.request.sampling
    length = len(sequence.tokens)
    rows = [Row(sequence, params, length)]
    if drafts := sequence.draft_tokens:
        rows += [Row(sequence, params, length + size, drafts[:size]) for size in range(1, len(drafts) + 1)]
    return rows
