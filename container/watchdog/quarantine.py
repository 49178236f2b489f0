"""Tells a request that breaks the engine from those that were merely beside it.

All who were in a failing step are suspects, and the next engine runs each alone until it is past that point. One that
fails there twice more is blamed. The blame takes effect through a replacement, which must first pass a request of its
own: so when nothing at all can run, no caller is told that the fault is theirs.

A kill from outside is weaker evidence, since it falls on whoever is running. It is still some: the kernel kills a
process whose step takes too much memory.
"""

from typing import NamedTuple

from mainstay.engine.protocol.config import Suspect
from mainstay.engine.protocol.heartbeat import BatchMember

REMEMBER_SECONDS = 600.0
OWN_FAULT_STRIKES = 3
STRIKES_TO_BLAME = 2 * OWN_FAULT_STRIKES


class _Suspicion(NamedTuple):
    suspect: Suspect
    until: float
    failed_alone_at: int = 0
    strikes: int = 0


class Verdict(NamedTuple):
    failed_alone: bool = False
    blamed: int | None = None


class Quarantine:
    def __init__(self) -> None:
        self._suspicions: dict[int, _Suspicion] = {}
        self.refused: dict[int, float] = {}

    @property
    def current(self) -> dict[int, Suspect]:
        return {key: suspicion.suspect for key, suspicion in self._suspicions.items()}

    def judge(self, members: list[BatchMember], cleared: list[int], now: float, from_outside: bool) -> Verdict:
        """Take note of who was in the step when an engine failed, and of who had got past its point before that."""
        until = now + REMEMBER_SECONDS
        earlier = self._suspicions.pop(members[0].suspicion, None) if len(members) == 1 else None
        self._suspicions = {
            key: each for key, each in self._suspicions.items() if each.until > now and key not in cleared
        }
        self.refused = {fingerprint: end for fingerprint, end in self.refused.items() if end > now}
        if earlier is None:
            self._suspicions |= {
                each.key: _Suspicion(Suspect(each.fingerprint, each.length), until) for each in members
            }
            return Verdict()
        [member] = members
        # One that got further into a long context than the time before may just have been unlucky.
        strikes = 0 if member.end > earlier.failed_alone_at else earlier.strikes
        strikes += 1 if from_outside else OWN_FAULT_STRIKES
        if strikes < STRIKES_TO_BLAME:
            furthest = max(member.end, earlier.failed_alone_at)
            self._suspicions[member.key] = _Suspicion(earlier.suspect, until, furthest, strikes)
            return Verdict(failed_alone=True)
        self.refused[member.fingerprint] = until
        return Verdict(failed_alone=True, blamed=member.key)
