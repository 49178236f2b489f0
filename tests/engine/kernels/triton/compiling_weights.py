"""Compiles the kernels for experts, narrow formats, LoRA and sampling for an absent card, as `compiling` does others.

`python -m tests.engine.kernels.triton.compiling_weights CAPABILITY=FORM ...`
"""

import json
import os
import sys
from functools import partial
from types import SimpleNamespace

import torch

from mainstay.engine.kernels import experts_check, lora, matmul, selfcheck
from mainstay.engine.layers.experts import GROUPED_MATMUL
from mainstay.engine.lora.slots import triton_kernel
from mainstay.engine.protocol.messages import Sampling
from mainstay.engine.sampling import operators
from mainstay.engine.sampling.penalties import Penalties
from tests.engine.attention.ragged import LikeAGpu
from tests.engine.kernels.triton.compiling import spilled_bytes
from tests.engine.layers.mixtures import Mixture, call, matrix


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
        weight = matrix(form.removeprefix("dense:"), 64, 2048, seed=0)[:, 128:].pack()
        for rows in (3, 17, 65):
            matmul.QuantizedMatmul(weight, None, card, fused=True)(torch.empty(rows, 1920, dtype=card.dtype))
        return set(used)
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
            print(json.dumps(record | facts | {"at_start": built in at_start}), flush=True)


if __name__ == "__main__":
    main([(int(capability), form) for capability, form in (each.split("=") for each in sys.argv[1:])])
