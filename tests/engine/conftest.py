import platform
import shutil
import sys

import pytest

from mainstay.engine.kernels.cpu import library


@pytest.fixture(params=["avx2", "avx512", "avx512_bf16"])
def build(request, monkeypatch):
    """Each build of the compiled kernels that this processor can run."""
    builds = {each.name: each for each in library.builds()}
    if (sys.platform, platform.machine()) == ("linux", "x86_64") and shutil.which("g++"):
        assert builds, "the kernels were not compiled: `make install` with pip's --verbose shows why"
    if request.param not in builds:
        pytest.skip(f"this processor has no {request.param}")
    monkeypatch.setattr(library, "best", lambda: builds[request.param])
