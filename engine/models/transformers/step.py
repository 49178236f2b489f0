"""Carries out the calls of one forward pass, on the KV cache and the recurrent states of a batch."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from mainstay.engine.attention.base import AttentionLayer
from mainstay.engine.layers.base import ForwardBatch
from mainstay.engine.models.transformers.calls import AttentionCall
from mainstay.engine.protocol.model_config import AttentionShape, StateShape


class Step:
    """A layer is known by its turn, and not by transformers' `layer_idx`, which repeats in looped models."""

    hidden: Tensor  # what the model has given to its LM head

    def __init__(
        self, batch: ForwardBatch, shapes: Sequence[AttentionShape | StateShape], cache_indices: Sequence[int]
    ) -> None:
        self.batch = batch
        self._shapes = shapes
        self._cache_indices = iter(cache_indices)
        self._last_written = -1

    def attend(self, call: AttentionCall) -> Tensor:
        index = next(self._cache_indices)
        shape = self._shapes[index]
        assert isinstance(shape, AttentionShape)
        layer = AttentionLayer(
            index=index,
            heads=call.q.shape[1],
            kv_heads=shape.kv_heads,
            head_size=shape.head_size,
            scale=call.scale,
            window=shape.window,
            soft_cap=call.soft_cap,
            sinks=call.sinks,
            latent_size=call.latent_size,
        )
        back_end, metadata = self.batch.attention_of(layer)
        self.batch.on_layer()
        if index <= self._last_written:  # it shares an earlier layer's keys and values
            return back_end.attend_to_cache(call.q.contiguous(), layer, metadata)
        self._last_written = index
        return back_end.forward(call.q, call.k, call.v, layer, metadata)

    def recur(self, operator: str, state_shape: tuple[int, ...], like: Tensor, *arguments: object) -> Tensor:
        states = self.batch.states
        assert states
        self.batch.on_layer()
        tensor = states.tensors[next(self._cache_indices)]
        output: Tensor = getattr(states.ops, operator)(*arguments, tensor, states.metadata)
        return output

    def run_experts(self, module: Any, hidden: Tensor, expert_ids: Tensor, weights: Tensor) -> Tensor:
        output: Tensor = module.hosted.run(hidden, expert_ids, weights, self.batch)
        self.batch.on_layer()
        return output
