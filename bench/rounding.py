"""AWQ's layout without its calibration: autoawq rounds each weight to the nearest level and packs it."""

import re
import warnings
from types import SimpleNamespace
from typing import Any

import torch

with warnings.catch_warnings(record=True):  # it announces its retirement, past any filter
    from awq.quantize.quantizer import AwqQuantizer


def layer_matrices(net: Any) -> dict[str, Any]:
    modules = net.named_modules()
    return {name: each for name, each in modules if re.search(r"layers\..*_proj$", name) and "vision" not in name}


@torch.no_grad()
def round_to_nearest(net: Any, group: int) -> None:
    quantizer = SimpleNamespace(w_bit=4, group_size=group, zero_point=True, version="gemm")
    quantizer.pseudo_quantize_tensor = lambda weight: AwqQuantizer.pseudo_quantize_tensor(quantizer, weight)
    AwqQuantizer._apply_quant(quantizer, net, layer_matrices(net))
