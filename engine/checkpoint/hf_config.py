"""Reads a Hugging Face checkpoint's config and tokenizer into our own types. transformers knows the files' quirks."""

import json
from importlib.metadata import version
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer
from transformers import CONFIG_MAPPING, AutoConfig, AutoTokenizer, PreTrainedConfig, TokenizersBackend

from mainstay.engine.checkpoint import generation_config, model_files
from mainstay.engine.checkpoint.source import ModelLocation
from mainstay.engine.models import generic
from mainstay.engine.protocol.errors import StartError
from mainstay.engine.protocol.model_info import ModelInfo

# Types that their publishers have renamed, and that have the code and the tensors of another.
_SAME_AS = {"kimi_k2": "deepseek_v3"}


def read_config(folder: Path) -> Any:
    """Return transformers' config of the model, or refuse a model type that it does not know."""
    model_files.require_config(folder)
    try:
        saved, _ = PreTrainedConfig.get_config_dict(folder)
        model_type = saved.get("model_type")
        if model_type in _SAME_AS:
            known_type = _SAME_AS[model_type]
            return CONFIG_MAPPING[known_type].from_dict(saved | {"model_type": known_type})
        if model_type not in CONFIG_MAPPING:
            remote_code = ", and the code that comes with a model is never run" if "auto_map" in saved else ""
            raise generic.refusal(
                str(model_type), f"transformers {version('transformers')} does not know it{remote_code}"
            )
        return AutoConfig.from_pretrained(folder, trust_remote_code=False)
    except StartError:
        raise
    except Exception as error:
        raise _unreadable("config.json", error) from error


def saved_dtype(config: Any) -> str | None:
    return str(config.dtype).removeprefix("torch.") if config.dtype else None


def read_tokenizer(location: ModelLocation, config: Any) -> tuple[Tokenizer, ModelInfo]:
    """Return the tokenizer, and with it the model's special tokens, chat templates and sampling defaults."""
    folder = location.folder
    model_files.require_tokenizer(folder)
    try:
        tokenizer = _open_tokenizer(folder)
        backend: Tokenizer = tokenizer.backend_tokenizer
        templates = _chat_templates(folder, tokenizer)
        tokenizer_vocab_size = max(backend.get_vocab().values()) + 1
    except Exception as error:
        raise _unreadable("tokenizer", error) from error
    defaults = _generation_defaults(folder, config)
    info = ModelInfo(
        sha=location.sha,
        pipeline_tag=location.pipeline_tag,
        vocab_size=min(tokenizer_vocab_size, config.get_text_config().vocab_size),
        eos_ids=frozenset(_as_list(tokenizer.eos_token_id) + _as_list(defaults.eos_ids)),
        chat_template=templates.get("default"),
        special_tokens={name: token for name, token in tokenizer.special_tokens_map.items() if isinstance(token, str)},
        tool_template=templates.get("tool_use"),
        sampling=defaults.sampling,
        greedy=defaults.greedy,
    )
    return backend, generation_config.with_end_of_turn(info, backend)


def _open_tokenizer(folder: Path) -> Any:
    """Load tokenizer.json as it is written. transformers' own classes would put their splitting rules in its place."""
    if not (folder / "tokenizer.json").is_file():
        return AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    tokenizer = TokenizersBackend.from_pretrained(folder)
    # R1's distills ask for a BOS only here, which transformers 4 honoured.
    if _read_json(folder / "tokenizer_config.json").get("add_bos_token") and not tokenizer.encode(""):
        tokenizer.add_bos_token = True
    return tokenizer


def _read_json(file: Path) -> Any:
    return json.loads(file.read_bytes()) if file.is_file() else {}


def _chat_templates(folder: Path, tokenizer: Any) -> dict[str, str]:
    """Return the chat templates by name. Once it finds one in a file, transformers drops tokenizer_config.json's."""
    in_tokenizer_config = _by_name(_read_json(folder / "tokenizer_config.json").get("chat_template"))
    templates = in_tokenizer_config | _by_name(tokenizer.chat_template)
    if "default" in templates:
        return templates
    # A model with a vision tower may have it only in its processor's file.
    return _by_name(_read_json(folder / "chat_template.json").get("chat_template")) | templates


def _by_name(templates: Any) -> dict[str, str]:
    if isinstance(templates, str):
        return {"default": templates}
    if isinstance(templates, list):
        return {entry["name"]: entry["template"] for entry in templates}
    return dict(templates or {})


def _generation_defaults(folder: Path, config: Any) -> generation_config.GenerationDefaults:
    """Return generation_config.json's defaults, or else the config's. Often only that file lists the end of turn."""
    if (file := folder / "generation_config.json").is_file():
        return generation_config.read_file(file)
    eos_ids = getattr(config, "eos_token_id", None) or config.get_text_config().eos_token_id
    return generation_config.GenerationDefaults(eos_ids, sampling={})


def _as_list(ids: int | list[int] | None) -> list[int]:
    return [ids] if isinstance(ids, int) else ids or []


def _unreadable(what: str, error: Exception) -> StartError:
    return StartError(f"the model's {what} cannot be read: {' '.join(str(error).split())}")
