"""Stop strings: finds them in text that comes a token at a time, and holds back what may become one."""


class StopStrings:
    """Ends a text at the first stop string or end marker to be completed, wherever the tokens' edges fall."""

    def __init__(self, stops: tuple[str, ...], keep: bool, end_markers: tuple[str, ...] = ()) -> None:
        self.matched: str | None = None  # the stop string
        self.at_end_marker = False
        self._stops = stops
        self._keep = keep
        self._end_markers = end_markers
        self._cut = False  # an ending was found in the text, so no more of it counts
        self._begin(is_answer=True)

    def add(self, new_text: str, is_answer: bool = True) -> str:
        """Return the text that may be shown now. An ending that is to be hidden is never shown, even in part.

        Stop strings match only within the answer. End markers match in reasoning too.
        """
        if self._cut:
            return ""
        if is_answer == self._in_answer:
            return self._match(new_text)
        released = self.held_back()
        self._begin(is_answer)
        return released + self._match(new_text)

    def add_hidden(self, token_text: str) -> None:
        """Match a special token, which is no part of the text but may be named as a stop. TGI matches a part of it."""
        matches = (stop for stop in self._stops if stop == token_text or (self._keep and stop in token_text))
        self.matched = next(matches, None)

    def held_back(self) -> str:
        return self._tail[self._tail_shown :]

    def _begin(self, is_answer: bool) -> None:
        """Begin a stretch of text, into which no match reaches from the last."""
        self._in_answer = is_answer
        self._endings = self._stops + self._end_markers if is_answer else self._end_markers
        self._hidden_endings = self._end_markers if self._keep else self._endings
        self._first_characters = {ending[0] for ending in self._endings}
        self._tail = ""  # the end of the text, as far as it could be the start of an ending
        self._tail_shown = 0  # how many of its characters have been returned

    def _match(self, new_text: str) -> str:
        if not self._endings:
            return new_text
        text = self._tail + new_text
        shown = self._tail_shown
        matches = [(at + len(ending), at, ending) for ending in self._endings if (at := text.find(ending)) >= 0]
        if matches:
            end, start, ending = min(matches)
            self.matched = ending if ending in self._stops else None
            self.at_end_marker = self.matched is None
            self._cut = True
            self._tail = ""
            return text[shown:start] if ending in self._hidden_endings else text[shown:end]
        tail_start = self._partial_match_start(text, self._endings)
        self._tail = text[tail_start:]
        self._tail_shown = self._partial_match_start(self._tail, self._hidden_endings)
        return text[shown : tail_start + self._tail_shown]

    def _partial_match_start(self, text: str, endings: tuple[str, ...]) -> int:
        """Return the first index from which the rest of `text` begins one of `endings`, or else its length."""
        for start, character in enumerate(text):
            if character in self._first_characters and any(ending.startswith(text[start:]) for ending in endings):
                return start
        return len(text)
