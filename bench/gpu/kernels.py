"""Every back end and fused kernel that fits the card, against the reference."""

from pathlib import Path

from msgspec import structs

from bench.gpu.job import Job
from bench.report import report
from container import checkpoint
from engine import hardware, selfcheck, split
from engine.attention import BACK_ENDS
from engine.operators import Operators
from engine.settings import EngineSettings


def run(job: Job) -> None:
    config = checkpoint.read_config(Path(job.folder))
    whole = checkpoint.describe(config)
    saved_dtype, gpus = checkpoint.saved_dtype(config), hardware.visible_gpus()
    found = hardware.detect(EngineSettings(whole, [], 1, 1, 0, 1, saved_dtype=saved_dtype, gpus=gpus))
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
