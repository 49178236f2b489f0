"""Random mixtures of experts, and what they give by the definition in float64."""

from types import SimpleNamespace

import torch

from mainstay.engine.kernels import matmul
from mainstay.engine.layers import ops
from mainstay.engine.layers.experts import Experts
from mainstay.engine.quantization.weight import Kind, fuse
from tests.engine.quantization.matrices import FORMS, defined, random_codes, random_form


def matrix(form, outputs, inputs, seed):
    """In `mixed`, an expert's gate and up differ in format, and so do the experts."""
    if form == "mixed":
        form = ("plain", "mxfp4", "act-order", "act-order")[seed % 4]
    if form in FORMS:
        return random_form(form, outputs, inputs, seed)
    if form == "plain":
        return (torch.randn(outputs, inputs, generator=torch.Generator().manual_seed(seed)) / 8).bfloat16().float()
    codes = random_codes(Kind.UINT4, outputs, inputs, 64, scattered=form == "act-order", seed=seed)
    codes.scales.div_(8), codes.offsets.div_(8)
    return codes


def swiglu(gate_up):
    return ops.gated(gate_up, gelu=False)


class Mixture:
    def __init__(self, form, experts=5, hidden=96, width=48, biases=True):
        shapes = [(width, hidden), (width, hidden), (hidden, width)]
        self.matrices = [
            [matrix(form, *shape, seed=3 * expert + place) for place, shape in enumerate(shapes)]
            for expert in range(experts)
        ]
        self.generator = torch.Generator().manual_seed(0)
        sizes = (2 * width, hidden)
        self.biases = [torch.randn(experts, size, generator=self.generator) / 8 if biases else None for size in sizes]
        self.hidden = hidden

    def build(self, own=None):
        own = range(len(self.matrices)) if own is None else own
        experts = Experts(own)
        experts.up.weights = [fuse(self.matrices[expert][:2]) for expert in own]
        experts.down.weights = [fuse(self.matrices[expert][2:]) for expert in own]
        if self.biases[0] is not None:
            experts.up.biases, experts.down.biases = (each[own.start : own.stop] for each in self.biases)
        return experts

    def on(self, hardware, own=None, pack=matmul.packed):
        experts = self.build(own)
        experts.to_device(hardware, pack)
        return experts

    def routed(self, tokens, top_k=2):
        """Hidden states, and each token's experts and their weights."""
        weights, ids = torch.rand(tokens, len(self.matrices), generator=self.generator).topk(top_k)
        return torch.randn(tokens, self.hidden, generator=self.generator), ids, weights

    def error(self, got, hidden, ids, weights):
        hidden, ids, weights = hidden.double().cpu(), ids.cpu(), weights.double().cpu()
        wanted = torch.zeros_like(hidden)
        for expert, matrices in enumerate(self.matrices):
            gate, up, down = (each.double() if torch.is_tensor(each) else defined(each) for each in matrices)
            up_bias, down_bias = (0 if each is None else each[expert] for each in self.biases)
            product = swiglu(hidden @ torch.cat([gate, up]).T + up_bias) @ down.T + down_bias
            wanted += product * (weights * (ids == expert)).sum(1, keepdim=True)
        return float(((got.cpu() - wanted).norm(dim=1) / wanted.norm(dim=1)).max())


def call(experts, hidden, ids, weights, activate=swiglu, fused_kernels=()):
    return experts(hidden, ids, weights, activate, SimpleNamespace(fused_kernels=fused_kernels))
