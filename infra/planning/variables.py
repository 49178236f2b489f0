"""The container's variables as deploy sees them: which are secret, and what the server and SageMaker make of them."""

import posixpath
import re
from collections.abc import Iterable, Mapping

from mainstay.container.config import arguments, values
from mainstay.container.config.other_servers import options
from mainstay.container.config.other_servers.model_folder import FolderReader, ModelFolder
from mainstay.container.config.other_servers.sources import PLAIN_VARIABLES, PREFIXES, Server
from mainstay.container.config.settings import Settings
from mainstay.infra.errors import CommandError

Environment = Mapping[str, str]


def names_of(setting: str) -> tuple[str, ...]:
    """Return the variables that give a setting: Mainstay's own, and then LMI's and vLLM's."""
    names = [name for row in options.HONOURED if row.setting == setting for name in row.names.split()]
    prefixed = [prefix + name.upper() for prefix in PREFIXES.values() for name in names]
    plain = [variable for table in PLAIN_VARIABLES.values() for variable, name in table.items() if name in names]
    return (*arguments.variables(setting), *prefixed, *plain)


HIDDEN = "<hidden>"
MOUNT = "/opt/ml/model"
[METRICS_ENDPOINT] = arguments.variables("cloudwatch_endpoint")
[METRICS_RELEASE] = arguments.variables("cloudwatch_release")
[ADAPTER_ROUTES] = arguments.variables("adapter_routes")
[INVOCATION_SECONDS] = arguments.variables("invocation_seconds")
PAYLOAD_LIMIT = arguments.variables("payload_limit")[0]
CONCURRENT_REQUESTS = arguments.variables("max_concurrent_requests")[0]
[LMI_VERSION] = arguments.variables("lmi_version")
[_BEHIND_SAGEMAKER] = arguments.variables("behind_sagemaker")

MODEL = names_of("model_id")
# The names of one setting; the first that is set wins.
REVISION = tuple(arguments.variables("revision"))
[BASE_MODEL] = arguments.variables("base_model")
[BASE_PIN] = arguments.variables("base_pin")
HUB_TOKEN = arguments.HUB_TOKEN_VARIABLES

_SECRET_NAME = re.compile(
    r"(TOKEN|SECRET|PASSWORD|PASSWD|KEY|CREDENTIALS?|AUTH|HEADERS|DSN|PASS|PAT|PWD)(_|$)", re.IGNORECASE
)
_SECRET_VALUE = re.compile(r"^\s*(hf_|gh[pousr]_|sk-)|://[^/@]+@|://.*\?")


def is_secret(name: str, value: str) -> bool:
    return bool(_SECRET_NAME.search(name) or _SECRET_VALUE.search(value))


def shown(environment: Environment) -> dict[str, str]:
    """Return the variables with the secret values hidden."""
    return {name: HIDDEN if is_secret(name, value) else value for name, value in environment.items()}


def first_set(environment: Environment, *names: str) -> str | None:
    """Return the first of the names that is set. As in the server, an empty variable is an unset one."""
    return next((name for name in names if name in values.set_variables(environment)), None)


def value_of(environment: Environment, *names: str) -> str:
    """Return the value of the first of the names that is set, or an empty string."""
    name = first_set(environment, *names)
    return environment[name].strip() if name else ""


def model_id(environment: Environment) -> str:
    """Return the model that the variables name. Beside LMI's or vLLM's, Mainstay's own names only a folder."""
    return value_of(environment, *filter(is_of_other_server, MODEL), *MODEL)


def is_of_other_server(name: str) -> bool:
    """Tell whether a variable makes the server take LMI's or vLLM's defaults."""
    return name.startswith(tuple(PREFIXES.values())) or name == LMI_VERSION


def keep_defaults_of(server: Server, environment: dict[str, str]) -> None:
    """Make sure of a variable that brings that server's defaults. One that is added changes nothing else."""
    if first_set(environment, *(name for name in environment if name.startswith(PREFIXES[server]))):
        return
    if server == "vLLM":
        environment["SM_VLLM_GENERATION_CONFIG"] = "auto"
    elif not first_set(environment, LMI_VERSION):
        environment[LMI_VERSION] = str(Settings.lmi_version)


def remove(environment: dict[str, str], names: Iterable[str]) -> None:
    """Remove variables. If LMI's or vLLM's last is among them, the server still answers as that one does."""
    removed = [name for name in names if environment.pop(name, "").strip()]
    for server, prefix in PREFIXES.items():
        if any(name.startswith(prefix) for name in removed):
            keep_defaults_of(server, environment)


def set_model_id(environment: dict[str, str], model: str) -> None:
    remove(environment, MODEL)
    environment[MODEL[0]] = model


def in_mount(path: str) -> str | None:
    """Return a path of the container relative to the folder that SageMaker puts the model in, if it lies there."""
    normal = posixpath.normpath(path)
    return normal.removeprefix(MOUNT).strip("/") if f"{normal}/".startswith(f"{MOUNT}/") else None


def server_settings(environment: Environment, read_folder: FolderReader = ModelFolder) -> tuple[Settings, list[str]]:
    """Return the settings of a server that SageMaker starts, and those without effect. Raises as it would.

    By default the model's folder is not read, so any serving.properties is left out.
    """
    without_port = {name: value for name, value in environment.items() if name != "PORT"}  # SageMaker chooses the port
    return arguments.parse([], {_BEHIND_SAGEMAKER: "true"} | without_port, MOUNT, read_folder)


def check(environment: Environment, read_folder: FolderReader = ModelFolder) -> list[str]:
    """Refuse now what SageMaker or the server would refuse many minutes from now. Returns notes."""
    settings, unused = server_settings(environment, read_folder)
    if settings.api_key:
        raise CommandError(
            "SageMaker does not pass the Authorization header on, so every call would be refused: pass --unset API_KEY"
        )
    sizes = {name: (len(name.encode()), len(value.encode())) for name, value in environment.items()}
    if too_long := [name for name in sizes if max(sizes[name]) > 1024]:
        raise CommandError(f"SageMaker takes 1024 bytes for a variable's name or value, and {too_long[0]} has more")
    if len(environment) > 100 or sum(map(sum, sizes.values())) > 32 << 10:
        raise CommandError("SageMaker takes at most 100 variables, and 32 KB of them in all")
    return [f"These variables are kept, but have no effect: {', '.join(unused)}."] if unused else []
