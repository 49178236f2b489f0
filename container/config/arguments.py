"""Reads the command line and the environment into `Settings`. A flag wins over its variables."""

import argparse
import os
import re
from collections.abc import Mapping, MutableMapping
from dataclasses import fields
from typing import Any, NoReturn

from mainstay import VERSION
from mainstay.container.config import secrets, values
from mainstay.container.config.other_servers import model_folder, translation
from mainstay.container.config.other_servers.model_folder import FolderReader
from mainstay.container.config.other_servers.translation import Given
from mainstay.container.config.settings import WITHOUT_EFFECT, Settings, Spec
from mainstay.engine.checkpoint.source import ConfigOverrides, ModelSource
from mainstay.engine.protocol.errors import StartError

SPECS: dict[str, Spec] = {field.name: field.metadata["spec"] for field in fields(Settings)}
HUB_TOKEN_VARIABLES = ("HF_TOKEN", "HF_API_TOKEN", "HUGGING_FACE_HUB_TOKEN")
_SHORT_FLAGS = {"port": ["-p"], "drain_seconds": ["-g"], "ENV": ["-e"]}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise StartError(f"{message} (see `{self.prog} --help`)")


def flag(name: str) -> str:
    return "--" + name.lower().replace("_", "-")


def variables(name: str) -> list[str]:
    """Return a setting's environment variables. The first that is set wins."""
    spec = SPECS[name]
    prefix = "MAINSTAY_" if spec.ours else ""
    return [*spec.overriding, prefix + name.upper(), *spec.older]


def default_text(name: str) -> str:
    """Return a setting's default as it would be given, or "" if it has none."""
    default = getattr(Settings, name)
    if isinstance(default, tuple):
        return ",".join(map(str, default))
    return "" if default is None else str(default)


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="mainstay serve", description="Serve a model.", allow_abbrev=False)
    parser.add_argument("-V", "--version", action="version", version=f"mainstay {VERSION}")
    for name, spec in SPECS.items():
        default_note = f". Default: {default}" if (default := default_text(name)) else ""
        optional_value: dict[str, Any] = {"nargs": "?", "const": "true"} if spec.read is values.switch else {}
        flags = [flag(name), *map(flag, spec.older), *_SHORT_FLAGS.get(name, [])]
        help = f"{spec.help}{default_note} [{', '.join(variables(name))}]"
        parser.add_argument(*flags, metavar="VALUE", help=help.replace("%", "%%"), **optional_value)
    for name in (*WITHOUT_EFFECT, "ENV"):
        parser.add_argument(
            flag(name), *_SHORT_FLAGS.get(name, []), dest=name, nargs="?", const="true", help=argparse.SUPPRESS
        )
    return parser


def drop_placeholders(environment: MutableMapping[str, str]) -> None:
    """Unset the variables that SageMaker filled in for empty ones. Libraries read some of them for themselves."""
    for name in [name for name, text in environment.items() if text == values.EMPTY_PLACEHOLDER]:
        del environment[name]


def hub_token(environment: Mapping[str, str]) -> str | None:
    environment = values.set_variables(environment)
    for name in HUB_TOKEN_VARIABLES:
        if token := environment.get(name):
            if not re.fullmatch(r"[!-~]+", token):  # or the HTTP library's error would quote it
                raise StartError(f"{name} holds a space, a line break or another character that no token has")
            return token
    return None


def model_source(settings: Settings) -> ModelSource:
    """Return where the settings say that the model is."""
    return ModelSource(
        model_id=settings.model_id,
        revision=settings.revision,
        cache_dir=settings.huggingface_hub_cache,
        weights_dir=settings.weights_cache_override,
        read_token=lambda: hub_token(os.environ),
        base_model=settings.base_model,
        base_pin=settings.base_pin,
        merge_adapter=settings.merge_adapter,
        ignores_inner_adapters=bool(settings.lora_adapters),
    )


def config_overrides(settings: Settings) -> ConfigOverrides:
    """Return the settings that take the place of the checkpoint's own."""
    return ConfigOverrides(
        chat_template=settings.chat_template,
        tokenizer_config_path=settings.tokenizer_config_path,
        rope_scaling=settings.rope_scaling,
        rope_factor=settings.rope_factor,
        rope_parameters=settings.rope_parameters,
        max_total_tokens=settings.max_total_tokens,
        language_model_only=settings.language_model_only,
        mm_processor_kwargs=settings.mm_processor_kwargs,
    )


def parse(
    arguments: list[str],
    environment: Mapping[str, str],
    mounted_model: str = "",
    read_folder: FolderReader = model_folder.read,
) -> tuple[Settings, list[str]]:
    """Return the settings, and the names of those that were given but have no effect.

    `read_folder` finds what LMI keeps in a model's folder, such as serving.properties.
    """
    flags = _parse_flags(arguments)
    environment = values.set_variables(environment)
    own: dict[str, Given] = {}
    for name, spec in SPECS.items():
        source, text = _find_setting(name, flags, environment)
        if not text:
            continue
        try:
            own[name] = Given(source, spec.read(text))
        except ValueError as rule:
            if source != "HOSTNAME":  # Docker puts the container's name there
                raise StartError(f"{source} must be {rule}. Given: {text!r}") from None
    parsed, unused_options = translation.translate(own, environment, mounted_model, read_folder)
    parsed.setdefault("model_id", mounted_model)
    settings = Settings(**parsed)
    _check_together(settings)
    return settings, _without_effect(flags, environment) + unused_options


def _parse_flags(arguments: list[str]) -> dict[str, str]:
    """Return the text of each flag that was given, by the name of its setting."""
    namespace, unknown = _parser().parse_known_args(arguments)
    if unknown:  # named without their values, which may be secrets
        names = " ".join(word.partition("=")[0] for word in unknown if word.startswith("-")) or "a value with no flag"
        raise StartError(f"unrecognized arguments: {names} (see `mainstay serve --help`)")
    return {name: text.strip() for name, text in vars(namespace).items() if text}


def _find_setting(name: str, flags: Mapping[str, str], environment: Mapping[str, str]) -> tuple[str, str]:
    """Return the flag or variable that gives a setting, and its text. Both are empty if none does."""
    if name in flags:
        return flag(name), flags[name]
    present = [variable for variable in variables(name) if variable in environment]
    if not present:
        return "", ""
    if SPECS[name].older and len({environment[variable] for variable in present}) > 1:
        raise StartError(f"{' and '.join(present)} are one setting, but their values differ: remove {present[-1]}")
    return present[0], environment[present[0]]


def _without_effect(flags: Mapping[str, str], environment: Mapping[str, str]) -> list[str]:
    ignored = [name for name in WITHOUT_EFFECT if name in flags or name in environment]
    known = {secrets.VARIABLE, *(variable for name in SPECS for variable in variables(name))}
    unknown = [name for name in environment if name.startswith("MAINSTAY_") and name not in known]
    return ignored + sorted(unknown)


def _check_together(settings: Settings) -> None:
    """Refuse settings that contradict each other. The engine checks the rest against the model and the memory."""
    if not settings.model_id:
        raise StartError("no model was named: pass --model-id, set HF_MODEL_ID or MODEL_ID, or fill /opt/ml/model")
    if any(adapter.name == settings.model_id for adapter in settings.lora_adapters):
        raise StartError(
            f"--lora-adapters has the model's own name, {settings.model_id}: name that entry, as NAME=SOURCE"
        )
    if shared := [adapter.name for adapter in settings.lora_adapters if adapter.name in settings.served_model_name]:
        raise StartError(f"--served-model-name and an adapter both have the name {shared[0]}: rename one")
    if (settings.rope_scaling or settings.rope_factor) and settings.rope_parameters != Settings.rope_parameters:
        raise StartError("--rope-parameters takes the place of --rope-scaling and --rope-factor: remove it or them")
    shards = settings.num_shard
    if shards and settings.sharded is not None and settings.sharded != (shards > 1):
        raise StartError(f"--sharded is {str(settings.sharded).lower()}, but --num-shard is {shards}: remove one")
    if settings.disable_custom_kernels and settings.attention_backend not in ("auto", "gather"):
        raise StartError(f"--disable-custom-kernels rules out --attention-backend {settings.attention_backend}")
    prompt = settings.max_input_tokens
    total = settings.max_total_tokens
    pool = settings.max_batch_total_tokens
    if prompt and total and prompt >= total:
        raise StartError(f"--max-input-tokens must be below --max-total-tokens. Given: {prompt} and {total}")
    if total and pool and total > pool:
        raise StartError(f"--max-total-tokens must be at most --max-batch-total-tokens. Given: {total} and {pool}")
