"""Faults of a device and of its kernels, as far as they can be staged without one."""

import subprocess

import pytest

from container.watchdog.patience import Patience
from container.watchdog.watch import Watch
from engine.native import library
from engine.progress import Phase
from tests.healing import faulty as fault
from tests.healing.streams import Stream
from tests.healing.world import Process, World

pytestmark = pytest.mark.slow

# The driver's side of the real NVML bindings: the first card is well but for its ECC count, the second has been lost.
DRIVER = """
#include <string.h>
#include <unistd.h>
int nvmlInitWithFlags(int flags) { if (access(STUCK, F_OK) == 0) pause(); return 0; }
int nvmlShutdown(void) { return 0; }
int nvmlDeviceGetHandleByUUID(const char *uuid, void **card) {
    return strcmp(uuid, "GPU-00000000-0000-0000-0000-000000000001") ? 15 : 0;
}
int nvmlDeviceGetName(void *card, char *name, int size) { strcpy(name, "NVIDIA A10G"); return 0; }
int nvmlDeviceGetUtilizationRates(void *card, unsigned *rates) { rates[0] = 100; return 0; }
int nvmlDeviceGetMemoryInfo(void *card, unsigned long long *bytes) { bytes[2] = 5ULL << 30; return 0; }
int nvmlDeviceGetTemperature(void *card, int sensor, unsigned *degrees) { return 3; }
int nvmlDeviceGetCurrentClocksEventReasons(void *card, unsigned long long *bits) { *bits = 0x40; return 0; }
int nvmlDeviceGetTotalEccErrors(void *card, int kind, int since, unsigned long long *n) { *n = 2 * kind; return 0; }
"""


def test_an_incident_says_what_nvml_reports_and_a_stuck_driver_delays_no_heal(faulty, tmp_path):
    library, stuck = tmp_path / "libnvidia-ml.so.1", tmp_path / "stuck"
    build = ["cc", "-shared", "-fPIC", f'-DSTUCK="{stuck}"', "-x", "c", "-", "-o", library]
    subprocess.run(build, input=DRIVER, text=True, check=True)
    with faulty("--num-shard", "2", LD_LIBRARY_PATH=str(tmp_path)) as server:

        def reports(rank):
            assert Stream(server, [fault.RANK_FAULT, rank], 3).resumes == 1
            return [gpu["nvml"] for gpu in server.line("Incident", rank=rank)["gpus"]]

        well = {"name": "NVIDIA A10G", "busy_percent": 100, "memory_used_mib": 5120, "throttle_reasons": "0x40"}
        assert reports(1) == [well | {"uncorrected_ecc_errors": 2}, {"error": "GPU is lost"}]
        stuck.touch()
        assert reports(0) == [{"error": "NVML has not answered"}] * 2


def test_a_kernel_that_crashes_its_self_check_is_passed_over_by_the_next_engine(faulty):
    first, second = ("native", "in-place") if library.best() else ("in-place", "gather")
    with faulty(FAULTY_KERNEL=first) as server:
        assert server.call("/info").json["attention"] == second
        assert server.line("A kernel failed its self-check")["kernel"] == first
        assert len(Stream(server, [5], 3).tokens) == 3


@pytest.mark.parametrize(("ranks", "idle", "named"), [(1, [], 0), (3, [1, 2], None), (4, [1, 3], 2)])
def test_a_wait_for_the_device_names_a_rank_only_if_its_host_is_stuck(ranks, idle, named):
    """NCCL blocks no host, so the first rank goes on to wait for its GPU whoever is at fault."""
    processes = [Process(World(), 0) for _ in range(ranks)]
    watch = Watch("engine", processes, Patience(2.5, 600), 0)
    processes[0].board.show(ready=True, phase=Phase.DEVICE, meetings=66)
    troubles = []
    for now in range(4):
        for rank in idle:
            processes[rank].board.show(meetings=66)
        troubles.append(watch.look(now, after_pause=False))
    assert (troubles[:3], troubles[3].cause, troubles[3].rank) == ([None] * 3, "hang", named)
