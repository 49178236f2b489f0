"""Refuses, before anything is made, an adapter that the endpoint's server would refuse, with the server's own code."""

import argparse
import os
from pathlib import Path

import boto3
from structlog.testing import capture_logs

from mainstay.container.config.arguments import hub_token
from mainstay.container.config.settings import Settings
from mainstay.engine.checkpoint import adapter_files
from mainstay.engine.checkpoint.adapter_files import SavedAdapter
from mainstay.engine.checkpoint.source import ModelSource
from mainstay.engine.protocol.errors import StartError
from mainstay.infra import console
from mainstay.infra.aws import models
from mainstay.infra.aws import secrets as secret_store
from mainstay.infra.aws.model_folders import ModelFolders
from mainstay.infra.aws.session import Aws
from mainstay.infra.commands import secret_variables
from mainstay.infra.errors import CommandError
from mainstay.infra.planning import adapters, secrets, variables
from mainstay.infra.planning.spec import Spec
from mainstay.infra.planning.state import Endpoint


def checked_files(aws: Aws, base: Endpoint | None, arguments: argparse.Namespace, scratch: str) -> dict[str, Path]:
    """Return the adapter's files, by name. What must be fetched or unpacked goes into `scratch`.

    `mainstay local` has no `base`: there the server compares the adapter with its model.
    """
    source = ModelSource(arguments.source, arguments.revision, scratch, read_token=lambda: hub_token(os.environ))
    if arguments.profile:  # the server's code reads S3 with the default session
        boto3.setup_default_session(profile_name=arguments.profile)
    try:
        with capture_logs():  # or the server's progress lines would go to standard output
            if not base:
                return adapter_files.fetch(source, max_rank=None).files
            spec = _with_secrets(aws, base.spec)
            settings, _ = variables.server_settings(spec.environment, ModelFolders(aws, spec))
            _check_settings(base.name, arguments.adapter, settings)
            adapter = adapter_files.fetch(source, settings.max_lora_rank)
            if not arguments.skip_checks:
                _check_model(aws, spec, settings, adapter)
            return adapter.files
    except StartError as error:
        raise CommandError(f"{arguments.source} cannot be added: {error}") from error


def _with_secrets(aws: Aws, spec: Spec) -> Spec:
    """Return the spec with its secret variables, among which may be the token that reads its model."""
    return secret_variables.merged(spec, secret_store.read(aws, spec.environment.get(secrets.VARIABLE, "")))


def _check_settings(endpoint: str, name: str, settings: Settings) -> None:
    if not settings.has_adapter_routes:
        raise CommandError(
            f"{endpoint}'s server takes no adapters yet: run `mainstay deploy {endpoint} --env "
            f"{variables.ADAPTER_ROUTES}=true`, with --image if that is older than this command"
        )
    if any(adapter.name == name for adapter in settings.lora_adapters):
        raise CommandError(f"{endpoint} has an adapter {name} in LORA_ADAPTERS: choose another name")


def _check_model(aws: Aws, spec: Spec, settings: Settings, adapter: SavedAdapter) -> None:
    if model_config := models.remote(aws, spec, settings).config:
        adapters.check_fit(adapter.modules, adapter.shapes, model_config)
    trained_on = adapter.config.base_model_name_or_path
    if trained_on and not spec.data_uri and trained_on.lower() != settings.model_id.lower():
        console.say(f"The adapter was trained on {trained_on}, and the endpoint serves {settings.model_id}.")
