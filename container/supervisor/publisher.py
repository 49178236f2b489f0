"""Publishes the server's status in the shared files, where the HTTP workers read it for `/ping` and `/status`."""

from itertools import count
from pathlib import Path

import msgspec

from mainstay.container.watchdog.http_workers import HttpWatchdog
from mainstay.container.watchdog.incidents import Incidents
from mainstay.container.watchdog.policy import Watchdog
from mainstay.handler.protocol.shared_files import SharedFiles, Status, write


class StatusPublisher:
    """Writes the status and the incidents when they change, and the supervisor's own heartbeat at every tick."""

    def __init__(self, shared_files: SharedFiles, http_watchdog: HttpWatchdog, incidents: Incidents) -> None:
        self.fetch_seconds = 0.0
        self.draining = False
        self.closing = False  # requests that are still open must end now
        self.failure: str | None = None  # why the server is ending, where that is not the engine
        self._shared_files = shared_files
        self._http_watchdog = http_watchdog
        self._incidents = incidents
        self._beats = count()
        self._written: dict[Path, bytes] = {}
        self.publish(None)

    def publish(self, watchdog: Watchdog | None) -> None:
        status = msgspec.structs.replace(
            self._status(watchdog) if watchdog else Status(),
            worker_pids=[slot.pid for slot in self._http_watchdog.workers if slot.pid],
            arbiter_pid=self._http_watchdog.arbiter.pid or None,
            process_incident_counts=self._incidents.process_counts,
        )
        if self.failure:
            status = msgspec.structs.replace(status, state="failed", healthy=False, failure=self.failure)
        # Incidents first, so that whoever sees a state also finds the incident that led to it.
        self._write_if_changed(self._shared_files.incidents, list(self._incidents.latest))
        self._write_if_changed(self._shared_files.status, status)
        write(self._shared_files.supervisor_heartbeat, next(self._beats))

    def _write_if_changed(self, path: Path, record: object) -> None:
        data = msgspec.json.encode(record)
        if self._written.get(path) != data:
            write(path, record)
            self._written[path] = data

    def _status(self, watchdog: Watchdog) -> Status:
        engine = watchdog.engine
        standby = watchdog.standby
        spare = watchdog.spare.monitor
        capacity = watchdog.capacity
        load = engine.progress if engine and watchdog.state == "ready" else None
        return Status(
            state="draining" if self.draining and not watchdog.gave_up else watchdog.state,
            healthy=watchdog.healthy(self.fetch_seconds) and not self.draining,
            engine_pids=[rank.pid for rank in engine.ranks if rank.pid] if engine else [],
            standby_ready=watchdog.standby_ready,
            standby_pid=standby.leader.pid if standby else None,
            spare_ready=watchdog.spare.ready,
            spare_pids=[rank.pid for rank in spare.ranks if rank.pid] if spare else [],
            restarts=max(watchdog.engines_started - 1, 0),
            running=load.running if load else 0,
            kv_tokens_used=load.pages_used * capacity.page_tokens if load and capacity else 0,
            incident_counts=watchdog.incidents.counts,
            degraded=watchdog.degraded,
            failure=watchdog.failure,
            capacity=capacity,
            closing=self.closing,
        )
