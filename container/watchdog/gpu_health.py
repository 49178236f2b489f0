"""Tells from NVML's reports when a GPU needs a reset, which no new engine can give it."""

from collections.abc import Sequence

from mainstay.handler.protocol.shared_files import Gpu, Incident

# By NVML's account the GPU cannot be used until this is done. Drivers before 570 give no such account.
_UNUSABLE_UNTIL = ("gpu_reset", "bus_reset", "node_reboot", "system_reboot")
_FATAL_ERRORS = ("GPU is lost", "GPU requires restart")


def reason_to_give_up(incidents: Sequence[Incident]) -> str | None:
    """Return why no further engine is worth starting. `incidents` are the failures since an engine was last ready.

    A GPU that is damaged but may still work is given one replacement.
    """
    for incident in incidents:
        for gpu in incident.gpus:
            name = f"the GPU of rank {gpu.rank} ({gpu.uuid})"
            if (action := gpu.nvml.get("recovery_action")) in _UNUSABLE_UNTIL:
                return f"{name} cannot be used until it is reset: NVML's recovery action is {action}"
            if len(incidents) > 1 and (damage := _damage(gpu)):
                return f"{name} needs a reset, and a new engine has failed on it too: {damage}"
    return None


def _damage(gpu: Gpu) -> str | None:
    if (action := gpu.nvml.get("recovery_action", "none")) != "none":
        return f"NVML's recovery action is {action}"
    if (remapping := gpu.nvml.get("row_remapping", "none")) != "none":
        return f"the remapping of its memory's bad rows is {remapping}"
    return f"NVML says: {gpu.nvml['error']}" if gpu.nvml.get("error") in _FATAL_ERRORS else None
