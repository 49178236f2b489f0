"""The heartbeat: a process writes its progress to shared memory, and the watchdog reads it without that process's help.

There is no lock, since the writer may freeze while holding it. A reading taken in the middle of a write is corrected
by the next one, and those that matter are taken when the writer has stopped.
"""

import mmap
import struct
from enum import IntEnum
from pathlib import Path
from typing import NamedTuple, Self
from uuid import UUID


class Phase(IntEnum):
    """What a process is doing."""

    IMPORTING = 0
    LOADING = 1
    WARMING = 2
    IDLE = 3
    PLAN = 4
    FORWARD = 5
    SAMPLE = 6
    COMMIT = 7
    DEVICE = 8  # waiting for a step that the device has been handed
    SPARE = 9  # started, and waiting to be promoted
    IMAGE = 10  # encoding one, between two steps


class BatchMember(NamedTuple):
    """A request in the current step."""

    key: int
    fingerprint: int
    length: int  # the tokens that it has
    end: int  # how far the step computes them
    suspect_key: int  # the key of the suspect that it is or repeats, or 0


class Progress(NamedTuple):
    """One reading of a heartbeat."""

    pid: int = 0
    beats: int = 0  # rises with each piece of finished work and each turn of an idle loop, never by a timer
    phase: int = Phase.IMPORTING
    ready: int = 0
    start_refused: int = 0  # it cannot start as it was asked to, and has logged why
    members: int = 0  # of the current batch
    cleared: int = 0  # suspects
    work: int = 0  # of the current step, in tokens
    last_work: int = 0  # these two are of the last finished step
    last_microseconds: int = 0
    arrivals: int = 0
    steps: int = 0
    tokens: int = 0  # these two count only what callers got
    finished: int = 0
    running: int = 0
    pages_used: int = 0
    once_ms: int = 0  # the part of its start that no replacement will repeat
    head_start_ms: int = 0  # the part of its start that came before it was watched, which a replacement will repeat
    collectives_entered: int = 0  # how many collectives it has entered; a rank that is stuck falls behind the others
    device_fault: int = 0  # it is ending because of one
    nan_step: int = 0  # the latest step whose logits were not finite, counting from 1
    is_spare: int = 0  # the supervisor's to write: it clears this to promote a spare engine
    kept_weights: int = 0  # these two say whether it found them in memory
    kept_cache: int = 0
    kept_tokens: int = 0  # these three are of the requests that it has resumed
    recomputed_tokens: int = 0
    longest_pause_ms: int = 0
    resumed: int = 0  # all of those run again, so the three are final
    gpu_high: int = 0  # the two halves of its GPU's UUID
    gpu_low: int = 0

    @property
    def gpu(self) -> str | None:
        number = self.gpu_high << 64 | self.gpu_low
        return f"GPU-{UUID(int=number)}" if number else None


_FIELD = {name: index for index, name in enumerate(Progress._fields)}
_MEMBER = struct.Struct("5Q")
_KEY = struct.Struct("Q")
_HEADER_BYTES = 8 * len(_FIELD)
_MAX_CLEARED = 4096


class Heartbeat:
    """One process's shared memory: the fields of `Progress`, the current batch, and at its end the cleared suspects."""

    def __init__(self, buffer: mmap.mmap | bytearray) -> None:
        self._buffer = buffer
        self._fields = memoryview(buffer)[:_HEADER_BYTES].cast("Q")

    @staticmethod
    def blank(max_batch_size: int) -> bytearray:
        """Return memory for a heartbeat. It has room for two steps in flight, an image and an adapter's load."""
        return bytearray(_HEADER_BYTES + (2 * max_batch_size + 2) * _MEMBER.size + _MAX_CLEARED * _KEY.size)

    @classmethod
    def open(cls, path: Path) -> Self:
        with path.open("r+b") as file:
            return cls(mmap.mmap(file.fileno(), 0))

    def beat(self) -> None:
        self.add("beats")

    def add(self, name: str, amount: int = 1) -> None:
        """Add to a counter."""
        self._fields[_FIELD[name]] += amount

    def set(self, **fields: int) -> None:
        """Write these fields of `Progress`, and beat."""
        for name, value in fields.items():
            self._fields[_FIELD[name]] = value
        self.beat()

    def set_batch(self, members: list[BatchMember], work: int, phase: Phase = Phase.FORWARD) -> None:
        for index, member in enumerate(members):
            _MEMBER.pack_into(self._buffer, _HEADER_BYTES + index * _MEMBER.size, *member)
        self.set(members=len(members), work=work, phase=phase)

    def set_gpu(self, uuid: UUID) -> None:
        self.set(gpu_high=uuid.int >> 64, gpu_low=uuid.int % 2**64)

    def add_cleared(self, key: int) -> None:
        """Note a suspect that has proved harmless. One for which there is no room only stays a suspect for longer."""
        if (cleared := self.read().cleared) < _MAX_CLEARED:
            _KEY.pack_into(self._buffer, len(self._buffer) - (cleared + 1) * _KEY.size, key)
            self.add("cleared")

    def cleared(self) -> list[int]:
        """Return the keys of the suspects that have proved harmless."""
        start = len(self._buffer) - self.read().cleared * _KEY.size
        return [key for (key,) in _KEY.iter_unpack(self._buffer[start:])]

    def read(self) -> Progress:
        return Progress(*self._fields)

    def members(self) -> list[BatchMember]:
        end = _HEADER_BYTES + self.read().members * _MEMBER.size
        return [BatchMember(*fields) for fields in _MEMBER.iter_unpack(self._buffer[_HEADER_BYTES:end])]
