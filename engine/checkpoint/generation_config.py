"""Reads a model's sampling defaults, and finds the tokens that end its turn."""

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
# A model writes one of these after its tool calls, to wait for their results: Gemma 4's and GLM's.
_ENDS_OF_CALLS = ("<|tool_response>", "<|observation|>")
# In harmony `<|end|>` closes each message, so the answer comes after one. It is `<|return|>` that ends the turn.
_HARMONY_SIGN = "<|channel|>"
_HARMONY_END_OF_MESSAGE = "<|end|>"
_HARMONY_ENDS_OF_TURN = ("<|return|>", "<|call|>")
_ANSWER = "mainstay_probe"
_THOUGHT = "mainstay_thought"
_EXCHANGE = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": _ANSWER}]


class _EosField(Struct):
    eos_token_id: int | list[int] | None = None


class GenerationDefaults(NamedTuple):
    """A checkpoint's EOS tokens and sampling defaults."""

    eos_ids: int | list[int] | None
    sampling: dict[str, float]
    greedy: bool = False


def read_file(file: Path) -> GenerationDefaults:
    """Read a generation_config.json. transformers would add its own defaults."""
    try:
        saved = json.loads(file.read_bytes())
        eos_ids = msgspec.convert(saved, _EosField).eos_token_id
        return GenerationDefaults(eos_ids, sampling_defaults(saved), greedy=saved.get("do_sample") is False)
    except (OSError, ValueError, msgspec.ValidationError) as error:
        raise StartError(f"the model's {file.name} cannot be read: {error}") from error


def sampling_defaults(saved: Mapping[str, Any]) -> dict[str, float]:
    """Return the saved sampling parameters that are valid, and warn of the others."""
    defaults = {}
    for name, valid_type in _SAMPLING.items():
        if saved.get(name) is None:
            continue
        try:
            defaults[name] = msgspec.convert(saved[name], valid_type, strict=False)
        except msgspec.ValidationError as error:
            log.warning("A sampling default of the model is not used", name=name, reason=str(error))
    if defaults.get("top_k") in (0, -1):  # both mean no limit
        del defaults["top_k"]
    return defaults


def with_end_of_turn(info: ModelInfo, tokenizer: Tokenizer) -> ModelInfo:
    """Return `info` with the token, or else the bracketed marker, that its chat templates write after an answer.

    A fine-tune often gets a new template and keeps the EOS token of its base model, or even its whole vocabulary.
    The token that follows tool calls is added too, since a GGUF file does not list it.
    """
    added = {id: token for id, token in tokenizer.get_added_tokens_decoder().items() if id < info.vocab_size}
    eos_texts = [token.content for id, token in added.items() if id in info.eos_ids]
    eos_ids = set(info.eos_ids)
    ids_by_text = {token.content: id for id, token in added.items()}
    markers = set()
    for template in filter(None, (info.chat_template, info.tool_template)):
        if _HARMONY_SIGN in template and all(text in ids_by_text for text in _HARMONY_ENDS_OF_TURN):
            eos_ids |= {ids_by_text[text] for text in _HARMONY_ENDS_OF_TURN}
            eos_ids -= {ids_by_text.get(_HARMONY_END_OF_MESSAGE)}
            continue
        eos_ids |= {ids_by_text[text] for text in _ENDS_OF_CALLS if text in template and text in ids_by_text}
        # Some templates close an answer only when another message follows it.
        after = _after_answer(info, template, _EXCHANGE) or _after_answer(info, template, [*_EXCHANGE, _EXCHANGE[0]])
        leading_ids = [id for id, token in added.items() if token.content.strip() and after.startswith(token.content)]
        # An ordinary token or a closing tag ahead of a known EOS belongs to the answer.
        eos_follows = any(text in after for text in eos_texts)
        if leading_ids:
            longest = max(leading_ids, key=lambda id: len(added[id].content))
            also_ends_a_thought = added[longest].content in _before_answer(info, template)
            if (added[longest].special or not eos_follows) and not also_ends_a_thought:
                eos_ids.add(longest)
        elif (marker := _MARKER.match(after)) and not (eos_follows and _CLOSING_TAG.match(after)):
            markers.add(marker[0])
    return structs.replace(info, eos_ids=frozenset(eos_ids), end_markers=tuple(sorted(markers)))


def _after_answer(info: ModelInfo, template: str, messages: list[dict[str, str]]) -> str:
    """Return the text that a template renders after the assistant's answer."""
    return _rendered(info, template, messages).partition(_ANSWER)[2].lstrip()


def _before_answer(info: ModelInfo, template: str) -> str:
    """Return the text that a template renders between the assistant's reasoning and its answer."""
    question, answer = _EXCHANGE
    text = _rendered(info, template, [question, answer | {"reasoning_content": _THOUGHT}])
    return text.partition(_ANSWER)[0].partition(_THOUGHT)[2]


def _rendered(info: ModelInfo, template: str, messages: list[dict[str, str]]) -> str:
    variables: dict[str, Any] = info.special_tokens
    try:
        rendered, _ = render_jinja_template([messages], chat_template=template, **variables)  # type: ignore[str-unpack]
    except Exception:  # a template is a program, and a chat request will be told how it fails
        return ""
    return str(rendered[0])
