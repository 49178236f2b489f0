"""Random quantized matrices, and their weights worked out from the definition in float64."""

import torch

from mainstay.engine.quantization.weight import Codes, Kind


def random_codes(kind, outputs, inputs, group, scattered=False, seed=0):
    generator = torch.Generator().manual_seed(seed)
    codes = torch.randint(1 << kind.bits, (outputs, inputs), generator=generator, dtype=torch.uint8)
    if kind is Kind.FP8:
        codes[codes & 127 == 127] = 3  # that one is NaN
    groups = torch.arange(inputs) // group
    scales, offsets = torch.randn(2, outputs, int(groups[-1]) + 1, generator=generator)
    scales /= 1 if kind is Kind.TABLE4 else 1 << kind.bits
    table = torch.randn(16, generator=generator) if kind is Kind.TABLE4 else None
    order = torch.randperm(inputs, generator=generator) if scattered else slice(None)
    return Codes(kind, codes, scales, offsets, groups[order], table)


def defined(codes):
    levels = torch.arange(256, dtype=torch.uint8)
    levels = levels.view(torch.float8_e4m3fn) if codes.kind is Kind.FP8 else levels
    levels = (levels if codes.table is None else codes.table).double()
    return levels[codes.codes.long()] * codes.scales[:, codes.groups] + codes.offsets[:, codes.groups]


def error(got, x, weight, bias=None):
    wanted = x.double().cpu() @ weight.double().T + (0 if bias is None else bias.double().cpu())
    return float(((got.cpu() - wanted).norm(dim=1) / wanted.norm(dim=1)).max())
