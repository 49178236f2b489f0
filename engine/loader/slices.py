"""One rank's slice of a checkpoint, on the host, with the matrices that share an input joined."""

from collections.abc import Iterable, Iterator
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from mainstay.engine.distributed.tensor_parallel import TensorParallelRank, local
from mainstay.engine.loader.safetensors import WHOLE, CheckpointReader
from mainstay.engine.protocol.model_config import ModelConfig
from mainstay.engine.quantization.weight import Codes, Weight, joined

# Beside a vision tower, the decoder and its head have had two pairs of names.
_NESTED = {"language_model.model": "language_model.lm_head", "model.language_model": "lm_head"}


class Matrix(NamedTuple):
    parts: list[Weight]  # their outputs lie side by side
    bias: Tensor | None = None


class LayerSlice(NamedTuple):
    attention_norm: Tensor
    qkv: Matrix
    out: Matrix
    mlp_norm: Tensor
    gate_up: Matrix
    down: Matrix
    head_norms: Tensor | None = None  # for queries, then for keys
    out_norm: Tensor | None = None
    down_norm: Tensor | None = None


class Slice(NamedTuple):
    shape: ModelConfig  # as this rank sees it
    share: TensorParallelRank
    embedding: Weight
    head: Weight | None  # none where the embedding serves
    final_norm: Tensor
    layers: Iterable[LayerSlice]


def read(shape: ModelConfig, weights: CheckpointReader, share: TensorParallelRank) -> Slice:
    """Layers are read as they are asked for, so that the host need not hold them all."""
    own = local(shape, share.ranks)

    def table(name: str) -> Weight:
        """Every rank has as many rows. Those past the vocabulary are never looked up, and their logits are cut off."""
        rows = weights.matrix(name, shape.vocab_size, shape.hidden_size, share.of(shape.vocab_size))
        if missing := own.vocab_size - len(rows.codes if isinstance(rows, Codes) else rows):
            rows = rows[torch.arange(own.vocab_size).clamp(max=own.vocab_size - missing - 1), :]
        return joined([rows])[0]

    root = next((each for each in _NESTED if f"{each}.norm.weight" in weights), "model")
    names = [f"{root}.embed_tokens", _NESTED.get(root, "lm_head")]
    if shape.tied_embeddings:  # either may be the one that was saved
        names = [name for name in names if f"{name}.weight" in weights] or names
    embedding, *head = map(table, names)
    final_norm = _norm(shape, weights, f"{root}.norm", shape.hidden_size)
    return Slice(own, share, embedding, head[0] if head else None, final_norm, _layers(shape, weights, share, root))


def _norm(shape: ModelConfig, weights: CheckpointReader, module: str, size: int) -> Tensor:
    return weights.take(f"{module}.weight", size).float() + shape.norm_offset


def _mlp_order(weights: CheckpointReader, module: str, shape: ModelConfig) -> Tensor | None:
    """Where the down projection's groups are scattered, the order of the MLP's width that gathers them.

    Any order gives the same result. In the saved one, each rank would hold a few inputs of every group.
    """
    row = weights.matrix(module, shape.hidden_size, shape.mlp_size, slice(0, 1))
    return row.groups.argsort(stable=True) if isinstance(row, Codes) and (row.groups.diff() < 0).any() else None


def _layers(
    shape: ModelConfig, weights: CheckpointReader, share: TensorParallelRank, root: str
) -> Iterator[LayerSlice]:
    hidden = shape.hidden_size
    queries = shape.heads * shape.head_size, share.of(shape.heads, shape.head_size)
    keys = shape.kv_heads * shape.head_size, share.of(shape.kv_heads, shape.head_size)

    def by_outputs(
        module: str, fused_name: str, biased: bool, picked: Tensor | slice = WHOLE, **outputs: tuple[int, slice]
    ) -> Matrix:
        cuts = [(f"{module}.{name}", size, at) for name, (size, at) in outputs.items()]
        if shape.fused_projections:
            *firsts, total = accumulate((size for _, size, _ in cuts), initial=0)
            moved = (slice(first + at.start, first + at.stop) for first, (_, _, at) in zip(firsts, cuts, strict=True))
            cuts = [(f"{module}.{fused_name}", total, at) for at in moved]
        parts = joined([weights.matrix(name, size, hidden, at)[picked, WHOLE] for name, size, at in cuts])
        biases = [weights.take(f"{name}.bias", size)[at][picked] for name, size, at in cuts if biased]
        return Matrix(parts, torch.cat(biases) if biased else None)

    def by_inputs(module: str, biased: bool, size: int, at: slice, picked: Tensor | slice = WHOLE) -> Matrix:
        """The ranks' results are summed, so only one of them adds the bias."""
        bias = weights.take(f"{module}.bias", hidden) if biased else None
        return Matrix(
            joined([weights.matrix(module, hidden, size, columns=at)[WHOLE, picked]]), None if share.rank else bias
        )

    def norm(module: str, size: int = hidden) -> Tensor:
        return _norm(shape, weights, module, size)

    for index in range(shape.layers):
        at = f"{root}.layers.{index}"
        head_norms = [norm(f"{at}.self_attn.{each}_norm", shape.head_size) for each in "qk" if shape.head_norms]
        own, order = share.of(shape.mlp_size), _mlp_order(weights, f"{at}.mlp.down_proj", shape)
        mlp = shape.mlp_size, own if order is None else slice(0, shape.mlp_size)
        picked = WHOLE if order is None else order[own]
        after_attention = norm(f"{at}.post_attention_layernorm")
        yield LayerSlice(
            attention_norm=norm(f"{at}.input_layernorm"),
            qkv=by_outputs(f"{at}.self_attn", "qkv_proj", shape.qkv_bias, q_proj=queries, k_proj=keys, v_proj=keys),
            out=by_inputs(f"{at}.self_attn.o_proj", shape.out_bias, *queries),
            mlp_norm=norm(f"{at}.pre_feedforward_layernorm") if shape.post_norms else after_attention,
            gate_up=by_outputs(f"{at}.mlp", "gate_up_proj", shape.mlp_bias, picked, gate_proj=mlp, up_proj=mlp),
            down=by_inputs(f"{at}.mlp.down_proj", shape.mlp_bias, *mlp, picked),
            head_norms=torch.stack(head_norms) if head_norms else None,
            out_norm=after_attention if shape.post_norms else None,
            down_norm=norm(f"{at}.post_feedforward_layernorm") if shape.post_norms else None,
        )
    weights.check_all_taken()
