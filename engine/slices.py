"""One rank's slice of a checkpoint, on the host, with the matrices that share an input joined."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from engine.quantized import Codes, Weight, joined
from engine.settings import Architecture
from engine.split import Share, local
from engine.weights import Source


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


class Slice(NamedTuple):
    shape: Architecture  # as this rank sees it
    share: Share
    embedding: Weight
    head: Weight | None  # none where the embedding serves
    final_norm: Tensor
    layers: Iterable[LayerSlice]


def read(shape: Architecture, weights: Source, share: Share) -> Slice:
    """Layers are read as they are asked for, so that the host need not hold them all."""
    own = local(shape, share.ranks)

    def table(name: str) -> Weight:
        """Every rank has as many rows. Those past the vocabulary are never looked up, and their logits are cut off."""
        rows = weights.matrix(name, shape.vocab_size, shape.hidden_size, share.of(shape.vocab_size))
        if missing := own.vocab_size - len(rows.codes if isinstance(rows, Codes) else rows):
            rows = rows[torch.arange(own.vocab_size).clamp(max=own.vocab_size - missing - 1), :]
        return joined([rows])[0]

    head = None if shape.tied_embeddings and "lm_head.weight" not in weights else table("lm_head")
    final_norm = weights.take("model.norm.weight", shape.hidden_size)
    return Slice(own, share, table("model.embed_tokens"), head, final_norm, _layers(shape, weights, share))


def _layers(shape: Architecture, weights: Source, share: Share) -> Iterator[LayerSlice]:
    hidden = shape.hidden_size
    queries = shape.heads * shape.head_size, share.of(shape.heads, shape.head_size)
    keys = shape.kv_heads * shape.head_size, share.of(shape.kv_heads, shape.head_size)
    mlp = shape.mlp_size, share.of(shape.mlp_size)

    def by_outputs(module: str, biased: bool, **outputs: tuple[int, slice]) -> Matrix:
        parts = joined([weights.matrix(f"{module}.{name}", size, hidden, at) for name, (size, at) in outputs.items()])
        biases = [weights.take(f"{module}.{name}.bias", size)[at] for name, (size, at) in outputs.items() if biased]
        return Matrix(parts, torch.cat(biases) if biased else None)

    def by_inputs(module: str, biased: bool, size: int, at: slice) -> Matrix:
        """The ranks' results are summed, so only one of them adds the bias."""
        bias = weights.take(f"{module}.bias", hidden) if biased else None
        return Matrix(joined([weights.matrix(module, hidden, size, columns=at)]), None if share.rank else bias)

    for index in range(shape.layers):
        at = f"model.layers.{index}"
        yield LayerSlice(
            attention_norm=weights.take(f"{at}.input_layernorm.weight", hidden),
            qkv=by_outputs(f"{at}.self_attn", shape.attention_bias, q_proj=queries, k_proj=keys, v_proj=keys),
            out=by_inputs(f"{at}.self_attn.o_proj", shape.attention_bias, *queries),
            mlp_norm=weights.take(f"{at}.post_attention_layernorm.weight", hidden),
            gate_up=by_outputs(f"{at}.mlp", shape.mlp_bias, gate_proj=mlp, up_proj=mlp),
            down=by_inputs(f"{at}.mlp.down_proj", shape.mlp_bias, *mlp),
        )
    weights.check_all_taken()
