"""Reads a Hugging Face checkpoint's config and tokenizer into our own types. transformers knows the files' quirks."""

import json
from importlib.metadata import version
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer
from transformers import CONFIG_MAPPING, AutoConfig, PreTrainedConfig, TokenizersBackend

from mainstay.engine.checkpoint import generation_config, model_files, rope_scaling
from mainstay.engine.checkpoint.source import ConfigOverrides, ModelLocation
from mainstay.engine.models import generic
from mainstay.engine.protocol.errors import StartError
from mainstay.engine.protocol.model_info import ModelInfo

# Types that their publishers have renamed, and that have the code and the tensors of another.
_SAME_AS = {"kimi_k2": "deepseek_v3"}


def read_config(folder: Path, overrides: ConfigOverrides | None = None) -> Any:
    """Return transformers' config of the model as it is served, or refuse a model type that it does not know."""
    model_files.require_config(folder)
    config = _read_saved_config(folder)
    rope_scaling.apply(config, overrides or ConfigOverrides())
    return config


def _read_saved_config(folder: Path) -> Any:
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
    """Return the tokenizer, and with it the model's special tokens, chat templates and sampling defaults.

    Each is the adapter's, if there is one and it has its own.
    """
    folder = next(filter(model_files.has_tokenizer, location.folders), None)
    if folder is None:
        raise StartError(f"{str(location.folder)!r} has no tokenizer.json and no tokenizer.model")
    try:
        tokenizer = _open_tokenizer(folder)
        backend: Tokenizer = tokenizer.backend_tokenizer
        templates = next(filter(None, map(_chat_templates, location.folders)), {})
        tokenizer_vocab_size = max(backend.get_vocab().values()) + 1
    except Exception as error:
        raise _unreadable("tokenizer", error) from error
    defaults = _generation_defaults(location.folders, config)
    named = location.adapter or location  # by the model id
    info = ModelInfo(
        sha=named.sha,
        pipeline_tag=named.pipeline_tag,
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
    """Load tokenizer.json or tokenizer.model as it is written. transformers' classes have their own splitting rules."""
    if not (folder / "tokenizer.json").is_file():
        if not (folder / "tokenizer.model").is_file():
            from transformers import AutoTokenizer  # it would slow every other start

            return AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        _require_sentencepiece(folder / "tokenizer.model")
    tokenizer = TokenizersBackend.from_pretrained(folder)
    # R1's distills ask for a BOS only here, which transformers 4 honoured.
    if _read_json(folder / "tokenizer_config.json").get("add_bos_token") and not tokenizer.encode(""):
        tokenizer.add_bos_token = True
    return tokenizer


def _require_sentencepiece(file: Path) -> None:
    """Refuse a file of another kind, for which transformers would ask for tiktoken."""
    from sentencepiece import SentencePieceProcessor

    try:
        SentencePieceProcessor(model_proto=file.read_bytes() or b"empty")
    except RuntimeError as error:
        raise ValueError(f"{file.name} is no SentencePiece model, and there is no tokenizer.json") from error


def _read_json(file: Path) -> Any:
    return json.loads(file.read_bytes()) if file.is_file() else {}


def _chat_templates(folder: Path) -> dict[str, str]:
    """Return the chat templates by name. Once it finds one in a file, transformers drops tokenizer_config.json's."""
    files = {file.stem: file for file in folder.glob(f"{model_files.TEMPLATES}/*.jinja")}
    files["default"] = folder / "chat_template.jinja"
    in_files = {name: file.read_text(encoding="utf-8") for name, file in files.items() if file.is_file()}
    templates = templates_by_name(_read_json(folder / "tokenizer_config.json").get("chat_template")) | in_files
    if "default" in templates:
        return templates
    # A model with a vision tower may have it only in its processor's file.
    return templates_by_name(_read_json(folder / "chat_template.json").get("chat_template")) | templates


def templates_by_name(templates: Any) -> dict[str, str]:
    """Return the templates in the `chat_template` field of a config."""
    if isinstance(templates, str):
        return {"default": templates}
    if isinstance(templates, list):
        return {entry["name"]: entry["template"] for entry in templates}
    return dict(templates or {})


def _generation_defaults(folders: list[Path], config: Any) -> generation_config.GenerationDefaults:
    """Return generation_config.json's defaults, or else the config's. Often only that file lists the end of turn."""
    for folder in folders:
        if (file := folder / "generation_config.json").is_file():
            return generation_config.read_file(file)
    eos_ids = getattr(config, "eos_token_id", None) or getattr(config.get_text_config(), "eos_token_id", None)
    return generation_config.GenerationDefaults(eos_ids, sampling={})


def _as_list(ids: int | list[int] | None) -> list[int]:
    return [ids] if isinstance(ids, int) else ids or []


def _unreadable(what: str, error: Exception) -> StartError:
    return StartError(f"the model's {what} cannot be read: {' '.join(str(error).split())}")
