"""Finds the build that suits this processor, and runs or records its operations."""

import ctypes
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum
from functools import cache
from importlib.util import find_spec
from typing import NamedTuple

import torch
from torch import Tensor

Code = IntEnum("Code", ["LINEAR", "ATTENTION"], start=0)
Format = IntEnum(
    "Format", ["FLOAT32", "FLOAT16", "BFLOAT16", "BFLOAT16_PAIRS", "UINT4", "UINT8", "TABLE4", "FP8"], start=0
)
FORMATS = {torch.float32: Format.FLOAT32, torch.float16: Format.FLOAT16, torch.bfloat16: Format.BFLOAT16}
DEPTH = 256  # inputs in a block of weights, and the largest head

_INSTRUCTION_BYTES = 24 * 8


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
        "avx512_bf16": capability == "AVX512" and torch.cpu._is_avx512_bf16_supported(),
        "avx512": capability == "AVX512",
        "avx2": capability in ("AVX2", "AVX512"),
    }
    found = {name: find_spec(f"engine.native._{name}") for name in usable if usable[name]}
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
    """Operations with fixed addresses, as a CUDA graph has. It keeps alive every tensor that they name."""

    def __init__(self) -> None:
        self.pieces = [b""]
        self.tensors: list[Tensor] = []

    def cut(self) -> None:
        self.pieces.append(b"")


_tapes: list[Tape] = []


@contextmanager
def recording() -> Iterator[Tape]:
    """Meanwhile operations are written down and not run."""
    _tapes.append(Tape())
    try:
        yield _tapes[-1]
    finally:
        _tapes.pop()


def call(code: Code, *fields: Tensor | float | None) -> None:
    """The fields of the operation's struct, in order. An int is a `long` there, and a float a `double`."""
    layout, values = "q", list[float]()
    for each in fields:
        layout += "d" if type(each) is float else "q"
        values.append(each.data_ptr() if isinstance(each, Tensor) else 0 if each is None else each)
    instruction = struct.pack(layout, code, *values).ljust(_INSTRUCTION_BYTES, b"\0")
    if _tapes:
        _tapes[-1].pieces[-1] += instruction
        _tapes[-1].tensors += [each for each in fields if isinstance(each, Tensor)]
    else:
        build().run(instruction)
