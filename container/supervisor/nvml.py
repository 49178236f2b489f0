"""Asks NVML, NVIDIA's management library, about the GPUs in an incident."""

from collections.abc import Callable
from typing import Any

import pynvml

from mainstay.handler.protocol.shared_files import Gpu

# In the order of `nvmlDeviceGpuRecoveryAction_t`.
_RECOVERY_ACTIONS = (
    "none",
    "gpu_reset",
    "node_reboot",
    "drain_p2p",
    "drain_and_reset",
    "recover_imex_domain",
    "bus_reset",
    "system_reboot",
)


def _recovery_action(device: Any) -> str:
    [field] = pynvml.nvmlDeviceGetFieldValues(device, [pynvml.NVML_FI_DEV_GET_GPU_RECOVERY_ACTION])
    if field.nvmlReturn == pynvml.NVML_ERROR_INVALID_ARGUMENT:  # the driver is older than this field
        raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
    if field.nvmlReturn != pynvml.NVML_SUCCESS:
        raise pynvml.NVMLError(field.nvmlReturn)
    action: int = field.value.uiVal
    return _RECOVERY_ACTIONS[action] if action < len(_RECOVERY_ACTIONS) else str(action)


def _row_remapping(device: Any) -> str:
    """Return the state of row remapping. A bad row of memory stays in use until the reset that remaps it."""
    _, _, pending, failed = pynvml.nvmlDeviceGetRemappedRows(device)
    if failed:
        return "failed"
    return "pending" if pending else "none"


_QUERIES: dict[str, Callable[[Any], int | str]] = {
    "name": pynvml.nvmlDeviceGetName,
    "index": pynvml.nvmlDeviceGetIndex,
    # Of the last second or so. It stays at 100 under a kernel that never ends.
    "busy_percent": lambda device: pynvml.nvmlDeviceGetUtilizationRates(device).gpu,
    "memory_used_mib": lambda device: pynvml.nvmlDeviceGetMemoryInfo(device).used >> 20,
    "temperature_c": lambda device: pynvml.nvmlDeviceGetTemperature(device, pynvml.NVML_TEMPERATURE_GPU),
    "throttle_reasons": lambda device: hex(pynvml.nvmlDeviceGetCurrentClocksEventReasons(device)),
    "uncorrected_ecc_errors": lambda device: pynvml.nvmlDeviceGetTotalEccErrors(
        device, pynvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED, pynvml.NVML_VOLATILE_ECC
    ),
    "recovery_action": _recovery_action,
    "row_remapping": _row_remapping,
}


def fill_reports(gpus: list[Gpu]) -> None:
    """Set each GPU's `nvml` report, which may block. A report is replaced whole, since another thread reads it."""
    for gpu in gpus:
        gpu.nvml = {"error": "NVML has not answered"}
    for gpu in gpus:
        try:
            gpu.nvml = _report(gpu.uuid)
        except pynvml.NVMLError as error:
            gpu.nvml = {"error": str(error)}


def _report(uuid: str) -> dict[str, int | str]:
    pynvml.nvmlInit()
    try:
        device = pynvml.nvmlDeviceGetHandleByUUID(uuid)
        report = {}
        for name, query in _QUERIES.items():
            try:
                report[name] = query(device)
            except pynvml.NVMLError as error:
                if error.value not in (pynvml.NVML_ERROR_NOT_SUPPORTED, pynvml.NVML_ERROR_FUNCTION_NOT_FOUND):
                    report["error"] = str(error)
        return report
    finally:
        pynvml.nvmlShutdown()
