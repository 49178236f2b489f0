"""Describes a checkpoint in our own types. transformers does the reading, because it knows the files' quirks."""

import json
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer
from transformers import AutoConfig, AutoTokenizer, PreTrainedConfig, TokenizersBackend

from mainstay.engine.checkpoint import generation_config, model_files
from mainstay.engine.checkpoint.source import ModelLocation
from mainstay.engine.models import families
from mainstay.engine.protocol.errors import StartError
from mainstay.engine.protocol.model_config import ModelConfig
from mainstay.engine.protocol.model_info import ModelInfo


def _unreadable(what: str, error: Exception) -> StartError:
    return StartError(f"the model's {what} cannot be read: {' '.join(str(error).split())}")


def read_config(folder: Path) -> Any:
    model_files.require_config(folder)
    try:
        saved, _ = PreTrainedConfig.get_config_dict(folder)
        if (kind := saved.get("model_type")) not in families.FAMILIES:
            code = " and the code that comes with a model is never run" if "auto_map" in saved else ""
            raise StartError(
                f"the model type {kind!r} is not supported{code}; these are: {', '.join(families.FAMILIES)}"
            )
        return AutoConfig.from_pretrained(folder, trust_remote_code=False)
    except StartError:
        raise
    except Exception as error:
        raise _unreadable("config.json", error) from error


def saved_dtype(config: Any) -> str | None:
    return str(config.dtype).removeprefix("torch.") if config.dtype else None


def describe(config: Any) -> ModelConfig:
    return families.describe(config)


def open_tokenizer(folder: Path) -> Any:
    """tokenizer.json is taken at its word. transformers' own classes would put their splitting rules in its place."""
    if not (folder / "tokenizer.json").is_file():
        return AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    tokenizer, config = TokenizersBackend.from_pretrained(folder), folder / "tokenizer_config.json"
    # R1's distills ask for a BOS only here, which transformers 4 honoured.
    if config.is_file() and json.loads(config.read_bytes()).get("add_bos_token") and not tokenizer.encode(""):
        tokenizer.add_bos_token = True
    return tokenizer


def read_tokenizer(source: ModelLocation, config: Any) -> tuple[Tokenizer, ModelInfo]:
    folder = source.folder
    model_files.require_tokenizer(folder)
    try:
        tokenizer = open_tokenizer(folder)
        backend: Tokenizer = tokenizer.backend_tokenizer
        templates = _templates(folder, tokenizer)
        token_ids = max(backend.get_vocab().values()) + 1
    except Exception as error:
        raise _unreadable("tokenizer", error) from error
    defaults = _generation(folder, config)
    card = ModelInfo(
        sha=source.sha,
        pipeline_tag=source.pipeline_tag,
        token_ids=min(token_ids, config.get_text_config().vocab_size),
        eos_ids=frozenset(_ids(tokenizer.eos_token_id) + _ids(defaults.eos_ids)),
        chat_template=templates.get("default"),
        special_tokens={name: token for name, token in tokenizer.special_tokens_map.items() if isinstance(token, str)},
        tool_template=templates.get("tool_use"),
        sampling=defaults.sampling,
        greedy=defaults.greedy,
    )
    return backend, generation_config.with_end_of_turn(card, backend)


def _templates(folder: Path, tokenizer: Any) -> dict[str, str]:
    """Return the chat templates by name. Once it finds one in a file, transformers drops tokenizer_config.json's."""
    config = folder / "tokenizer_config.json"
    in_config = json.loads(config.read_bytes()).get("chat_template") if config.is_file() else None
    return _by_name(in_config) | _by_name(tokenizer.chat_template)


def _by_name(templates: Any) -> dict[str, str]:
    if isinstance(templates, str):
        return {"default": templates}
    if isinstance(templates, list):
        return {each["name"]: each["template"] for each in templates}
    return dict(templates or {})


def _generation(folder: Path, config: Any) -> generation_config.Defaults:
    """Return the end tokens and the sampling defaults. Chat models often list their end of turn only in this file."""
    if (file := folder / "generation_config.json").is_file():
        return generation_config.read_file(file)
    return generation_config.Defaults(
        getattr(config, "eos_token_id", None) or config.get_text_config().eos_token_id, {}
    )


def _ids(given: int | list[int] | None) -> list[int]:
    return [given] if isinstance(given, int) else given or []
