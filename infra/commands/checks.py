"""Refuses, before anything is made, the settings and the models that the server would refuse, with its own code."""

import argparse
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from structlog.testing import capture_logs

from mainstay.container.config.arguments import SPECS, flag
from mainstay.container.config.settings import Settings
from mainstay.engine.protocol.errors import StartError
from mainstay.infra import console
from mainstay.infra.aws import models
from mainstay.infra.aws.model_folders import ModelFolders
from mainstay.infra.aws.session import Aws
from mainstay.infra.errors import CommandError
from mainstay.infra.planning import attention, fit, hub_revision, overrides, variables
from mainstay.infra.planning.names import EndpointId
from mainstay.infra.planning.sizing import ModelSize
from mainstay.infra.planning.spec import Spec
from mainstay.infra.planning.variables import Environment


def settings(aws: Aws | None, endpoint_id: EndpointId, base: Spec, spec: Spec, arguments: argparse.Namespace) -> None:
    """Check the variables and what LMI keeps in the model's folder, once `spec` has lost the pins that it is to lose.

    `base` is what the endpoint was.
    """
    _unpin_if_asked(base, spec, arguments)
    _unpin_base_if_asked(base, spec, arguments)
    environment, folders = _as_started(aws, spec, arguments)
    with server_errors_explained(spec.environment):
        notes = variables.check(environment | {variables.METRICS_RELEASE: endpoint_id.name}, folders)
    for note in notes:
        console.say(note)


def server_settings(aws: Aws | None, spec: Spec, arguments: argparse.Namespace) -> Settings:
    """Return the settings that the server will have, those from its model's folder included."""
    with server_errors_explained(spec.environment):
        return variables.server_settings(*_as_started(aws, spec, arguments))[0]


def _as_started(aws: Aws | None, spec: Spec, arguments: argparse.Namespace) -> tuple[dict[str, str], ModelFolders]:
    """Return the variables and the folders that the server will see, once any upload is its model."""
    environment = dict(spec.environment)
    if upload := models.local_path(arguments.model):
        variables.set_model_id(environment, variables.MOUNT)
    return environment, ModelFolders(None if arguments.skip_checks else aws, spec, upload)


def model(
    aws: Aws | None, endpoint_id: EndpointId, base: Spec, spec: Spec, arguments: argparse.Namespace
) -> tuple[dict[str, Path], ModelSize]:
    """Return the files to upload, if any, and what is known of the weights. `base` is what the endpoint was.

    A Hub model, and an adapter's base on the Hub, is pinned, in `spec`, to the commit that was checked.
    """
    folder = models.local_path(arguments.model)
    files: dict[str, Path] = {}
    of_server = server_settings(aws, spec, arguments)
    if folder and variables.in_mount(of_server.model_id) is None:
        raise CommandError(
            f"the serving.properties in {folder} names the model {of_server.model_id}: remove that line, or pass that"
            " model as --model and the other options as OPTION_ variables"
        )
    with server_errors_explained(spec.environment):
        _refuse_adapters_of_this_machine(of_server)
        if folder:
            files, weights, has_base = models.in_folder(folder, of_server, not arguments.skip_checks, aws, spec)
            if has_base:  # the container will find it beside the adapter
                spec.environment.pop(variables.BASE_MODEL, None)
        else:
            overrides.check_data(spec, endpoint_id)
            weights = ModelSize() if arguments.skip_checks else models.remote(aws, spec, of_server)
        _check_machines(spec, of_server, weights)
    # An endpoint that has no pin yet is not given new containers for that alone.
    if arguments.model or spec.release_content != base.release_content:
        if weights.commit:
            hub_revision.pin(spec.environment, weights.commit, of_server.revision)
        if weights.base_pin:
            spec.environment[variables.BASE_PIN] = weights.base_pin
    return files, weights


def _check_machines(spec: Spec, server_settings: Settings, weights: ModelSize) -> None:
    """Raise unless the server would start on each of the instance types."""
    for machine in spec.machines:
        try:
            attention.check(server_settings, machine, weights.config, spec.environment)
            if weights.config:
                console.say(fit.check(weights.config, weights.quantization, machine, server_settings))
        except StartError as error:
            if len(spec.machines) == 1:
                raise
            raise StartError(f"on {machine.name}, {error}") from error


def _refuse_adapters_of_this_machine(server_settings: Settings) -> None:
    for entry in server_settings.lora_adapters:
        if variables.in_mount(entry.source) is None and Path(entry.source).expanduser().exists():
            raise CommandError(
                f"LORA_ADAPTERS names {entry.source}, which is on this machine and not in the container: put it into"
                f" the model's folder, as {entry.name}={variables.MOUNT}/{Path(entry.source).name}, or into S3"
            )


def _unpin_if_asked(base: Spec, spec: Spec, arguments: argparse.Namespace) -> None:
    """Remove the endpoint's pin where this run asks for another model or revision, or for the same one's latest."""
    if not hub_revision.is_pinned(base.environment):
        return
    new_variables = dict(arguments.env)
    names_revision = {*new_variables, *arguments.unset} & set(variables.names_of("revision"))
    if spec.model_source != base.model_source or names_revision:
        hub_revision.forget(spec.environment, keep=new_variables)
    elif arguments.model and not arguments.skip_checks:
        hub_revision.forget(spec.environment, keep=[hub_revision.FOLLOWED])


def _unpin_base_if_asked(base: Spec, spec: Spec, arguments: argparse.Namespace) -> None:
    """Remove the pin of an adapter's base where this run asks for another adapter or base, or for the latest."""
    new_variables = dict(arguments.env)
    names_another = {*new_variables, *arguments.unset} & {variables.BASE_MODEL, *variables.REVISION}
    is_asked = (
        spec.model_source != base.model_source or names_another or (arguments.model and not arguments.skip_checks)
    )
    if is_asked and variables.BASE_PIN not in new_variables:
        spec.environment.pop(variables.BASE_PIN, None)


@contextmanager
def server_errors_explained(environment: Environment) -> Iterator[None]:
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
    of_flags = {name for setting in SPECS if flag(setting) in words for name in variables.names_of(setting)}
    known = {name for setting in SPECS for name in variables.names_of(setting)}
    known.update(filter(variables.is_of_other_server, environment))
    return [name for name in environment if name in of_flags or name in known & words]
