"""bitsandbytes: 4 bits in blocks that run through the flattened matrix, or 8 bits with a scale for each output."""

from math import gcd, prod
from typing import Annotated

import msgspec
import torch
from torch import Tensor

from mainstay.engine.loader.safetensors import FLOATS
from mainstay.engine.protocol.errors import StartError
from mainstay.engine.protocol.model_config import Quantization
from mainstay.engine.quantization.packing import MatrixPart, levels, signed
from mainstay.engine.quantization.weight import Codes

_STATES = ("weight.quant_state.bitsandbytes__nf4", "weight.quant_state.bitsandbytes__fp4")
_BYTES = (torch.uint8,)


class _State(msgspec.Struct):
    shape: list[int]
    blocksize: Annotated[int, msgspec.Meta(gt=0)] = 64
    nested_blocksize: Annotated[int, msgspec.Meta(gt=0)] = 256
    nested_offset: float = 0.0


def read_4_bits(cut: MatrixPart, _: Quantization) -> Codes:
    state = _state(cut)
    stream = cut.take("weight", *(stored := cut.shape("weight")), part=slice(0, 1), dtypes=(torch.uint8, *FLOATS))
    size = stream.itemsize  # trainers store the same bytes under a floating type
    if cut.inputs % (2 * size) or stored != [cut.outputs * cut.inputs // (2 * size), 1]:
        raise cut.misshapen("weight")
    width = cut.inputs // (2 * size)
    part = slice(cut.rows.start * width, cut.rows.stop * width)
    pairs = cut.take("weight", *stored, part=part, dtypes=(stream.dtype,)).view(torch.uint8)
    codes = torch.cat([pairs.view(-1, 1) >> 4, pairs.view(-1, 1) & 15], 1).view(-1, cut.inputs)[:, cut.columns]
    run = gcd(cut.inputs, state.blocksize)  # less than a block where blocks straddle rows
    starts = torch.arange(cut.rows.start * cut.inputs, cut.rows.stop * cut.inputs, run).view(len(codes), -1)
    table = cut.take("weight.quant_map", 16).float()
    return levels(codes, _scales(cut, state)[starts // state.blocksize], cut.runs(run), table)


def _state(cut: MatrixPart) -> _State:
    name = next(filter(cut.has, _STATES), _STATES[0])
    try:
        state = msgspec.json.decode(cut.take(name, *cut.shape(name), dtypes=_BYTES).numpy().tobytes(), type=_State)
    except (msgspec.DecodeError, UnicodeError) as error:
        raise StartError(f"{cut.module}.{name} cannot be read: {error}") from error
    if state.shape != [cut.outputs, cut.inputs]:
        raise StartError(f"{cut.module} has shape {state.shape}, but config.json calls for {[cut.outputs, cut.inputs]}")
    return state


def _scales(cut: MatrixPart, state: _State) -> Tensor:
    blocks = -(-prod(state.shape) // state.blocksize)
    if not cut.has("weight.nested_absmax"):
        return cut.take("weight.absmax", blocks)
    inner = cut.take("weight.nested_quant_map", 256)[cut.take("weight.absmax", blocks, dtypes=_BYTES).int()]
    outer = cut.take("weight.nested_absmax", -(-blocks // state.nested_blocksize))
    return inner * outer.repeat_interleave(state.nested_blocksize)[:blocks] + state.nested_offset


def read_8_bits(cut: MatrixPart, _: Quantization) -> Codes:
    if cut.has("weight_format") and cut.take("weight_format", *cut.shape("weight_format"), dtypes=_BYTES).any():
        raise StartError(f"{cut.module} is in one GPU's tiled layout; bitsandbytes 0.41 and later save it by rows")
    values = cut.take("weight", cut.outputs, cut.inputs, part=(cut.rows, cut.columns), dtypes=(torch.int8,))
    scales = cut.take("SCB", cut.outputs, part=cut.rows).float()[:, None] / 127
    return signed(values, scales, 0, cut.runs(cut.inputs))
