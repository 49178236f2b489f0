"""N-gram prompt lookup: where a sequence's last tokens have occurred before, propose what followed them then."""

from sys import maxunicode

_NGRAM_SIZES = (12, 5, 3)  # best evidence first
_FIRST_DRAFT_TOKENS = 2
_LONGEST_PAUSE_TOKENS = 64


class NgramProposer:
    """Proposes draft tokens for one sequence.

    Its drafts grow while they are accepted. After a miss it pauses, and the pause doubles with each further miss.
    """

    def __init__(self) -> None:
        self._text = ""  # a character for each token, so that the search is `str.rfind`
        self._draft_tokens = _FIRST_DRAFT_TOKENS
        self._pause_tokens = 1
        self._paused_until = 0

    def propose(self, tokens: list[int], max_tokens: int) -> list[int]:
        if len(tokens) < self._paused_until:
            return []
        self._text += "".join([chr(token % maxunicode) for token in tokens[len(self._text) :]])
        for size in _NGRAM_SIZES:
            match = self._text.rfind(self._text[-size:], 0, -1)
            if match >= 0:
                start = match + size
                return tokens[start : start + min(self._draft_tokens, max_tokens)]
        return []

    def record(self, proposed: int, accepted: int, length: int) -> None:
        """Learn from a verified draft, after which the sequence has `length` tokens."""
        if not accepted:
            self._draft_tokens = _FIRST_DRAFT_TOKENS
            self._paused_until = length + self._pause_tokens
            self._pause_tokens = min(2 * self._pause_tokens, _LONGEST_PAUSE_TOKENS)
            return
        self._pause_tokens = 1
        if accepted == proposed:
            self._draft_tokens = max(self._draft_tokens, 2 * accepted)
        else:
            self._draft_tokens = max(accepted + 1, self._draft_tokens // 2)
