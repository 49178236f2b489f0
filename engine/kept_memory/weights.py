"""Keeps a loaded model: its weights in read-only segments, and all else as a pickle that refers to them.

So a later process gets the model in its final form, without reading, converting or copying a weight.
"""

import io
import os
import pickle
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from functools import cache
from typing import Any, NamedTuple

import msgspec
import structlog
import torch
from torch import Tensor

from mainstay.engine.device.hardware import Hardware
from mainstay.engine.kept_memory.base import Memory, Segment
from mainstay.engine.kept_memory.host import HugePages
from mainstay.engine.kernels.matmul import are_opaque
from mainstay.engine.layers.base import Module
from mainstay.engine.models.base import Model
from mainstay.engine.protocol.fd_store import FdStore, create_memfd

log = structlog.get_logger(target="engine")

# While a segment is filled its weights are in memory twice, so each has about this share of them.
_SEGMENTS = 32
_LEAST_SEGMENT_BYTES = 64 << 20
_ALIGNMENT = 256


class _Place(NamedTuple):
    """Where a tensor lies."""

    segment: int
    offset: int
    dtype: torch.dtype
    shape: tuple[int, ...]

    def view(self, mapped: Tensor) -> Tensor:
        size = torch.Size(self.shape).numel() * self.dtype.itemsize
        return mapped[self.offset : self.offset + size].view(self.dtype).view(self.shape)


def find(memory: Memory, store: FdStore) -> Model | None:
    """Return the model that the store holds, or None if it is empty."""
    with store.peek() as stored:
        if stored is None:
            return None
        pickle_file, *descriptors = stored.descriptors
        sizes = msgspec.json.decode(stored.data, type=list[int])
        mapped = [memory.map(segment, writable=False) for segment in map(Segment, descriptors, sizes)]
        pickled = os.pread(pickle_file, os.fstat(pickle_file).st_size, 0)

    @cache  # so that a tensor which two layers shared is one again
    def tensor_at(place: _Place) -> Tensor:
        return place.view(mapped[place.segment])

    class Unpickler(pickle.Unpickler):
        persistent_load = staticmethod(tensor_at)

    model: Model = Unpickler(io.BytesIO(pickled)).load()
    return model


class WeightKeeper:
    """Moves a model's weights into kept memory while it loads, and then stores it. If that fails, it still loads."""

    def __init__(self, memory: Memory, store: FdStore, hardware: Hardware, weight_bytes: int) -> None:
        self._memory = memory
        self._store = store
        self._hardware = hardware
        self._segment_bytes = max(weight_bytes // _SEGMENTS, _LEAST_SEGMENT_BYTES)
        self._segments: list[Segment] = []
        self._places: dict[int, _Place] = {}  # by address
        self._descriptors = ExitStack()
        self._failure: OSError | None = None

    def moving(self, parts: Iterable[Module]) -> Iterator[Module]:
        """Yield each part. Once the caller has put it on the device, move its weights."""
        unmoved: dict[int, Tensor] = {}  # by identity, since parts may share one
        for part in parts:
            yield part
            unmoved |= {id(tensor): tensor for tensor in part.named_tensors().values() if self._needs_moving(tensor)}
            if sum(tensor.nbytes for tensor in unmoved.values()) >= self._segment_bytes:
                self._try_to_move(list(unmoved.values()))
                unmoved = {}
        self._try_to_move(list(unmoved.values()))

    def store(self, model: Model) -> Model:
        """Store the model, and return it as a later process would find it."""
        with self._descriptors:
            if are_opaque(model.matmuls()):
                log.info("Only the standby keeps the weights", reason="torch holds them in a form of its own")
                return model
            try:
                if self._failure:
                    raise self._failure
                self._put(model)
                return find(self._memory, self._store) or model
            except OSError as error:
                self._store.clear()
                log.warning("The weights cannot be kept", reason=str(error))
                return model

    def _needs_moving(self, tensor: Tensor) -> bool:
        return not tensor.is_mkldnn and tensor.numel() > 0 and tensor.data_ptr() not in self._places

    def _try_to_move(self, tensors: list[Tensor]) -> None:
        if tensors and not self._failure:
            try:
                self._move(tensors)
            except OSError as error:
                self._failure = error

    def _move(self, tensors: list[Tensor]) -> None:
        """Copy the tensors into a new segment, and make each of them, in place, a read-only view of its copy."""
        places = []
        size = 0
        for tensor in tensors:
            places.append(_Place(len(self._segments), size, tensor.dtype, tuple(tensor.shape)))
            size += tensor.nbytes + -tensor.nbytes % _ALIGNMENT
        segment = self._memory.create(size)
        self._descriptors.callback(os.close, segment.descriptor)
        self._fill(segment, tensors, places)
        read_only = self._memory.map(segment, writable=False)
        self._segments.append(segment)
        for tensor, place in zip(tensors, places, strict=True):
            torch.utils.swap_tensors(tensor, place.view(read_only))
            self._places[tensor.data_ptr()] = place

    def _fill(self, segment: Segment, tensors: list[Tensor], places: list[_Place]) -> None:
        writable = self._memory.map(segment, writable=True)
        if not self._hardware.is_gpu:
            HugePages().cover(writable.data_ptr(), segment.size)
        for tensor, place in zip(tensors, places, strict=True):
            place.view(writable).copy_(tensor)
        self._hardware.synchronize()  # before it is unmapped

    def _put(self, model: Model) -> None:
        places = self._places

        class Pickler(pickle.Pickler):
            def persistent_id(self, value: Any) -> _Place | None:
                if not isinstance(value, Tensor) or not value.is_contiguous():
                    return None
                place = places.get(value.data_ptr())
                return place._replace(dtype=value.dtype, shape=tuple(value.shape)) if place else None

        with os.fdopen(create_memfd("model"), "wb") as file:
            Pickler(file).dump(model)
            file.flush()
            sizes = msgspec.json.encode([segment.size for segment in self._segments])
            self._store.put(sizes, [file.fileno(), *(segment.descriptor for segment in self._segments)])
