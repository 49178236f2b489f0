"""Prompt lookup: where the latest tokens have occurred before, guess that what followed then follows again.

A guess only decides which positions a step computes. Each token is still chosen from its own logits and noise.
"""

from sys import maxunicode

# The lengths of ending to look for, best evidence first.
_ENDINGS = (12, 5, 3)
_FIRST_REACH = 2
_LONGEST_REST = 64


class NgramProposer:
    """One sequence's. It reaches further while it is right, and rests for ever longer while it is wrong."""

    def __init__(self) -> None:
        self._text = ""  # a character for each token, so that searching is the C library's work
        self._reach = _FIRST_REACH
        self._rest = 1
        self._resting_until = 0

    def guess(self, tokens: list[int], most: int) -> list[int]:
        if len(tokens) < self._resting_until:
            return []
        self._text += "".join([chr(token % maxunicode) for token in tokens[len(self._text) :]])
        for size in _ENDINGS:
            if (at := self._text.rfind(self._text[-size:], 0, -1)) >= 0:
                return tokens[at + size : at + size + min(self._reach, most)]
        return []

    def learn(self, guessed: int, right: int, length: int) -> None:
        if right:
            self._rest = 1
            self._reach = max(self._reach, 2 * right) if right == guessed else max(right + 1, self._reach // 2)
        else:
            self._reach, self._resting_until = _FIRST_REACH, length + self._rest
            self._rest = min(2 * self._rest, _LONGEST_REST)
