"""What NVIDIA's management library says of the GPUs in an incident."""

from collections.abc import Callable
from typing import Any

import pynvml

from mainstay.handler.protocol.run_dir import Gpu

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


def _recovery_action(card: Any) -> str:
    [field] = pynvml.nvmlDeviceGetFieldValues(card, [pynvml.NVML_FI_DEV_GET_GPU_RECOVERY_ACTION])
    if field.nvmlReturn == pynvml.NVML_ERROR_INVALID_ARGUMENT:  # the driver is older than this field
        raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
    if field.nvmlReturn != pynvml.NVML_SUCCESS:
        raise pynvml.NVMLError(field.nvmlReturn)
    return dict(enumerate(_RECOVERY_ACTIONS)).get(field.value.uiVal, str(field.value.uiVal))


def _row_remapping(card: Any) -> str:
    """A bad row of memory stays in use until the reset that remaps it."""
    _, _, pending, failed = pynvml.nvmlDeviceGetRemappedRows(card)
    if failed:
        return "failed"
    return "pending" if pending else "none"


_QUESTIONS: dict[str, Callable[[Any], int | str]] = {
    "name": pynvml.nvmlDeviceGetName,
    "index": pynvml.nvmlDeviceGetIndex,
    # Of the last second or so. It stays at 100 under a kernel that never ends.
    "busy_percent": lambda card: pynvml.nvmlDeviceGetUtilizationRates(card).gpu,
    "memory_used_mib": lambda card: pynvml.nvmlDeviceGetMemoryInfo(card).used >> 20,
    "temperature_c": lambda card: pynvml.nvmlDeviceGetTemperature(card, pynvml.NVML_TEMPERATURE_GPU),
    "throttle_reasons": lambda card: hex(pynvml.nvmlDeviceGetCurrentClocksEventReasons(card)),
    "uncorrected_ecc_errors": lambda card: pynvml.nvmlDeviceGetTotalEccErrors(
        card, pynvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED, pynvml.NVML_VOLATILE_ECC
    ),
    "recovery_action": _recovery_action,
    "row_remapping": _row_remapping,
}


def fill(gpus: list[Gpu]) -> None:
    """May block. Each report is replaced whole, since another thread reads it."""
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
        card, report = pynvml.nvmlDeviceGetHandleByUUID(uuid), {}
        for name, ask in _QUESTIONS.items():
            try:
                report[name] = ask(card)
            except pynvml.NVMLError as error:
                if error.value not in (pynvml.NVML_ERROR_NOT_SUPPORTED, pynvml.NVML_ERROR_FUNCTION_NOT_FOUND):
                    report["error"] = str(error)
        return report
    finally:
        pynvml.nvmlShutdown()
