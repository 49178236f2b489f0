"""The memory, GPUs and CPU architecture of each SageMaker instance type."""

import re
from typing import NamedTuple

from mainstay.infra.errors import CommandError

MIB = 1 << 20
GIB = 1 << 30


class Machine(NamedTuple):
    """The hardware that one copy of the server runs on."""

    name: str
    memory_bytes: int
    gpus: int = 0
    gpu_bytes: int = 0  # of each
    architecture: str = "amd64"

    @property
    def is_turing(self) -> bool:
        """Whether its GPUs have compute capability 7.5. Those of all other families have 8.0 or more."""
        return self.name.startswith("ml.g4dn.")

    @property
    def is_hopper_or_b200(self) -> bool:
        """Whether its GPUs have compute capability 9 or 10."""
        return self.name.startswith(("ml.p5", "ml.p6"))


_ONE_GPU = {"xlarge": 16, "2xlarge": 32, "4xlarge": 64, "8xlarge": 128, "16xlarge": 256}
_G5 = {size: (1, gib) for size, gib in _ONE_GPU.items()} | {
    "12xlarge": (4, 192),
    "24xlarge": (4, 384),
    "48xlarge": (8, 768),
}
_G7 = {size: _G5[size] for size in ("2xlarge", "4xlarge", "8xlarge", "24xlarge", "48xlarge")} | {"12xlarge": (2, 192)}
_G7E = {
    "2xlarge": (1, 64),
    "4xlarge": (1, 128),
    "8xlarge": (1, 256),
    "12xlarge": (2, 512),
    "24xlarge": (4, 1024),
    "48xlarge": (8, 2048),
}
# A family's MiB on each GPU, and for each size its GPUs and its GiB of main memory. Roughly from cheap to dear.
_GPU_FAMILIES = {
    "g4dn": (15360, {size: _G5[size] for size in (*_ONE_GPU, "12xlarge")}),
    "g6": (22888, _G5),
    "g5": (22888, _G5),
    "g6e": (45776, {size: (gpus, 2 * gib) for size, (gpus, gib) in _G5.items()}),
    "g7": (32768, _G7),
    "g7e": (98304, _G7E),
    "p4d": (40960, {"24xlarge": (8, 1152)}),
    "p4de": (81920, {"24xlarge": (8, 1152)}),
    "p5": (81920, {"4xlarge": (1, 256), "48xlarge": (8, 2048)}),
    "p5e": (144384, {"48xlarge": (8, 2048)}),
    "p5en": (144384, {"48xlarge": (8, 2048)}),
    "p6-b200": (183359, {"48xlarge": (8, 2048)}),
    "p6-b300": (275040, {"48xlarge": (8, 4096)}),
}
GPU_MACHINES = {
    f"ml.{family}.{size}": Machine(f"ml.{family}.{size}", gib * GIB, gpus, gpu_mib * MIB)
    for family, (gpu_mib, sizes) in _GPU_FAMILIES.items()
    for size, (gpus, gib) in sizes.items()
}

_CPU = re.compile(r"ml\.(?P<kind>[cmrt])(?P<generation>\d)(?P<traits>[a-z]*)\.(?P<size>medium|large|\d*xlarge)")
_GIB_PER_CORE = {"c": 2, "m": 4, "r": 8, "t": 4}


def has_local_disk(instance_type: str) -> bool:
    """Return whether the type has instance storage, in which case SageMaker refuses a volume size."""
    parts = _CPU.fullmatch(instance_type)
    return "d" in parts["traits"] if parts else instance_type in GPU_MACHINES


def machine(instance_type: str) -> Machine:
    if instance_type in GPU_MACHINES:
        return GPU_MACHINES[instance_type]
    if not (parts := _CPU.fullmatch(instance_type)):
        raise CommandError(
            f"Mainstay does not run on {instance_type}: choose a CPU type (c, m or r), or a GPU type of the families"
            f" {', '.join(_GPU_FAMILIES)}"
        )
    size = parts["size"]
    cores = {"medium": 1, "large": 2}.get(size) or 4 * int(size.removesuffix("xlarge") or 1)
    gib = cores * (1.875 if instance_type.startswith("ml.c4.") else _GIB_PER_CORE[parts["kind"]])
    return Machine(
        instance_type,
        int(gib * GIB),
        architecture="arm64" if "g" in parts["traits"] else "amd64",
    )
