"""The engine's side of quarantine. `container.watchdog.quarantine` decides who is a suspect and who is refused.

A suspect was in the step at which an earlier engine failed, and stays one until it is past that point. After one
failure it runs with everybody else. Suspects that fail again form a *cohort*, which runs apart, one half at a time.
"""

from collections.abc import Callable

from mainstay.engine.core.sequence import Sequence
from mainstay.engine.protocol.config import RestartState
from mainstay.engine.protocol.messages import Submit


def next_trial(running: list[Sequence], newest_first: bool) -> list[Sequence]:
    """Return the first half of one cohort, or nothing if no running sequence is in one.

    If the half passes, it is cleared, and half of the rest comes next. If it fails, it becomes the newest cohort. So
    the older ones are likely to be harmless, and trying them first lets most bystanders go on.

    Sequences with one fingerprint are tried one at a time. A suspect's repeats follow it into each new cohort, so one
    that counted them all might never get smaller.
    """
    cohorts = {sequence.cohort for sequence in running if sequence.cohort}
    if not cohorts:
        return []
    cohort = max(cohorts) if newest_first else min(cohorts)
    by_fingerprint: dict[int, Sequence] = {}
    for sequence in running:
        if sequence.cohort == cohort:
            by_fingerprint.setdefault(sequence.request.fingerprint, sequence)
    members = list(by_fingerprint.values())
    return members[: max(len(members) // 2, 1)]


def runs_between_trials(sequence: Sequence) -> bool:
    """Return whether it does. A new arrival waits, or a stream of them could end each engine before its trial."""
    has_run = sequence.started or sequence.request.computed or sequence.suspect_key
    return bool(has_run) and not sequence.cohort


class Quarantine:
    """Marks the sequences that are suspects. `on_cleared` is given the key of each that proves harmless."""

    def __init__(self, restart_state: RestartState, on_cleared: Callable[[int], None]) -> None:
        self._suspects = dict(restart_state.suspects)
        self._poison_until = restart_state.poison_until
        self._on_cleared = on_cleared

    def refuses(self, request: Submit, now: float) -> bool:
        return request.fingerprint in self._poison_until and now < self._poison_until[request.fingerprint]

    def admit(self, sequence: Sequence) -> None:
        """Mark a new sequence, if it is a suspect or a repeat of one."""
        request = sequence.request
        # A caller who gave up during a long heal sends the same request again, under a new key.
        keys = [key for key, suspect in self._suspects.items() if suspect.fingerprint == request.fingerprint]
        if keys:
            sequence.suspect_key = request.key if request.key in keys else keys[0]
            suspect = self._suspects[sequence.suspect_key]
            sequence.suspect_until = suspect.length
            sequence.cohort = suspect.cohort
            self.clear_if_past(sequence)

    def clear_if_past(self, sequence: Sequence) -> None:
        """Clear a suspect once it has more tokens than it had at the failure."""
        if sequence.suspect_key and len(sequence.tokens) > sequence.suspect_until:
            if self._suspects.pop(sequence.suspect_key, None):
                self._on_cleared(sequence.suspect_key)
            sequence.suspect_key = 0
            sequence.cohort = 0
