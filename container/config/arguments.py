"""Reads the command line and the environment into `Settings`. A flag wins over its variables."""

import argparse
import os
import re
from collections.abc import Mapping, MutableMapping
from dataclasses import fields
from typing import Any, NoReturn

from mainstay import VERSION
from mainstay.container.config import secrets, values
from mainstay.container.config.settings import UNSUPPORTED, WITHOUT_EFFECT, Settings, Spec
from mainstay.engine.checkpoint.source import ModelSource
from mainstay.engine.protocol.errors import StartError

SPECS: dict[str, Spec] = {each.name: each.metadata["spec"] for each in fields(Settings)}
HUB_TOKEN_VARIABLES = ("HF_TOKEN", "HF_API_TOKEN", "HUGGING_FACE_HUB_TOKEN")
_SHORT = {"port": ["-p"], "drain_seconds": ["-g"], "ENV": ["-e"]}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise StartError(f"{message} (see `{self.prog} --help`)")


def flag(name: str) -> str:
    return "--" + name.lower().replace("_", "-")


def variables(name: str) -> list[str]:
    spec = SPECS[name]
    return [*spec.overriding, ("MAINSTAY_" if spec.ours else "") + name.upper(), *spec.older]


def _parser() -> argparse.ArgumentParser:
    serve = _Parser(prog="mainstay serve", description="Serve a model.", allow_abbrev=False)
    serve.add_argument("-V", "--version", action="version", version=f"mainstay {VERSION}")
    for name, spec in SPECS.items():
        default = getattr(Settings, name)
        shown = "" if default in (None, "") else f". Default: {default}"
        bare: dict[str, Any] = {"nargs": "?", "const": "true"} if spec.read is values.switch else {}
        flags = [flag(name), *map(flag, spec.older), *_SHORT.get(name, [])]
        serve.add_argument(*flags, metavar="VALUE", help=f"{spec.help}{shown} [{', '.join(variables(name))}]", **bare)
    for name in (*UNSUPPORTED, *WITHOUT_EFFECT, "ENV"):
        serve.add_argument(
            flag(name), *_SHORT.get(name, []), dest=name, nargs="?", const="true", help=argparse.SUPPRESS
        )
    return serve


def drop_placeholders(environment: MutableMapping[str, str]) -> None:
    """Unset the variables that SageMaker filled in for empty ones. Libraries read some of them for themselves."""
    for name in [name for name, text in environment.items() if text == values.EMPTY_PLACEHOLDER]:
        del environment[name]


def hub_token(environment: Mapping[str, str]) -> str | None:
    given = values.set_variables(environment)
    for name in HUB_TOKEN_VARIABLES:
        if name in given:
            if not re.fullmatch(r"[!-~]+", given[name]):  # or the HTTP library's error would quote it
                raise StartError(f"{name} holds a space, a line break or another character that no token has")
            return given[name]
    return None


def model_source(settings: Settings) -> ModelSource:
    """Return where the settings say that the model is."""
    return ModelSource(
        model_id=settings.model_id,
        revision=settings.revision,
        cache_dir=settings.huggingface_hub_cache,
        weights_dir=settings.weights_cache_override,
        read_token=lambda: hub_token(os.environ),
    )


def parse(arguments: list[str], environment: Mapping[str, str], mounted_model: str = "") -> tuple[Settings, list[str]]:
    """The settings, and the names of those that were given but have no effect."""
    given, strange = _parser().parse_known_args(arguments)
    if strange:  # named without their values, which may be secrets
        names = " ".join(each.partition("=")[0] for each in strange if each.startswith("-")) or "a value with no flag"
        raise StartError(f"unrecognized arguments: {names} (see `mainstay serve --help`)")
    flags = {name: text.strip() for name, text in vars(given).items() if text}
    environment = values.set_variables(environment)
    for name in UNSUPPORTED:
        if name in flags or name in environment:
            source = flag(name) if name in flags else name
            raise StartError(f"{source} is not supported, and to ignore it would change what is served: remove it")
    chosen: dict[str, Any] = {"model_id": mounted_model}
    for name, spec in SPECS.items():
        source, text = (flag(name), flags[name]) if name in flags else _variable(name, environment)
        try:
            if text:
                chosen[name] = spec.read(text)
        except ValueError as rule:
            if source != "HOSTNAME":  # Docker puts the container's name there
                raise StartError(f"{source} must be {rule}. Given: {text!r}") from None
    settings = Settings(**chosen)
    _check_together(settings)
    known = {secrets.VARIABLE, *(variable for name in SPECS for variable in variables(name))}
    unknown = [name for name in environment if name.startswith("MAINSTAY_") and name not in known]
    return settings, [name for name in WITHOUT_EFFECT if name in flags or name in environment] + sorted(unknown)


def _variable(name: str, environment: Mapping[str, str]) -> tuple[str, str]:
    given = [variable for variable in variables(name) if variable in environment]
    if SPECS[name].older and len({environment[variable] for variable in given}) > 1:
        raise StartError(f"{' and '.join(given)} are one setting, but their values differ: remove {given[-1]}")
    return (given[0], environment[given[0]]) if given else (name, "")


def _check_together(settings: Settings) -> None:
    """What can be told before a download. The engine checks the rest against the model and the memory."""
    if not settings.model_id:
        raise StartError("no model was named: pass --model-id, set HF_MODEL_ID or MODEL_ID, or fill /opt/ml/model")
    shards = settings.num_shard
    if shards and settings.sharded is not None and settings.sharded != (shards > 1):
        raise StartError(f"--sharded is {str(settings.sharded).lower()}, but --num-shard is {shards}: remove one")
    if settings.disable_custom_kernels and settings.attention_backend not in ("auto", "gather"):
        raise StartError(f"--disable-custom-kernels rules out --attention-backend {settings.attention_backend}")
    prompt, total, pool = settings.max_input_tokens, settings.max_total_tokens, settings.max_batch_total_tokens
    if prompt and total and prompt >= total:
        raise StartError(f"--max-input-tokens must be below --max-total-tokens. Given: {prompt} and {total}")
    if total and pool and total > pool:
        raise StartError(f"--max-total-tokens must be at most --max-batch-total-tokens. Given: {total} and {pool}")
