"""Notices output that has fallen into one exact cycle."""

REPEATED_TOKENS = 256
MIN_CYCLES = 4
MAX_PERIOD_TOKENS = 512


class LoopDetector:
    def __init__(self) -> None:
        self._recent = ""  # one character a token, so that the search runs in C
        self._line = ""
        self._in_fence = False
        self._in_table = False

    def add(self, token: int, text: str) -> int | None:
        """The cycle's length in tokens, if the output now ends in a loop."""
        self._follow_layout(text)
        recent = self._recent = self._recent[-MIN_CYCLES * MAX_PERIOD_TOKENS :] + chr(token)
        earlier = recent.rfind(recent[-REPEATED_TOKENS:], 0, -1)
        if earlier < 0:
            return None
        period = len(recent) - REPEATED_TOKENS - earlier
        return period if recent.endswith(recent[-period:] * MIN_CYCLES) else None

    @property
    def in_table_or_code(self) -> bool:
        """Blank rows and arrays of zeros repeat exactly, and are meant to."""
        return self._in_fence or self._in_table

    def _follow_layout(self, text: str) -> None:
        *ended, self._line = (self._line + text).split("\n")
        for line in ended:
            self._in_fence ^= line.lstrip().startswith(("```", "~~~")) and line.count("```") < 2
        if line := next((each.lstrip() for each in [self._line, *reversed(ended)] if each.strip()), ""):
            self._in_table = line.startswith("|")


def may_end(mode: str, caller_set_limit: bool, ignore_eos: bool) -> bool:
    return not ignore_eos and (mode == "always" or (mode == "auto" and not caller_set_limit))
