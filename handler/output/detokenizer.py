"""From tokens to text, a token at a time. An unstreamed answer is these pieces joined, so the two cannot differ."""

from collections.abc import Callable

# What a decoder writes for bytes that are not yet, or never will be, a character.
UNFINISHED = "\ufffd"
_CHARACTER_TOKENS = 4  # the most that one character can be split into
_MAX_WINDOW_TOKENS = 64


class Detokenizer:
    """An answer may finish a character that its prompt began. If it does not, those bytes are no part of it."""

    def __init__(self, decode: Callable[[list[int]], str], prompt_ids: list[int]) -> None:
        self._window = _Window(decode, prompt_ids)
        self._apart: _Window | None = None  # reads the answer without those bytes, until it is clear which holds
        if self._window.open_ended:
            whole = [id for id in prompt_ids[-_MAX_WINDOW_TOKENS:] if UNFINISHED not in decode([id])]
            self._apart = _Window(decode, whole[-1:])

    def add(self, token: int) -> str:
        new = self._window.add(token)
        if self._apart is None:
            return new
        alone = self._apart.add(token)
        if not (new or alone):
            return ""
        if not new or new.startswith(UNFINISHED):
            self._window, new = self._apart, alone
        self._apart = None
        return new


class _Window:
    """Decodes a short window, since how a token reads depends on the one before: its space, or half a character."""

    def __init__(self, decode: Callable[[list[int]], str], prompt_ids: list[int]) -> None:
        self._decode = decode
        # A window that began inside a character would make some decoders reject the good bytes after it.
        starts = range(max(len(prompt_ids) - _CHARACTER_TOKENS, 0), -1, -1)[:_CHARACTER_TOKENS]
        self._window = prompt_ids[next((at for at in starts if self._begins_character(prompt_ids, at)), starts[0]) :]
        self._settled = len(self._window)
        # And a prompt of token ids may end inside one.
        self._shown = max(len(decode(self._window[:end]).rstrip(UNFINISHED)) for end in range(self._settled + 1))

    @property
    def open_ended(self) -> bool:
        return self._decode(self._window).endswith(UNFINISHED)

    def add(self, token: int) -> str:
        self._window.append(token)
        text = self._decode(self._window)
        whole = text.rstrip(UNFINISHED)
        new = whole[self._shown :]
        self._shown += len(new)
        if len(self._window) > _MAX_WINDOW_TOKENS:
            return new + self._shorten(text)
        if new and whole == text:
            latest = self._decode(self._window[self._settled :])
            if not latest.startswith(UNFINISHED):
                self._window, self._shown = self._window[self._settled :], len(latest)
            self._settled = len(self._window)
        return new

    def _shorten(self, text: str) -> str:
        """Bytes that never make a character would cost more with each token. All but the last few are given up on."""
        open_ended = min(len(text) - self._shown, _CHARACTER_TOKENS - 1)
        given_up = text[self._shown : len(text) - open_ended]
        self._window = self._window[-2 * _CHARACTER_TOKENS :]
        self._settled, self._shown = 0, max(len(self._decode(self._window)) - open_ended, 0)
        return given_up

    def _begins_character(self, ids: list[int], at: int) -> bool:
        return any(self._decode(ids[at : at + 1 + more])[:1] != UNFINISHED for more in range(_CHARACTER_TOKENS))


class StopStrings:
    """Ends a text at the first stop string or end marker to be completed, wherever the tokens' edges fall."""

    def __init__(self, stops: tuple[str, ...], keep: bool, end_markers: tuple[str, ...] = ()) -> None:
        self._stops = stops
        self._keep = keep
        self._endings = stops + end_markers
        self._removed = end_markers if keep else self._endings
        self._tail = ""  # the end of the text, as far as it could be the start of an ending
        self._shown = 0  # how much of that has been shown
        self.matched: str | None = None  # the stop string
        self.at_end_marker = False

    def add(self, new: str) -> str:
        """Return the text that may be shown now. An ending that is to be removed is never shown, even in part."""
        if not self._endings:
            return new
        shown, text = self._shown, self._tail + new
        found = [(at + len(each), at, each) for each in self._endings if (at := text.find(each)) >= 0]
        if found:
            end, start, ending = min(found)
            self.matched = ending if ending in self._stops else None
            self._tail, self.at_end_marker = "", self.matched is None
            return text[shown : start if ending in self._removed else end]
        safe = _possible_start(text, self._endings)
        self._tail = text[safe:]
        self._shown = _possible_start(self._tail, self._removed)
        return text[shown : safe + self._shown]

    def add_hidden(self, spelling: str) -> None:
        """A special token is no part of the text, but a caller may name it as a stop. TGI matches a part of it too."""
        self.matched = next(
            (stop for stop in self._stops if stop == spelling or (self._keep and stop in spelling)), None
        )

    def rest(self) -> str:
        return self._tail[self._shown :]


def _possible_start(text: str, endings: tuple[str, ...]) -> int:
    """Return the first place from which the rest of `text` begins one of `endings`, or else its length."""
    return next((at for at in range(len(text)) if any(each.startswith(text[at:]) for each in endings)), len(text))
