"""Writes down the watchdog's view for the workers, whenever it changes."""

from pathlib import Path

import msgspec
import structlog

from container.watchdog.policy import Watchdog
from handler.status import RunFolder, Status, write

log = structlog.get_logger(target="supervisor")


class Publisher:
    def __init__(self, folder: RunFolder) -> None:
        self.fetch_seconds = 0.0
        self.draining = False
        self.closing = False
        self._folder = folder
        self._written: dict[Path, bytes] = {}
        self._failing = False
        self.publish(None)

    def publish(self, watchdog: Watchdog | None) -> None:
        try:
            # Incidents first, so that whoever sees a state also finds the incident that led to it.
            self._write(self._folder.incidents, list(watchdog.incidents.latest) if watchdog else [])
            self._write(self._folder.status, self._status(watchdog) if watchdog else Status())
            self._failing = False
        except OSError as error:  # a full disk is no reason to stop serving
            if not self._failing:
                log.error("Cannot write the status; /ping and /status are stale", error=str(error))
            self._failing = True

    def _write(self, path: Path, record: object) -> None:
        data = msgspec.json.encode(record)
        if self._written.get(path) != data:
            write(path, record)
            self._written[path] = data

    def _status(self, watchdog: Watchdog) -> Status:
        engine, standby, capacity = watchdog.engine, watchdog.standby, watchdog.capacity
        load = engine.progress if engine and watchdog.state == "ready" else None
        return Status(
            state="draining" if self.draining and not watchdog.gave_up else watchdog.state,
            healthy=watchdog.healthy(self.fetch_seconds) and not self.draining,
            engine_pids=[rank.pid for rank in engine.ranks if rank.pid] if engine else [],
            standby_ready=watchdog.standby_ready,
            standby_pid=standby.first.pid if standby else None,
            restarts=max(watchdog.engines_started - 1, 0),
            running=load.running if load else 0,
            kv_tokens_used=load.pages_used * capacity.page_tokens if load and capacity else 0,
            incident_counts=watchdog.incidents.counts,
            degraded=watchdog.degraded,
            capacity=capacity,
            closing=self.closing,
        )
