"""Shares a step's token budget: oldest first, but with half of it open to short work that would wait behind long work.

A sequence's gap is the number of tokens that it has yet to compute. Both functions take the gaps in order of priority.
"""

from collections.abc import Sequence

# Among prompts of about one length, first come, first served gives the best time to first token.
OVERTAKING_FACTOR = 2


def overtakers(gaps: Sequence[int]) -> list[int]:
    """Return the indices of the gaps that are far smaller than one ahead of them, smallest first."""
    indices = []
    largest_ahead = 0
    for index, gap in enumerate(gaps):
        if 0 < OVERTAKING_FACTOR * gap <= largest_ahead:
            indices.append(index)
        largest_ahead = max(largest_ahead, gap)
    return sorted(indices, key=gaps.__getitem__)


def share(gaps: list[int], first_sibling: int, budget: int) -> list[int]:
    """Return how many tokens each sequence computes in this step.

    From the index `first_sibling` on, they are the later sequences of requests with several. Those overtake last.
    """
    if sum(gaps) <= budget:
        return gaps
    sizes = [0] * len(gaps)

    first_prefill = next((index for index, gap in enumerate(gaps) if gap > 1), len(gaps))
    leading_decodes = sum(gaps[:first_prefill])
    left_for_overtakers = max(budget - leading_decodes, 0) // 2
    for index in sorted(overtakers(gaps), key=lambda index: index >= first_sibling):
        sizes[index] = min(gaps[index], left_for_overtakers)
        left_for_overtakers -= sizes[index]

    left = budget - sum(sizes)
    for index, gap in enumerate(gaps):
        more = min(gap - sizes[index], left)
        sizes[index] += more
        left -= more
    return sizes
