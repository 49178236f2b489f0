"""What each stage of the benchmark is told, and how it goes on after a failure."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import msgspec

from bench.report import report


class Job(msgspec.Struct, frozen=True):
    """One model to measure, as a stage's process is told of it."""

    name: str
    folder: str
    scratch: str
    shards: int
    rehearsal: bool
    random_weights: bool
    flags: list[str]

    @property
    def device(self) -> str:
        return "cpu" if self.rehearsal else "cuda"

    @property
    def batches(self) -> tuple[int, ...]:
        return (1, 4) if self.rehearsal else (1, 32, 128)

    @property
    def served(self) -> Path:
        """Where the server's stage leaves what transformers is to repeat."""
        return Path(self.scratch, f"{self.name}.json")

    @property
    def loaded(self) -> Path:
        """Where the loaded heal leaves what the same heal without a spare engine is to repeat."""
        return Path(self.scratch, f"{self.name}-loaded.json")

    def encode(self) -> str:
        return msgspec.json.encode(self).decode()


_errors: list[str] = []


@contextmanager
def attempt(what: str) -> Iterator[None]:
    """Report a failure and go on, so that one run shows all that is wrong."""
    try:
        yield
    except Exception as error:
        traceback.print_exc()
        _errors.append(f"{what}: {type(error).__name__}: {error}")
        report(error="; ".join(_errors))
