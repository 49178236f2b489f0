"""The engine's side of quarantine. `container.watchdog.quarantine` decides who is a suspect and who is refused.

A suspect was in the step at which an earlier engine failed. It runs alone until it is past that point, so that another
failure can be nobody else's.
"""

from collections.abc import Callable

from mainstay.engine.core.sequence import Sequence
from mainstay.engine.protocol.config import RestartState
from mainstay.engine.protocol.messages import Submit


class Quarantine:
    """Marks the sequences that must run alone. `on_cleared` is given the key of each suspect that proves harmless."""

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
            sequence.alone_until = self._suspects[sequence.suspect_key].length
            sequence.runs_alone = True
            self.clear_if_past(sequence)

    def clear_if_past(self, sequence: Sequence) -> None:
        """Let a suspect join the others once it has more tokens than it had at the failure."""
        if sequence.runs_alone and len(sequence.tokens) > sequence.alone_until:
            if self._suspects.pop(sequence.suspect_key, None):
                self._on_cleared(sequence.suspect_key)
            sequence.runs_alone = False
            sequence.suspect_key = 0
