"""The private folder through which the supervisor tells the workers how things stand.

They read files and never ask a process, so `/ping` and `/status` answer at once whoever is stuck.
"""

from pathlib import Path
from typing import Literal, TypeVar

import msgspec
from msgspec import Struct

from engine.messages import Capacity

State = Literal["starting", "ready", "healing", "draining", "failed"]
Record = TypeVar("Record")


class Gpu(Struct):
    rank: int
    uuid: str
    nvml: dict[str, int | str] = {}


class Incident(Struct):
    timestamp: str
    cause: str
    detail: str
    engine_pid: int
    phase: str
    requests: list[str]
    blamed: list[str]
    stacks: str
    detect_ms: int
    recover_ms: int | None = None  # until a replacement is ready
    duration_ms: int | None = None
    rank: int | None = None  # the one at fault, if that can be told
    gpus: list[Gpu] = []


class Status(Struct, frozen=True):
    state: State = "starting"
    healthy: bool = False
    engine_pids: list[int] = []
    standby_ready: bool = False
    standby_pid: int | None = None
    restarts: int = 0
    running: int = 0
    kv_tokens_used: int = 0
    incident_counts: dict[str, int] = {}
    degraded: tuple[str, ...] = ()
    capacity: Capacity | None = None
    closing: bool = False  # requests still open must end now

    @property
    def pool_tokens(self) -> int:
        return self.capacity.pool_tokens if self.capacity else 0


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.settings = path / "settings.json"
        self.status = path / "status.json"
        self.incidents = path / "incidents.json"
        self.card = path / "card.json"
        self.tokenizer = path / "tokenizer.json"
        self.engine_settings = path / "engine.json"
        self.engine_socket = path / "engine.sock"
        self.places = path / "places"
        self.metrics = path / "metrics"


def write(path: Path, record: object) -> None:
    """A reader sees the old record or the new one, never a part."""
    draft = path.with_suffix(".draft")
    draft.write_bytes(msgspec.json.encode(record))
    draft.replace(path)


def read(path: Path, kind: type[Record]) -> Record:
    return msgspec.json.decode(path.read_bytes(), type=kind)
