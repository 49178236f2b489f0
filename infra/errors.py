"""The error that every command reports to the user."""

from collections.abc import Sequence


class CommandError(Exception):
    """One line that says what is wrong and what to do, and the container's last log lines if they bear on it."""

    def __init__(self, message: str, log: Sequence[str] = ()) -> None:
        super().__init__(message)
        self.log = list(log)
