"""Rotary position embedding (RoPE). Of the first n elements of a head, which may be all, i is paired with i + n / 2."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from mainstay.engine.protocol.model_config import RopeConfig


class Angles(NamedTuple):
    """The cosines and sines of a batch's positions, each [tokens, 1, rotated size]."""

    cos: Tensor
    sin: Tensor  # with its first half negated


class RotaryEmbedding:
    """One RoPE's frequencies. The layers that rotate alike share it, and so share its angles."""

    def __init__(self, rope: RopeConfig, head_size: int) -> None:
        size = int(head_size * rope.partial_rotary_factor)
        periods = rope.rope_theta ** (torch.arange(0, size, 2, dtype=torch.float32) / size)
        self._frequencies = _scaled_frequencies(rope, periods)
        self._long_frequencies = None
        if rope.rope_type == "longrope":
            self._long_frequencies = 1.0 / (torch.tensor(rope.long_factor) * periods)
        self._attention_factor = rope.attention_factor

    def move_to(self, device: torch.device) -> None:
        self._frequencies = self._frequencies.to(device)
        if self._long_frequencies is not None:
            self._long_frequencies = self._long_frequencies.to(device)

    def angles(self, positions: Tensor, use_long_rope: Tensor | None, dtype: torch.dtype) -> Angles:
        frequencies = self._frequencies
        if use_long_rope is not None and self._long_frequencies is not None:
            frequencies = torch.where(use_long_rope[:, None, None] != 0, self._long_frequencies, frequencies)
        radians = positions[:, None, None] * frequencies
        cos = radians.cos()
        sin = radians.sin()
        if self._attention_factor != 1:
            cos = cos * self._attention_factor
            sin = sin * self._attention_factor
        return Angles(torch.cat([cos, cos], -1).to(dtype), torch.cat([-sin, sin], -1).to(dtype))


def rotate(heads: Tensor, angles: Angles) -> Tensor:
    """Apply RoPE to [tokens, heads, head size]."""
    size = angles.cos.shape[-1]
    if size < heads.shape[-1]:
        return torch.cat([rotate(heads[..., :size], angles), heads[..., size:]], -1)
    partners = heads.roll(size // 2, -1)
    return (heads * angles.cos).addcmul_(partners, angles.sin)


def _scaled_frequencies(rope: RopeConfig, periods: Tensor) -> Tensor:
    frequencies: Tensor = 1.0 / periods
    match rope.rope_type:
        case "linear":
            frequencies /= rope.factor
        case "llama3":
            turns = rope.original_max_position_embeddings * frequencies / (2 * math.pi)
            kept = ((turns - rope.low_freq_factor) / (rope.high_freq_factor - rope.low_freq_factor)).clamp(0, 1)
            frequencies *= kept + (1 - kept) / rope.factor
        case "yarn":
            slowed = _yarn_ramp(rope, size=2 * len(periods))
            frequencies *= 1 - slowed + slowed / rope.factor
        case "longrope":
            frequencies = 1.0 / (torch.tensor(rope.short_factor) * periods)
    return frequencies


def _yarn_ramp(rope: RopeConfig, size: int) -> Tensor:
    """Return how far YaRN slows each pair: from 0 if it turns often in the original length, to 1 if hardly."""

    def pair_with(turns: float) -> float:
        return size * math.log(rope.original_max_position_embeddings / (2 * math.pi * turns), rope.rope_theta) / 2

    first = pair_with(rope.beta_fast)
    last = pair_with(rope.beta_slow)
    if rope.truncate:
        first = math.floor(first)
        last = math.ceil(last)
    first = max(first, 0)
    last = min(last, size - 1)
    return ((torch.arange(size // 2) - first) / (last - first or 1e-3)).clamp(0, 1)
