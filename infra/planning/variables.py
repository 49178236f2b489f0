"""What deploy must know of the server's variables. It may not import the server, so tests hold the two equal."""

import re
from collections.abc import Mapping

from infra.problem import Problem

Environment = Mapping[str, str]

HIDDEN = "<hidden>"
MOUNT = "/opt/ml/model"
METRICS_ENDPOINT = "MAINSTAY_CLOUDWATCH_ENDPOINT"
METRICS_RELEASE = "MAINSTAY_CLOUDWATCH_RELEASE"
INVOCATION_SECONDS = "MAINSTAY_INVOCATION_SECONDS"

# The names of one setting; the first that is set wins.
MODEL = ("HF_MODEL_ID", "MODEL_ID")
REVISION = ("HF_MODEL_REVISION", "REVISION")
QUANTIZE = ("HF_MODEL_QUANTIZE", "QUANTIZE")
SHARDS = ("SM_NUM_GPUS", "NUM_SHARD")
INPUT_TOKENS = ("MAX_INPUT_TOKENS", "MAX_INPUT_LENGTH")
HUB_TOKEN = ("HF_TOKEN", "HF_API_TOKEN", "HUGGING_FACE_HUB_TOKEN")

UNSUPPORTED = (
    "LORA_ADAPTERS",
    "ROPE_SCALING",
    "ROPE_FACTOR",
    "TOKENIZER_CONFIG_PATH",
)
WITHOUT_EFFECT = (
    "ATTENTION",
    "ENABLE_PREFILL_LOGPROBS",
    "FLASH_DECODING",
    "HF_HUB_ENABLE_HF_TRANSFER",
    "HF_MODEL_TRUST_REMOTE_CODE",
    "KV_CACHE_DTYPE",
    "MASTER_ADDR",
    "MASTER_PORT",
    "MAX_WAITING_TOKENS",
    "MESSAGES_API_ENABLED",
    "NGROK",
    "NGROK_AUTHTOKEN",
    "NGROK_EDGE",
    "PREFILL_CHUNKING",
    "PROMETHEUS_PORT",
    "REQUEST_LOGPROBS",
    "SHARD_UDS_PATH",
    "TGI_WIGGLE_ROOM",
    "TRUST_REMOTE_CODE",
    "USAGE_STATS",
    "USE_FLASH_ATTENTION",
    "WAITING_SERVED_RATIO",
    "WATERMARK_DELTA",
    "WATERMARK_GAMMA",
)

_SECRET_NAME = re.compile(
    r"(TOKEN|SECRET|PASSWORD|PASSWD|KEY|CREDENTIALS?|AUTH|HEADERS|DSN|PASS|PAT|PWD)(_|$)", re.IGNORECASE
)
_SECRET_VALUE = re.compile(r"^\s*(hf_|gh[pousr]_|sk-)|://[^/@]+@|://.*\?")


def is_secret(name: str, value: str) -> bool:
    return bool(_SECRET_NAME.search(name) or _SECRET_VALUE.search(value))


def shown(environment: Environment) -> dict[str, str]:
    return {name: HIDDEN if is_secret(name, value) else value for name, value in environment.items()}


def given(environment: Environment, *names: str) -> str | None:
    """Which of the names counts. As in the server, an empty variable is an unset one."""
    return next((name for name in names if environment.get(name, "").strip()), None)


def text(environment: Environment, *names: str) -> str:
    name = given(environment, *names)
    return environment[name].strip() if name else ""


def whole(environment: Environment, *names: str) -> int:
    """0 if it is not set."""
    value = text(environment, *names) or "0"
    if not re.fullmatch(r"[0-9]{1,10}", value):
        raise Problem(f"{given(environment, *names)} must be a whole number. Given: {value!r}")
    return int(value)


def check(environment: Environment) -> list[str]:
    """Refuse now what SageMaker or the server would refuse many minutes from now. Returns notes."""
    if stopping := [name for name in UNSUPPORTED if given(environment, name)]:
        raise Problem(
            f"Mainstay does not support {', '.join(stopping)}, and would refuse to start. If the endpoint can do"
            f" without, pass {' '.join(f'--unset {name}' for name in stopping)}"
        )
    if given(environment, "API_KEY"):
        raise Problem(
            "SageMaker does not pass the Authorization header on, so every call would be refused: pass --unset API_KEY"
        )
    sizes = {name: (len(name.encode()), len(value.encode())) for name, value in environment.items()}
    if too_long := [name for name in sizes if max(sizes[name]) > 1024]:
        raise Problem(f"SageMaker takes 1024 bytes for a variable's name or value, and {too_long[0]} has more")
    if len(environment) > 100 or sum(map(sum, sizes.values())) > 32 << 10:
        raise Problem("SageMaker takes at most 100 variables, and 32 KB of them in all")
    if len({text(environment, name) for name in INPUT_TOKENS} - {""}) > 1:
        raise Problem(f"{' and '.join(INPUT_TOKENS)} are one setting, but differ: pass --unset {INPUT_TOKENS[1]}")
    idle = [name for name in WITHOUT_EFFECT if given(environment, name)]
    return [f"These variables are kept, but have no effect: {', '.join(idle)}."] if idle else []
