"""The image's entry point. It tells SageMaker's call from TGI's, and gives each the defaults of TGI's image for it."""

import os
import signal
import sys
import tempfile
from pathlib import Path

DATA = Path("/data")
TGI_PORT = "80"
SAGEMAKER_PORT = "8080"


def main() -> int:
    # The kernel drops a signal that PID 1 has no handler for, and the supervisor's come only after the imports.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    from mainstay.container import cli, serve
    from mainstay.container.config import arguments

    argv = sys.argv[1:]
    environment = os.environ
    arguments.drop_placeholders(environment)
    from_sagemaker = argv[:1] == ["serve"]
    if argv and not from_sagemaker and not argv[0].startswith("-"):
        return cli.main()
    for name in ("PORT", "HF_HOME", "HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"):
        if not environment.get(name, "").strip():  # to the Hub's library, an empty name is the working directory
            environment.pop(name, None)
    if "HF_HOME" not in environment:
        environment["HF_HOME"] = str(_hf_home(from_sagemaker))
    if from_sagemaker:  # it calls its own port whatever PORT says
        environment["MAINSTAY_BEHIND_SAGEMAKER"] = environment.get("MAINSTAY_BEHIND_SAGEMAKER", "").strip() or "true"
        port = environment.pop("PORT", SAGEMAKER_PORT).strip()
        ignored_variables = [] if port == SAGEMAKER_PORT else ["PORT"]
        return serve.main(argv[1:], cli.CHILD_COMMAND, ignored_variables)
    environment.setdefault("PORT", TGI_PORT)
    return serve.main(argv, cli.CHILD_COMMAND)


def _hf_home(from_sagemaker: bool) -> Path:
    """Return the default HF_HOME: TGI's /data where it serves, and otherwise a temporary folder.

    On SageMaker /tmp is the large disk, and on a serverless endpoint the only one that can be written.
    """
    holds_models = any(any(DATA.glob(pattern)) for pattern in ("models--*", "hub/*--*", "token"))
    if holds_models or (not from_sagemaker and os.access(DATA, os.W_OK)):
        return DATA
    return Path(tempfile.gettempdir(), "huggingface")
