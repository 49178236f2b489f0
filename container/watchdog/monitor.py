"""Follows an engine's ranks, or a standby, from look to look, and says what is wrong and with which."""

from collections.abc import Sequence
from typing import NamedTuple

from mainstay.container.watchdog.ports import Watched
from mainstay.container.watchdog.timeouts import Timeouts
from mainstay.engine.protocol.heartbeat import Phase, Progress


class Fault(NamedTuple):
    cause: str
    detail: str
    since: float  # the last time that all was known to be well
    rank: int | None = 0


class ProcessMonitor:
    def __init__(self, role: str, ranks: Sequence[Watched], patience: Timeouts, now: float) -> None:
        self.ranks = ranks
        self.first = ranks[0]  # it speaks for the whole
        self.readings = [Progress()] * len(ranks)
        self.born = now
        self.ready_at: float | None = None
        self._role = role
        self._patience = patience
        self._last_beats = [now] * len(ranks)
        self._last_look = now
        self._last_unhalted = now

    @property
    def progress(self) -> Progress:
        return self.readings[0]

    @property
    def refused(self) -> bool:
        return any(each.refused for each in self.readings)

    @property
    def unborn(self) -> bool:
        return not any(rank.pid for rank in self.ranks)

    def look(self, now: float, after_pause: bool) -> Fault | None:
        before, self.readings = self.readings, [rank.heartbeat.read() for rank in self.ranks]
        last_look, self._last_look = self._last_look, now
        for index, (old, new) in enumerate(zip(before, self.readings, strict=True)):
            if new.beats != old.beats:
                self._last_beats[index] = now
        for index, (rank, reading) in enumerate(zip(self.ranks, self.readings, strict=True)):
            if reading.device_fault:  # it need not have ended: to let go of a broken card can take for ever
                return self._trouble("device", "the GPU reported a fault", last_look, index)
            if rank.ended:
                refusal = rank.stacks().strip() if reading.refused else ""
                return self._trouble("crash", refusal or rank.ended, last_look, index)
        progress = self.progress
        if progress.ready and self.ready_at is None:
            self.ready_at = now
            self._patience.saw_start(self._role, now - self.born)
        if progress.steps != before[0].steps and progress.last_work and not after_pause:
            self._patience.saw_step(progress.last_work, progress.last_microseconds / 1e6)
        # A start may be long and silent, but one that is stopped will not end.
        if progress.ready or not any(rank.halted for rank in self.ranks):
            self._last_unhalted = now
        elif now - self._last_unhalted > self._patience.floor:
            stopped = next((index for index, rank in enumerate(self.ranks) if rank.halted), None)
            return self._trouble("hang", f"no progress for {self._patience.floor:.1f} s", self._last_unhalted, stopped)
        # Loading is measured in the standby, though an engine does it too when the standby could not.
        loading = any(each.phase == Phase.LOADING for each in self.readings)
        roles = (self._role, "standby") if loading else (self._role,)
        limit = self._patience.for_step(progress.work) if progress.ready else max(map(self._patience.for_start, roles))
        # While an engine starts, a rank may wait long for another that is getting on well.
        since = min(self._last_beats) if progress.ready else max(self._last_beats)
        if now - since > limit:
            return self._trouble("hang", f"no progress for {limit:.1f} s", since, self._laggard(now - limit / 2))
        return None

    def stacks(self, rank: int | None) -> str:
        if rank is not None:
            return self.ranks[rank].stacks()
        return "".join(f"Rank {index}:\n{each.stacks()}" for index, each in enumerate(self.ranks) if each.stacks())

    def discard(self) -> None:
        for rank in self.ranks:
            rank.discard()

    def _laggard(self, still_since: float) -> int | None:
        """One stuck rank soon stops the others, but they get as far as the next collective and it does not."""
        still = [index for index, at in enumerate(self._last_beats) if at < still_since]
        if halted := [index for index in still if self.ranks[index].halted]:
            return halted[0]
        if self.progress.phase == Phase.DEVICE and still == [0] and len(self.ranks) > 1:
            return None  # the hosts have all gone ahead, and any of the GPUs may be holding up the rest
        fewest = min(self.readings[index].collectives_entered for index in still)
        behind = [index for index in still if self.readings[index].collectives_entered == fewest]
        return behind[0] if len(behind) == 1 else None

    def _trouble(self, cause: str, detail: str, since: float, rank: int | None) -> Fault:
        named = rank is not None and len(self.ranks) > 1
        return Fault(cause, f"rank {rank}: {detail}" if named else detail, since, rank)
