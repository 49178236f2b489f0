"""Attention over the paged KV pool: one interface, several back ends, and a reference."""

from engine.attention.base import AttentionBackend
from engine.attention.cpu import CpuAttention
from engine.attention.flash import FlashAttention
from engine.attention.gather import GatherAttention
from engine.attention.in_place import InPlaceAttention
from engine.attention.reference import ReferenceAttention
from engine.attention.torch_flash import TorchFlashAttention
from engine.attention.triton import TritonAttention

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
