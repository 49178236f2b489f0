"""Which adapters a server has, as a function of a list of events. It has no file and takes no lock.

Every process applies the same events in the same order. So all agree on which of two racing events has lost.
"""

from typing import Literal

from msgspec import Struct

from mainstay.engine.protocol.adapter import Adapter

MAX_ADAPTERS = 4096
# A copy starts on a huge page, so that freeing it touches no neighbour. The gaps take no memory.
_ALIGNMENT = 2 << 20


class SetLimit(Struct, tag=True):
    """Says how much memory all copies together may take."""

    size_bytes: int


class Reserve(Struct, tag=True):
    """Asks for room for a copy of an adapter's files. It loses if the copy would pass a limit."""

    copy_id: int
    size_bytes: int


class Register(Struct, tag=True, frozen=True):
    """Gives a whole copy its name. It loses if the name is taken."""

    name: str
    copy_id: int
    adapter: Adapter
    src: str
    preload: bool = True


class Update(Struct, tag=True):
    """Replaces a registration with one of the same copy. It loses if the name has gone to another since."""

    registration: Register


class Unregister(Struct, tag=True):
    """Takes a copy's name away. Requests that have the copy keep it."""

    name: str
    copy_id: int


class Free(Struct, tag=True):
    """Says that a copy's memory has been given back."""

    copy_id: int


Event = SetLimit | Reserve | Register | Update | Unregister | Free


class Copy(Struct):
    """A range of the store's file. None is ever used twice."""

    offset: int
    size_bytes: int
    stage: Literal["reserved", "registered", "unregistered"] = "reserved"


class Registry:
    """The registered adapters by name, and all copies that take memory."""

    def __init__(self) -> None:
        self.limit_bytes = 0
        self.used_bytes = 0
        self.registrations: dict[str, Register] = {}
        self.copies: dict[int, Copy] = {}
        self.unnamed: set[int] = set()  # the copies that are not registered yet, or no longer
        self._next_offset = 0

    def apply(self, event: Event) -> None:
        match event:
            case SetLimit(size_bytes):
                self.limit_bytes = size_bytes
            case Reserve(copy_id, size_bytes) if self._has_room(size_bytes):
                self.copies[copy_id] = Copy(self._next_offset, size_bytes)
                self.unnamed.add(copy_id)
                self.used_bytes += size_bytes
                self._next_offset += (size_bytes // _ALIGNMENT + 1) * _ALIGNMENT
            case Register(name, copy_id) if name not in self.registrations:
                self.registrations[name] = event
                self.copies[copy_id].stage = "registered"
                self.unnamed.remove(copy_id)
            case Update(registration) if self.names(registration.name, registration.copy_id):
                self.registrations[registration.name] = registration
            case Unregister(name, copy_id) if self.names(name, copy_id):
                del self.registrations[name]
                self.copies[copy_id].stage = "unregistered"
                self.unnamed.add(copy_id)
            case Free(copy_id) if copy_id in self.unnamed:
                self.used_bytes -= self.copies.pop(copy_id).size_bytes
                self.unnamed.remove(copy_id)

    def names(self, name: str, copy_id: int) -> bool:
        """Tell whether this name stands for this copy."""
        return name in self.registrations and self.registrations[name].copy_id == copy_id

    def _has_room(self, size_bytes: int) -> bool:
        return len(self.copies) < MAX_ADAPTERS and self.used_bytes + size_bytes <= self.limit_bytes
