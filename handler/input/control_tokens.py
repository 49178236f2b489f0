"""Keeps a caller's text from becoming control tokens in a chat prompt.

Before the template runs, a mark goes into that text wherever a control token could begin. The marks come out again
afterwards, and a control token that had one in it is tokenized as the characters that spell it.
"""

import re
import secrets
from bisect import bisect_right
from collections.abc import Collection, Sequence
from functools import cached_property
from itertools import accumulate
from typing import Any, NamedTuple

from tokenizers import AddedToken, Tokenizer

from mainstay.engine.protocol.model_info import ModelInfo
from mainstay.handler.tools.formats import FORMATS
from mainstay.handler.tools.history import TemplateMessage
from mainstay.handler.tools.reasoning import REASONING_FORMATS

Span = tuple[int, int]

# Digits pass through a template's `tojson`, `upper` and `trim` unchanged. No caller can guess this many.
_MARK = str(10**19 + secrets.randbelow(9 * 10**19))
_CALL_MARKERS = {marker for format in FORMATS.values() for marker in format.markers}
_KNOWN_MARKERS = _CALL_MARKERS | {marker for format in REASONING_FORMATS.values() for marker in format.markers}
_OTHER_MARKER = re.compile(r"think|tool.?call", re.IGNORECASE)
# Templates look these keys up, so they must stay as they are.
_LOOKED_UP = {"type", "function", "name", "description", "parameters", "arguments", "properties", "required", "id"}
_BRACKETED = re.compile(r"<.+>|\[.+\]")
_BARRED = re.compile(r"<[|\uff5c].+[|\uff5c]>")


class ControlSpans(NamedTuple):
    """Where a chat prompt spells control tokens."""

    real: Sequence[Span] = ()  # those that the template wrote
    quoted: bool = False  # a caller's text spells some too

    def before(self, end: int) -> "ControlSpans":
        return ControlSpans([span for span in self.real if span[1] <= end], self.quoted)


def unmarked(text: str) -> str:
    return text.replace(_MARK, "")


def _is_control(token: AddedToken, templates: str) -> bool:
    """Tell a control token from an added word or HTML tag. Qwen's `<tool_call>` is one, though it is not special."""
    text = token.content
    in_a_template = _BRACKETED.fullmatch(text) and text in templates
    return bool(token.special or in_a_template or text in _KNOWN_MARKERS or _BARRED.fullmatch(text))


def any_of(texts: Collection[str]) -> str:
    """Return a pattern that takes the longest of the texts, as the tokenizer does. With none it never matches."""
    rests: dict[str, list[str]] = {}  # grouped, so that a character that begins none costs a few comparisons
    for text in sorted(texts, key=len, reverse=True):
        rests.setdefault(text[:2], []).append(re.escape(text[2:]))
    groups = (f"{re.escape(start)}(?:{'|'.join(rests[start])})" for start in sorted(rests, key=len, reverse=True))
    return "|".join(groups) or "(?!)"


class ControlTokens:
    """A tokenizer's control tokens, and the marking that tells the template's from those that a caller spelled."""

    def __init__(self, tokenizer: Tokenizer, model_info: ModelInfo) -> None:
        templates = f"{model_info.chat_template} {model_info.tool_template} {model_info.image_placeholder}"
        self._tokenizer = tokenizer
        self._added: dict[int, AddedToken] = tokenizer.get_added_tokens_decoder()
        self._ids = {token.content: id for id, token in self._added.items() if _is_control(token, templates)}
        self.ids = frozenset(self._ids.values())
        self._any_control = re.compile(any_of(self._ids))
        # Every bracket is marked, since a template that cuts or joins texts can make a whole token of the parts.
        self._beginnings = {text[0] if text[0] in "<[" else text for text in self._ids}
        # Qwen3-Coder's template puts brackets of its own around a schema's keys.
        insides = {text[1:-1].removeprefix("/") for text in self._ids if _BRACKETED.fullmatch(text)}
        self._inside = re.compile(rf"/?(?:{any_of(insides)})(?:[>\]]|\Z)")
        markers = _KNOWN_MARKERS | set(filter(_OTHER_MARKER.search, self._ids))
        self._any_marker = re.compile(f"({any_of(markers)})")

    def mark(self, value: Any) -> Any:
        """Return a JSON value with the marks in all of its strings."""
        if isinstance(value, list):
            return [self.mark(item) for item in value]
        if isinstance(value, dict):
            return {self._mark_key(key): self.mark(item) for key, item in value.items()}
        if isinstance(value, str):
            for beginning in self._beginnings:
                value = value.replace(beginning, beginning[0] + _MARK + beginning[1:])
        return value

    def mark_message(self, message: TemplateMessage) -> TemplateMessage:
        """Return a message with the marks. An assistant's text keeps its reasoning and tool call markers as tokens."""
        marked = {}
        for key, value in message.items():
            if key == "role":
                marked[key] = value
            elif message["role"] == "assistant" and key in ("content", "reasoning", "reasoning_content"):
                parts = self._any_marker.split(value)  # the markers are at the odd indexes
                parts[::2] = map(self.mark, parts[::2])
                marked[key] = "".join(parts)
            else:
                marked[key] = self.mark(value)
        return marked

    def unmark_prompt(self, marked: str) -> tuple[str, ControlSpans]:
        """Return a rendered prompt without its marks, and which of its control tokens had none."""
        parts = marked.split(_MARK)
        text = "".join(parts)
        marks = list(accumulate(map(len, parts[:-1])))  # where in `text` each stood
        spans = [match.span() for match in self._any_control.finditer(text)]
        real = [(start, end) for start, end in spans if bisect_right(marks, start) == bisect_right(marks, end)]
        return text, ControlSpans(real, quoted=len(real) < len(spans))

    def are_only_real(self, ids: list[int], controls: ControlSpans) -> bool:
        """Tell whether the plain tokenizer's ids will do. Its normalizer can make a control token of a lookalike."""
        return not controls.quoted and sum(map(self.ids.__contains__, ids)) <= len(controls.real)

    def encode(self, text: str, controls: ControlSpans) -> tuple[list[int], list[Span]]:
        """Return the ids of a prompt in which only the real control tokens count, and each id's part of the text."""
        parts = []
        done = 0
        for start, end in controls.real:
            parts += [text[done:start], _alias(self._ids[text[start:end]])]
            done = end
        tokenizer, true_ids = self._with_aliases
        [encoding] = tokenizer.encode_batch(["".join([*parts, text[done:]])], add_special_tokens=False)
        real = iter(controls.real)
        shift = 0  # how much longer the aliases have made the text so far
        ids: list[int] = []
        spans: list[Span] = []
        for encoded_id, (start, end) in zip(encoding.ids, encoding.offsets, strict=True):
            id = true_ids.get(encoded_id, encoded_id)
            span = (start - shift, end - shift)
            if id not in self.ids:
                new_ids = [id]
            elif encoded_id in true_ids:  # an alias, so the template wrote it
                new_ids = [id]
                span = next(real)
                shift += len(_alias(id)) - (span[1] - span[0])
            else:
                new_ids = self._a_character_at_a_time(id, text[span[0] : span[1]])
            ids += new_ids
            spans += [span] * len(new_ids)
        return ids, spans

    def _a_character_at_a_time(self, id: int, text: str) -> list[int]:
        """Spell out a control token that the model's own vocabulary made of text, as a Unigram's does."""
        content = self._added[id].content
        if id in (token.id for token in self._tokenizer.model.tokenize(text[:1])):  # the token for unknown characters
            return [id]
        return [token.id for character in content for token in self._tokenizer.model.tokenize(character)]

    @cached_property
    def _with_aliases(self) -> tuple[Tokenizer, dict[int, int]]:
        """A tokenizer that knows control tokens only by secret names, and the true id of each token that it adds.

        Tokenizing the texts between control tokens one by one would give each the space that starts a prompt.
        """
        tokenizer = Tokenizer(self._tokenizer.model)  # which is shared, and not copied
        tokenizer.normalizer = self._tokenizer.normalizer
        tokenizer.pre_tokenizer = self._tokenizer.pre_tokenizer
        tokens = dict(self._added)
        for id in self.ids:
            tokens[id] = AddedToken(_alias(id), lstrip=tokens[id].lstrip, rstrip=tokens[id].rstrip, normalized=False)
        tokenizer.add_tokens(list(tokens.values()))
        new_ids = {token.content: id for id, token in tokenizer.get_added_tokens_decoder().items()}
        return tokenizer, {new_ids[token.content]: id for id, token in tokens.items()}

    def _mark_key(self, key: str) -> str:
        marked: str = self.mark(key)
        could_be_bracketed = key not in _LOOKED_UP and self._inside.match(key)
        return marked[0] + _MARK + marked[1:] if could_be_bracketed else marked


def _alias(id: int) -> str:
    return f"<{id}:{_MARK}>"
