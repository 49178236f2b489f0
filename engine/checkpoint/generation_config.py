"""What a model says of how to generate: its sampling defaults, and the tokens that end its turn."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import msgspec
import structlog
from msgspec import Meta, Struct, structs
from tokenizers import Tokenizer
from transformers.utils.chat_template_utils import render_jinja_template

from mainstay.engine.protocol.errors import StartError
from mainstay.engine.protocol.model_info import ModelInfo

log = structlog.get_logger(target="fetch")

_SAMPLING: dict[str, Any] = {
    "temperature": Annotated[float, Meta(ge=0, le=100)],
    "top_k": Annotated[int, Meta(ge=-1, lt=2**31)],
    "top_p": Annotated[float, Meta(gt=0, le=1)],
    "typical_p": Annotated[float, Meta(gt=0, le=1)],
    "min_p": Annotated[float, Meta(ge=0, le=1)],
    "repetition_penalty": Annotated[float, Meta(gt=0, le=100)],
}
_MARKER = re.compile(r"<[^<>\s]+>|\[[^\[\]\s]+\]")
_CLOSING_TAG = re.compile(r"[<\[]/")
_ANSWER = "mainstay_probe"
_EXCHANGE = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": _ANSWER}]


class _Ends(Struct):
    eos_token_id: int | list[int] | None = None


class Defaults(NamedTuple):
    eos_ids: int | list[int] | None
    sampling: dict[str, float]
    greedy: bool = False


def read_file(file: Path) -> Defaults:
    """Return the end tokens and the sampling of a generation_config.json. transformers would add its own defaults."""
    try:
        saved = json.loads(file.read_bytes())
        eos_ids = msgspec.convert(saved, _Ends).eos_token_id
        return Defaults(eos_ids, sampling_defaults(saved), greedy=saved.get("do_sample") is False)
    except (OSError, ValueError, msgspec.ValidationError) as error:
        raise StartError(f"the model's {file.name} cannot be read: {error}") from error


def sampling_defaults(saved: Mapping[str, Any]) -> dict[str, float]:
    """Return those of the saved values that can be sampled with."""
    defaults = {}
    for name, kind in _SAMPLING.items():
        if saved.get(name) is None:
            continue
        try:
            defaults[name] = msgspec.convert(saved[name], kind, strict=False)
        except msgspec.ValidationError as error:
            log.warning("A sampling default of the model is not used", name=name, reason=str(error))
    if defaults.get("top_k") in (0, -1):  # both mean no limit
        del defaults["top_k"]
    return defaults


def with_end_of_turn(card: ModelInfo, tokenizer: Tokenizer) -> ModelInfo:
    """Add to the card the token, or else the bracketed marker, that its chat templates write after an answer.

    A fine-tune often gets a new template and keeps the end token of its base model, or even its whole vocabulary.
    """
    added = {id: token for id, token in tokenizer.get_added_tokens_decoder().items() if id < card.token_ids}
    known_ends = [token.content for id, token in added.items() if id in card.eos_ids]
    ends, markers = set(card.eos_ids), set()
    for template in filter(None, (card.chat_template, card.tool_template)):
        # Some templates close an answer only when another message follows it.
        after = _after_answer(card, template, _EXCHANGE) or _after_answer(card, template, [*_EXCHANGE, _EXCHANGE[0]])
        leading = [id for id, token in added.items() if token.content.strip() and after.startswith(token.content)]
        # An ordinary token or a closing tag ahead of a known end belongs to the answer.
        ends_later = any(end in after for end in known_ends)
        if leading:
            first = max(leading, key=lambda id: len(added[id].content))
            if added[first].special or not ends_later:
                ends.add(first)
        elif (marker := _MARKER.match(after)) and not (ends_later and _CLOSING_TAG.match(after)):
            markers.add(marker[0])
    return structs.replace(card, eos_ids=frozenset(ends), end_markers=tuple(sorted(markers)))


def _after_answer(card: ModelInfo, template: str, messages: list[dict[str, str]]) -> str:
    variables: dict[str, Any] = card.special_tokens
    try:
        rendered, _ = render_jinja_template([messages], chat_template=template, **variables)  # type: ignore[str-unpack]
    except Exception:  # a template is a program, and a chat request will be told how it fails
        return ""
    return str(rendered[0]).partition(_ANSWER)[2].lstrip()
