"""The record of incidents. Each is logged once, when it is over or the server is."""

from collections import deque

import structlog
from msgspec import to_builtins

from mainstay.container.logs.json_logs import timestamp
from mainstay.container.watchdog.monitor import Fault
from mainstay.container.watchdog.ports import Watched
from mainstay.engine.protocol.heartbeat import Phase
from mainstay.handler.protocol.run_dir import Incident

log = structlog.get_logger(target="watchdog")

CAUSES = ("crash", "hang", "device", "probe")
OTHER_PROCESSES = ("standby", "worker", "arbiter", "supervisor")
KEPT = 20


def outside_engine(role: str, pid: int, trouble: Fault, now: float) -> Incident:
    return Incident(
        timestamp=timestamp(),
        cause=trouble.cause,
        detail=trouble.detail,
        engine_pid=None,
        phase="idle",
        requests=[],
        blamed=[],
        stacks="",
        detect_ms=round((now - trouble.since) * 1000),
        process=role,
        pid=pid,
    )


def of_process(role: str, process: Watched, trouble: Fault, now: float) -> Incident:
    """Describe the failure of a standby, a worker or an arbiter."""
    incident = outside_engine(role, process.pid, trouble, now)
    incident.phase = Phase(process.heartbeat.read().phase).name.lower()
    incident.stacks = process.stacks()
    return incident


def log_incident(incident: Incident) -> None:
    fields = to_builtins(incident)
    log.error("Incident", detected_at=fields.pop("timestamp"), **fields)


class Incidents:
    """A post is what one process fills, such as `engine` or `worker 1`. Its incidents end when it is refilled."""

    def __init__(self) -> None:
        self.latest: deque[Incident] = deque(maxlen=KEPT)
        self.counts = dict.fromkeys(CAUSES, 0)  # of engines
        self.process_counts = dict.fromkeys(OTHER_PROCESSES, 0)
        self._open: dict[str, list[tuple[Incident, float]]] = {}

    def unhealed(self, post: str) -> list[Incident]:
        return [incident for incident, _ in self._open.get(post, [])]

    def open(self, post: str, incident: Incident, now: float) -> None:
        self.latest.append(incident)
        if incident.process == "engine":
            self.counts[incident.cause] += 1
        else:
            self.process_counts[incident.process] += 1
            self.close(post, None)  # the server goes on without this post, so its failures may never end
        self._open.setdefault(post, []).append((incident, now))

    def close(self, post: str, recovered_at: float | None, is_logged: bool = False) -> None:
        for incident, detected_at in self._open.pop(post, []):
            if recovered_at is not None:
                incident.recover_ms = round((recovered_at - detected_at) * 1000)
                incident.duration_ms = incident.detect_ms + incident.recover_ms
            if not is_logged:
                log_incident(incident)

    def close_all(self) -> None:
        """Log those that will never be healed."""
        for post in list(self._open):
            self.close(post, None)
