"""What all layers share: the batch that they are called with, and how their weights are loaded."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple, Protocol

from torch import Tensor

from mainstay.engine.attention.base import AttentionLayer, PlannedAttention
from mainstay.engine.device.hardware import Hardware
from mainstay.engine.distributed.collectives import TensorParallelGroup
from mainstay.engine.kernels.matmul import Packer
from mainstay.engine.layers.ops import Operators
from mainstay.engine.layers.recurrent import RecurrentStates
from mainstay.engine.loader.safetensors import CheckpointReader


class BatchAdapters(Protocol):
    """Applies to each row of a batch its own LoRA adapter, if it has one."""

    def adapt_product(self, linear: "Module", x: Tensor, out: Tensor) -> None:
        """Change a linear layer's result in place."""

    def adapt_embedding(self, table: "Module", ids: Tensor, embedded: Tensor) -> Tensor: ...

    def of_outputs(self) -> "BatchAdapters":
        """Return the adapters of the rows at `output_indices`."""


class ImageRows(NamedTuple):
    """The tokens of a batch that stand for images. They are known by their rows, since a model may sample their id."""

    rows: Tensor
    features: Tensor  # for each row: its embedding, and then anything that is added after the first layers


@dataclass(frozen=True, slots=True)
class ForwardBatch:
    """The input of one forward pass. All sequences' tokens lie end to end, and only attention knows whose they are."""

    input_ids: Tensor
    positions: Tensor  # [3, tokens] if it has an image under M-RoPE
    use_long_rope: Tensor | None  # nonzero for each token that takes LongRoPE's long frequencies; None if none can
    output_indices: Tensor | None  # the tokens whose final hidden states are wanted; None is all
    attention_of: Callable[[AttentionLayer], PlannedAttention]
    ops: Operators
    group: TensorParallelGroup
    on_layer: Callable[[], None]  # to call after each layer, as a sign of progress
    states: RecurrentStates | None = None  # if the model has recurrent layers
    fused_kernels: tuple[str, ...] = ()  # the Triton kernels that have passed their self-check
    adapters: BatchAdapters | None = None  # if any row has one
    images: ImageRows | None = None

    def with_images(self, embedded: Tensor) -> Tensor:
        """Return the tokens' embeddings, with the features of images in their places."""
        if self.images is None:
            return embedded
        rows, features = self.images
        return embedded.index_copy(0, rows, features[:, : embedded.shape[1]].to(embedded.dtype))

    def of_outputs(self) -> "ForwardBatch":
        """Return the batch for layers that are given only the rows at `output_indices`."""
        return replace(self, adapters=self.adapters.of_outputs()) if self.adapters else self


class Module:
    """A part of a model. Its public attributes that are modules, or lists of modules, are its children.

    Loading has two stages, so that the standby can do the first without touching a GPU. `read` takes this rank's slice
    of the weights from the checkpoint into host memory. `to_device` then puts them in their final form.
    """

    # A class sets this if, on a CPU, it calls nothing but its children, its matmul, `batch.ops` and the attention back
    # end. A CPU graph would leave out any other operation in silence, so a subclass does not inherit it.
    REPLAYABLE: ClassVar[bool] = False

    def read(self, checkpoint: CheckpointReader) -> None:
        for child in self.children().values():
            child.read(checkpoint)

    def to_device(self, hardware: Hardware, pack: Packer) -> None:
        for child in self.children().values():
            child.to_device(hardware, pack)

    def own_tensors(self) -> dict[str, Tensor]:
        """Return this module's weights, without those of its children."""
        return {}

    def named_tensors(self) -> dict[str, Tensor]:
        tensors = self.own_tensors()
        for prefix, child in self.children().items():
            tensors |= {f"{prefix}.{name}": tensor for name, tensor in child.named_tensors().items()}
        return tensors

    def children(self) -> dict[str, "Module"]:
        members: dict[str, object] = {}
        for name, value in vars(self).items():
            if isinstance(value, list):
                members |= {f"{name}.{index}": item for index, item in enumerate(value)}
            else:
                members[name] = value
        return {name: value for name, value in members.items() if isinstance(value, Module) and name[0] != "_"}

    def modules(self) -> Iterator["Module"]:
        """Yield this module and all below it."""
        yield self
        for child in self.children().values():
            yield from child.modules()

    def is_replayable(self) -> bool:
        return bool(vars(type(self)).get("REPLAYABLE"))
