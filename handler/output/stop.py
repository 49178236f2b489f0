"""Stop strings: finds them in text that comes a token at a time, and holds back what may become one."""


class StopStrings:
    """Ends a text at the first stop string or end marker to be completed, wherever the tokens' edges fall."""

    def __init__(self, stops: tuple[str, ...], keep: bool, end_markers: tuple[str, ...] = ()) -> None:
        self.matched: str | None = None  # the stop string
        self.at_end_marker = False
        self._stops = stops
        self._keep = keep
        self._endings = stops + end_markers
        self._hidden_endings = end_markers if keep else self._endings
        self._tail = ""  # the end of the text, as far as it could be the start of an ending
        self._tail_shown = 0  # how many of its characters have been returned

    def add(self, new_text: str) -> str:
        """Return the text that may be shown now. An ending that is to be hidden is never shown, even in part."""
        if not self._endings:
            return new_text
        text = self._tail + new_text
        shown = self._tail_shown
        matches = [(at + len(ending), at, ending) for ending in self._endings if (at := text.find(ending)) >= 0]
        if matches:
            end, start, ending = min(matches)
            self.matched = ending if ending in self._stops else None
            self.at_end_marker = self.matched is None
            self._tail = ""
            return text[shown:start] if ending in self._hidden_endings else text[shown:end]
        tail_start = _partial_match_start(text, self._endings)
        self._tail = text[tail_start:]
        self._tail_shown = _partial_match_start(self._tail, self._hidden_endings)
        return text[shown : tail_start + self._tail_shown]

    def add_unmatched(self, new_text: str) -> str:
        """Return a text that no ending may match in or across, after all that was held back."""
        text = self.held_back() + new_text
        self._tail = ""
        self._tail_shown = 0
        return text

    def add_hidden(self, token_text: str) -> None:
        """Match a special token, which is no part of the text but may be named as a stop. TGI matches a part of it."""
        matches = (stop for stop in self._stops if stop == token_text or (self._keep and stop in token_text))
        self.matched = next(matches, None)

    def held_back(self) -> str:
        return self._tail[self._tail_shown :]


def _partial_match_start(text: str, endings: tuple[str, ...]) -> int:
    """Return the first index from which the rest of `text` begins one of `endings`, or else its length."""
    for start in range(len(text)):
        if any(ending.startswith(text[start:]) for ending in endings):
            return start
    return len(text)
