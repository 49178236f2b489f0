"""Counts the GPUs at the start, and refuses to go on where the machine has one that cannot be used."""

import os

import structlog
import torch

from mainstay.engine.device import driver
from mainstay.engine.protocol.errors import StartError

log = structlog.get_logger(target="engine")

# For each major version of CUDA, the oldest driver that it runs on.
LEAST_DRIVER = {"12": 535, "13": 580}
_HIDDEN = ("", "-1")  # the values of CUDA_VISIBLE_DEVICES that ask for no GPU
_ON_THE_CPU = "CUDA_VISIBLE_DEVICES='' serves on the CPU"


def count() -> int:
    """Return how many GPUs CUDA can use. Not for the standby: a process that has started CUDA cannot fork an engine."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in _HIDDEN:
        return 0
    found = driver.version()
    has_gpu = found is not None or driver.has_card()
    if torch.version.cuda is None:
        if has_gpu:
            log.warning("Serving on the CPU", reason="the machine has a GPU, but this is torch's CPU build")
        return 0
    try:
        torch.cuda.init()
    except RuntimeError as error:
        if has_gpu:
            raise StartError(_refusal(torch.version.cuda, found, str(error))) from error
        log.warning("Serving on the CPU", reason="the machine has no NVIDIA GPU or driver")
        return 0
    _check_capability(torch.version.cuda, found)
    return torch.cuda.device_count()


def _refusal(cuda: str, found: str | None, error: str) -> str:
    major = cuda.partition(".")[0]
    needed = LEAST_DRIVER[major]
    if found is None:
        remedy = "Install one on the host"
    elif (branch := int(found.partition(".")[0])) < needed:
        other_image = ", or use the CUDA 12 image" if branch >= LEAST_DRIVER["12"] else ""
        remedy = f"Update it (on SageMaker, set InferenceAmiVersion){other_image}"
    else:
        said = " ".join(error.split()).rstrip(".")
        remedy = (
            f"CUDA says: {said}. See that the container is given the GPU (--gpus all) and CUDA_VISIBLE_DEVICES names it"
        )
    return (
        f"the machine's GPU cannot be used: the NVIDIA driver found is {found or 'none'}, and CUDA {cuda} needs"
        f" {needed} or later. {remedy}. {_ON_THE_CPU}"
    )


def _check_capability(cuda: str, found: str | None) -> None:
    """torch takes a card that it has no code for, and fails only at its first kernel."""
    least = min(int(name.partition("_")[2].rstrip("af")) for name in torch.cuda.get_arch_list())
    card = torch.cuda.get_device_properties(0)
    if 10 * card.major + card.minor < least:
        raise StartError(
            f"the {card.name} (driver {found}) cannot be used: it has compute capability {card.major}.{card.minor}, and"
            f" torch for CUDA {cuda} needs {least / 10} or later. {_ON_THE_CPU}"
        )
