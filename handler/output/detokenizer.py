"""Incremental detokenization. An unstreamed reply is the streamed texts joined, so the two cannot differ."""

from collections.abc import Callable

# What a decoder writes for bytes that are not yet, or never will be, a character.
REPLACEMENT = "\ufffd"
CHARACTER_TOKENS = 4  # the most that one character can be split into
_MAX_WINDOW_TOKENS = 64


class Detokenizer:
    """Returns the text that each token adds.

    The output may finish a character that the prompt began. If it does not, those bytes are no part of it.
    """

    def __init__(self, decode: Callable[[list[int]], str], prompt_ids: list[int]) -> None:
        self._window = _Window(decode, prompt_ids)
        self._fallback: _Window | None = None  # decodes the output without those bytes, until it is clear which holds
        if self._window.ends_inside_character:
            complete_ids = [id for id in prompt_ids[-_MAX_WINDOW_TOKENS:] if REPLACEMENT not in decode([id])]
            self._fallback = _Window(decode, complete_ids[-1:])

    def add(self, token: int) -> str:
        text = self._window.add(token)
        if self._fallback is None:
            return text
        fallback_text = self._fallback.add(token)
        if not (text or fallback_text):
            return ""
        if not text or text.startswith(REPLACEMENT):
            self._window = self._fallback
            text = fallback_text
        self._fallback = None
        return text


class _Window:
    """Decodes the last few tokens together, since a token's text depends on the one before: a space, or some bytes."""

    def __init__(self, decode: Callable[[list[int]], str], prompt_ids: list[int]) -> None:
        self._decode = decode
        self._ids = prompt_ids[self._first_index(prompt_ids) :]
        self._context_tokens = len(self._ids)  # those at the start that are kept only for the sake of the next
        # Of the window's text. A prompt of token ids may end inside a character, which is then not yet shown.
        prefixes = (decode(self._ids[:end]) for end in range(len(self._ids) + 1))
        self._shown_characters = max(len(prefix.rstrip(REPLACEMENT)) for prefix in prefixes)

    @property
    def ends_inside_character(self) -> bool:
        return self._decode(self._ids).endswith(REPLACEMENT)

    def add(self, token: int) -> str:
        self._ids.append(token)
        text = self._decode(self._ids)
        complete_text = text.rstrip(REPLACEMENT)
        new_text = complete_text[self._shown_characters :]
        self._shown_characters += len(new_text)
        if len(self._ids) > _MAX_WINDOW_TOKENS:
            return new_text + self._shorten(text)
        if new_text and complete_text == text:
            latest_ids = self._ids[self._context_tokens :]
            latest_text = self._decode(latest_ids)
            if not latest_text.startswith(REPLACEMENT):
                self._ids = latest_ids
                self._shown_characters = len(latest_text)
            self._context_tokens = len(self._ids)
        return new_text

    def _shorten(self, text: str) -> str:
        """Give up on all but the last few bytes that make no character, since they would cost more with each token."""
        pending = min(len(text) - self._shown_characters, CHARACTER_TOKENS - 1)
        given_up = text[self._shown_characters : len(text) - pending]
        self._ids = self._ids[-2 * CHARACTER_TOKENS :]
        self._context_tokens = 0
        self._shown_characters = max(len(self._decode(self._ids)) - pending, 0)
        return given_up

    def _first_index(self, ids: list[int]) -> int:
        """Return where in the prompt to begin. Begun inside a character, some decoders reject the good bytes too."""
        latest = max(len(ids) - CHARACTER_TOKENS, 0)
        candidates = range(latest, -1, -1)[:CHARACTER_TOKENS]
        return next((index for index in candidates if self._begins_character(ids, index)), latest)

    def _begins_character(self, ids: list[int], index: int) -> bool:
        texts = (self._decode(ids[index : index + count]) for count in range(1, CHARACTER_TOKENS + 1))
        return any(not text.startswith(REPLACEMENT) for text in texts)
