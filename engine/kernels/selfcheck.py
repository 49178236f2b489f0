"""The self-check: compares a kernel with its reference, on a small input of the model's own shape.

That also compiles the kernel in each variant that the model calls for, so no step waits for a compiler.
"""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import accumulate
from typing import Any, NamedTuple

import structlog
import torch
from torch import Tensor

from mainstay.engine.attention.base import AttentionBackend, AttentionLayer, Span
from mainstay.engine.attention.reference import ReferenceAttention
from mainstay.engine.attention.registry import BACK_ENDS
from mainstay.engine.device.hardware import Hardware, dtype_name
from mainstay.engine.kernels import experts_check, lora_check, matmul_check, sampler_check
from mainstay.engine.kernels.lora import LORA
from mainstay.engine.kernels.matmul import QUANTIZED_KERNELS, QUANTIZED_MATMUL, QuantizedMatmul, quantized_in
from mainstay.engine.kernels.recurrent_check import RecurrentTrial
from mainstay.engine.kv_cache import fp8, storage
from mainstay.engine.kv_cache.spec import KVCacheConfig
from mainstay.engine.layers.experts import GROUPED_MATMUL
from mainstay.engine.layers.norm import residual_dtype
from mainstay.engine.layers.ops import PLAIN, HeadNorms, Operators, split_and_rotate, with_fused
from mainstay.engine.layers.recurrent import RecurrentOperators
from mainstay.engine.layers.rotary import Angles, RotaryEmbedding
from mainstay.engine.lora.slots import DeviceSlots, triton_kernel
from mainstay.engine.models.base import Model
from mainstay.engine.protocol.model_config import AttentionShape, ModelConfig
from mainstay.engine.sampling import operators as sampling
from mainstay.engine.sampling.operators import SAMPLER

log = structlog.get_logger(target="engine")

# Small enough to matter on a short context, and on scores near 1.
_WINDOW = 23
_SOFT_CAP = 2.0
_SINK = 3.0
# More than one tile of queries, and more than one part of a split context.
_LONG_TOKENS = 200
# A chunk on a cached prefix that is long enough to be split.
_PREFIX_TOKENS = 520
_CHUNK_TOKENS = 35
# A chunk that nearly fills a step. The reference computes only a few of its tokens, at each end.
_LONG_CHUNK_TOKENS = 4000
_COMPARED_TOKENS = 4
_OPERATOR_TOKENS = 3
_EPS = 1e-2


def passes(kernel: str, model: Model, fused_kernels: tuple[str, ...], adapters: DeviceSlots | None = None) -> bool:
    """Return whether a kernel agrees with its reference. If it does not, log why."""
    hardware = model.hardware
    dtype = BACK_ENDS[kernel].cache_dtype(hardware) if kernel in BACK_ENDS else hardware.activations
    allowed = tolerance(hardware.activations if fp8.is_fp8(dtype) else dtype)  # the reference reads the same FP8
    try:
        if kernel in QUANTIZED_KERNELS:
            error = error_of_matmuls(quantized_in(model.matmuls()), kernel)
        elif kernel == GROUPED_MATMUL:  # a rank may hold no expert, if there are fewer than ranks
            error = experts_check.error(model) if experts_check.is_candidate(model) else 0.0
        elif kernel == LORA and adapters:
            error = error_of_lora(hardware, adapters.layer_sizes(), adapters.limits.max_rank)
        elif kernel == SAMPLER:
            allowed = tolerance(torch.float32)
            error = error_of_sampler(hardware, model.config.vocab_size)
        else:
            error = error_of(kernel, model.config, hardware, fused_kernels)
        if error <= allowed:
            return True
        reason = f"its result is off by {error:.2g}, where {allowed:.2g} is allowed"
        log.error("A kernel failed its self-check", kernel=kernel, reason=reason)
    except Exception as failure:
        log.exception("A kernel failed its self-check", kernel=kernel, reason=f"{type(failure).__name__}: {failure}")
    hardware.synchronize()  # raises if the failure has broken the device for this process
    return False


def fused_operators(config: ModelConfig) -> list[str]:
    """Return the operators that a model calls and that have a Triton kernel, but for its matmuls."""
    names = list(Operators._fields) if config.is_native else []  # transformers' own layers call none of these
    return names + list(dict.fromkeys(shape.operator for shape in config.state_shapes))


def tolerance(dtype: torch.dtype) -> float:
    return max(8 * torch.finfo(dtype).eps, 1e-4)


def distance(actual: Tensor, expected: Tensor) -> float:
    """Return the largest relative error of any token. NaN counts as infinite."""
    actual = actual.flatten(1).float()
    expected = expected.flatten(1).float()
    errors = (actual - expected).norm(dim=1) / expected.norm(dim=1).clamp(min=1e-6)
    return float(errors.nan_to_num(nan=torch.inf, posinf=torch.inf).max())


@torch.inference_mode()
def error_of(kernel: str, config: ModelConfig, hardware: Hardware, fused_kernels: tuple[str, ...] = ()) -> float:
    """Return the error of one fused kernel, or of an attention back end that runs with the `fused_kernels`."""
    if kernel in BACK_ENDS:
        pairs = _Trial(config, hardware).attention(kernel, with_fused(fused_kernels))
    elif kernel in RecurrentOperators._fields:
        shapes = [shape for shape in config.state_shapes if shape.operator == kernel]
        pairs = (pair for shape in shapes for pair in RecurrentTrial(shape, hardware).pairs())
    else:
        pairs = _Trial(config, hardware).operator(kernel)
    return max((distance(actual, expected) for actual, expected in pairs), default=0.0)


@torch.inference_mode()
def error_of_matmuls(matmuls: list[QuantizedMatmul], kernel: str = QUANTIZED_MATMUL) -> float:
    """Return the error of one of the kernels for quantized matrices. A rank may hold none that it can run."""
    return max((distance(actual, expected) for actual, expected in matmul_check.results(kernel, matmuls)), default=0.0)


def error_of_lora(hardware: Hardware, layer_sizes: Iterable[tuple[int, tuple[int, ...]]], max_rank: int) -> float:
    """Return the error of the LoRA kernel, on linear layers with these inputs and parts."""
    results = (lora_check.results(triton_kernel(), hardware, *sizes, max_rank) for sizes in layer_sizes)
    return max(distance(actual, expected) for actual, expected in results)


def error_of_sampler(hardware: Hardware, vocab_size: int) -> float:
    """Return the error of the sampler's kernels. One variant of each serves a vocabulary of any size."""
    results = sampler_check.results(sampling.choose(hardware, (SAMPLER,)), hardware.device, vocab_size)
    return max(distance(actual, expected) for actual, expected in results)


def with_new_cache(
    back_end: type[AttentionBackend[Any]],
    layers: list[AttentionLayer],
    hardware: Hardware,
    pages: int,
    page_tokens: int,
    ops: Operators = PLAIN,
) -> AttentionBackend[Any]:
    """Return a back end on a KV cache of its own. The cache is full of NaN, so a read of an unwritten slot shows."""
    dtype = dtype_name(back_end.cache_dtype(hardware))
    config = KVCacheConfig([layer.cache_spec(dtype) for layer in layers], pages, page_tokens)
    cache = storage.KVCache(config, storage.allocate(config, hardware.device))
    for tensor in cache.tensors():
        tensor.fill_(torch.nan)
    return back_end(cache, hardware, ops)


def _stored(
    ops: Operators, qkv: Tensor, angles: Angles, norms: HeadNorms | None, kv_heads: int, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """Return the keys and the values that `rotate_store` writes to a cache of this dtype."""
    keys, values = (qkv.new_empty(len(qkv), kv_heads, qkv.shape[2], dtype=dtype) for _ in range(2))
    slots = torch.arange(len(qkv), dtype=torch.int32, device=qkv.device)
    ops.rotate_store(qkv.clone(), angles, norms, keys, values, slots)
    return keys, values


class _Call(NamedTuple):
    arguments: list[object]
    written: list[Tensor]  # the arguments that the operator is meant to change


class _Trial:
    """Random inputs of a model's shapes."""

    def __init__(self, config: ModelConfig, hardware: Hardware) -> None:
        self._config = config
        self._hardware = hardware
        self._generator = torch.Generator().manual_seed(0)

    def operator(self, name: str) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield what a fused kernel returns and writes, each beside what the plain operator does."""
        fused = getattr(with_fused([name]), name)
        plain = getattr(PLAIN, name)
        for arguments, written in self._calls(name):
            copies = {id(argument): argument.clone() for argument in arguments if isinstance(argument, Tensor)}
            expected = plain(*(copies.get(id(argument), argument) for argument in arguments))
            yield fused(*arguments), expected
            yield from ((tensor, copies[id(tensor)]) for tensor in written)
        if name == "rotate_store" and self._hardware.kv_cache_dtype:
            yield from self._fp8_store(with_fused([name]), self._hardware.kv_cache_dtype)

    def _fp8_store(self, ops: Operators, dtype: torch.dtype) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield what `rotate_store` writes as FP8, beside what torch makes of the wider numbers that it writes."""
        config = self._config
        qkv, angles, norms = self._projected([1, 40, 1000], config.heads, config.kv_heads, config.head_size)
        qkv[1] *= 2**-8  # subnormal
        qkv[2] *= 2**9  # beyond E4M3's range
        wide = _stored(ops, qkv, angles, norms, config.kv_heads, qkv.dtype)
        narrow = _stored(ops, qkv, angles, norms, config.kv_heads, dtype)
        for actual, numbers in zip(narrow, wide, strict=True):
            expected = torch.empty_like(actual)
            fp8.write(expected, torch.arange(len(qkv), device=qkv.device), numbers)
            yield actual, expected

    def _calls(self, name: str) -> Iterator[_Call]:
        config = self._config
        if name == "add_norm":
            dtype = residual_dtype(config, self._hardware)
            weight = self._random(config.hidden_size).to(dtype)
            for delta_weight in (None, self._random(config.hidden_size).to(dtype)):
                residual = self._random(_OPERATOR_TOKENS, config.hidden_size).to(dtype)
                delta = self._random(_OPERATOR_TOKENS, config.hidden_size)
                yield _Call([residual, delta, weight, _EPS, delta_weight], written=[residual])
        elif name == "gated":
            yield _Call([self._random(_OPERATOR_TOKENS, 2 * config.mlp_size), config.gelu], written=[])
        else:
            keys = self._random(9, config.kv_heads, config.head_size)
            values = self._random(9, config.kv_heads, config.head_size)
            slots = torch.tensor([7, 0, 4], dtype=torch.int32, device=self._hardware.device)
            qkv, angles, norms = self._projected([1, 40, 1000], config.heads, config.kv_heads, config.head_size)
            yield _Call([qkv, angles, norms, keys, values, slots], written=[keys, values])

    def attention(self, name: str, ops: Operators) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield a back end's outputs beside the reference's: for each kind of step that it may treat differently."""
        page_tokens = BACK_ENDS[name].best_page_tokens
        chunk_sizes = [[2, 1, 1], [page_tokens, 1, 1], [_LONG_TOKENS, 1, 1], [page_tokens + 5, page_tokens + 9, 1]]
        pages = len(chunk_sizes) * -(-max(map(sum, chunk_sizes)) // page_tokens)
        pages = max(pages, -(-(_PREFIX_TOKENS + _CHUNK_TOKENS) // page_tokens))
        layers = [self._layer(index, shape) for index, shape in enumerate(self._config.attention_shapes)]
        if not layers:
            return
        tested = with_new_cache(BACK_ENDS[name], layers, self._hardware, pages, page_tokens, ops)
        reference = with_new_cache(ReferenceAttention, layers, self._hardware, pages, page_tokens)

        prefix = Span(0, _PREFIX_TOKENS, list(reversed(range(pages))))
        chunk = prefix._replace(start=prefix.end, end=prefix.end + _CHUNK_TOKENS)
        for layer in layers:
            k, v = self._random(2, prefix.size, layer.kv_heads, layer.head_size)
            for back_end in (tested, reference):
                back_end.store(k, v, layer, back_end.plan([prefix]))
            yield self._attend(tested, reference, layer, [chunk])
        for tensor in tested.cache.tensors():
            tensor.fill_(torch.nan)

        sequences = []  # their steps are prefills, decodes beside a prefill, and decodes
        for index, sizes in enumerate(chunk_sizes):
            own_pages = list(range(pages - 1 - index, -1, -len(chunk_sizes)))  # interleaved, and in reverse
            sequences.append(
                [Span(end - size, end, own_pages) for size, end in zip(sizes, accumulate(sizes), strict=True)]
            )

        for spans in map(list, zip(*sequences, strict=True)):
            if spans[-1].size == 1:  # as in a large batch, where a context is not split and one program reads it all
                tested.hardware = replace(self._hardware, processors=1)
            for layer in layers:
                yield self._attend(tested, reference, layer, spans)
        if tested.copied_block_tokens:
            for layer in layers:
                yield from self._after_copied_block(BACK_ENDS[name], replace(layer, index=0))

    def _after_copied_block(
        self, back_end: type[AttentionBackend[Any]], layer: AttentionLayer
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield both ends of a long chunk's output beside the reference's, on a prefix of more than one block."""
        page_tokens = back_end.best_page_tokens
        start = back_end.copied_block_tokens + _PREFIX_TOKENS
        end = start + _LONG_CHUNK_TOKENS
        pages = list(reversed(range(-(-end // page_tokens))))
        tested = with_new_cache(back_end, [layer], self._hardware, len(pages), page_tokens)
        # So many random numbers are made on the device, since a heal may be waiting for them.
        device = self._hardware.device
        generator = torch.Generator(device).manual_seed(0)
        for tensor in tested.cache.tensors():
            tensor.normal_(generator=generator)
        q = torch.empty(end - start, layer.heads, layer.head_size, device=device, dtype=self._hardware.activations)
        q.normal_(generator=generator)
        actual = tested.attend(q, layer, tested.plan([Span(start, end, pages)]))
        actual = actual.unflatten(1, (layer.heads, -1))

        # The reference takes one head at a time. With all, its copies would be far larger than the back end's.
        one_head = replace(layer, heads=1, kv_heads=1)
        reference = with_new_cache(ReferenceAttention, [one_head], self._hardware, len(pages), page_tokens)
        for head in (1 % layer.heads, layer.heads - 1):
            kv_head = head * layer.kv_heads // layer.heads
            for own, whole in zip(reference.by_slot[0], tested.by_slot[0], strict=True):
                own.copy_(whole[:, kv_head, None])
            for first in (start, end - _COMPARED_TOKENS):
                compared = Span(first, first + _COMPARED_TOKENS, pages)
                rows = slice(compared.start - start, compared.end - start)
                yield actual[rows, head], reference.attend(q[rows, head, None], one_head, reference.plan([compared]))

    def _layer(self, index: int, shape: AttentionShape) -> AttentionLayer:
        return AttentionLayer(
            index=index,
            heads=shape.heads,
            kv_heads=shape.kv_heads,
            head_size=shape.head_size,
            scale=shape.head_size**-0.5,
            window=_WINDOW if shape.window else 0,
            soft_cap=_SOFT_CAP if shape.score_cap else 0.0,
            sinks=_SINK + self._random(shape.heads).float() if shape.has_sinks else None,
            latent_size=shape.latent_size,
        )

    def _attend(
        self, tested: AttentionBackend[Any], reference: AttentionBackend[Any], layer: AttentionLayer, spans: list[Span]
    ) -> tuple[Tensor, Tensor]:
        """Return both back ends' outputs for one layer. The tested one is called as the model will call it."""
        positions = [position for span in spans for position in range(span.start, span.end)]
        if self._config.is_native:
            qkv, angles, norms = self._projected(positions, layer.heads, layer.kv_heads, layer.head_size)
            q, k, v = split_and_rotate(qkv, angles, norms, layer.kv_heads)
            if self._hardware.kv_cache_dtype:  # keys that differ in their last bit could round to different FP8
                k, v = _stored(tested.ops, qkv, angles, norms, layer.kv_heads, qkv.dtype)
            actual = tested.forward_fused(qkv.clone(), angles, norms, layer, tested.plan(spans))
        else:
            head_counts = [layer.heads, layer.kv_heads, layer.kv_heads]
            q, k, v = (
                self._random(sum(head_counts), len(positions), layer.head_size).transpose(0, 1).split(head_counts, 1)
            )
            if layer.latent_size:
                v = k[..., : layer.latent_size]
            actual = tested.forward(q, k, v, layer, tested.plan(spans))
        return actual, reference.forward(q, k, v, layer, reference.plan(spans))

    def _projected(
        self, positions: list[int], heads: int, kv_heads: int, head_size: int
    ) -> tuple[Tensor, Angles, HeadNorms | None]:
        config = self._config
        device = self._hardware.device
        qkv = self._random(len(positions), heads + 2 * kv_heads, head_size)
        rotary = RotaryEmbedding(config.rotary, head_size)
        rotary.move_to(device)
        angles = rotary.angles(torch.tensor(positions, device=device), use_long_rope=None, dtype=qkv.dtype)
        norms = HeadNorms(1 + self._random(2, head_size).float() / 4, _EPS) if config.qk_norm else None
        return qkv, angles, norms

    def _random(self, *size: int) -> Tensor:
        return torch.randn(size, generator=self._generator).to(self._hardware.device, self._hardware.activations)
