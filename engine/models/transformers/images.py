"""Puts the features of a batch's images into transformers' forward pass, which is told of no image."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

from torch import Tensor, nn

from mainstay.engine.layers.base import ForwardBatch
from mainstay.engine.models.transformers.skeleton import Net


@contextmanager
def placed(net: Net, batch: ForwardBatch, hidden_size: int) -> Iterator[None]:
    """Replace the images' embeddings. Qwen3-VL's deep stack is also added, to the outputs of the first layers."""
    with ExitStack() as hooks:
        if batch.images:
            hooks.enter_context(net.get_input_embeddings().register_forward_hook(partial(_replace, batch)))
            _, *deep_stack = batch.images.features.split(hidden_size, 1)
            for layer, features in zip(net.get_decoder().layers, deep_stack, strict=False):
                hooks.enter_context(layer.register_forward_hook(partial(_add, batch.images.rows, features)))
        yield


def _replace(batch: ForwardBatch, table: nn.Module, ids: object, embedded: Tensor) -> Tensor:
    return batch.with_images(embedded[0])[None]


def _add(rows: Tensor, features: Tensor, layer: nn.Module, inputs: object, hidden: Tensor) -> Tensor:
    return hidden.index_add(1, rows, features[None].to(hidden.dtype))
