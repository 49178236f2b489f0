"""Keeps other people's clients on loopback: their tracing and telemetry are off, and no other host is reached."""

import os
import sys
from pathlib import Path
from typing import Any

# These clients run in a venv of their own, which has no Mainstay.
VENV = Path(__file__).parents[1] / ".venv"
MAINSTAY = (str(VENV / "bin/mainstay"),)

_THEIR_VARIABLES = (
    "ANTHROPIC_",
    "AWS_",
    "BOTO_",
    "LANGCHAIN_",
    "LANGSMITH_",
    "LOGFIRE_",
    "OPENAI_",
    "OTEL_",
    "SAGEMAKER_",
)

strays: list[object] = []  # the other hosts that were asked for


def confine() -> None:
    """Confine this process. Call it before the clients are imported, which is when some of them read their settings."""
    for name in list(os.environ):
        if name.startswith(_THEIR_VARIABLES):
            del os.environ[name]
    os.environ.update(
        ANTHROPIC_API_KEY="none",
        AWS_ACCESS_KEY_ID="testing",
        AWS_SECRET_ACCESS_KEY="testing",
        AWS_DEFAULT_REGION="us-east-1",
        AWS_EC2_METADATA_DISABLED="true",
        AWS_CONFIG_FILE=os.devnull,
        AWS_SHARED_CREDENTIALS_FILE=os.devnull,
        DO_NOT_TRACK="1",
        HF_DATASETS_OFFLINE="1",
        HF_UPDATE_DOWNLOAD_COUNTS="0",
        LANGSMITH_TRACING="false",
        LITELLM_LOCAL_MODEL_COST_MAP="True",
        LITELLM_MODE="PRODUCTION",  # or it reads a .env file
        OPENAI_AGENTS_DISABLE_TRACING="1",
        OPENAI_API_KEY="none",
        OTEL_SDK_DISABLED="true",
        PYDANTIC_AI_NO_BANNER="1",
        PYDANTIC_AI_NO_VERSION_CHECK="1",
        no_proxy=",".join(filter(None, [os.environ.get("no_proxy"), "127.0.0.1"])),
    )
    sys.addaudithook(_only_loopback)


def _only_loopback(event: str, arguments: tuple[Any, ...]) -> None:
    """Stop a look-up or a connection before it is made. Libraries swallow the error, so it is noted too."""
    if event == "socket.getaddrinfo":
        host = arguments[0]
    elif event == "socket.connect" and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    else:
        return
    if host not in ("127.0.0.1", b"127.0.0.1"):
        strays.append(host)
        raise PermissionError(f"a client tried to reach {host}")
