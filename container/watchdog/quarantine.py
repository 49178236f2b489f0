"""Quarantine: tells a poison request, which breaks the engine, from those that were only in the same batch.

All requests in a failing step are suspects, and go on together. Suspects that are in a failing step again, before they
are past their point, form a cohort. The next engine runs half of a cohort at a time, so each further failure makes a
smaller one. A suspect that fails alone twice is blamed. Only an engine that has passed its warm-up refuses a blamed
request. So if no engine can run, no caller is blamed.

A kill from outside is weaker evidence, since it falls on whoever is running. It is still some: the kernel kills a
process whose step takes too much memory.
"""

from itertools import count
from typing import NamedTuple

from msgspec import structs

from mainstay.engine.protocol.config import Suspect
from mainstay.engine.protocol.heartbeat import BatchMember

REMEMBER_SECONDS = 600.0
OUTSIDE_KILL_STRIKES = 1
OWN_FAULT_STRIKES = 3
STRIKES_TO_BLAME = 2 * OWN_FAULT_STRIKES
# With one poison request, someone is cleared at least by the third engine after a first failure: a whole cohort may
# fail, and then its first half, but not the start of its second half too.
FRUITLESS_FAILURES = 3


class _Suspicion(NamedTuple):
    suspect: Suspect
    expires_at: float
    furthest_failure: int = 0  # the furthest position at which it has failed alone
    strikes: int = 0


class Verdict(NamedTuple):
    """What an engine's failure says of the requests in its step."""

    explained: bool = False  # the step held a suspect, so a request may be the cause rather than the engine
    blamed: int | None = None  # that request's key, once it counts as poison


class Quarantine:
    """Remembers suspect and blamed requests from one engine to the next."""

    def __init__(self) -> None:
        self.poison_until: dict[int, float] = {}  # by a blamed request's fingerprint: when its refusal ends
        self._suspicions: dict[int, _Suspicion] = {}  # by request key
        self._cohorts = count(1)
        self._fruitless_failures = 0  # of suspects, in a row, by engines that cleared nobody

    @property
    def newest_cohort_first(self) -> bool:
        """Whether so many suspects seem to be poison that trying the older cohorts first would only put off blame."""
        return self._fruitless_failures >= FRUITLESS_FAILURES

    @property
    def suspects(self) -> dict[int, Suspect]:
        return {key: suspicion.suspect for key, suspicion in self._suspicions.items()}

    def record_failure(self, batch: list[BatchMember], cleared: list[int], now: float, from_outside: bool) -> Verdict:
        """Suspect or blame the requests of a failing step. `cleared` has the suspects that got past their point."""
        expires_at = now + REMEMBER_SECONDS
        earlier = {request.key: self._suspicions.get(request.suspect_key) for request in batch}
        self._forget([*cleared, *(request.suspect_key for request in batch)], now)
        cohort = next(self._cohorts)
        for request in batch:
            if suspicion := earlier[request.key]:
                suspect = structs.replace(suspicion.suspect, cohort=cohort)
                self._suspicions[request.key] = suspicion._replace(suspect=suspect, expires_at=expires_at)
            else:
                self._suspicions[request.key] = _Suspicion(Suspect(request.fingerprint, request.length), expires_at)
        is_explained = any(earlier.values())
        self._fruitless_failures = self._fruitless_failures + 1 if is_explained and not cleared else 0
        if not is_explained:
            return Verdict()
        if len(batch) > 1:
            return Verdict(explained=True)
        return self._strike(batch[0], from_outside)

    def _strike(self, request: BatchMember, from_outside: bool) -> Verdict:
        """Count a failure of a suspect that ran alone."""
        suspicion = self._suspicions.pop(request.key)
        # One that got further into a long context than the time before may just have been unlucky.
        strikes = 0 if request.end > suspicion.furthest_failure else suspicion.strikes
        strikes += OUTSIDE_KILL_STRIKES if from_outside else OWN_FAULT_STRIKES
        if strikes >= STRIKES_TO_BLAME:
            self.poison_until[request.fingerprint] = suspicion.expires_at
            return Verdict(explained=True, blamed=request.key)
        furthest_failure = max(request.end, suspicion.furthest_failure)
        self._suspicions[request.key] = suspicion._replace(furthest_failure=furthest_failure, strikes=strikes)
        return Verdict(explained=True)

    def _forget(self, keys: list[int], now: float) -> None:
        forgotten = set(keys)
        self._suspicions = {
            key: suspicion
            for key, suspicion in self._suspicions.items()
            if suspicion.expires_at > now and key not in forgotten
        }
        self.poison_until = {fingerprint: until for fingerprint, until in self.poison_until.items() if until > now}
