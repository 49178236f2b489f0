"""Writes down the watchdog's view for the workers, whenever it changes."""

from itertools import count
from pathlib import Path

import msgspec

from mainstay.container.watchdog.http_workers import HttpWatchdog
from mainstay.container.watchdog.incidents import Incidents
from mainstay.container.watchdog.policy import Watchdog
from mainstay.handler.protocol.run_dir import RunDir, Status, write


class Publisher:
    def __init__(self, folder: RunDir, front: HttpWatchdog, incidents: Incidents) -> None:
        self.fetch_seconds = 0.0
        self.draining = False
        self.closing = False
        self._folder = folder
        self._front = front
        self._incidents = incidents
        self._pulses = count()
        self._written: dict[Path, bytes] = {}
        self.publish(None)

    def publish(self, watchdog: Watchdog | None) -> None:
        status = msgspec.structs.replace(
            self._status(watchdog) if watchdog else Status(),
            worker_pids=[post.pid for post in self._front.workers if post.pid],
            arbiter_pid=self._front.arbiter.pid or None,
            process_incident_counts=self._incidents.process_counts,
        )
        # Incidents first, so that whoever sees a state also finds the incident that led to it.
        self._write(self._folder.incidents, list(self._incidents.latest))
        self._write(self._folder.status, status)
        write(self._folder.pulse, next(self._pulses))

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
            failure=watchdog.failure,
            capacity=capacity,
            closing=self.closing,
        )
