"""Faults of a device and of its kernels, as far as they can be staged without one."""

import signal
import subprocess
from uuid import UUID

import pytest

from mainstay.container.watchdog.monitor import ProcessMonitor
from mainstay.container.watchdog.timeouts import Timeouts
from mainstay.engine.kernels.cpu import library
from mainstay.engine.protocol.heartbeat import Phase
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
int nvmlDeviceGetRemappedRows(void *card, unsigned *a, unsigned *b, unsigned *pending, unsigned *failed) { return 0; }
struct field { unsigned id, scope; long long time, latency; unsigned type, status; unsigned long long value; };
int nvmlDeviceGetFieldValues(void *card, int count, struct field *fields) {
    fields->status = fields->id == 230 ? 0 : 2;
    fields->value = access(NEEDS_RESET, F_OK) == 0;
    return 0;
}
int nvmlDeviceGetTotalEccErrors(void *card, int kind, int since, unsigned long long *n) { *n = 2 * kind; return 0; }
"""


@pytest.fixture
def nvml(tmp_path):
    """A folder with the library. The files `stuck` and `needs-reset` there change its answers."""
    switches = [f'-DSTUCK="{tmp_path}/stuck"', f'-DNEEDS_RESET="{tmp_path}/needs-reset"']
    build = ["cc", "-shared", "-fPIC", *switches, "-x", "c", "-", "-o", tmp_path / "libnvidia-ml.so.1"]
    subprocess.run(build, input=DRIVER, text=True, check=True)
    return tmp_path


def test_an_incident_says_what_nvml_reports_and_a_stuck_driver_delays_no_heal(faulty, nvml):
    with faulty("--num-shard", "2", LD_LIBRARY_PATH=str(nvml), CUDA_VISIBLE_DEVICES="") as server:

        def reports(rank):
            assert Stream(server, [fault.RANK_FAULT, rank], 3).resumes == 1
            return [gpu["nvml"] for gpu in server.line("Incident", rank=rank)["gpus"]]

        well = {"name": "NVIDIA A10G", "busy_percent": 100, "memory_used_mib": 5120, "throttle_reasons": "0x40"}
        well |= {"recovery_action": "none", "row_remapping": "none"}
        assert reports(1) == [well | {"uncorrected_ecc_errors": 2}, {"error": "GPU is lost"}]
        (nvml / "stuck").touch()
        assert reports(0) == [{"error": "NVML has not answered"}] * 2


def test_a_card_that_needs_a_reset_ends_the_server_at_its_first_fault(faulty, nvml):
    with faulty(LD_LIBRARY_PATH=str(nvml), CUDA_VISIBLE_DEVICES="") as server:
        (nvml / "needs-reset").touch()
        server.start_switch.write_text("crash")
        assert "error" in Stream(server, [fault.RANK_FAULT, 0], 3).last
        assert server.wait() == 1
        [line] = [each["message"] for each in server.logged(level="ERROR") if each["message"].startswith("Giving up")]
        assert line.endswith("cannot be used until it is reset: NVML's recovery action is gpu_reset")
        assert server.logged("Incident")[0]["cause"] == "device"


@pytest.mark.parametrize(
    ("report", "replacements"),
    [
        ({"recovery_action": "node_reboot"}, 0),
        ({"recovery_action": "drain_and_reset"}, 1),
        ({"recovery_action": "none", "row_remapping": "pending"}, 1),
        ({"row_remapping": "failed"}, 1),
        ({"error": "GPU is lost"}, 1),
        ({"recovery_action": "none", "row_remapping": "none", "uncorrected_ecc_errors": 2}, 4),
        ({"error": "NVML has not answered"}, 4),
    ],
    ids=str,
)
def test_how_many_replacements_a_damaged_card_is_given(logs, report, replacements):
    world = World()
    world.query_nvml = lambda gpus: [setattr(gpu, "nvml", report) for gpu in gpus]
    world.settle()

    def fail(engine):
        engine.heartbeat.set_gpu(UUID(int=1))
        engine.crash()

    world.on_engine = fail
    fail(world.engine)
    world.run()
    assert (world.watchdog.gave_up, world.watchdog.engines_started - 1) == (True, replacements)


def test_a_kernel_that_crashes_its_self_check_is_passed_over_by_the_next_engine(faulty):
    first, second = ("native", "in-place") if library.best() else ("in-place", "gather")
    with faulty(FAULTY_KERNEL=first) as server:
        assert server.call("/info").json["attention"] == second
        assert server.line("A kernel failed its self-check")["kernel"] == first
        assert len(Stream(server, [5], 3).tokens) == 3
        assert server.status()["degraded"] == server.line("Serving on a slower path")["degraded"] == [first]
        server.signal_engine(signal.SIGKILL)
        server.status_when(state="ready", restarts=2)
        assert server.metrics()["mainstay_degraded"] == 1


def test_a_start_that_is_stopped_still_logs_its_incidents(faulty):
    server = faulty()
    server.start_switch.write_text("crash")
    try:
        server.line("Replacing the engine")
    finally:
        server.stop()
    assert "the device has fallen off the bus" in server.logged("Incident")[0]["stacks"]


@pytest.mark.parametrize(("ranks", "idle", "named"), [(1, [], 0), (3, [1, 2], None), (4, [1, 3], 2)])
def test_a_wait_for_the_device_names_a_rank_only_if_its_host_is_stuck(ranks, idle, named):
    """NCCL blocks no host, so the first rank goes on to wait for its GPU whoever is at fault."""
    processes = [Process(World(), 0) for _ in range(ranks)]
    watch = ProcessMonitor("engine", processes, Timeouts(2.5, 600), 0)
    processes[0].heartbeat.set(ready=True, phase=Phase.DEVICE, collectives_entered=66)
    troubles = []
    for now in range(4):
        for rank in idle:
            processes[rank].heartbeat.set(collectives_entered=66)
        troubles.append(watch.check(now, after_pause=False))
    assert (troubles[:3], troubles[3].cause, troubles[3].rank) == ([None] * 3, "hang", named)
