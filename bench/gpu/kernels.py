"""Every back end and fused kernel that fits the card, against the reference."""

from pathlib import Path

import torch
from msgspec import structs

from bench.gpu.job import Job
from bench.report import report
from container import checkpoint
from engine import gpus, hardware, selfcheck, split
from engine.attention import BACK_ENDS
from engine.linear import FUSED_PRODUCT, QuantizedLinear
from engine.operators import Operators
from engine.quantized import Codes, Kind
from engine.settings import EngineSettings


def _product_error(kind: Kind, size: int, found: hardware.Hardware) -> float:
    codes = torch.randint(1 << kind.bits, (size, size), dtype=torch.uint8)
    codes[codes & 127 == 127] = 0  # NaN in FP8
    scales, offsets = torch.randn(2, size, -(-size // 64)) / size
    table = torch.randn(16) if kind is Kind.TABLE4 else None
    weight = Codes(kind, codes, scales, offsets, torch.arange(size) // 64, table).compact().to(found.device)
    return selfcheck.error_of_products([QuantizedLinear(weight, None, found)])


def run(job: Job) -> None:
    config = checkpoint.read_config(Path(job.folder))
    whole = checkpoint.describe(config)
    saved_dtype, count = checkpoint.saved_dtype(config), gpus.count()
    found = hardware.detect(EngineSettings(whole, [], 1, 1, 0, 1, saved_dtype=saved_dtype, gpus=count))
    report(
        allowed=selfcheck.tolerance(found.activations),
        layer_weights=whole.layer_weights,
        shape={name: value for name, value in structs.asdict(whole).items() if isinstance(value, int)},
    )
    shape = split.local(whole, job.shards)
    checks = [(name, name, shape, found.triton_objection) for name in Operators._fields]
    for name in ("flash-attn", "triton", "gather"):
        objection = BACK_ENDS[name].objection(shape, found)
        varied = structs.replace(shape, windows=(1,), score_cap=1.0)
        checks += [(name, name, shape, objection), (f"{name}, with a window and a soft cap", name, varied, objection)]
    errors: dict[str, float | str] = {}
    for label, name, sizes, objection in checks:
        errors[label] = f"not run: {objection}" if objection else min(selfcheck.error_of(name, sizes, found), 1e9)
        report(errors=errors)
    for kind in Kind:
        objection = found.triton_objection
        error = f"not run: {objection}" if objection else min(_product_error(kind, shape.hidden_size, found), 1e9)
        report(errors=(errors := errors | {f"{FUSED_PRODUCT}, {kind.value}": error}))
