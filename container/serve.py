"""`mainstay serve`, from its arguments to its exit code."""

import os
from collections.abc import Sequence
from pathlib import Path

import structlog

from mainstay import VERSION
from mainstay.container.config import arguments, secrets
from mainstay.container.config.settings import Settings
from mainstay.container.logs import cloudwatch, json_logs
from mainstay.container.logs.relay import Relay
from mainstay.container.supervisor.supervisor import Supervisor
from mainstay.engine.protocol.errors import StartError

log = structlog.get_logger(target="supervisor")

SAGEMAKER_MODEL = Path("/opt/ml/model")


def main(argv: list[str], child_command: Sequence[str], ignored_variables: Sequence[str] = ()) -> int:
    """Run the server, and return its exit status. `ignored_variables` are known already to have no effect."""
    first_settings = _settings_without_secrets(argv)
    relay = Relay(first_settings.json_output)
    json_logs.configure(relay.log_pipe, first_settings.log_level)
    log.info("Starting", version=VERSION)
    try:
        secrets.resolve(os.environ)
        settings, without_effect = arguments.parse(argv, os.environ, _mounted_model())
    except StartError as error:
        log.error(str(error))
        relay.close()
        return 2
    json_logs.configure(relay.log_pipe, settings.log_level)
    cloudwatch.configure(settings.cloudwatch_endpoint, settings.cloudwatch_release, settings.log_level)
    try:
        return Supervisor(settings, [*ignored_variables, *without_effect], child_command, relay).run()
    except StartError as error:
        log.error(str(error))
    except Exception:
        log.exception("The supervisor failed")
    finally:
        relay.close()
    return 1


def _settings_without_secrets(argv: list[str]) -> Settings:
    """Return the settings for the first log line, which waits for no secret. `--help` and `--version` exit here."""
    try:
        settings, _ = arguments.parse(argv, os.environ, _mounted_model(), read_folder=lambda path: None)
    except StartError:  # a secret may yet mend them
        return Settings(model_id="")
    return settings


def _mounted_model() -> str:
    """Return the folder that SageMaker mounts, or "" if it is empty, as it is where a model has no data."""
    try:
        return str(SAGEMAKER_MODEL) if any(SAGEMAKER_MODEL.iterdir()) else ""
    except PermissionError:  # reading it will say so
        return str(SAGEMAKER_MODEL)
    except OSError:
        return ""
