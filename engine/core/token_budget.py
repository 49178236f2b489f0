"""Shares a step's token budget: oldest first, but with half of it open to short work that would wait behind long.

Everything here takes the sequences' gaps, the tokens that each has yet to compute, in the order of their priority.
"""

from collections.abc import Sequence

# Among prompts of about one length, first come first served gives the earliest first tokens.
OVERTAKING_FACTOR = 2


def overtakers(gaps: Sequence[int]) -> list[int]:
    """Return the indices of the gaps that are far smaller than one ahead of them, smallest first."""
    found, largest = [], 0
    for index, gap in enumerate(gaps):
        if 0 < OVERTAKING_FACTOR * gap <= largest:
            found.append(index)
        largest = max(largest, gap)
    return sorted(found, key=gaps.__getitem__)


def share(gaps: list[int], first_answers: int, budget: int) -> list[int]:
    """Return how many tokens each sequence computes. Those after the `first_answers` of the calls overtake last."""
    if sum(gaps) <= budget:
        return gaps
    first_prompt = next((index for index, gap in enumerate(gaps) if gap > 1), len(gaps))
    for_overtakers = max(budget - sum(gaps[:first_prompt]), 0) // 2
    sizes = [0] * len(gaps)
    for index in sorted(overtakers(gaps), key=lambda index: index >= first_answers):
        sizes[index] = min(gaps[index], for_overtakers)
        for_overtakers -= sizes[index]
    left = budget - sum(sizes)
    for index, gap in enumerate(gaps):
        more = min(gap - sizes[index], left)
        sizes[index] += more
        left -= more
    return sizes
