"""Refuses, before anything is made, the settings and the models that the server would refuse, with its own code."""

import argparse
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from structlog.testing import capture_logs

from mainstay.container.config.arguments import SPECS, flag
from mainstay.container.config.arguments import variables as variables_of
from mainstay.container.config.settings import UNSUPPORTED
from mainstay.engine.checkpoint.model_files import GGUF
from mainstay.engine.protocol.errors import StartError
from mainstay.infra import console
from mainstay.infra.aws import models
from mainstay.infra.aws.session import Aws
from mainstay.infra.errors import CommandError
from mainstay.infra.planning import attention, fit, overrides, pins, variables
from mainstay.infra.planning.names import EndpointId
from mainstay.infra.planning.sizing import ModelSize
from mainstay.infra.planning.spec import Spec
from mainstay.infra.planning.variables import Environment


def local_model(model: str | None) -> Path | None:
    """Return the folder or GGUF file that `--model` names, unless it is on the Hub or in S3."""
    if not model or model.startswith("s3://"):
        return None
    path = Path(model).expanduser()
    if path.is_dir() or (path.is_file() and path.match(GGUF)):
        return path
    if path.exists():
        raise CommandError(f"--model {model} is a file, and no .gguf; name the folder that holds its config.json")
    if re.match(r"[./~]", model):
        raise CommandError(f"--model {model}: there is no such folder")
    return None


def settings(spec: Spec, place: EndpointId) -> None:
    with _in_deploys_words(spec.environment):
        notes = variables.check(spec.environment | {variables.METRICS_RELEASE: place.name})
    for note in notes:
        console.say(note)


def model(
    aws: Aws | None, place: EndpointId, base: Spec, spec: Spec, arguments: argparse.Namespace
) -> tuple[list[Path], ModelSize]:
    """Return the files to upload, if any, and what is known of the weights. `base` is what the endpoint was.

    A Hub model is pinned, in `spec`, to the commit that was checked.
    """
    _free_pin(base, spec, arguments)
    folder, files = local_model(arguments.model), list[Path]()
    with _in_deploys_words(spec.environment):
        chosen, _ = variables.server_settings(spec.environment)
        if folder:
            files, weights = models.in_folder(folder, chosen, checked=not arguments.skip_checks)
        else:
            overrides.check_data(spec, place)
            weights = ModelSize() if arguments.skip_checks else models.remote(aws, spec, chosen)
        attention.check(chosen, spec.machine, weights.shape, spec.environment)
        if weights.shape:
            console.say(fit.check(weights.shape, weights.quantization, spec.machine, chosen))
    # An endpoint that has no pin yet is not given new containers for that alone.
    if weights.commit and (arguments.model or spec.release != base.release):
        pins.pin(spec.environment, weights.commit)
    return files, weights


def _free_pin(base: Spec, spec: Spec, arguments: argparse.Namespace) -> None:
    """Remove the endpoint's pin where this run asks for another model or revision, or for the same one's latest."""
    if not pins.is_pinned(base.environment):
        return
    given = dict(arguments.env)
    if spec.model_source != base.model_source or {*given, *arguments.unset} & set(variables.REVISION):
        pins.forget(spec.environment, keep=given)
    elif arguments.model and not arguments.skip_checks:
        pins.forget(spec.environment, keep=[pins.FOLLOWED])


@contextmanager
def _in_deploys_words(environment: Environment) -> Iterator[None]:
    """Turn what the server's code raises into a `CommandError`, and what it warns of into notes."""
    with capture_logs() as lines:
        try:
            yield
        except StartError as error:
            unset = " ".join(f"--unset {name}" for name in _named_in(str(error), environment))
            raise CommandError(f"{error}. To do without, pass {unset}" if unset else str(error)) from error
    for line in lines:
        if line.pop("log_level") == "warning":
            event = line.pop("event")
            details = ", ".join(f"{key}: {value}" for key, value in line.items() if key != "target")
            console.say(f"{event} ({details}).")


def _named_in(message: str, environment: Environment) -> list[str]:
    """Return the variables that are set and that the message names, by their own names or by their flags."""
    words = set(re.findall(r"[\w-]+", message))
    of_flags = {name for setting in SPECS if flag(setting) in words for name in variables_of(setting)}
    known = {*UNSUPPORTED, *(name for setting in SPECS for name in variables_of(setting))}
    return [name for name in environment if name in of_flags or name in known & words]
