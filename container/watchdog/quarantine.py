"""Quarantine: tells a poison request, which breaks the engine, from those that were only in the same batch.

All requests in a failing step are suspects, and the next engine runs each alone until it is past that point. One that
fails there twice more is blamed. Only an engine that has passed its warm-up refuses a blamed request. So if no
engine can run, no caller is blamed.

A kill from outside is weaker evidence, since it falls on whoever is running. It is still some: the kernel kills a
process whose step takes too much memory.
"""

from typing import NamedTuple

from mainstay.engine.protocol.config import Suspect
from mainstay.engine.protocol.heartbeat import BatchMember

REMEMBER_SECONDS = 600.0
OUTSIDE_KILL_STRIKES = 1
OWN_FAULT_STRIKES = 3
STRIKES_TO_BLAME = 2 * OWN_FAULT_STRIKES


class _Suspicion(NamedTuple):
    suspect: Suspect
    expires_at: float
    furthest_failure: int = 0  # the furthest position at which it has failed alone
    strikes: int = 0


class Verdict(NamedTuple):
    """What an engine's failure says of the requests in its step."""

    failed_alone: bool = False  # the step held one suspect and nothing else
    blamed: int | None = None  # that request's key, once it counts as poison


class Quarantine:
    """Remembers suspect and blamed requests from one engine to the next."""

    def __init__(self) -> None:
        self.poison_until: dict[int, float] = {}  # by a blamed request's fingerprint: when its refusal ends
        self._suspicions: dict[int, _Suspicion] = {}  # by request key

    @property
    def suspects(self) -> dict[int, Suspect]:
        return {key: suspicion.suspect for key, suspicion in self._suspicions.items()}

    def record_failure(self, batch: list[BatchMember], cleared: list[int], now: float, from_outside: bool) -> Verdict:
        """Suspect or blame the requests of a failing step. `cleared` has the suspects that got past their point."""
        expires_at = now + REMEMBER_SECONDS
        earlier = self._suspicions.pop(batch[0].suspect_key, None) if len(batch) == 1 else None
        self._forget(cleared, now)
        if earlier is None:
            for request in batch:
                self._suspicions[request.key] = _Suspicion(Suspect(request.fingerprint, request.length), expires_at)
            return Verdict()
        [request] = batch
        # One that got further into a long context than the time before may just have been unlucky.
        strikes = 0 if request.end > earlier.furthest_failure else earlier.strikes
        strikes += OUTSIDE_KILL_STRIKES if from_outside else OWN_FAULT_STRIKES
        if strikes < STRIKES_TO_BLAME:
            furthest_failure = max(request.end, earlier.furthest_failure)
            self._suspicions[request.key] = _Suspicion(earlier.suspect, expires_at, furthest_failure, strikes)
            return Verdict(failed_alone=True)
        self.poison_until[request.fingerprint] = expires_at
        return Verdict(failed_alone=True, blamed=request.key)

    def _forget(self, cleared: list[int], now: float) -> None:
        self._suspicions = {
            key: suspicion
            for key, suspicion in self._suspicions.items()
            if suspicion.expires_at > now and key not in cleared
        }
        self.poison_until = {fingerprint: until for fingerprint, until in self.poison_until.items() if until > now}
