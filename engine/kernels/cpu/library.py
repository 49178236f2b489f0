"""Finds the build of the compiled kernels that suits this CPU, and runs or records calls to it."""

import ctypes
import struct
import weakref
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from enum import IntEnum
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from mainstay.engine.kernels.cpu import build_files


class Code(IntEnum):
    """The kernels, as csrc/program.cpp numbers them."""

    LINEAR = 0
    ATTENTION = 1
    ADD_NORM = 2
    GATED = 3
    ROTATE_STORE = 4
    FILTER = 5
    CHECKSUM = 6
    CAUSAL_CONV = 7
    SCAN = 8
    ROUTE = 9
    GROUPED_LINEAR = 10
    COMBINE = 11
    LORA = 12
    PENALIZE = 13


class Format(IntEnum):
    """The forms of weights and of cached values, as csrc/lanes.h numbers them."""

    FLOAT32 = 0
    FLOAT16 = 1
    BFLOAT16 = 2
    BFLOAT16_PAIRS = 3
    UINT2 = 4
    UINT3 = 5
    UINT4 = 6
    UINT5 = 7
    UINT6 = 8
    UINT8 = 9
    TABLE4 = 10
    FP8 = 11
    CODEBOOK2 = 12
    CODEBOOK4 = 13


_FORMATS = {torch.float32: Format.FLOAT32, torch.float16: Format.FLOAT16, torch.bfloat16: Format.BFLOAT16}
DEPTH = 256  # inputs in a block of weights
PAIRED_DEPTH = 1024

_INSTRUCTION_BYTES = 32 * 8


def has_pairs() -> bool:
    """Return whether the CPU has AVX-512 BF16, which multiplies a pair of bfloat16 numbers in each lane."""
    return torch.cpu._is_avx512_bf16_supported()


def format_of(dtype: torch.dtype, pairs: bool) -> Format:
    return Format.BFLOAT16_PAIRS if pairs and dtype == torch.bfloat16 else _FORMATS[dtype]


class Build(NamedTuple):
    """The kernels, compiled for one instruction set."""

    name: str
    panel: int  # outputs that are summed together
    library: ctypes.CDLL

    def run(self, program: bytes) -> None:
        self.library.run_program(program, len(program) // _INSTRUCTION_BYTES, torch.get_num_threads())


def builds() -> list[Build]:
    """Return the builds that were compiled and that this CPU can run, best first."""
    capability = torch.backends.cpu.get_cpu_capability()
    usable = {
        "avx512_bf16": capability == "AVX512" and has_pairs(),
        "avx512": capability == "AVX512",
        "avx2": capability in ("AVX2", "AVX512"),
    }
    found = {name: build_files.find(name) for name in usable if usable[name]}
    # torch has loaded its OpenMP by now, and these take the same one, and so the same threads.
    return [Build(name, 16 if name == "avx2" else 32, ctypes.CDLL(str(file))) for name, file in found.items() if file]


@cache
def best() -> Build | None:
    return next(iter(builds()), None)


def build() -> Build:
    found = best()
    assert found
    return found


class Tape:
    """Recorded kernel calls, with fixed addresses. Whoever records must keep alive the tensors that it passed in."""

    def __init__(self, layers_in_a_piece: int) -> None:
        self.pieces = [b""]
        self._layers = 0
        self._layers_in_a_piece = layers_in_a_piece
        self._unused: defaultdict[tuple[int, int], list[Tensor]] = defaultdict(list)

    def end_layer(self) -> None:
        self._layers += 1
        if self._layers % self._layers_in_a_piece == 0:
            self.pieces.append(b"")

    def empty(self, rows: int, columns: int) -> Tensor:
        """Return scratch memory. Calls run in order, so what the recording has let go of can serve a later call."""
        unused = self._unused[rows, columns]
        memory = unused.pop() if unused else torch.empty(rows, columns)
        lent = memory.numpy()
        weakref.finalize(lent, unused.append, memory)
        return torch.from_numpy(lent)


_tape: ContextVar[Tape | None] = ContextVar("tape", default=None)  # so that other threads' calls are not recorded


@contextmanager
def recording(layers_in_a_piece: int) -> Iterator[Tape]:
    """Record the kernel calls that are made inside, and run none of them."""
    tape = Tape(layers_in_a_piece)
    token = _tape.set(tape)
    try:
        yield tape
    finally:
        _tape.reset(token)


def empty(rows: int, columns: int) -> Tensor:
    tape = _tape.get()
    return tape.empty(rows, columns) if tape else torch.empty(rows, columns)


def call(code: Code, *fields: Tensor | float | None) -> None:
    """Run or record a kernel. `fields` are those of its struct in csrc/: an int is a `long`, and a float a `double`."""
    layout = "q" + "".join(["d" if type(field) is float else "q" for field in fields])
    values = [field.data_ptr() if type(field) is Tensor else 0 if field is None else field for field in fields]
    instruction = struct.pack(layout, code, *values).ljust(_INSTRUCTION_BYTES, b"\0")
    if tape := _tape.get():
        tape.pieces[-1] += instruction
    else:
        build().run(instruction)
