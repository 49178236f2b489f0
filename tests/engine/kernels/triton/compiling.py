"""Compiles every kernel for a card that is not there: `python -m tests.engine.kernels.triton.compiling CAPABILITY`.

The engine's own calls go through Triton's own launcher, which stops short of the launch. So each kernel is
specialised exactly as it would be when serving.
"""

import itertools
import json
import math
import os
import re
import subprocess
import sys
import tempfile
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import torch

from mainstay.engine.attention.base import AttentionLayer, Span
from mainstay.engine.attention.reference import ReferenceAttention
from mainstay.engine.attention.triton import TritonAttention
from mainstay.engine.kernels import selfcheck
from mainstay.engine.kernels.matmul import QUANTIZED_MATMUL, WIDENED_MATMUL, QuantizedMatmul
from mainstay.engine.layers import recurrent, rotary
from mainstay.engine.layers.norm import residual_dtype
from mainstay.engine.layers.ops import HeadNorms, Operators, with_fused
from mainstay.engine.protocol.model_config import AttentionShape, ModelConfig, RopeConfig, StateShape
from mainstay.engine.quantization.weight import Kind
from mainstay.engine.worker.decode_graphs import DecodeGraphs
from tests.engine.attention.ragged import LikeAGpu, layer_of, with_layers
from tests.engine.quantization.matrices import random_codes

PRODUCTS = (QUANTIZED_MATMUL, WIDENED_MATMUL)
GEMMA = {"gelu": True, "float32_residual": True, "qk_norm": True}
MODELS = [
    ModelConfig(1, 2048, 8192, 32, 8, 64, 1, 1, 1e-5, RopeConfig(1e4)),
    ModelConfig(
        1,
        3072,
        8192,
        4,
        4,
        96,
        1,
        1,
        1e-5,
        RopeConfig(1e4, partial_rotary_factor=0.75),
        windows=(2047,),
        score_cap=30.0,
    ),
    ModelConfig(1, 8192, 3584, 8, 1, 128, 1, 1, 1e-5, RopeConfig(1e4)),
    ModelConfig(2, 3584, 14336, 4, 2, 256, 1, 1, 1e-5, RopeConfig(1e4), windows=(4096, 0), score_cap=50.0, **GEMMA),
]
# A layer each of gpt-oss, Gemma 4, DeepSeek V3, Qwen3.5 and Nemotron-H.
MIXED = with_layers(
    AttentionShape(64, 8, 64, window=128, has_sinks=True),
    AttentionShape(8, 1, 512),
    AttentionShape(128, 1, 576, latent_size=512),
    StateShape("causal_conv", (3, 8192)),
    StateShape("delta_rule", (4, 128, 128)),
    StateShape("mamba2_scan", (4, 128, 64)),
)


def traffic(shape, card, page_tokens=TritonAttention.best_page_tokens):
    """Steps with the sizes and offsets that Triton likes to specialise on."""
    operators = with_fused(Operators._fields)
    layers = [AttentionLayer.of(shape, index) for index in range(shape.layers)]
    attention = selfcheck.with_new_cache(TritonAttention, layers, card, 20, page_tokens, operators)

    def forward(tokens, metadata):
        def empty(*size):
            return torch.empty(tokens, *size, dtype=card.dtype)

        hidden = empty(shape.hidden_size)
        residual = hidden.to(residual_dtype(shape, card))
        weight = torch.empty_like(residual[0])
        for delta_weight in (None, weight):
            operators.add_norm(residual, hidden, weight, shape.norm_eps, delta_weight)
        operators.gated(empty(2 * shape.mlp_size), shape.gelu)
        turned = int(shape.head_size * shape.rotary.partial_rotary_factor)
        angles = rotary.Angles(empty(1, turned), empty(1, turned))
        norms = HeadNorms(torch.empty(2, shape.head_size), shape.norm_eps) if shape.qk_norm else None
        qkv = empty(shape.heads + 2 * shape.kv_heads, shape.head_size)
        return [attention.forward_fused(qkv, angles, norms, layer, metadata) for layer in layers]

    steps(attention, forward)


def mixed_traffic(card):
    """The same for a model of the transformers back end, whose tensors may have any strides and alignment."""
    layers = [layer_of(index, shape, card.device) for index, shape in enumerate(MIXED.attention_shapes)]
    attention = selfcheck.with_new_cache(TritonAttention, layers, card, 20, TritonAttention.best_page_tokens)
    ops = recurrent.operators(card, recurrent.RecurrentOperators._fields)

    def forward(tokens, metadata):
        def sliced(*size, dtype=card.dtype):
            return torch.empty(tokens, math.prod(size) + tokens % 3, dtype=dtype)[:, tokens % 3 :].unflatten(1, size)

        for layer in layers:
            k = sliced(layer.kv_heads, layer.head_size)
            attention.forward(sliced(layer.heads, layer.head_size), k, k, layer, metadata)
        runs = recurrent.StateMetadata(*torch.zeros(3, tokens, dtype=torch.int32))
        conv, delta, mamba = (sliced(*shape.shape, dtype=torch.float32) for shape in MIXED.state_shapes)
        strengths = torch.empty(tokens, 4)
        ops.causal_conv(sliced(8192), torch.empty(4, 8192), None, True, conv, runs)
        ops.delta_rule(sliced(1, 128), sliced(1, 128), sliced(4, 128), strengths[..., None], strengths, delta, runs)
        ops.mamba2_scan(sliced(4, 64), strengths, strengths[-1], sliced(1, 128), sliced(1, 128), mamba, runs)

    steps(attention, forward)


def steps(attention, forward):
    def capture(input_ids, positions, use_long_rope, metadata):
        return lambda: forward(len(input_ids), metadata)

    if plan := attention.fixed_plan(max_tokens=32, max_rows=17, longest_context=512):
        for tokens in (16, 32):
            forward(tokens, plan.metadata(tokens))
    graphs = DecodeGraphs([1, 3, 17], attention, 512, capture, lambda: None)
    for rows in (1, 3, 16):
        for end in (2, 512):
            decodes = [Span(end - 1, end, list(range(16)))] * rows
            graphs.run(torch.zeros(rows), decodes)
            for spans in (decodes, [*decodes, Span(end - 2, end, list(range(16)))], [Span(0, 16, [0])]):
                forward(sum(span.size for span in spans), attention.plan(spans))


def products(card):
    """Matrices of four kinds, among them the least and the largest group, and a bias. The cards share them."""
    forms = [(Kind.UINT4, 128), (Kind.TABLE4, 64), (Kind.UINT8, 16), (Kind.FP8, 256)]
    bias = torch.zeros(96, dtype=card.dtype)
    return [
        QuantizedMatmul(random_codes(kind, 96, 4096, group).pack(), bias if group == 128 else None, card, PRODUCTS)
        for kind, group in (forms[:2] if card.capability in (75, 86, 90, 120) else forms[2:])
    ]


def spilled_bytes(built):
    """What a thread keeps in slow memory for want of registers."""
    from triton import knobs

    with tempfile.NamedTemporaryFile() as file:
        file.write(built.asm["cubin"])
        file.flush()
        usage = subprocess.check_output([knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name], text=True)
    return int(re.search(r"STACK:(\d+)", usage)[1])


def main(capability):
    os.environ.pop("TRITON_INTERPRET", None)
    from triton.backends.compiler import GPUTarget
    from triton.runtime import JITFunction, driver

    driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: 0,
            get_current_stream=lambda device: 0,
            get_current_target=lambda: GPUTarget("cuda", capability, 32),
        )
    )
    run, used = JITFunction.run, set()
    JITFunction.run = lambda kernel, *given, warmup, **more: used.add(run(kernel, *given, warmup=True, **more))
    for dtype in [torch.float16, torch.bfloat16][: 1 + (capability >= 80)]:
        card = LikeAGpu(torch.device("cpu"), dtype, capability=capability, processors=40)
        # The matmuls and the mixed model are slow to compile, so the cards share the two dtypes between them.
        has_all = (dtype == torch.bfloat16) == (capability % 10 == 0)
        at_start_of_all = set()
        for shape in MODELS:
            used.clear()
            for kernel in (*Operators._fields, "triton"):
                selfcheck.error_of(kernel, shape, card, Operators._fields)
            linears = products(card) if shape is MODELS[0] and has_all else []
            for kernel in PRODUCTS:
                selfcheck.error_of_matmuls(linears, kernel)
            at_start = set(used)
            at_start_of_all |= at_start
            traffic(shape, card)
            for linear, rows in itertools.product(linears, (1, 16, 32, 64, 80, 300, 512)):
                linear(torch.empty(rows, linear.weight.columns, dtype=card.dtype))
            describe(used, at_start, card, shape)
        if has_all:
            used.clear()
            with mock.patch.object(ReferenceAttention, "attend", lambda _, q, layer, plan: q[..., : layer.value_size]):
                for kernel in (*selfcheck.fused_operators(MIXED), "triton"):  # nothing runs, so no result is wanted
                    selfcheck.error_of(kernel, MIXED, card)
            at_start = set(used)
            mixed_traffic(card)
            describe(used, at_start, card, MIXED)
            # The cards share the two kinds of FP8 too. The larger pages are those of `triton-flash`.
            kind = torch.float8_e5m2 if capability in (75, 100) else torch.float8_e4m3fn
            variants = [(replace(card, kv_cache_dtype=kind), 32)] + [(card, 256)] * (capability >= 80)
            for varied, page_tokens in variants:
                used.clear()
                with mock.patch.object(TritonAttention, "best_page_tokens", page_tokens):
                    selfcheck.error_of("triton", MODELS[2], varied, Operators._fields)
                at_start = set(used) | at_start_of_all
                traffic(MODELS[2], varied, page_tokens)
                describe(used, at_start, card, MODELS[2])


def describe(used, at_start, card, shape):
    for built in used:
        record = {"kernel": built.name, "dtype": card.dtype_name, "head_size": shape.head_size}
        facts = {"shared": built.metadata.shared, "tensor_cores": "mma" in built.asm["ptx"]}
        print(json.dumps(record | facts | {"spilled": spilled_bytes(built), "at_start": built in at_start}), flush=True)


if __name__ == "__main__":
    main(int(sys.argv[1]))
