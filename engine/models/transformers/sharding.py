"""Tensor parallelism for transformers' modules. A block is known by its children's names; any other stays whole.

A rule may be wrong for a block that only looks familiar, so `proof` tries each kind of block before it is used.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mainstay.engine.distributed.tensor_parallel import TensorParallelRank
from mainstay.engine.models.transformers import skeleton
from mainstay.engine.models.transformers.skeleton import Net


class Cut(NamedTuple):
    """The parts of one dimension of a tensor that a rank holds, end to end."""

    dimension: int
    parts: tuple[slice, ...]

    def of(self, tensor: Tensor) -> Tensor:
        pieces = [tensor.narrow(self.dimension, part.start, part.stop - part.start) for part in self.parts]
        return torch.cat(pieces, self.dimension)

    def shape_of(self, shape: Iterable[int]) -> list[int]:
        sizes = list(shape)
        sizes[self.dimension] = sum(part.stop - part.start for part in self.parts)
        return sizes


@dataclass
class Sharding:
    """One rank's cuts. A matrix that is cut by its inputs has its result summed over the ranks."""

    cuts: dict[str, Cut] = field(default_factory=dict)  # by the path of a tensor, or of a module for all of its own
    blocks: set[str] = field(default_factory=set)  # the kinds that were found and split

    def cut_of(self, path: str, name: str) -> Cut | None:
        return self.cuts.get(f"{path}.{name}") or self.cuts.get(path)


Cuts = dict[str, Cut]  # by a name within the block


def split(net: Net, rank: TensorParallelRank, blocks: Iterable[str]) -> Sharding:
    """Return a rank's cuts of these kinds of block, and set the blocks' own counts of heads to match."""
    sharding = Sharding()
    for block in blocks if rank.world_size > 1 else ():
        for path, module in net.named_modules():
            for name, cut in RULES[block](module, rank).items():
                sharding.cuts[f"{path}.{name}" if name else path] = cut
                sharding.blocks.add(block)
    return sharding


def _has(module: Any, *names: str) -> bool:
    return all(getattr(module, name, None) is not None for name in names)


def _is_linear(module: Any, name: str) -> bool:
    return isinstance(getattr(module, name, None), torch.nn.Linear)


def _outputs(rank: TensorParallelRank, *sections: tuple[int, int]) -> Cut:
    """Return a cut of sections that lie end to end. Each is given as its number of units and a unit's size."""
    parts = []
    offset = 0
    for units, unit_size in sections:
        own = rank.shard(units, unit_size)
        parts.append(slice(offset + own.start, offset + own.stop))
        offset += units * unit_size
    return Cut(0, tuple(parts))


def _by_outputs(linear: Any, units: int, rank: TensorParallelRank) -> Cut:
    return _outputs(rank, (units, linear.out_features // units))


def _by_inputs(linear: Any, units: int, rank: TensorParallelRank) -> Cut:
    return Cut(1, (rank.shard(units, linear.in_features // units),))


def _divide(module: Any, rank: TensorParallelRank, *counts: str) -> None:
    for name in counts:
        if _has(module, name):
            setattr(module, name, max(getattr(module, name) // rank.world_size, 1))


def _attention(module: Any, rank: TensorParallelRank) -> Cuts:
    if not _is_linear(module, "o_proj"):
        return {}
    if skeleton.has_latents(module):
        heads = module.o_proj.in_features // module.v_head_dim
        units = dict.fromkeys(("q_proj", "q_b_proj", "kv_b_proj"), heads)
    elif _has(module, "q_proj", "head_dim", "is_causal"):
        heads = module.o_proj.in_features // module.head_dim
        # A layer with no k_proj reads the KV heads of an earlier one.
        kv_heads = module.k_proj.out_features // module.head_dim if _has(module, "k_proj") else heads
        units = {"q_proj": heads, "k_proj": kv_heads, "v_proj": kv_heads}
    else:
        return {}
    if heads % rank.world_size or any(count % rank.world_size and rank.world_size % count for count in units.values()):
        return {}
    cuts = {name: _by_outputs(getattr(module, name), units[name], rank) for name in units if _has(module, name)}
    if _has(module, "sinks"):
        cuts["sinks"] = _outputs(rank, (heads, 1))
    _divide(module, rank, "num_heads", "num_attention_heads", "num_key_value_heads")
    return cuts | {"o_proj": _by_inputs(module.o_proj, heads, rank)}


def _mlp(module: Any, rank: TensorParallelRank) -> Cuts:
    down = next((name for name in ("down_proj", "output_linear") if _is_linear(module, name)), None)
    if down is None:
        return {}
    width = getattr(module, down).in_features
    if width % rank.world_size:
        return {}
    cuts = {name: _outputs(rank, (width, 1)) for name in ("gate_proj", "up_proj") if _has(module, name)}
    for name in ("gate_up_proj", "input_linear"):
        if _has(module, name):
            cuts[name] = _outputs(rank, (width, 1), (width, 1))
    return cuts | {down: _by_inputs(getattr(module, down), width, rank)} if cuts else {}


def _experts(module: Any, rank: TensorParallelRank) -> Cuts:
    if not skeleton.is_experts(module) or len(module.down_proj) % rank.world_size:
        return {}
    return {"down_proj": _outputs(rank, (len(module.down_proj), 1))}


def _delta_net(module: Any, rank: TensorParallelRank) -> Cuts:
    if not _has(module, "num_k_heads", "conv1d", "out_proj") or module.num_k_heads % rank.world_size:
        return {}
    units = module.num_k_heads
    keys = (units, module.head_k_dim)
    qkv = _outputs(rank, keys, keys, (units, module.value_dim // units))
    per_head = _outputs(rank, (module.num_v_heads, 1))
    cuts = {"conv1d": qkv, "A_log": per_head, "dt_bias": per_head, "out_proj": _by_inputs(module.out_proj, units, rank)}
    if _has(module, "in_proj_qkv"):
        cuts["in_proj_qkv"] = qkv
    for name in ("in_proj_z", "in_proj_b", "in_proj_a", "in_proj_qkvz", "in_proj_ba"):  # each is laid out by key head
        if _has(module, name):
            cuts[name] = _by_outputs(getattr(module, name), units, rank)
    _divide(module, rank, "num_k_heads", "num_v_heads", "key_dim", "value_dim", "conv_dim")
    return cuts


def _mamba2(module: Any, rank: TensorParallelRank) -> Cuts:
    """Split by groups. Only a norm that works group by group allows that."""
    is_mamba2 = _has(module, "n_groups", "in_proj", "conv1d", "norm") and _has(module.norm, "group_size")
    if not is_mamba2 or module.n_groups % rank.world_size:
        return {}
    channels = (module.num_heads, module.head_dim)
    groups = (module.n_groups, module.ssm_state_size)
    heads = (module.num_heads, 1)
    cuts = dict.fromkeys(("A_log", "D", "dt_bias"), _outputs(rank, heads))
    cuts["in_proj"] = _outputs(rank, channels, channels, groups, groups, heads)
    cuts["conv1d"] = _outputs(rank, channels, groups, groups)
    cuts["norm"] = _outputs(rank, channels)
    cuts["out_proj"] = _by_inputs(module.out_proj, module.num_heads, rank)
    _divide(module, rank, "num_heads", "n_groups", "intermediate_size", "conv_dim")
    return cuts


RULES: dict[str, Callable[[Any, TensorParallelRank], Cuts]] = {
    "attention": _attention,
    "mlp": _mlp,
    "experts": _experts,
    "delta_net": _delta_net,
    "mamba2": _mamba2,
}
