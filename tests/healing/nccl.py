"""`mainstay serve` with CPU ranks that join as PCIe cards would, through a stand-in for NCCL.

The stand-in takes of /dev/shm what NCCL's source does under the same variables, and then hands the collectives to gloo.
It leaves every file named, as NCCL does when it is killed while it connects. `BROKEN_P2P` is `hang` or `wrong`.
With `NVLINK`, the cards are H100s with `tests.engine.distributed.symmetric_memory`.
"""

import dataclasses
import os
import random
import shutil
import sys
import time

COMMAND = (sys.executable, "-m", "tests.healing.nccl")


def file_sizes():
    """One rank's."""
    if os.environ.get("NCCL_SHM_DISABLE") == "1":
        return [34_210_176 + 4]
    defaults = {"NCCL_BUFFSIZE": 4_194_304, "NCCL_LL_BUFFSIZE": 524_288, "NCCL_LL128_BUFFSIZE": 4_915_200}
    buffers = sum(int(os.environ.get(name, default)) for name, default in defaults.items())
    connections = int(os.environ.get("NCCL_MAX_NCHANNELS", 4)) * (1 if os.environ.get("NCCL_ALGO") == "Ring" else 3)
    return [4096 + 4, 4096 + buffers + 4] * connections


def install():
    from torch import distributed

    from mainstay.engine.device import driver
    from mainstay.engine.device.hardware import Hardware
    from mainstay.engine.distributed import rendezvous
    from mainstay.engine.distributed.transport import Links
    from tests.engine.distributed import symmetric_memory

    class Card(Hardware):
        is_gpu = True

    join, start = rendezvous.join, distributed.init_process_group

    def join_as_a_card(share, hardware, *rest):
        return join(share, Card(**dataclasses.asdict(hardware) | {"uuid": "0" * 32, "capability": 90}), *rest)

    def start_nccl(back_end, device_id, **options):
        if back_end == "nccl" and "NVLINK" not in os.environ:
            for size in file_sizes():
                name = f"/dev/shm/nccl-{random.SystemRandom().randrange(1 << 24):06x}"
                os.posix_fallocate(os.open(name, os.O_CREAT | os.O_RDWR, 0o600), 0, size)
            broken = None if os.environ.get("NCCL_P2P_DISABLE") == "1" else os.environ.get("BROKEN_P2P")
            if broken == "hang":
                time.sleep(3600)
            if broken == "wrong":
                distributed.broadcast = lambda tensor, source: None
        start("gloo", **options)

    rendezvous.join, distributed.init_process_group = join_as_a_card, start_nccl
    driver.links = lambda gpus: Links(shutil.disk_usage("/dev/shm").free, nvlink="NVLINK" in os.environ)
    if "NVLINK" in os.environ:
        symmetric_memory.install()
    if os.environ.get("BROKEN_P2P") == "hang":
        rendezvous.TRIAL_SECONDS = 8


if __name__ == "__main__":
    from mainstay.container import cli
    from mainstay.container.processes import launch

    if sys.argv[1] == "serve":
        sys.exit(cli.main(COMMAND))
    if sys.argv[1] == "standby":
        install()
    launch.main()
