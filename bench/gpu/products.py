"""The Triton kernels for experts and for each format of weights: their errors, and their speed in a CUDA graph."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from importlib import import_module

import torch
from torch import Tensor

from bench.gpu import weights
from bench.gpu.job import Job, attempt
from bench.report import report
from bench.server import Json
from mainstay.engine.device import gpus, hardware
from mainstay.engine.device.hardware import Hardware
from mainstay.engine.kernels import experts_check, matmul, selfcheck
from mainstay.engine.kernels.matmul import QuantizedMatmul
from mainstay.engine.layers import ops
from mainstay.engine.layers.experts import GROUPED_MATMUL, Experts
from mainstay.engine.protocol.config import EngineConfig
from mainstay.engine.quantization.gguf_blocks import BLOCK_TYPES
from mainstay.engine.quantization.packing import from_levels, from_unsigned
from mainstay.engine.quantization.weight import Codes, Kind, fuse

# The experts, their inputs and width, and the top k: of Qwen3-30B-A3B, and of a rehearsal.
_EXPERTS = (128, 2048, 768, 8)
_TINY_EXPERTS = (2, 32, 32, 2)
_DISTINCT_EXPERTS = 7  # the rest repeat them, which is quicker to make and as slow to read
_TOKENS = (1, 32, 2048)
_DENSE_TOKENS = (1, 17, 32, 64, 128, 256, 511, 512, 2048)
_DENSE_SHAPE = (14336, 4096)  # Llama 3.1 8B's up projection
_GGUF_BLOCK = 256


def _random_bytes(*shape: int, low: int = 0, high: int = 256) -> Tensor:
    return torch.randint(low, high, shape, dtype=torch.uint8)


def _random_matrix(form: str, outputs: int, inputs: int) -> Tensor | Codes:
    """Return weights that are small enough for sums in float16."""

    def groups(size: int) -> Tensor:
        return torch.arange(inputs) // size

    if form == "plain":
        return torch.randn(outputs, inputs) / 64
    if form == "awq":
        scales = torch.rand(outputs, -(-inputs // 128)) / 256
        return from_unsigned(4, _random_bytes(outputs, inputs, high=16), scales, 8, groups(128))
    if form == "int8":
        return from_unsigned(8, _random_bytes(outputs, inputs), torch.rand(outputs, 1) / 4096, 128, groups(inputs))
    if form in ("fp8", "fp8 channels"):
        group = 128 if form == "fp8" else inputs
        levels = torch.randn(outputs, inputs).to(torch.float8_e4m3fn)
        return from_levels(Kind.FP8, levels, torch.rand(outputs, inputs // group) / 64, groups(group))
    if form == "mxfp4":
        exponents = _random_bytes(outputs, inputs // 32, low=117, high=121)
        return from_levels(Kind.FP4, _random_bytes(outputs, inputs, high=16), exponents, groups(32))
    if form == "nvfp4":
        scales = torch.rand(outputs, inputs // 16).to(torch.float8_e4m3fn)
        codes = from_levels(Kind.FP4, _random_bytes(outputs, inputs, high=16), scales, groups(16))
        return replace(codes, super_scales=torch.rand(outputs, 1) / 64, super_groups=inputs // 16)
    block_type = BLOCK_TYPES[form]
    codes = block_type.read(_random_bytes(outputs, inputs // _GGUF_BLOCK * block_type.block_bytes))
    finite = (torch.rand(outputs, inputs // _GGUF_BLOCK) / 8192).half()
    return replace(codes, super_scales=finite, super_offsets=None if codes.super_offsets is None else -finite)


def _microseconds(run: Callable[[], object]) -> float:
    """Time a replay. The capture would fail if the kernels waited for the device."""
    return round(1000 * float(import_module("triton.testing").do_bench_cudagraph(run)), 1)


def _experts(form: str, job: Job, card: Hardware) -> tuple[float, Json]:
    count, hidden_size, width, top_k = _TINY_EXPERTS if job.rehearsal else _EXPERTS
    experts = Experts(range(count))
    for linear, shape in ((experts.up, (2 * width, hidden_size)), (experts.down, (hidden_size, width))):
        distinct = [fuse([_random_matrix(form, *shape)]) for _ in range(_DISTINCT_EXPERTS)]
        linear.weights = [distinct[expert % _DISTINCT_EXPERTS] for expert in experts.own]
    experts.to_device(replace(card, dtype=card.activations), matmul.plain)  # a CPU's two differ; a GPU's do not
    error = experts_check.error(experts)
    times = {}
    for tokens in _TOKENS if card.is_gpu else ():
        hidden = torch.randn(tokens, hidden_size, device=card.device, dtype=card.dtype)
        shares, expert_ids = torch.rand(tokens, count, device=card.device).topk(top_k)
        activate = partial(ops.gated, gelu=False)
        times[str(tokens)] = _microseconds(partial(experts.fused, hidden, expert_ids, shares, activate))
    return error, times


def _dense(kernel: str, form: str, job: Job, card: Hardware) -> tuple[float | str, Json]:
    """Time one kernel at every size, whichever the engine would choose there. A plain matrix is cuBLAS's."""
    outputs, inputs = (32, 32) if job.rehearsal else _DENSE_SHAPE
    multiply = matmul.plain(fuse([_random_matrix(form, outputs, inputs)]), None, card)
    error: float | str = "not run: it is the reference"
    if isinstance(multiply, QuantizedMatmul):
        multiply.use((kernel,))
        if not multiply.kernels:
            return "not run: it needs FP8 tensor cores and a 16-bit dtype", {}
        error = selfcheck.error_of_matmuls([multiply], kernel)
    times = {}
    for tokens in _DENSE_TOKENS if card.is_gpu else ():
        x = torch.randn(tokens, inputs, device=card.device, dtype=card.dtype)
        times[str(tokens)] = _microseconds(partial(multiply, x))
    return error, times


def measure(job: Job, experts: tuple[str, ...], dense: Mapping[str, tuple[str, ...]]) -> None:
    """Report on these forms of experts, and of single matrices by kernel. A rehearsal takes the first of each."""
    config, saved_dtype = weights.describe(job)
    card = hardware.detect(EngineConfig(config, [], 1, 1, 0, 1, saved_dtype=saved_dtype, gpus=gpus.count()))
    errors: Json = {}
    microseconds: Json = {}
    report(allowed=selfcheck.tolerance(card.activations))
    for kernel, forms in {GROUPED_MATMUL: experts, **dense}.items():
        run = _experts if kernel == GROUPED_MATMUL else partial(_dense, kernel)
        for form in forms[:1] if job.rehearsal else forms:
            label = f"{kernel}, {form}"
            with attempt(label):
                if card.triton_objection:
                    errors[label] = f"not run: {card.triton_objection}"
                else:
                    error, microseconds[label] = run(form, job, card)
                    errors[label] = error if isinstance(error, str) else min(error, 1e9)
                report(errors=errors, microseconds=microseconds)
