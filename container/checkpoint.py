"""Describes a checkpoint in our own types. transformers does the reading, because it knows the files' quirks."""

import json
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer
from transformers import AutoConfig, AutoTokenizer, GenerationConfig, PreTrainedConfig, TokenizersBackend

from container import families
from container.hub import Source
from engine.settings import Architecture, StartError
from handler.settings import ModelCard


def _unreadable(what: str, error: Exception) -> StartError:
    return StartError(f"the model's {what} cannot be read: {' '.join(str(error).split())}")


def read_config(folder: Path) -> Any:
    if not (folder / "config.json").is_file():
        adapter = "; it holds a LoRA adapter, which is not supported" * (folder / "adapter_config.json").exists()
        raise StartError(f"{str(folder)!r} has no config.json{adapter}")
    try:
        saved, _ = PreTrainedConfig.get_config_dict(folder)
        if (kind := saved.get("model_type")) not in families.FAMILIES:
            code = " and the code that comes with a model is never run" * ("auto_map" in saved)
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


def describe(config: Any) -> Architecture:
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


def read_tokenizer(source: Source, config: Any) -> tuple[Tokenizer, ModelCard]:
    folder = source.folder
    if not any((folder / name).is_file() for name in ("tokenizer.json", "tokenizer.model", "vocab.json")):
        raise StartError(f"{str(folder)!r} has no tokenizer.json")
    try:
        tokenizer = open_tokenizer(folder)
        backend: Tokenizer = tokenizer.backend_tokenizer
    except Exception as error:
        raise _unreadable("tokenizer", error) from error
    template = tokenizer.chat_template
    card = ModelCard(
        sha=source.sha,
        pipeline_tag=source.pipeline_tag,
        token_ids=min(max(backend.get_vocab().values()) + 1, config.get_text_config().vocab_size),
        eos_ids=frozenset(_ids(tokenizer.eos_token_id) + _ids(_eos_ids(folder, config))),
        chat_template=template.get("default") if isinstance(template, dict) else template,
        special_tokens={name: token for name, token in tokenizer.special_tokens_map.items() if isinstance(token, str)},
        tool_template=template.get("tool_use") if isinstance(template, dict) else None,
        sampling=_sampling_defaults(folder),
    )
    return backend, card


def _sampling_defaults(folder: Path) -> dict[str, float]:
    """Return the sampling that generation_config.json names, as vLLM reads it. transformers would add its own."""
    file = folder / "generation_config.json"
    saved = json.loads(file.read_bytes()) if file.is_file() else {}
    names = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")
    return {name: saved[name] for name in names if saved.get(name) is not None}


def _eos_ids(folder: Path, config: Any) -> Any:
    """Chat models often list their end-of-turn token only here."""
    if not (folder / "generation_config.json").is_file():
        return getattr(config, "eos_token_id", None) or config.get_text_config().eos_token_id
    try:
        return GenerationConfig.from_pretrained(folder).eos_token_id
    except Exception as error:
        raise _unreadable("generation_config.json", error) from error


def _ids(given: int | list[int] | None) -> list[int]:
    return [given] if isinstance(given, int) else given or []
