"""The parts of a model that an adapter may change, and the matching of an adapter's modules with them."""

from collections.abc import Mapping
from itertools import accumulate
from typing import NamedTuple

from mainstay.engine.checkpoint import lora as peft
from mainstay.engine.checkpoint.lora import AdapterError, SavedModule, Shapes
from mainstay.engine.layers.linear import Linear, SavedPart
from mainstay.engine.models.base import Model


class Target(NamedTuple):
    """One of the checkpoint's matrices, as a part of a linear layer."""

    linear: Linear
    part: SavedPart
    first: int  # of the layer's outputs
    number: int  # among all of the model's targets


class Targets:
    """A model's linear layers, its LM head among them, and its embedding. Paths are those of the text model."""

    def __init__(self, model: Model, vocab_size: int) -> None:
        """`vocab_size` is how many ids the tokenizer knows."""
        self.linears: dict[str, Target] = {}  # in the order of their use
        self.of_linear: dict[Linear, list[Target]] = {}
        for module in model.modules():
            if isinstance(module, Linear):
                self._add(module)
        self.embedding = model.embedding.saved_part()
        self.embedding_path = peft.text_path(self.embedding.path)
        self.head_path = peft.text_path(model.lm_head.saved_parts()[0].path)
        self._tied = model.config.tied_embeddings
        self._vocab_size = vocab_size

    def _add(self, linear: Linear) -> None:
        parts = [part for part in linear.saved_parts() if not peft.is_in_tower(part.path)]
        for part, first in zip(parts, accumulate((len(part.rows) for part in parts), initial=0), strict=False):
            target = Target(linear, part, first, number=len(self.linears))
            self.linears[peft.text_path(part.path)] = target
            self.of_linear.setdefault(linear, []).append(target)

    def matched(self, modules: Mapping[str, SavedModule], shapes: Shapes) -> dict[str, SavedModule]:
        """Return an adapter's modules as they act on this model, or refuse one that has no place in it."""
        matched = peft.with_tied_tables(modules, self.embedding_path, self.head_path) if self._tied else dict(modules)
        for path, module in matched.items():
            if path == self.embedding_path:
                vocabulary = self._vocabulary(module, shapes, self.embedding.inputs)
                peft.check_shapes(module, shapes, self.embedding.outputs, vocabulary, is_embedding=True)
            elif path == self.head_path:
                head = self.linears[path].part
                peft.check_shapes(module, shapes, self._vocabulary(module, shapes, head.outputs), head.inputs)
            elif not module.a or module.weight:
                raise AdapterError(
                    f"the adapter replaces {module.path}, and `modules_to_save` is supported only for the embedding"
                    " and the LM head: merge the adapter with peft"
                )
            elif (target := self.linears.get(path)) and target.linear.has_row_for_each_token:
                peft.check_shapes(module, shapes, target.part.outputs, target.part.inputs)
            else:
                raise AdapterError(f"the adapter changes {module.path}, and this model has no such layer to adapt")
        return matched

    def _vocabulary(self, module: SavedModule, shapes: Shapes, base_rows: int) -> int:
        """Return the rows of an adapter's table. Trainers cut off those that only pad the base's."""
        rows = peft.vocabulary_of(module, shapes)
        if not min(self._vocab_size, base_rows) <= rows <= base_rows:
            raise AdapterError(
                f"the adapter's {module.path} has a vocabulary of {rows}, and the base's is {base_rows}: an adapter"
                " with a vocabulary of its own must be served alone, as --model-id"
            )
        return rows
