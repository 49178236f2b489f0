"""Takes over from another server: makes a copy of its settings answer as that did, and says what differs."""

import argparse

from mainstay.infra import console
from mainstay.infra.aws.model_folders import ModelFolders
from mainstay.infra.aws.session import Aws
from mainstay.infra.commands import checks
from mainstay.infra.planning import migration, variables
from mainstay.infra.planning.migration import Server
from mainstay.infra.planning.spec import Spec
from mainstay.infra.planning.state import Endpoint


def server_of(source: Endpoint, arguments: argparse.Namespace) -> Server:
    """Return the server that `source` runs, or refuse it.

    Without `--from-endpoint` it is one that was taken over and then rolled back, so TGI needs no proof again.
    """
    was_tgi = not arguments.from_endpoint and not any(map(variables.is_of_other_server, source.spec.environment))
    return migration.check_server(source.name, source.spec, arguments.assume_tgi or was_tgi)


def keep_behaviour(aws: Aws | None, source: Endpoint, spec: Spec, arguments: argparse.Namespace) -> None:
    """Change the variables of `spec`, which was made from `source`, so that its callers notice no change."""
    server = server_of(source, arguments)
    migration.adjust_variables(server, source, spec, given=dict(arguments.env))
    if server == "TGI":
        if not arguments.model:
            migration.ignore_properties(spec.environment, ModelFolders(aws, spec)(variables.MOUNT))
        return
    # The old model's folder decides how callers were answered, even if --model names another.
    old = migration.with_model_of(source.spec, spec) if arguments.model else spec
    folders = ModelFolders(aws, old)
    with checks.server_errors_explained(old.environment):
        settings, _ = variables.server_settings(old.environment, folders)
    if folders.unread:
        console.say(
            f"{folders.unread[0]}, so any serving.properties or model.py in it is not checked. The server reads them"
            " as it starts, and stops for what it cannot keep."
        )
    elif server == "LMI":
        migration.pin_format(spec.environment, settings)
    if server == "LMI" and arguments.model and old.data_uri not in (None, spec.data_uri):
        console.say(f"Of any serving.properties in {old.data_uri}, only the wire format is kept for the new model.")
    migration.check_settings(source.name, checks.server_settings(aws, spec, arguments))


def notes(aws: Aws | None, source: Endpoint, spec: Spec, arguments: argparse.Namespace) -> list[str]:
    """Return what the owner of `source` should know before it becomes `spec`."""
    settings = checks.server_settings(aws, spec, arguments)
    return migration.notes(server_of(source, arguments), spec, settings)
