"""Counts the GPUs at the start, and refuses to go on where the machine has one that cannot be used."""

import os
from importlib import metadata

import structlog

from mainstay.engine.device import driver
from mainstay.engine.protocol.errors import StartError

log = structlog.get_logger(target="engine")

# For each major version of CUDA, the oldest driver that it runs on.
MIN_DRIVER = {"12": 535, "13": 580}
_HIDDEN = ("", "-1")  # the values of CUDA_VISIBLE_DEVICES that ask for no GPU
_ON_THE_CPU = "CUDA_VISIBLE_DEVICES='' serves on the CPU"


def count() -> int:
    """Return how many GPUs CUDA can use. Not for the standby: a process that has started CUDA cannot fork an engine."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in _HIDDEN:
        return 0
    driver_version = driver.version()
    has_gpu = driver_version is not None or driver.has_pci_gpu()
    cuda_version = _cuda_version()
    if cuda_version is None:
        if has_gpu:
            log.warning("Serving on the CPU", reason="the machine has a GPU, but this is torch's CPU build")
        return 0
    import torch

    try:
        torch.cuda.init()
    except RuntimeError as error:
        if has_gpu:
            raise StartError(_unusable_gpu_message(cuda_version, driver_version, str(error))) from error
        log.warning("Serving on the CPU", reason="the machine has no NVIDIA GPU or driver")
        return 0
    _check_capability(cuda_version, driver_version)
    return torch.cuda.device_count()


def _cuda_version() -> str | None:
    """Return the version of CUDA that torch is built for. The CPU build is told without the seconds of its import."""
    if metadata.version("torch").endswith("+cpu"):
        return None
    import torch

    return torch.version.cuda


def _unusable_gpu_message(cuda_version: str, driver_version: str | None, error: str) -> str:
    major = cuda_version.partition(".")[0]
    needed = MIN_DRIVER[major]
    if driver_version is None:
        remedy = "Install one on the host"
    elif (branch := int(driver_version.partition(".")[0])) < needed:
        other_image = ", or use the CUDA 12 image" if branch >= MIN_DRIVER["12"] else ""
        remedy = f"Update it (on SageMaker, set InferenceAmiVersion){other_image}"
    else:
        cause = " ".join(error.split()).rstrip(".")
        advice = "See that the container is given the GPU (--gpus all) and CUDA_VISIBLE_DEVICES names it"
        remedy = f"CUDA says: {cause}. {advice}"
    return (
        f"the machine's GPU cannot be used: the NVIDIA driver found is {driver_version or 'none'},"
        f" and CUDA {cuda_version} needs {needed} or later. {remedy}. {_ON_THE_CPU}"
    )


def _check_capability(cuda_version: str, driver_version: str | None) -> None:
    """Refuse a GPU that is too old for this build of torch, which would fail only at its first kernel."""
    import torch

    min_capability = min(int(name.partition("_")[2].rstrip("af")) for name in torch.cuda.get_arch_list())
    gpu = torch.cuda.get_device_properties(0)
    if 10 * gpu.major + gpu.minor < min_capability:
        raise StartError(
            f"the {gpu.name} (driver {driver_version}) cannot be used: it has compute capability"
            f" {gpu.major}.{gpu.minor}, and torch for CUDA {cuda_version} needs {min_capability / 10} or later."
            f" {_ON_THE_CPU}"
        )
