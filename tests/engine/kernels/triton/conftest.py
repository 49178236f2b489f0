import pytest
import torch

from mainstay.engine.device import hardware
from mainstay.engine.kernels import selfcheck
from mainstay.engine.protocol.config import EngineConfig
from tests.engine.attention.ragged import LikeAGpu, shape_of

pytest.importorskip("triton")


@pytest.fixture(autouse=True)
def one_tile_on_the_long_prefix(monkeypatch):
    """The interpreter is slow, and reads the self-check's prefix once for each tile."""
    if not torch.cuda.is_available():
        monkeypatch.setattr(selfcheck, "_CHUNK_TOKENS", 9)


@pytest.fixture(params=["float16", "bfloat16" if torch.cuda.is_available() else "float32"])
def card(request):
    """The GPU if there is one, else Triton's interpreter, whose bfloat16 is wrong."""
    if not torch.cuda.is_available():
        return LikeAGpu(torch.device("cpu"), getattr(torch, request.param), processors=2)
    return hardware.detect(EngineConfig(shape_of(1, 1, 64), [], 1, 1, 0, 1, dtype=request.param, gpus=1))
