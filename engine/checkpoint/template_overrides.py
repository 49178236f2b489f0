"""Applies --chat-template and --tokenizer-config-path, which take the place of a model's own templates."""

import json
from typing import Any

import jinja2
import msgspec
from msgspec import Struct, structs
from tokenizers import Tokenizer
from transformers.utils.chat_template_utils import render_jinja_template

from mainstay.engine.checkpoint import generation_config
from mainstay.engine.checkpoint.hf_config import templates_by_name
from mainstay.engine.checkpoint.source import ConfigOverrides
from mainstay.engine.protocol.errors import StartError
from mainstay.engine.protocol.model_info import ModelInfo


class _NamedTemplate(Struct):
    name: str
    template: str


class _AddedToken(Struct):
    content: str


class _TokenizerConfig(Struct):
    """What TGI renders a chat with."""

    chat_template: str | list[_NamedTemplate] | None = None
    bos_token: str | _AddedToken | None = None
    eos_token: str | _AddedToken | None = None


def apply(info: ModelInfo, tokenizer: Tokenizer, overrides: ConfigOverrides) -> ModelInfo:
    """Return `info` with the templates that the settings give, and with the tokens that end a turn of those."""
    changed = info
    if path := overrides.tokenizer_config_path:
        changed = _with_tokenizer_config(changed, path, overrides)
    if setting := overrides.chat_template:
        template = setting if overrides.has_template_text else _read_text("--chat-template", setting, overrides)
        if template is not None:
            changed = _with_templates(changed, {"default": template}, "--chat-template")
    return info if changed is info else generation_config.with_end_of_turn(changed, tokenizer)


def _with_tokenizer_config(info: ModelInfo, path: str, overrides: ConfigOverrides) -> ModelInfo:
    flag = "--tokenizer-config-path"
    if (text := _read_text(flag, path, overrides)) is None:
        return info
    try:
        saved = msgspec.convert(json.loads(text), _TokenizerConfig)
    except (ValueError, msgspec.ValidationError) as error:
        raise StartError(f"{flag} names {path!r}, which is no tokenizer config: {error}") from error
    given = {"bos_token": saved.bos_token, "eos_token": saved.eos_token}
    tokens = {name: token if isinstance(token, str) else token.content for name, token in given.items() if token}
    info = structs.replace(info, special_tokens=info.special_tokens | tokens)
    templates = templates_by_name(msgspec.to_builtins(saved.chat_template))
    return _with_templates(info, templates, flag) if templates else info


def _with_templates(info: ModelInfo, templates: dict[str, str], flag: str) -> ModelInfo:
    for template in templates.values():
        if not template.strip():
            raise StartError(f"{flag} gives an empty template")
        no_conversations: Any = []
        try:
            render_jinja_template(no_conversations, chat_template=template)
        except jinja2.TemplateSyntaxError as error:
            raise StartError(
                f"{flag} gives a template with an error in line {error.lineno}: {error.message}"
            ) from error
    return structs.replace(info, chat_template=templates.get("default"), tool_template=templates.get("tool_use"))


def _read_text(flag: str, path: str, overrides: ConfigOverrides) -> str | None:
    try:
        content = overrides.read_file(path)
        return None if content is None else content.decode("utf-8-sig")
    except (OSError, UnicodeError) as error:
        cause = getattr(error, "strerror", None) or error
        raise StartError(f"{flag} names the file {path!r}, which cannot be read: {cause}") from error
