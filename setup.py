"""Builds the CPU kernels, once for each instruction set. Without a C++ compiler the install goes on without them.

With BUILD_CPU_KERNELS=false, the wheel has none and fits every system.
"""

import os
import platform
import sys
from pathlib import Path

from setuptools import Extension, setup

TARGETS = {"avx2": "haswell", "avx512": "skylake-avx512", "avx512_bf16": "cooperlake"}
SOURCE = Path("engine/kernels/cpu/csrc")
# The kernels say where they fuse a multiply and an add, so that every row is rounded alike.
FLAGS = ["-std=c++17", "-O2", "-g0", "-fopenmp", "-fvisibility=hidden", "-ffp-contract=off"]
HAS_KERNELS = (sys.platform, platform.machine()) == ("linux", "x86_64") and os.getenv("BUILD_CPU_KERNELS") != "false"

setup(
    ext_modules=[
        Extension(
            f"mainstay.engine.kernels.cpu._{name}",
            sources=[str(SOURCE / "program.cpp")],
            depends=[str(header) for header in SOURCE.glob("*.h")],
            extra_compile_args=[*FLAGS, f"-march={target}"],
            extra_link_args=["-fopenmp"],
            optional=True,
            py_limited_api=True,  # ctypes loads them, so one build serves every version of Python
        )
        for name, target in TARGETS.items()
        if HAS_KERNELS
    ],
    package_data={"mainstay.engine.kernels.cpu": ["csrc/*"]},  # a start compares the builds with it
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
