"""The attention back ends, by the names that `/info` shows."""

from typing import Any

from mainstay.engine.attention.base import AttentionBackend
from mainstay.engine.attention.cpu import CpuAttention
from mainstay.engine.attention.flash import FlashAttention
from mainstay.engine.attention.gather import GatherAttention
from mainstay.engine.attention.in_place import InPlaceAttention
from mainstay.engine.attention.reference import ReferenceAttention
from mainstay.engine.attention.torch_flash import TorchFlashAttention
from mainstay.engine.attention.triton import TritonAttention
from mainstay.engine.attention.triton_cudnn import TritonCudnnAttention
from mainstay.engine.attention.triton_flash import TritonFlashAttention

_ALL: list[type[AttentionBackend[Any]]] = [
    TritonCudnnAttention,
    TritonFlashAttention,
    FlashAttention,
    TorchFlashAttention,
    TritonAttention,
    CpuAttention,
    InPlaceAttention,
    GatherAttention,
    ReferenceAttention,
]
BACK_ENDS = {back_end.name: back_end for back_end in _ALL}
