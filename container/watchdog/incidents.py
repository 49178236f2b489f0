"""Incidents: one record for each failed process. Each is logged once, when it is healed or the server ends."""

from collections import deque

import structlog
from msgspec import to_builtins

from mainstay.container.logs.json_logs import timestamp
from mainstay.container.watchdog.interfaces import WatchedProcess
from mainstay.container.watchdog.monitor import Fault, ProcessMonitor
from mainstay.engine.protocol.heartbeat import BatchMember, Phase, Progress
from mainstay.handler.protocol.shared_files import Gpu, Incident

log = structlog.get_logger(target="watchdog")

CAUSES = ("crash", "hang", "device", "probe")
OTHER_PROCESSES = ("standby", "spare", "worker", "arbiter", "supervisor")
MAX_KEPT = 20


def new_incident(role: str, pid: int, fault: Fault, now: float) -> Incident:
    """Describe a failure with only what is known of every process."""
    return Incident(
        timestamp=timestamp(),
        cause=fault.cause,
        detail=fault.detail,
        engine_pid=None,
        phase="idle",
        requests=[],
        blamed=[],
        stacks="",
        detect_ms=round((now - fault.since) * 1000),
        process=role,
        pid=pid,
    )


def engine_incident(
    engine: ProcessMonitor, fault: Fault, batch: list[BatchMember], blamed: int | None, now: float
) -> Incident:
    """Describe the failure of an engine. Its stacks and NVML's reports are added when they come."""
    incident = new_incident("engine", engine.rank_at_fault(fault).pid, fault, now)
    incident.engine_pid = incident.pid
    incident.rank = fault.rank
    incident.phase = Phase(engine.progress.phase).name.lower()
    incident.requests = [f"{request.key:016x}" for request in batch]
    incident.blamed = [f"{blamed:016x}"] if blamed else []
    incident.gpus = [Gpu(rank, reading.gpu) for rank, reading in enumerate(engine.readings) if reading.gpu]
    return incident


def process_incident(role: str, process: WatchedProcess, fault: Fault, now: float) -> Incident:
    """Describe the failure of a standby, a spare engine, an HTTP worker or an arbiter."""
    incident = new_incident(role, process.pid, fault, now)
    incident.phase = Phase(process.heartbeat.read().phase).name.lower()
    incident.stacks = process.stacks()
    return incident


def add_resumption(incident: Incident, progress: Progress, from_spare: bool) -> None:
    """Add what a replacement engine found in memory, and what the heal cost the requests that it has resumed."""
    found = {"weights": progress.kept_weights, "kv_cache": progress.kept_cache, "spare": from_spare}
    incident.kept = [name for name, was_kept in found.items() if was_kept]
    incident.kept_tokens = progress.kept_tokens
    incident.recomputed_tokens = progress.recomputed_tokens
    incident.longest_pause_ms = progress.longest_pause_ms


def log_incident(incident: Incident) -> None:
    fields = to_builtins(incident)
    log.error("Incident", detected_at=fields.pop("timestamp"), **fields)


class Incidents:
    """The latest incidents, their counts, and those that are still open.

    An incident belongs to a slot, such as `engine` or `worker 1`, and closes when a new process is ready there. An
    engine's is logged only later, when the requests that it interrupted run again.
    """

    def __init__(self) -> None:
        self.latest: deque[Incident] = deque(maxlen=MAX_KEPT)
        self.counts = dict.fromkeys(CAUSES, 0)  # of engines
        self.process_counts = dict.fromkeys(OTHER_PROCESSES, 0)
        self._open: dict[str, list[tuple[Incident, float]]] = {}  # by slot, each with the time of its detection
        self.resuming: list[Incident] = []  # of engines: closed, and not yet logged

    def unhealed(self, slot: str) -> list[Incident]:
        return [incident for incident, _ in self._open.get(slot, [])]

    def add(self, incident: Incident) -> None:
        """Keep and count an incident, without logging it."""
        self.latest.append(incident)
        if incident.process == "engine":
            self.counts[incident.cause] += 1
        else:
            self.process_counts[incident.process] += 1

    def open(self, slot: str, incident: Incident, now: float) -> None:
        """Add an incident, to be logged when it closes."""
        self.add(incident)
        if incident.process != "engine":
            # Log the one before it now: the server goes on with this slot empty, so its failures may never end.
            self.close(slot, recovered_at=None)
        self._open.setdefault(slot, []).append((incident, now))

    def close(self, slot: str, recovered_at: float | None) -> None:
        """Close a slot's open incidents. `recovered_at` is None if they were not healed."""
        for incident, detected_at in self._open.pop(slot, []):
            if recovered_at is not None:
                incident.recover_ms = round((recovered_at - detected_at) * 1000)
                incident.duration_ms = incident.detect_ms + incident.recover_ms
            if incident.process == "engine" and recovered_at is not None:
                self.resuming.append(incident)
            else:
                log_incident(incident)

    def end_resumption(self, progress: Progress, from_spare: bool) -> None:
        """Log the incidents of the latest heal, with the replacement's figures."""
        for incident in self.resuming:
            add_resumption(incident, progress, from_spare)
            log_incident(incident)
        self.resuming = []

    def close_all(self) -> None:
        """Log every incident that has not been logged yet, since the server is ending."""
        for incident in self.resuming:
            log_incident(incident)
        self.resuming = []
        for slot in list(self._open):
            self.close(slot, recovered_at=None)
