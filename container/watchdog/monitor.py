"""Detects crashes and hangs from the heartbeats of an engine's ranks, or of a standby, and names the rank at fault."""

from collections.abc import Sequence
from typing import NamedTuple

from mainstay.container.watchdog.interfaces import WatchedProcess
from mainstay.container.watchdog.timeouts import Timeouts
from mainstay.engine.protocol.heartbeat import Phase, Progress


class Fault(NamedTuple):
    """What has gone wrong with a process."""

    cause: str  # crash, hang, device or probe
    detail: str
    since: float  # the last time that all was known to be well
    rank: int | None = 0  # None if the rank at fault cannot be told


class ProcessMonitor:
    """Follows the heartbeats of one engine, which has a process for each rank, or of one standby."""

    def __init__(self, role: str, ranks: Sequence[WatchedProcess], timeouts: Timeouts, now: float) -> None:
        self.ranks = ranks
        self.leader = ranks[0]  # it speaks for the whole
        self.readings = [Progress()] * len(ranks)  # each rank's heartbeat, at the latest check
        self.started_at = now
        self.ready_at: float | None = None
        self._role = role
        self._timeouts = timeouts
        self._last_beat_at = [now] * len(ranks)
        self._last_check_at = now
        self._last_running_at = now  # when no rank was stopped

    @property
    def progress(self) -> Progress:
        return self.readings[0]

    @property
    def ready(self) -> bool:
        return self.ready_at is not None

    @property
    def start_seconds(self) -> float:
        """How long its whole start took, once it is ready."""
        assert self.ready_at is not None
        return self.ready_at - self.started_at + self.progress.head_start_ms / 1000

    @property
    def refused(self) -> bool:
        """Whether a rank cannot start as it was asked to, and has logged why."""
        return any(reading.start_refused for reading in self.readings)

    @property
    def not_forked(self) -> bool:
        return not any(rank.pid for rank in self.ranks)

    def check(self, now: float, after_pause: bool) -> Fault | None:
        """Read the heartbeats, and return the fault that they show, if any.

        With `after_pause`, the latest step may span a pause of the machine, so the timeouts do not learn from it.
        """
        steps_before = self.progress.steps
        last_check_at = self._last_check_at
        self._read_heartbeats(now)
        if fault := self._find_crash(last_check_at):
            return fault
        progress = self.progress
        if progress.ready and not self.ready:
            self.ready_at = now
            self._timeouts.record_start(self._role, self.start_seconds)
        if progress.steps != steps_before and progress.last_work and not after_pause:
            self._timeouts.record_step(progress.last_work, progress.last_microseconds / 1e6)
        return self._find_stopped_start(now) or self._find_hang(now)

    def rank_at_fault(self, fault: Fault) -> WatchedProcess:
        """Return the process of the rank that a fault names, or else the leader."""
        return self.leader if fault.rank is None else self.ranks[fault.rank]

    def stacks(self, rank: int | None) -> str:
        """Return the stacks of one rank, or with None of all."""
        if rank is not None:
            return self.ranks[rank].stacks()
        dumps = [process.stacks() for process in self.ranks]
        return "".join(f"Rank {index}:\n{dump}" for index, dump in enumerate(dumps) if dump)

    def close(self) -> None:
        for rank in self.ranks:
            rank.close()

    def _read_heartbeats(self, now: float) -> None:
        self._last_check_at = now
        for index, rank in enumerate(self.ranks):
            reading = rank.heartbeat.read()
            if reading.beats != self.readings[index].beats:
                self._last_beat_at[index] = now
            self.readings[index] = reading

    def _find_crash(self, since: float) -> Fault | None:
        for index, (rank, reading) in enumerate(zip(self.ranks, self.readings, strict=True)):
            if reading.device_fault:  # it need not have ended: to let go of a broken GPU can take for ever
                return self._fault("device", "the GPU reported a fault", since, index)
            if rank.ended:
                refusal = rank.stacks().strip() if reading.start_refused else ""
                return self._fault("crash", refusal or rank.ended, since, index)
        return None

    def _find_stopped_start(self, now: float) -> Fault | None:
        """Find a rank that was stopped while starting. A start may be long and silent, but that one will not end."""
        stopped = None
        if not self.progress.ready:
            stopped = next((index for index, rank in enumerate(self.ranks) if rank.killed_or_stopped), None)
        timeout = self._timeouts.minimum
        if stopped is None:
            self._last_running_at = now
        elif now - self._last_running_at > timeout:
            return self._fault("hang", f"no progress for {timeout:.1f} s", self._last_running_at, stopped)
        return None

    def _find_hang(self, now: float) -> Fault | None:
        if self.progress.ready:
            timeout = self._timeouts.for_step(self.progress.work)
            since = min(self._last_beat_at)
        else:
            timeout = self._start_timeout()
            since = max(self._last_beat_at)  # in a start, a rank may wait long for another that is getting on well
        if now - since <= timeout:
            return None
        return self._fault("hang", f"no progress for {timeout:.1f} s", since, self._stuck_rank(now - timeout / 2))

    def _start_timeout(self) -> float:
        timeout = self._timeouts.for_start(self._role)
        # Loading is measured in the standby, though an engine does it too when the standby could not.
        if any(reading.phase == Phase.LOADING for reading in self.readings):
            return max(timeout, self._timeouts.for_start("standby"))
        return timeout

    def _stuck_rank(self, silent_since: float) -> int | None:
        """Return the rank that caused a hang, or None if that cannot be told.

        One stuck rank soon stops the others, but they get as far as the next collective and it does not.
        """
        silent = [index for index, beat_at in enumerate(self._last_beat_at) if beat_at < silent_since]
        if stopped := [index for index in silent if self.ranks[index].killed_or_stopped]:
            return stopped[0]
        if self.progress.phase == Phase.DEVICE and silent == [0] and len(self.ranks) > 1:
            return None  # the hosts have all gone ahead, and any of the GPUs may be holding up the rest
        fewest = min(self.readings[index].collectives_entered for index in silent)
        behind = [index for index in silent if self.readings[index].collectives_entered == fewest]
        return behind[0] if len(behind) == 1 else None

    def _fault(self, cause: str, detail: str, since: float, rank: int | None) -> Fault:
        if rank is not None and len(self.ranks) > 1:
            detail = f"rank {rank}: {detail}"
        return Fault(cause, detail, since, rank)
