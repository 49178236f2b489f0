"""Compares a kernel with its reference on a small input of the model's own shape.

That also compiles it, in each variant that the model calls for, so no step waits for a compiler.
"""

from collections.abc import Iterator
from dataclasses import replace
from itertools import accumulate

import structlog
import torch
from msgspec import structs
from torch import Tensor

from mainstay.engine.attention import BACK_ENDS
from mainstay.engine.attention.base import Span
from mainstay.engine.attention.reference import ReferenceAttention
from mainstay.engine.device.hardware import Hardware
from mainstay.engine.layers import rotary
from mainstay.engine.layers.linear import FUSED_PRODUCT, QuantizedLinear, quantized_in
from mainstay.engine.layers.ops import PLAIN, HeadNorms, Operators, with_fused
from mainstay.engine.models.decoder import Decoder, residual_dtype
from mainstay.engine.protocol.model_config import ModelConfig

log = structlog.get_logger(target="engine")

# Small enough to bite on a short context and on scores near 1.
_WINDOW, _CAP = 23, 2.0
# More than one tile of queries, and more than one part of a split context.
_LONG_TOKENS = 200
_PRODUCT_ROWS = (3, 17, 65)


def tolerance(dtype: torch.dtype) -> float:
    return max(8 * torch.finfo(dtype).eps, 1e-4)


def distance(got: Tensor, wanted: Tensor) -> float:
    """The largest relative error of any token. NaN counts as infinite."""
    got, wanted = got.flatten(1).float(), wanted.flatten(1).float()
    errors = (got - wanted).norm(dim=1) / wanted.norm(dim=1).clamp(min=1e-6)
    return float(errors.nan_to_num(torch.inf, torch.inf).max())


@torch.inference_mode()
def error_of(kernel: str, shape: ModelConfig, hardware: Hardware, fused: tuple[str, ...] = ()) -> float:
    """`kernel` names a back end, which runs with the `fused` kernels, or one fused kernel."""
    sample = _Sample(shape, hardware)
    pairs = sample.attention(kernel, with_fused(fused)) if kernel in BACK_ENDS else sample.operator(kernel)
    return max(distance(got, wanted) for got, wanted in pairs)


@torch.inference_mode()
def error_of_products(linears: list[QuantizedLinear]) -> float:
    """On the model's own weights: the first matrix of each form, with as many rows as each variant takes."""
    forms = {(each.weight.form, each.bias is None): each for each in reversed(linears)}
    errors, generator = [], torch.Generator().manual_seed(0)
    for linear in forms.values():
        order, hardware = linear.weight.order, linear.hardware
        inputs = linear.weight.columns if order is None else int(order.max()) + 1
        x = torch.randn(_PRODUCT_ROWS[-1], inputs, generator=generator).to(hardware.device, hardware.activations)
        wanted = replace(linear, fused=False)(x)
        errors += [distance(replace(linear, fused=True)(x[:rows]), wanted[:rows]) for rows in _PRODUCT_ROWS]
    return max(errors)


def passes(kernel: str, model: Decoder, fused: tuple[str, ...]) -> bool:
    hardware = model.hardware
    allowed = tolerance(BACK_ENDS[kernel].pool_dtype(hardware) if kernel in BACK_ENDS else hardware.activations)
    try:
        if kernel == FUSED_PRODUCT:
            error = error_of_products(quantized_in(model.linears))
        else:
            error = error_of(kernel, model.shape, hardware, fused)
        if error <= allowed:
            return True
        reason = f"its result is off by {error:.2g}, where {allowed:.2g} is allowed"
        log.error("A kernel failed its self-check", kernel=kernel, reason=reason)
    except Exception as failure:
        log.exception("A kernel failed its self-check", kernel=kernel, reason=f"{type(failure).__name__}: {failure}")
    hardware.synchronize()  # raises if the failure has broken the device for this process
    return False


class _Sample:
    def __init__(self, shape: ModelConfig, hardware: Hardware) -> None:
        windows = (0, _WINDOW) if any(shape.windows) else (0,)
        self._shape = structs.replace(shape, layers=len(windows), windows=windows, score_cap=shape.score_cap and _CAP)
        self._hardware = hardware
        self._generator = torch.Generator().manual_seed(0)

    def operator(self, name: str) -> Iterator[tuple[Tensor, Tensor]]:
        """What it returns, and what it leaves in the arguments that it is meant to write to."""
        for arguments, written in self._calls(name):
            copies = {id(each): each.clone() for each in arguments if isinstance(each, Tensor)}
            wanted = getattr(PLAIN, name)(*(copies.get(id(each), each) for each in arguments))
            yield getattr(with_fused([name]), name)(*arguments), wanted
            yield from ((each, copies[id(each)]) for each in written)

    def _calls(self, name: str) -> Iterator[tuple[list[object], list[Tensor]]]:
        shape, tokens = self._shape, 3
        if name == "add_norm":
            wide = residual_dtype(shape, self._hardware)
            weight, delta_weight = (self._random(shape.hidden_size).to(wide) for _ in range(2))
            for each in (None, delta_weight)[: 1 + shape.post_norms]:  # the embedding is added as it is
                residual = self._random(tokens, shape.hidden_size).to(wide)
                yield [residual, self._random(tokens, shape.hidden_size), weight, 1e-2, each], [residual]
        elif name == "gated":
            yield [self._random(tokens, 2 * shape.mlp_size), shape.gelu], []
        else:
            written = [self._random(9, shape.kv_heads, shape.head_size) for _ in range(2)]
            slots = torch.tensor([7, 0, 4], dtype=torch.int32, device=self._hardware.device)
            yield [*self._projected([1, 40, 1000]), *written, slots], written

    def attention(self, name: str, operators: Operators) -> Iterator[tuple[Tensor, Tensor]]:
        """Prefills, decodes beside a chunk, then decodes alone. Pages are out of order, and NaN where unwritten."""
        size = BACK_ENDS[name].best_page_tokens
        sequences = [[2, 1, 1], [size, 1, 1], [_LONG_TOKENS, 1, 1], [size + 5, size + 9, 1]]
        width = -(-max(map(sum, sequences)) // size)
        pages = len(sequences) * width
        tested = BACK_ENDS[name](self._shape, self._hardware, pages, size, operators)
        reference = ReferenceAttention(self._shape, self._hardware, pages, size)
        tested.memory.fill_(torch.nan)
        spans = [
            [
                Span(end - tokens, end, list(range(pages - 1 - row, -1, -len(sequences))))
                for tokens, end in zip(sizes, accumulate(sizes), strict=True)
            ]
            for row, sizes in enumerate(sequences)
        ]
        for step in map(list, zip(*spans, strict=True)):
            if step[-1].size == 1:  # as in a large batch, where a context is not split and one program reads it all
                tested.hardware = replace(self._hardware, processors=1)
            qkv, angles, norms = self._projected(
                [position for span in step for position in range(span.start, span.end)]
            )
            for layer in range(self._shape.layers):
                got = tested.prepare(step)(layer, qkv.clone(), angles, norms)
                yield got, reference.prepare(step)(layer, qkv, angles, norms)

    def _projected(self, positions: list[int]) -> tuple[Tensor, rotary.Angles, HeadNorms | None]:
        shape, device = self._shape, self._hardware.device
        qkv = self._random(len(positions), shape.heads + 2 * shape.kv_heads, shape.head_size)
        frequencies = rotary.frequencies(shape.rotary, shape.head_size, device)
        norms = HeadNorms(1 + self._random(2, shape.head_size).float() / 4, 1e-2) if shape.head_norms else None
        return qkv, rotary.angles(torch.tensor(positions, device=device), frequencies, qkv.dtype), norms

    def _random(self, *size: int) -> Tensor:
        return torch.randn(size, generator=self._generator).to(self._hardware.device, self._hardware.activations)
