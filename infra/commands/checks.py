"""Refuses, before anything is made, the settings and the models that the server would refuse."""

import argparse
import re
from pathlib import Path

from infra import console
from infra.account import models
from infra.account.session import Aws
from infra.planning import fit, quantized, variables, wishes
from infra.planning.names import Place
from infra.planning.sizing import Weights
from infra.planning.spec import Spec
from infra.problem import Problem


def local_model(model: str | None) -> Path | None:
    """Return the folder or GGUF file that `--model` names, unless it is on the Hub or in S3."""
    if not model or model.startswith("s3://"):
        return None
    path = Path(model).expanduser()
    if path.is_dir() or (path.is_file() and path.match(models.GGUF)):
        return path
    if path.exists():
        raise Problem(f"--model {model} is a file, and no .gguf; name the folder that holds its config.json")
    if re.match(r"[./~]", model):
        raise Problem(f"--model {model}: there is no such folder")
    return None


def settings(spec: Spec, place: Place) -> None:
    quantized.asked(spec.environment)
    for note in variables.check(spec.environment | {variables.METRICS_RELEASE: place.name}):
        console.say(note)


def model(
    aws: Aws | None, place: Place, base: Spec, spec: Spec, arguments: argparse.Namespace
) -> tuple[list[Path], Weights]:
    """Return the files to upload, if any, and what is known of the weights. `base` is what the endpoint was."""
    folder = local_model(arguments.model)
    files = models.folder_files(folder) if folder else []
    if folder:
        weights = models.in_folder(files, checked=not arguments.skip_checks)
    else:
        wishes.check_data(spec, place)
        weights = Weights() if arguments.skip_checks else models.remote(aws, spec)
    if weights.shape:
        console.say(fit.check(weights.shape, spec.machine, spec.environment))
    return files, weights
