"""The files through which the supervisor tells the other processes how things stand.

They read files and never ask a process, so `/ping` and `/status` answer at once whoever is stuck.
"""

import os
import signal
import struct
import time
import zlib
from pathlib import Path
from typing import Literal, TypeVar

import msgspec
from msgspec import Struct

from mainstay.engine.protocol.messages import Capacity

State = Literal["starting", "ready", "healing", "draining", "failed", "unsupervised"]
Record = TypeVar("Record")

FINISH_SIGNAL = signal.SIGUSR2  # tells a worker to exit once its replies have been read

_HEADER = struct.Struct("II")  # a record's length and checksum
_READ_ATTEMPTS = 2000


class Gpu(Struct):
    """One rank's GPU, and what NVML says of it."""

    rank: int
    uuid: str
    nvml: dict[str, int | str] = {}


class Incident(Struct):
    """One failure of a process: its cause, the requests that it touched, and how long recovery took."""

    timestamp: str
    cause: str
    detail: str
    engine_pid: int | None
    phase: str
    requests: list[str]
    blamed: list[str]
    stacks: str
    detect_ms: int
    recover_ms: int | None = None  # until a replacement is ready
    duration_ms: int | None = None
    rank: int | None = None  # the one at fault, if that can be told
    gpus: list[Gpu] = []
    process: str = "engine"  # or standby, spare, worker, arbiter or supervisor
    pid: int = 0
    # Of an engine's heal, once the requests that it interrupted run again.
    kept: list[str] | None = None  # of `weights`, `kv_cache` and `spare`
    kept_tokens: int | None = None
    recomputed_tokens: int | None = None
    longest_pause_ms: int | None = None  # between two tokens of one request; 0 if none was generating


class Status(Struct, frozen=True):
    """The server's status, as the supervisor writes it for the workers."""

    state: State = "starting"
    healthy: bool = False
    engine_pids: list[int] = []
    standby_ready: bool = False
    standby_pid: int | None = None
    spare_ready: bool = False
    spare_pids: list[int] = []
    worker_pids: list[int] = []
    arbiter_pid: int | None = None
    restarts: int = 0
    running: int = 0
    kv_tokens_used: int = 0
    incident_counts: dict[str, int] = {}  # the engines', by cause
    process_incident_counts: dict[str, int] = {}  # the others', by process
    degraded: tuple[str, ...] = ()
    failure: str | None = None  # why healing was given up
    capacity: Capacity | None = None  # once the model is loaded
    closing: bool = False  # requests still open must end now

    @property
    def pool_tokens(self) -> int:
        return self.capacity.pool_tokens if self.capacity else 0


class SharedFiles(Struct, frozen=True):
    """What the processes of one server share. The files are in the supervisor's memory, and empty until written."""

    status: Path
    supervisor_heartbeat: Path  # a number that rises while the supervisor runs
    incidents: Path
    model_info: Path
    tokenizer: Path
    engine_config: Path
    restart_state: Path  # these two are the current engine's
    capacity: Path
    journal: Path  # of the KV cache
    notes: Path
    slots: Path  # the concurrency limiter's slots
    adapter_log: Path  # these two are the adapters' store
    adapter_copies: Path
    metrics: list[Path]  # one for each worker, and last the engine's
    engine_socket: str


def write(path: Path, record: object) -> None:
    """Overwrite a record in one system call, which a freeze cannot split. So it needs no lock."""
    data = msgspec.json.encode(record, enc_hook=os.fspath)
    with path.open("r+b", buffering=0) as file:
        file.write(_HEADER.pack(len(data), zlib.crc32(data)) + data)


def read(path: Path, record_type: type[Record]) -> Record:
    """Return the old record or the new one: a reading that overlaps a write fails its checksum, and is taken again."""
    for _ in range(_READ_ATTEMPTS):
        stored = path.read_bytes()
        length, checksum = _HEADER.unpack_from(stored)
        data = stored[_HEADER.size : _HEADER.size + length]
        if zlib.crc32(data) == checksum:
            return msgspec.json.decode(data, type=record_type, dec_hook=lambda _, text: Path(text))
        time.sleep(0.001)
    raise OSError(f"{path} holds no whole record")
