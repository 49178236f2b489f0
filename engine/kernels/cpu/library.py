"""Finds the build that suits this processor, and runs or records its operations."""

import ctypes
import struct
import weakref
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum
from functools import cache
from importlib.util import find_spec
from typing import NamedTuple

import torch
from torch import Tensor

Code = IntEnum("Code", ["LINEAR", "ATTENTION", "ADD_NORM", "GATED", "ROTATE_STORE", "FILTER"], start=0)
Format = IntEnum(
    "Format", ["FLOAT32", "FLOAT16", "BFLOAT16", "BFLOAT16_PAIRS", "UINT4", "UINT8", "TABLE4", "FP8"], start=0
)
_FORMATS = {torch.float32: Format.FLOAT32, torch.float16: Format.FLOAT16, torch.bfloat16: Format.BFLOAT16}
DEPTH = 256  # inputs in a block of weights, and the largest head
PAIRED_DEPTH = 1024

_INSTRUCTION_BYTES = 24 * 8


def has_pairs() -> bool:
    """Whether one instruction multiplies two bfloat16 numbers a lane, by inputs that are rounded to bfloat16 too."""
    return torch.cpu._is_avx512_bf16_supported()


def format_of(dtype: torch.dtype, pairs: bool) -> Format:
    return Format.BFLOAT16_PAIRS if pairs and dtype == torch.bfloat16 else _FORMATS[dtype]


class Build(NamedTuple):
    name: str
    panel: int  # outputs that are summed together
    library: ctypes.CDLL

    def run(self, program: bytes) -> None:
        self.library.run_program(program, len(program) // _INSTRUCTION_BYTES, torch.get_num_threads())


def builds() -> list[Build]:
    """Those that were compiled and that this processor can run, best first."""
    capability = torch.backends.cpu.get_cpu_capability()
    usable = {
        "avx512_bf16": capability == "AVX512" and has_pairs(),
        "avx512": capability == "AVX512",
        "avx2": capability in ("AVX2", "AVX512"),
    }
    found = {name: find_spec(f"mainstay.engine.kernels.cpu._{name}") for name in usable if usable[name]}
    # torch has loaded its OpenMP by now, and these take the same one, and so the same threads.
    return [Build(name, 16 if name == "avx2" else 32, ctypes.CDLL(spec.origin)) for name, spec in found.items() if spec]


@cache
def best() -> Build | None:
    return next(iter(builds()), None)


def build() -> Build:
    found = best()
    assert found
    return found


class Tape:
    """Operations with fixed addresses. Whoever records it keeps alive the tensors that it did not make."""

    def __init__(self, marks_a_piece: int) -> None:
        self.pieces = [b""]
        self._marks, self._marks_a_piece = 0, marks_a_piece
        self._unused: defaultdict[tuple[int, int], list[Tensor]] = defaultdict(list)

    def mark(self) -> None:
        self._marks += 1
        if self._marks % self._marks_a_piece == 0:
            self.pieces.append(b"")

    def empty(self, rows: int, columns: int) -> Tensor:
        """Operations run in order, so memory that the recording has let go of can serve a later one."""
        unused = self._unused[rows, columns]
        memory = unused.pop() if unused else torch.empty(rows, columns)
        lent = memory.numpy()
        weakref.finalize(lent, unused.append, memory)
        return torch.from_numpy(lent)


_tapes: list[Tape] = []


@contextmanager
def recording(marks_a_piece: int) -> Iterator[Tape]:
    """Meanwhile operations are written down and not run."""
    _tapes.append(Tape(marks_a_piece))
    try:
        yield _tapes[-1]
    finally:
        _tapes.pop()


def empty(rows: int, columns: int) -> Tensor:
    return _tapes[-1].empty(rows, columns) if _tapes else torch.empty(rows, columns)


def call(code: Code, *fields: Tensor | float | None) -> None:
    """The fields of the operation's struct, in order. An int is a `long` there, and a float a `double`."""
    layout = "q" + "".join(["d" if type(each) is float else "q" for each in fields])
    values = [each.data_ptr() if type(each) is Tensor else 0 if each is None else each for each in fields]
    instruction = struct.pack(layout, code, *values).ljust(_INSTRUCTION_BYTES, b"\0")
    if _tapes:
        _tapes[-1].pieces[-1] += instruction
    else:
        build().run(instruction)
