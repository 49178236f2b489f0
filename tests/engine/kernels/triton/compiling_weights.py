"""Compiles the kernels for experts, narrow formats, LoRA and sampling for an absent card, as `compiling` does others.

`python -m tests.engine.kernels.triton.compiling_weights CAPABILITY=FORM ...`
"""

import json
import os
import sys
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import torch

from mainstay.engine.kernels import experts_check, lora, matmul, selfcheck
from mainstay.engine.layers.experts import GROUPED_MATMUL
from mainstay.engine.lora.slots import triton_kernel
from mainstay.engine.protocol.messages import Sampling
from mainstay.engine.quantization.weight import Kind
from mainstay.engine.sampling import operators
from mainstay.engine.sampling.penalties import Penalties
from tests.engine.attention.ragged import LikeAGpu
from tests.engine.kernels.triton import instructions
from tests.engine.kernels.triton.compiling import PRODUCTS, spilled_bytes
from tests.engine.layers.mixtures import Mixture, call, matrix
from tests.engine.quantization.matrices import random_codes

# The common formats: their kind, their group, and whether they have offsets. `w8a8` rounds its inputs to FP8 too.
COMMON = {
    "awq": (Kind.UINT4, 128, True),
    "int8": (Kind.UINT8, 2048, True),
    "w8a16": (Kind.FP8, 128, False),
    "w8a8": (Kind.FP8, 128, False),
}


def start_and_serve_matrix(card, form, used):
    if form in COMMON:
        kind, group, has_offsets = COMMON[form]
        codes = random_codes(kind, 64, 2048, group)
        weight = replace(codes, offsets=codes.offsets if has_offsets else None).pack()
    else:
        weight = matrix(form, 64, 2048, seed=0)[:, 128:].pack()
    kernels = (matmul.FP8_MATMUL,) if form == "w8a8" else PRODUCTS
    linear = matmul.QuantizedMatmul(weight, None, card, kernels)
    for kernel in kernels:
        selfcheck.error_of_matmuls([linear], kernel)
    at_start = set(used)
    for rows in (1, 16, 17, 64, 128, 300, 512):
        linear(torch.empty(rows, weight.columns, dtype=card.dtype))
    return at_start


def start_and_serve(card, form, used):
    """Returns the kernels that were compiled at the start. `dense:FORM` is one matrix, and most others a mixture."""
    if form == "lora":
        selfcheck.error_of_lora(card, [(512, (512, 128, 128))], max_rank=256)
        at_start = set(used)
        kernel, entries = triton_kernel(), torch.zeros(4, 1, lora.ENTRY_FIELDS, dtype=torch.int64)
        for rows in (1, 16, 300):
            x, out = torch.empty(2, rows, 512, dtype=card.dtype)
            tiles = torch.zeros(rows, lora.TILE_HEADER + kernel.tile_rows, dtype=torch.int32)
            kernel.add_deltas(x, out, lora.Table(entries[1:], card.dtype, 256, 512), tiles)
        return at_start
    if form == "sampler":
        selfcheck.error_of_sampler(card, 512)
        at_start = set(used)
        fused = operators.choose(card, (operators.SAMPLER,))
        for rows, size in ((1, 301), (16, 304), (3, 50_257)):
            logits = torch.zeros(rows + 1, size)[1:]
            places = torch.zeros(2, rows, dtype=torch.int32)
            fused.penalize(logits, torch.zeros(1, size, dtype=torch.int32), Penalties(places, torch.ones(rows, 3)))
            fused.draw(fused.filter_logits(logits, [Sampling(1.0)] * rows), [0] * rows, [1] * rows)
        return at_start
    if form.startswith("dense:"):
        return start_and_serve_matrix(card, form.removeprefix("dense:"), used)
    mixture = Mixture(form, experts=8, hidden=512, width=512)
    experts = mixture.on(card, pack=matmul.plain)
    experts_check.error(experts)
    at_start = set(used)
    for tokens, top_k in ((1, 1), (17, 2), (64, 8)):
        hidden, ids, weights = mixture.routed(tokens + 1, top_k)
        call(experts, hidden[1:].to(card.dtype), ids[1:], weights[1:], fused_kernels=(GROUPED_MATMUL,))
    return at_start


def main(wanted):
    os.environ.pop("TRITON_INTERPRET", None)
    from triton.backends.compiler import GPUTarget
    from triton.runtime import JITFunction, driver

    run, used = JITFunction.run, set()
    JITFunction.run = lambda kernel, *given, warmup, **more: used.add(run(kernel, *given, warmup=True, **more))
    for capability, form in wanted:
        driver.set_active(
            SimpleNamespace(
                get_current_device=partial(int, capability),  # Triton keeps each device's kernels apart
                get_current_stream=lambda device: 0,
                get_current_target=partial(GPUTarget, "cuda", capability, 32),
            )
        )
        dtype = torch.bfloat16 if capability % 10 == 0 else torch.float16
        used.clear()
        at_start = start_and_serve(
            LikeAGpu(torch.device("cpu"), dtype, capability=capability, processors=40), form, used
        )
        for built in used:
            record = {"capability": capability, "form": form, "kernel": built.name, "shared": built.metadata.shared}
            facts = {"tensor_cores": "mma" in built.asm["ptx"], "spilled": spilled_bytes(built)}
            if built.name == "_multiply" and facts["tensor_cores"] and form.removeprefix("dense:") in COMMON:
                facts |= instructions.per_weight(built)
            print(json.dumps(record | facts | {"at_start": built in at_start}), flush=True)


if __name__ == "__main__":
    main([(int(capability), form) for capability, form in (each.split("=") for each in sys.argv[1:])])
