"""Rotary position embedding. Of the first n elements of a head, which may be all, i is paired with i + n / 2."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from mainstay.engine.protocol.model_config import RopeConfig


class Angles(NamedTuple):
    """[tokens, 1, rotated size], worked out once a step for all layers that turn alike."""

    cos: Tensor
    sin: Tensor  # with its first half negated


class Frequencies(NamedTuple):
    usual: Tensor
    long: Tensor | None  # longrope's, for every token of a sequence that has outgrown the original length
    gain: float


def frequencies(rotary: RopeConfig, head_size: int, device: torch.device | None = None) -> Frequencies:
    size, original = int(head_size * rotary.partial_rotary_factor), rotary.original_max_position_embeddings
    periods = rotary.rope_theta ** (torch.arange(0, size, 2, dtype=torch.float32) / size)
    usual, long = 1.0 / periods, None
    match rotary.rope_type:
        case "linear":
            usual /= rotary.factor
        case "llama3":
            turns = original * usual / (2 * math.pi)
            kept = ((turns - rotary.low_freq_factor) / (rotary.high_freq_factor - rotary.low_freq_factor)).clamp(0, 1)
            usual *= kept + (1 - kept) / rotary.factor
        case "yarn":
            slowed = _yarn_ramp(rotary, size)
            usual *= 1 - slowed + slowed / rotary.factor
        case "longrope":
            usual = 1.0 / (torch.tensor(rotary.short_factor) * periods)
            long = (1.0 / (torch.tensor(rotary.long_factor) * periods)).to(device)
    return Frequencies(usual.to(device), long, rotary.attention_factor)


def _yarn_ramp(rotary: RopeConfig, size: int) -> Tensor:
    """From 0 for the pairs that turn often within the original length, to 1 for those that hardly do."""
    first, last = (
        size * math.log(rotary.original_max_position_embeddings / (2 * math.pi * turns), rotary.rope_theta) / 2
        for turns in (rotary.beta_fast, rotary.beta_slow)
    )
    if rotary.truncate:
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, size - 1)
    return ((torch.arange(size // 2) - first) / (last - first or 1e-3)).clamp(0, 1)


def angles(positions: Tensor, frequencies: Frequencies, dtype: torch.dtype) -> Angles:
    """~p stands for position p of a sequence that takes the long frequencies."""
    positions = positions[:, None, None]
    turned = positions * frequencies.usual
    if frequencies.long is not None:
        turned = torch.where(positions < 0, ~positions * frequencies.long, turned)
    cos, sin = turned.cos(), turned.sin()
    if frequencies.gain != 1:
        cos, sin = cos * frequencies.gain, sin * frequencies.gain
    return Angles(torch.cat([cos, cos], -1).to(dtype), torch.cat([-sin, sin], -1).to(dtype))


def rotate(heads: Tensor, angles: Angles) -> Tensor:
    size = angles.cos.shape[-1]
    if size < heads.shape[-1]:
        return torch.cat([rotate(heads[..., :size], angles), heads[..., size:]], -1)
    return (heads * angles.cos).addcmul_(heads.roll(size // 2, -1), angles.sin)
