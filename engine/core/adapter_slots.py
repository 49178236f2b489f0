"""Decides which LoRA adapters are on the device. A sequence is scheduled only once its adapter has a slot there.

It holds that slot until it ends, so the scheduler may mix its sequences freely. An adapter that is missing takes the
slot of the least recently used one. If all are held, that slot is closed to later arrivals until it is free, so nobody
waits for ever.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import count
from typing import NamedTuple, Protocol

from mainstay.engine.core.preparation import PreparationFailed, Preparer
from mainstay.engine.core.sequence import Priority, Sequence
from mainstay.engine.protocol.adapter import Adapter

_REMEMBERED_SIZES = 4096


class LoadResult(NamedTuple):
    """How a load has ended. The adapter is in its slot if there is no error, and its size was within the room."""

    size: int = 0  # in bytes, on the rank where it is largest
    error: str = ""
    changes_tower: bool = False  # that part of it is not applied, so it is right only for text


class AdapterLoader(Protocol):
    """Loads one adapter at a time, off the step loop. `worker.Worker` is the real one."""

    def load_adapter(self, adapter: Adapter, slot: int, room_bytes: int) -> None: ...

    def finish_adapter(self) -> LoadResult | None:
        """Return the result of the load, or None while it goes on."""

    def unload_adapter(self, slot: int) -> None: ...


@dataclass(eq=False, slots=True)
class _Slot:
    number: int
    adapter: Adapter
    size: int = 0  # until it is loaded, the room that it was given
    changes_tower: bool = False
    last_joined: int = 0
    holders: set[Sequence] = field(default_factory=set)


class AdapterSlots(Preparer):
    """Has `slots` adapters at most on the device, which take `memory_bytes` at most."""

    def __init__(self, loader: AdapterLoader, slots: int, memory_bytes: int) -> None:
        # While this holds, the slots are saved for the requests that an earlier engine was running.
        self.expects_resumes: Callable[[], bool] = lambda: False
        self.loading_for: Sequence | None = None  # the sequence for which the present load was begun
        self._loader = loader
        self._slots = slots
        self._memory_bytes = memory_bytes
        self._loaded: dict[bytes, _Slot] = {}  # by digest
        self._loading: _Slot | None = None
        self._sizes: dict[bytes, int] = {}  # of the adapters that have been read
        self._waiting: dict[Sequence, Adapter] = {}
        self._errors: dict[Sequence, str] = {}
        self._joins = count(1)

    def begin(self, sequence: Sequence) -> bool:
        if adapter := sequence.request.adapter:
            self._waiting[sequence] = adapter
        return adapter is not None

    def is_ready(self, sequence: Sequence) -> bool:
        if error := self._errors.get(sequence):
            raise PreparationFailed(error)
        return sequence not in self._waiting

    def end(self, sequence: Sequence) -> None:
        self._waiting.pop(sequence, None)
        self._errors.pop(sequence, None)
        if sequence is self.loading_for:
            self.loading_for = None
        if (adapter := sequence.request.adapter) and (slot := self._loaded.get(adapter.digest)):
            slot.holders.discard(sequence)

    def update(self) -> None:
        """Go through the waiting sequences in turn. Each joins its slot, or sets one aside for its adapter."""
        if self._loading and (result := self._loader.finish_adapter()):
            self._on_loaded(self._loading, result)
        open_slots = dict(self._loaded)
        missing: dict[bytes, int] = {}  # the sizes of the adapters for which room has been set aside
        for sequence in sorted(self._waiting, key=_turn):
            adapter = self._waiting[sequence]
            if slot := open_slots.get(adapter.digest):
                self._join(sequence, slot)
            elif adapter.digest not in self._loaded and adapter.digest not in missing:
                missing[adapter.digest] = self._sizes.get(adapter.digest, 0)
                closed = self._close_slots(open_slots, missing)
                is_next = len(missing) == 1 and not self._loading and not any(slot.holders for slot in closed)
                if is_next and (_is_resumed(sequence) or not self.expects_resumes()):
                    self.loading_for = sequence
                    self._load(adapter, replacing=closed)

    def _close_slots(self, open_slots: dict[bytes, _Slot], missing: dict[bytes, int]) -> list[_Slot]:
        """Take out of `open_slots` as many as leave room for the missing adapters, and return them.

        Nobody joins a closed slot, so it stays the least recently joined, and is chosen again until it is free.
        """
        closed = []
        while open_slots and (
            len(open_slots) + len(missing) > self._slots
            or sum(slot.size for slot in open_slots.values()) + sum(missing.values()) > self._memory_bytes
        ):
            slot = min(
                open_slots.values(), key=lambda slot: (bool(slot.holders), slot.adapter.pinned, slot.last_joined)
            )
            closed.append(open_slots.pop(slot.adapter.digest))
        return closed

    def _load(self, adapter: Adapter, replacing: list[_Slot]) -> None:
        for slot in replacing:
            del self._loaded[slot.adapter.digest]
            self._loader.unload_adapter(slot.number)
        number = min(set(range(self._slots)) - {slot.number for slot in self._loaded.values()})
        room_bytes = self._memory_bytes - sum(slot.size for slot in self._loaded.values())
        self._loading = _Slot(number, adapter, size=room_bytes)
        self._loader.load_adapter(adapter, number, room_bytes)

    def _on_loaded(self, slot: _Slot, result: LoadResult) -> None:
        self._loading = None
        self.loading_for = None
        digest = slot.adapter.digest
        if error := result.error or self._objection_to(result.size):
            # Only those who named this copy. It may have been freed meanwhile, and another request has a new one.
            for sequence in [sequence for sequence, adapter in self._waiting.items() if adapter == slot.adapter]:
                self._fail(sequence, error)
            return
        if len(self._sizes) >= _REMEMBERED_SIZES:
            self._sizes.clear()
        self._sizes[digest] = result.size
        if result.size > slot.size:  # it is loaded again once there is room
            return
        slot.size = result.size
        slot.changes_tower = result.changes_tower
        self._loaded[digest] = slot
        for sequence in [sequence for sequence, adapter in self._waiting.items() if adapter.digest == digest]:
            self._join(sequence, slot)

    def _objection_to(self, size: int) -> str:
        if size <= self._memory_bytes:
            return ""
        return (
            f"the adapter takes {-(-size // 2**20)} MiB of the device, and {self._memory_bytes >> 20} MiB are set aside"
            " for adapters: raise --lora-memory-mib"
        )

    def _join(self, sequence: Sequence, slot: _Slot) -> None:
        if slot.changes_tower and sequence.request.images:
            self._fail(sequence, "the adapter changes the vision tower, which is not supported: it serves only text")
            return
        slot.adapter = self._waiting.pop(sequence)
        slot.last_joined = next(self._joins)
        slot.holders.add(sequence)
        sequence.adapter_slot = slot.number

    def _fail(self, sequence: Sequence, error: str) -> None:
        del self._waiting[sequence]
        self._errors[sequence] = error


def _is_resumed(sequence: Sequence) -> bool:
    return bool(sequence.request.computed or sequence.request.last_token_at)


def _turn(sequence: Sequence) -> tuple[bool, Priority]:
    return not _is_resumed(sequence), sequence.priority
