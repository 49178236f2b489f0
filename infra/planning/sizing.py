"""Chooses what follows from the image and the model: the AMI, the time-outs and the volume size."""

import math
from typing import NamedTuple

from mainstay.engine.protocol.model_config import ModelConfig, Quantization
from mainstay.infra.errors import CommandError
from mainstay.infra.planning import fit
from mainstay.infra.planning.instances import GIB, Machine, has_local_disk
from mainstay.infra.planning.spec import DOWNLOAD_TIMEOUT, STARTUP_TIMEOUT, Spec

CUDA_LABEL = "mainstay.cuda"
NO_CUDA = "none"
# Of the image that this version's Dockerfile builds by default.
DEFAULT_CUDA = "13.0"
# A driver older than the image's CUDA, and sometimes a newer one, fails the launch without a line of log.
AMIS = {"12": "al2-ami-sagemaker-inference-gpu-3-1", "13": "al2023-ami-sagemaker-inference-gpu-4-1"}
AMI = "InferenceAmiVersion"
# Blackwell's GPUs need driver 570 or later, which only the AMI for CUDA 13 has.
_BLACKWELL = ("ml.g7.", "ml.g7e.", "ml.p6-")
SERVERLESS_DISK_BYTES = 5 * 10**9
_SMALLEST_VOLUME_GIB = 30


class Image(NamedTuple):
    """A container image, and what ECR says of it."""

    uri: str
    cuda: str | None = None  # None where the label could not be read
    architecture: str | None = None


class ModelSize(NamedTuple):
    """What deploy could read of a model. What it could not read is None."""

    size_bytes: int | None = None
    config: ModelConfig | None = None
    quantization: Quantization | None = None
    container_fetches: bool = False  # else SageMaker has put them on the disk before the start
    commit: str | None = None  # of a model on the Hub
    base_pin: str | None = None  # OWNER/NAME@COMMIT, where the model is an adapter whose base is on the Hub


def choose_ami(spec: Spec, image: Image, chosen: str | None, keep: bool) -> None:
    """Set the AMI, or raise if the image does not suit every instance type. `keep` leaves one chosen earlier."""
    for machine in spec.machines:
        _choose_ami_for(machine, spec, image, chosen, keep)


def _choose_ami_for(machine: Machine, spec: Spec, image: Image, chosen: str | None, keep: bool) -> None:
    cuda = image.cuda
    if image.architecture not in (None, machine.architecture):
        raise CommandError(
            f"the image is built for {image.architecture}, and {machine.name} is {machine.architecture}: build it for"
            f" linux/{machine.architecture}"
        )
    if not machine.gpus:
        if spec.kind == "serverless" and cuda not in (None, NO_CUDA):
            raise CommandError(
                "this is the GPU image, and a serverless endpoint has no GPU: pass the CPU one as --image"
            )
        if chosen:
            raise CommandError(f"--ami-version chooses a GPU driver, and {machine.name} has no GPU")
        spec.variant.pop(AMI, None)
        return
    if cuda == NO_CUDA:
        raise CommandError(
            f"this is the CPU image, which would leave the GPUs of {machine.name} idle: pass the GPU one"
        )
    major = (cuda or DEFAULT_CUDA).partition(".")[0]
    if major == "12" and machine.name.startswith(_BLACKWELL) and not chosen:
        raise CommandError(
            f"the AMIs for CUDA 12 have no driver for the GPUs of {machine.name}: pass the CUDA 13 image"
        )
    earlier = spec.variant.get(AMI) if keep else None
    spec.variant[AMI] = chosen or earlier or AMIS.get(major)
    if not spec.variant[AMI]:
        raise CommandError(f"no AMI is known for the image's CUDA {cuda}: pass --ami-version")


def choose_timeouts_and_volume(spec: Spec, weights: ModelSize, startup_seconds: int | None, keep: bool) -> None:
    """Set the time-outs and the volume size. Time-outs are never shortened unasked.

    `keep` leaves those that were chosen earlier for this same model.
    """
    size = weights.size_bytes
    if spec.kind == "serverless":
        if startup_seconds:
            raise CommandError("--startup-seconds does not apply to a serverless endpoint, which always has 3 minutes")
        if size and size > SERVERLESS_DISK_BYTES:
            raise CommandError(f"the model has {size / 10**9:.1f} GB, and a serverless endpoint has a disk of 5")
        return
    timeouts = {
        STARTUP_TIMEOUT: fit.startup_seconds(size, weights.container_fetches) if size else fit.MAX_TIMEOUT_SECONDS
    }
    if spec.data_uri:
        timeouts[DOWNLOAD_TIMEOUT] = fit.download_seconds(size) if size else fit.MAX_TIMEOUT_SECONDS
    for key, seconds in timeouts.items():
        if not (keep and key in spec.variant):
            spec.variant[key] = max(seconds, spec.variant.get(key, 0))
    if startup_seconds:
        spec.variant[STARTUP_TIMEOUT] = startup_seconds
    gib = math.ceil(2 * (size or 0) / GIB)  # twice, for an archive and what it holds
    on_volume = [name for name in spec.instance_types if not has_local_disk(name)]
    if on_volume != spec.instance_types:
        spec.variant.pop("VolumeSizeInGB", None)
        if on_volume and gib > _SMALLEST_VOLUME_GIB:
            raise CommandError(
                f"{on_volume[0]} needs a volume of {gib} GB, which SageMaker refuses beside a type with a local disk"
            )
    elif gib > spec.variant.get("VolumeSizeInGB", _SMALLEST_VOLUME_GIB):
        spec.variant["VolumeSizeInGB"] = min(gib, 512)
