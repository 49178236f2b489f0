"""`"truncation": "auto"`: drops a conversation's oldest turns until its prompt fits."""

from bisect import bisect_left
from collections.abc import Callable

from mainstay.handler.input.messages import Message


def latest_that_fit(messages: list[Message], fits: Callable[[list[Message]], bool]) -> list[Message]:
    """Return the conversation with as few turns dropped as it takes, or with all that may be dropped.

    Earlier exchanges go first, and then the older tool rounds of the last. System messages, the user's last message
    and the last round always stay, and no result is parted from its call.
    """
    questions = [index for index, message in enumerate(messages) if message.role == "user"]
    last_question = max(questions, default=-1)
    rounds = [index for index in range(last_question + 1, len(messages)) if messages[index].role == "assistant"]
    cuts = [cut for cut in questions + rounds[1:] if cut]

    def from_cut(cut: int) -> list[Message]:
        return [
            message
            for index, message in enumerate(messages)
            if index >= cut or index == last_question or message.role == "system"
        ]

    if not cuts or fits(messages):
        return messages
    first_that_fits = bisect_left(cuts, True, hi=len(cuts) - 1, key=lambda cut: fits(from_cut(cut)))
    return from_cut(cuts[first_that_fits])
