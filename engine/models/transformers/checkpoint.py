"""Reads a checkpoint under the names of transformers' module tree, by that library's own table of conversions."""

import re
from collections import defaultdict
from copy import deepcopy
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    Concatenate,
    MergeModulelist,
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
)

from mainstay.engine.loader.safetensors import FLOATS, WHOLE, SafetensorsReader
from mainstay.engine.models.transformers import skeleton
from mainstay.engine.models.transformers.skeleton import Net
from mainstay.engine.protocol.errors import StartError
from mainstay.engine.quantization.weight import Codes

_ANY_DTYPE = (*FLOATS, torch.float64, torch.int64, torch.int32, torch.bool)
# Draft layers for speculation, and buffers that old checkpoints saved although they follow from the config.
_NEVER_USED = r"(^|\.)mtp[._]|inv_freq$|position_ids$|att(n|ention)\.(masked_)?bias$"


class Naming(NamedTuple):
    """What is needed of a module tree to find its tensors. It is taken before any module is replaced."""

    wanted: dict[str, Tensor]  # its saved tensors, on the meta device
    tied: dict[str, str]  # each name that may be missing, with that of the tensor which then serves
    renamings: list[WeightRenaming]
    converters: list[WeightConverter]
    base_prefix: str
    ignored: str  # a pattern for the tensors that may go unread
    config: Any

    @classmethod
    def of(cls, net: Net, unused: tuple[str, ...]) -> "Naming":
        patterns = [_NEVER_USED, *(rf"^{re.escape(path)}\." for path in unused)]
        for module in net.modules():
            if isinstance(module, PreTrainedModel):
                patterns += module._keys_to_ignore_on_load_unexpected or ()
        text_config = net.config.get_text_config()
        for draft_layer in range(getattr(text_config, "num_nextn_predict_layers", 0) or 0):
            patterns.append(rf"\.layers\.{text_config.num_hidden_layers + draft_layer}\.")
        tied = net.get_expanded_tied_weights_keys(all_submodels=True)
        conversions = [*get_model_conversion_mapping(net), *_expert_stacking(net)]
        return cls(
            wanted=net.state_dict(),
            tied={source: target for target, source in tied.items()} | tied,
            renamings=[each for each in conversions if isinstance(each, WeightRenaming)],
            converters=[each for each in conversions if isinstance(each, WeightConverter)],
            base_prefix=net.base_model_prefix,
            ignored="|".join(patterns),
            config=net.config,
        )

    def get_parameter(self, name: str) -> Tensor:
        """Stand for the model in a conversion, which asks it for shapes."""
        return self.wanted[name]


def _expert_stacking(net: Net) -> list[WeightConverter]:
    """Return conversions for a tensor per expert. Quantizers save Gemma 4 so, although its publisher saves stacks."""
    experts = list(filter(skeleton.is_experts, net.modules()))
    if not experts or not all(each.has_gate and each.is_concatenated and not each.is_transposed for each in experts):
        return []
    gate_and_up = [".experts.*.gate_proj.weight", ".experts.*.up_proj.weight"]
    return [
        WeightConverter(gate_and_up, ".experts.gate_up_proj", [MergeModulelist(dim=0), Concatenate(dim=1)]),
        WeightConverter(".experts.*.down_proj.weight", ".experts.down_proj", [MergeModulelist(dim=0)]),
    ]


class _Conversion(NamedTuple):
    """Saved tensors that become one or more of the model's."""

    converter: Any
    first_target: str
    sources: dict[str, list[str]]  # their names, by the converter's pattern that each matches

    @property
    def stacks_experts(self) -> bool:
        """Return whether it only stacks a matrix for each expert, with the gate's rows before the up projection's."""
        operations = [(type(operation), getattr(operation, "dim", None)) for operation in self.converter.operations]
        return operations in ([(MergeModulelist, 0)], [(MergeModulelist, 0), (Concatenate, 1)])


class ConvertedCheckpoint:
    """A `CheckpointReader`. A matrix that is only renamed or stacked stays quantized; any other is converted."""

    def __init__(self, saved: SafetensorsReader, naming: Naming) -> None:
        self._saved = saved
        self._naming = naming
        self._renamed: dict[str, str] = {}
        self._conversions: dict[str, _Conversion] = {}
        self._converted: dict[str, Tensor] = {}  # the outputs of the last conversion
        for name in sorted(saved.names(), key=dot_natural_key):
            self._place(name)

    def __contains__(self, name: str) -> bool:
        return name in self._renamed or name in self._conversions

    def take(self, name: str, *shape: int) -> Tensor:
        """Return a whole tensor, dequantized if need be."""
        name = self._present(name)
        if name not in self._conversions:
            return self._read(self._renamed.get(name, name), shape)
        tensor = self._convert(name)
        if tensor.shape != shape:
            raise StartError(f"{name} has shape {list(tensor.shape)}, but config.json calls for {list(shape)}")
        return tensor

    def matrix(
        self,
        module: str,
        outputs: int,
        inputs: int,
        rows: slice = WHOLE,
        columns: slice = WHOLE,
        quantize_at_load: bool = True,
    ) -> Tensor | Codes:
        name = self._present(f"{module}.weight")
        saved_name = self._renamed.get(name, name)
        if name in self._conversions or not saved_name.endswith(".weight"):
            return self.take(name, outputs, inputs)[rows, columns].contiguous()
        saved_module = saved_name.removesuffix(".weight")
        return self._saved.matrix(saved_module, outputs, inputs, rows, columns, quantize_at_load)

    def expert(
        self, name: str, index: int, experts: int, outputs: int, inputs: int, transposed: bool
    ) -> list[Tensor | Codes]:
        """Return one expert's [outputs, inputs] of a stack, as matrices whose outputs lie end to end."""
        conversion = self._conversions.get(name)
        if conversion is None:
            return [self._saved.expert(self._renamed.get(name, name), index, experts, outputs, inputs, transposed)]
        if transposed:
            return [self.take(name, experts, inputs, outputs)[index].T.contiguous()]
        if not conversion.stacks_experts:
            return [self.take(name, experts, outputs, inputs)[index].clone()]
        patterns = conversion.converter.source_patterns
        matrices = []
        for pattern in patterns:
            names = conversion.sources[pattern]
            if len(names) != experts:
                raise StartError(f"the checkpoint has {len(names)} experts for {name}, and config.json has {experts}")
            matrices.append(self._saved.matrix(names[index].removesuffix(".weight"), outputs // len(patterns), inputs))
        return matrices

    def check_all_taken(self) -> None:
        self._saved.check_all_taken()

    def _place(self, name: str) -> None:
        """Note which of the model's tensors a saved one belongs to. One with no place is refused in the end."""
        naming = self._naming
        target, pattern = rename_source_key(
            name, naming.renamings, naming.converters, naming.base_prefix, naming.wanted
        )
        if target not in naming.wanted and name in naming.wanted:
            target, pattern = name, None
        if target in naming.wanted or re.search(naming.ignored, target) or re.search(naming.ignored, name):
            self._saved.ignore(name)  # it may be another rank's expert, or a second copy of a tied tensor
        if target not in naming.wanted:
            return
        if pattern is None:
            self._renamed[target] = name
            return
        if target not in self._conversions:
            converter = next(each for each in naming.converters if pattern in each.source_patterns)
            conversion = _Conversion(converter, target, defaultdict(list))
            for own_pattern in converter.target_patterns:
                self._conversions[target.replace(converter.target_patterns[0], own_pattern)] = conversion
        self._conversions[target].sources[pattern].append(name)

    def _present(self, name: str) -> str:
        return name if name in self else self._naming.tied.get(name, name)

    def _read(self, saved_name: str, shape: tuple[int, ...]) -> Tensor:
        if len(shape) != 2 or not saved_name.endswith(".weight"):
            return self._saved.take(saved_name, *shape, dtypes=_ANY_DTYPE)
        matrix = self._saved.matrix(saved_name.removesuffix(".weight"), shape[0], shape[1], quantize_at_load=False)
        return matrix if isinstance(matrix, Tensor) else matrix.dequantize()

    def _convert(self, name: str) -> Tensor:
        if name not in self._converted:
            template, first_target, sources = self._conversions[name]
            converter = deepcopy(template)
            for pattern, names in sources.items():
                for source in names:
                    tensor = self._read(source, tuple(self._saved.shape(source)))
                    converter.add_tensor(first_target, source, pattern, tensor)
            try:
                self._converted = converter.convert(first_target, model=self._naming, config=self._naming.config)
            except Exception as error:
                raise StartError(f"the checkpoint's tensors for {name} cannot be converted: {error!r}") from error
        converted = self._converted[name]
        return converted[0] if isinstance(converted, list) else converted
