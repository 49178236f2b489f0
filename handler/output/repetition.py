"""Detects a repetition loop: output that has fallen into one exact cycle."""

REPEATED_TOKENS = 256
MIN_CYCLES = 4
MAX_PERIOD_TOKENS = 512


class LoopDetector:
    """Watches one choice's tokens for a cycle, and its text for the tables and code in which one is normal."""

    def __init__(self) -> None:
        self._recent = ""  # one character a token, so that the search runs in C
        self._line = ""
        self._in_fence = False
        self._in_table = False

    def add(self, token: int, text: str) -> int | None:
        """Return the cycle's length in tokens, if the output now ends in a loop."""
        self._follow_layout(text)
        recent = self._recent = self._recent[-MIN_CYCLES * MAX_PERIOD_TOKENS :] + chr(token)
        earlier = recent.rfind(recent[-REPEATED_TOKENS:], 0, -1)
        if earlier < 0:
            return None
        period = len(recent) - REPEATED_TOKENS - earlier
        return period if recent.endswith(recent[-period:] * MIN_CYCLES) else None

    @property
    def in_table_or_code(self) -> bool:
        """Whether the text is in a table or a code block, where blank rows and arrays of zeros are meant to repeat."""
        return self._in_fence or self._in_table

    def _follow_layout(self, text: str) -> None:
        *ended, self._line = (self._line + text).split("\n")
        for line in ended:
            if line.lstrip().startswith(("```", "~~~")) and line.count("```") < 2:
                self._in_fence = not self._in_fence
        for line in (self._line, *reversed(ended)):  # the latest that is not blank decides
            if stripped := line.lstrip():
                self._in_table = stripped.startswith("|")
                break


def may_end_loops(mode: str, caller_set_limit: bool, ignore_eos: bool) -> bool:
    """Tell whether a request's output is cut when it loops, under the server's `end_loops` setting."""
    return not ignore_eos and (mode == "always" or (mode == "auto" and not caller_set_limit))
