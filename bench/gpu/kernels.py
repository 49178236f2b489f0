"""Every back end and fused kernel that fits the card, against the reference."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import product

import torch
from msgspec import structs

from bench.gpu import weights
from bench.gpu.job import Job, attempt
from bench.report import report
from mainstay.engine.attention.registry import BACK_ENDS
from mainstay.engine.device import gpus, hardware
from mainstay.engine.distributed import tensor_parallel
from mainstay.engine.kernels import experts_check, matmul, selfcheck
from mainstay.engine.kernels.lora import LORA
from mainstay.engine.kernels.matmul import QUANTIZED_MATMUL, QuantizedMatmul
from mainstay.engine.layers.experts import GROUPED_MATMUL, Experts
from mainstay.engine.protocol.config import EngineConfig
from mainstay.engine.protocol.model_config import TRANSFORMERS, AttentionShape, ModelConfig, StateShape
from mainstay.engine.quantization.weight import Codes, Kind, fuse
from mainstay.engine.sampling.operators import SAMPLER

_EXPERTS = 4
_BACK_ENDS = ("gather", "triton", "triton-flash", "triton-cudnn", "torch-flash", "flash-attn")


def _attention_shapes(rehearsal: bool) -> dict[str, AttentionShape]:
    """Return a layer each of gpt-oss, Gemma 4 and DeepSeek V3. Triton's interpreter has time for only one head."""
    shapes = {
        "sinks": AttentionShape(64, 8, 64, window=128, has_sinks=True),
        "heads of 512": AttentionShape(32, 4, 512),
        "latents": AttentionShape(128, 1, 576, latent_size=512),
    }
    return {name: structs.replace(shape, heads=1, kv_heads=1) if rehearsal else shape for name, shape in shapes.items()}


def _state_shapes(rehearsal: bool) -> list[StateShape]:
    """Return Qwen3.5's two states and a Mamba-2's, or small ones for the interpreter."""
    return [
        StateShape("causal_conv", (3, 64 if rehearsal else 8192)),
        StateShape("delta_rule", (1, 16, 16) if rehearsal else (32, 128, 128)),
        StateShape("mamba2_scan", (1, 16, 8) if rehearsal else (64, 128, 64)),
    ]


def _with_layer(config: ModelConfig, layer: AttentionShape | StateShape) -> ModelConfig:
    return structs.replace(config, model=TRANSFORMERS, cached_layers=(layer,))


def _random_codes(kind: Kind, size: int) -> Codes:
    codes = torch.randint(1 << kind.bits, (size, size), dtype=torch.uint8)
    codes[codes & 127 == 127] = 0  # NaN in FP8
    scales, offsets = torch.randn(2, size, -(-size // 64)) / size
    table = torch.randn(16) if kind is Kind.TABLE4 else None
    return Codes(kind, codes, scales, offsets, torch.arange(size) // 64, table)


def _product_error(kind: Kind, size: int, found: hardware.Hardware) -> float:
    weight = _random_codes(kind, size).pack().to(found.device)
    return selfcheck.error_of_matmuls([QuantizedMatmul(weight, None, found)])


def _experts_error(kind: Kind | None, size: int, found: hardware.Hardware) -> float:
    """Return the error of the grouped matmul on a few square experts, which with no `kind` are not quantized."""
    experts = Experts(range(_EXPERTS))
    for projection in (experts.up, experts.down):
        for _ in experts.own:
            matrix = _random_codes(kind, size) if kind else torch.randn(size, size) / size**0.5
            projection.weights.append(fuse([matrix]))
    experts.to_device(replace(found, dtype=found.activations), matmul.plain)  # a CPU's two differ; a GPU's do not
    return experts_check.error(experts)


def run(job: Job) -> None:
    whole, saved_dtype = weights.describe(job)
    found = hardware.detect(EngineConfig(whole, [], 1, 1, 0, 1, saved_dtype=saved_dtype, gpus=gpus.count()))
    shape, errors = tensor_parallel.local(whole, job.shards), dict[str, float | str]()
    report(allowed=selfcheck.tolerance(found.activations))

    def check(label: str, objection: str | None, error: Callable[[], float]) -> None:
        with attempt(label):
            errors[label] = f"not run: {objection}" if objection else min(error(), 1e9)
            report(errors=errors)

    for name in selfcheck.fused_operators(shape):
        check(name, found.triton_objection, partial(selfcheck.error_of, name, shape, found))
    for state in _state_shapes(job.rehearsal):
        error = partial(selfcheck.error_of, state.operator, _with_layer(shape, state), found)
        check(f"recurrent, {state.operator}", found.triton_objection, error)
    variants = {
        "": shape,
        ", with a window": structs.replace(shape, windows=(1,) * shape.layers),
        ", with a window and a soft cap": structs.replace(shape, windows=(1,) * shape.layers, score_cap=1.0),
    }
    for trait, layer in _attention_shapes(job.rehearsal).items():
        variants[f", with {trait}"] = _with_layer(shape, layer)
    for name, (suffix, varied) in product(_BACK_ENDS, variants.items()):
        check(name + suffix, BACK_ENDS[name].objection(varied, found), partial(selfcheck.error_of, name, varied, found))
    for dtype in (torch.float8_e4m3fn, torch.float8_e5m2):
        with_fp8 = replace(found, kv_cache_dtype=dtype)
        for name in ("gather",) if job.rehearsal else ("gather", "triton", "rotate_store"):
            objection = BACK_ENDS[name].objection(shape, with_fp8) if name in BACK_ENDS else found.triton_objection
            if name in BACK_ENDS or shape.is_native:
                check(
                    f"{name}, {hardware.dtype_name(dtype)}",
                    objection,
                    partial(selfcheck.error_of, name, shape, with_fp8),
                )
    for kind in Kind:
        error = partial(_product_error, kind, shape.hidden_size, found)
        check(f"{QUANTIZED_MATMUL}, {kind.value}", found.triton_objection, error)
    for label, expert_kind in {"unquantized": None, Kind.FP4.value: Kind.FP4, Kind.FP8.value: Kind.FP8}.items():
        error = partial(_experts_error, expert_kind, shape.hidden_size, found)
        check(f"{GROUPED_MATMUL}, {label}", found.triton_objection, error)
    qkv_sizes = tuple(heads * shape.head_size for heads in (shape.heads, shape.kv_heads, shape.kv_heads))
    error = partial(selfcheck.error_of_lora, found, [(shape.hidden_size, qkv_sizes)], max_rank=256)
    check(LORA, found.triton_objection, error)
    check(SAMPLER, found.triton_objection, partial(selfcheck.error_of_sampler, found, whole.vocab_size))
