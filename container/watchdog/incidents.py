"""The record of incidents. Each is logged once, when it is over or the server is."""

from collections import deque

import structlog
from msgspec import to_builtins

from handler.status import Incident

log = structlog.get_logger(target="watchdog")

CAUSES = ("crash", "hang", "device", "probe")
KEPT = 20


class Incidents:
    def __init__(self) -> None:
        self.latest: deque[Incident] = deque(maxlen=KEPT)
        self.counts = dict.fromkeys(CAUSES, 0)
        self._open: list[tuple[Incident, float]] = []

    @property
    def unhealed(self) -> list[Incident]:
        return [incident for incident, _ in self._open]

    def open(self, incident: Incident, now: float) -> None:
        self.latest.append(incident)
        self.counts[incident.cause] += 1
        self._open.append((incident, now))

    def close(self, recovered_at: float | None) -> None:
        for incident, detected_at in self._open:
            if recovered_at is not None:
                incident.recover_ms = round((recovered_at - detected_at) * 1000)
                incident.duration_ms = incident.detect_ms + incident.recover_ms
            fields = to_builtins(incident)
            log.error("Incident", detected_at=fields.pop("timestamp"), **fields)
        self._open.clear()
