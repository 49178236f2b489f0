"""Attention over the paged KV pool: one interface, several back ends, and a reference."""

from mainstay.engine.attention.base import AttentionBackend
from mainstay.engine.attention.cpu import CpuAttention
from mainstay.engine.attention.flash import FlashAttention
from mainstay.engine.attention.gather import GatherAttention
from mainstay.engine.attention.in_place import InPlaceAttention
from mainstay.engine.attention.reference import ReferenceAttention
from mainstay.engine.attention.torch_flash import TorchFlashAttention
from mainstay.engine.attention.triton import TritonAttention

BACK_ENDS: dict[str, type[AttentionBackend]] = {
    each.name: each
    for each in (
        FlashAttention,
        TorchFlashAttention,
        TritonAttention,
        CpuAttention,
        InPlaceAttention,
        GatherAttention,
        ReferenceAttention,
    )
}
