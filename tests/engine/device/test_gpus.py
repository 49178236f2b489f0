"""What the start makes of the machine's driver, with stand-ins for it."""

import json
import os
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
from structlog.testing import capture_logs

from mainstay.engine.device import driver, gpus
from mainstay.engine.protocol.errors import StartError

pytestmark = pytest.mark.skipif(driver.version() is not None, reason="a real driver would answer")

TOO_OLD = "The NVIDIA driver on your system is too old (found version 12080)."


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Sets up a host, and a build of torch whose start of CUDA gives `error`."""

    def set_up(cuda, version=None, error=None, has_gpu=True, capability=(8, 6)):
        def init():
            if error:
                raise RuntimeError(error)

        for name, (vendor, kind) in {"gpu": ("0x10de", "0x030200"), "switch": ("0x10de", "0x068000")}.items():
            if has_gpu or name != "gpu":
                (tmp_path / name).mkdir()
                (tmp_path / name / "vendor").write_text(f"{vendor}\n")
                (tmp_path / name / "class").write_text(f"{kind}\n")
        if version:
            text = f"NVRM version: NVIDIA UNIX x86_64 Kernel Module  {version}  Tue May  7 2024\nGCC version: 12.2.0\n"
            (tmp_path / "version").write_text(text)
        properties = SimpleNamespace(name="Tesla V100", major=capability[0], minor=capability[1])
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        monkeypatch.setattr(driver, "KERNEL_MODULE", tmp_path / "version")
        monkeypatch.setattr(driver, "PCI_DEVICES", tmp_path)
        monkeypatch.setattr(gpus, "metadata", SimpleNamespace(version=lambda name: "2.13.0" if cuda else "2.13.0+cpu"))
        monkeypatch.setattr(torch.version, "cuda", cuda)
        monkeypatch.setattr(torch.cuda, "init", init)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
        monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_90a", "sm_100", "compute_120"])
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda index: properties)

    return set_up


@pytest.mark.parametrize(
    ("host", "message"),
    [
        (("13.0", "572.16", TOO_OLD), r"found is 572\.16, and CUDA 13\.0 needs 580 or later.*use the CUDA 12 image"),
        (("13.0", "470.256.02", TOO_OLD), r"found is 470\.256\.02.*InferenceAmiVersion\)\. CUDA_VISIBLE"),
        (("12.8", "470.256.02", TOO_OLD), r"found is 470\.256\.02, and CUDA 12\.8 needs 535 or later"),
        (("13.0", None, "Found no NVIDIA driver"), r"found is none, and CUDA 13\.0 needs 580 or later\. Install"),
        (("13.0", "580.65.06", "No CUDA GPUs\nare available"), r"580\.65\.06.*says: No CUDA GPUs are available\. See"),
        (("13.0", "580.65.06", None, True, (7, 0)), r"V100 \(driver 580\.65\.06\).*7\.0.*needs 7\.5 or later"),
    ],
)
def test_a_gpu_that_cannot_be_used_stops_the_start_unless_it_is_hidden(machine, monkeypatch, host, message):
    machine(*host)
    with pytest.raises(StartError, match=message):
        gpus.count()
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert gpus.count() == 0


@pytest.mark.parametrize(
    ("host", "count", "reasons"),
    [
        (("12.8", "535.183.01"), 4, []),
        (("13.0", None, "Found no NVIDIA driver", False), 0, ["the machine has no NVIDIA GPU or driver"]),
        ((None, "580.65.06"), 0, ["the machine has a GPU, but this is torch's CPU build"]),
        ((None, None, None, False), 0, []),
    ],
)
def test_the_cpu_never_takes_a_gpu_s_place_in_silence(machine, host, count, reasons):
    machine(*host)
    with capture_logs() as lines:
        assert gpus.count() == count
    assert [line["reason"] for line in lines] == reasons


# Both of the driver's libraries, under the real bindings. The numbers are those of cuda.h and nvml.h.
LIBRARY = """
#include <stdlib.h>
#include <string.h>
static int given(const char *name) { return atoi(getenv(name)); }
struct wanted { int type, handles, place, node; };
static int version(int *out) { *out = given("CUDA"); return 0; }
static int attribute(int *out, int which, int card) { *out = which == 102 ? given("VMM") : -1; return 0; }
static int granularity(size_t *out, struct wanted *it, int least) { *out = 2 << 20; return 0; }
static int release(unsigned long long handle) { return 0; }
static int create(unsigned long long *handle, size_t size, struct wanted *it, unsigned long long flags) {
    int as_nccl_asks = size == 2 << 20 && it->type == 1 && it->handles == 1 && it->place == 3 && it->node == 0;
    return as_nccl_asks && given("SYS_NICE") ? 0 : 1;
}
int cuGetProcAddress_v2(const char *name, void **out, int since, unsigned long long flags, int *found) {
    *out = !strcmp(name, "cuDriverGetVersion") ? (void *)version
        : !strcmp(name, "cuDeviceGetAttribute") ? (void *)attribute
        : !strcmp(name, "cuMemGetAllocationGranularity") ? (void *)granularity
        : !strcmp(name, "cuMemCreate") ? (void *)create
        : !strcmp(name, "cuMemRelease") ? (void *)release : NULL;
    return 0;
}
int nvmlInitWithFlags(int flags) { return 0; }
int nvmlShutdown(void) { return 0; }
int nvmlSystemGetDriverVersion(char *out, int size) { strcpy(out, "580.65.06"); return 0; }
int nvmlDeviceGetHandleByUUID(const char *uuid, long *card) { *card = uuid[strlen(uuid) - 1] - '0'; return 0; }
int nvmlDeviceGetP2PStatus(long one, long other, int kind, int *status) {
    *status = kind == 2 && one <= given("LINKED") && other <= given("LINKED") ? 0 : 5;
    return 0;
}
"""
ASK = """
import json, uuid
from mainstay.engine.device import driver
print(json.dumps([driver.version(), *driver.links([uuid.UUID(int=number) for number in (1, 2, 3)])[1:]]))
"""


@pytest.mark.parametrize(
    ("host", "nvlink", "cumem", "cumem_host"),
    [
        ({}, True, True, True),
        ({"LINKED": "2"}, False, True, True),
        ({"SYS_NICE": "0"}, True, True, False),
        ({"CUDA": "12020"}, True, True, False),
        ({"VMM": "0", "SYS_NICE": "0"}, True, False, False),
    ],
    ids=str,
)
def test_what_the_driver_offers_nccl(tmp_path, host, nvlink, cumem, cumem_host):
    pytest.importorskip("cuda.bindings")
    build = ["cc", "-shared", "-fPIC", "-x", "c", "-", "-o", tmp_path / "libcuda.so.1"]
    subprocess.run(build, input=LIBRARY, text=True, check=True)
    (tmp_path / "libnvidia-ml.so.1").symlink_to("libcuda.so.1")
    best = {"CUDA": "13000", "VMM": "1", "SYS_NICE": "1", "LINKED": "3", "LD_LIBRARY_PATH": str(tmp_path)}
    answer = subprocess.check_output([sys.executable, "-c", ASK], env=os.environ | best | host)
    assert json.loads(answer) == ["580.65.06", nvlink, cumem, cumem_host]
