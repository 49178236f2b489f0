"""Random quantized matrices, and their weights worked out from the definition in float64."""

from dataclasses import replace

import torch

from mainstay.engine.quantization.codebook import Codebook
from mainstay.engine.quantization.scales import ScaleKind
from mainstay.engine.quantization.weight import Codes, Kind

FP4 = [0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6]


def random_codes(kind, outputs, inputs, group, scattered=False, seed=0):
    generator = torch.Generator().manual_seed(seed)
    codes = torch.randint(1 << kind.bits, (outputs, inputs), generator=generator, dtype=torch.uint8)
    if kind is Kind.FP8:
        codes[codes & 127 == 127] = 3  # that one is NaN
    groups = torch.arange(inputs) // group
    scales, offsets = torch.randn(2, outputs, int(groups[-1]) + 1, generator=generator)
    scales /= 1 if kind is Kind.TABLE4 else 1 << kind.bits
    table = torch.randn(16, generator=torch.Generator().manual_seed(0)) if kind is Kind.TABLE4 else None
    order = torch.randperm(inputs, generator=generator) if scattered else slice(None)
    return Codes(kind, codes, scales, offsets, groups[order], table)


# Between them, every kind of code and of scale: kind, group, kind of scale, offsets, zero, columns in a super-block.
FORMS = {
    "mxfp4": (Kind.FP4, 32, ScaleKind.E8M0, False, 0, 0),
    "nvfp4": (Kind.FP4, 16, ScaleKind.E4M3, False, 0, 1 << 20),
    "fp8": (Kind.FP8, 128, ScaleKind.BFLOAT16, False, 0, 0),
    "q2_k": (Kind.UINT2, 16, ScaleKind.NIBBLES, True, 0, 256),
    "q3_k": (Kind.UINT3, 16, ScaleKind.INT8, False, 4, 256),
    "q4_k": (Kind.UINT4, 32, ScaleKind.INT8, True, 0, 256),
    "q5_1": (Kind.UINT5, 32, ScaleKind.FLOAT16, True, 0, 0),
    "q6_k": (Kind.UINT6, 16, ScaleKind.INT8, False, 32, 256),
    "iq2": (Kind.TABLE4, 16, ScaleKind.INT8, False, 0, 256),
    "iq3": (Kind.TABLE4, 32, ScaleKind.INT8, False, 0, 256),
}
_CODEBOOKS = {"iq2": (1024, 8, 3), "iq3": (512, 4, 8)}  # entries, codes in a run, and magnitudes


def random_form(name, outputs, inputs, seed=0):
    """A matrix with narrow scales, as a format has them. Its weights are about 1 / sqrt(inputs) at most."""
    kind, group, scale_kind, has_offsets, zero, super_size = FORMS[name]
    codes, generator = random_codes(kind, outputs, inputs, group, seed=seed), torch.Generator().manual_seed(seed + 1)
    shape = (2, *codes.scales.shape)

    def integers(low, high, dtype=torch.uint8):
        return torch.randint(low, high, shape, generator=generator, dtype=dtype)

    scales, offsets = {
        ScaleKind.BFLOAT16: lambda: torch.randn(shape, generator=generator).bfloat16() / 1000,
        ScaleKind.FLOAT16: lambda: torch.randn(shape, generator=generator).half() / 100,
        ScaleKind.INT8: lambda: integers(-128, 128, torch.int8),
        ScaleKind.E4M3: lambda: integers(0, 127),
        ScaleKind.E8M0: lambda: integers(117, 123),
        ScaleKind.NIBBLES: lambda: integers(0, 256),
    }[scale_kind]()
    offsets = offsets if has_offsets and scale_kind is not ScaleKind.NIBBLES else None
    codes = replace(codes, scales=scales, offsets=offsets, scale_kind=scale_kind, zero=zero)
    if super_size:
        supers = torch.randn(2, outputs, -(-inputs // super_size), generator=generator) / 5000
        supers = supers if name == "nvfp4" else supers.half()
        super_offsets = supers[1] if has_offsets else None
        codes = replace(codes, super_scales=supers[0], super_offsets=super_offsets, super_groups=super_size // group)
    if name in _CODEBOOKS:
        entries, run, magnitudes = _CODEBOOKS[name]
        runs = torch.randint(magnitudes, (entries, run), generator=torch.Generator().manual_seed(0), dtype=torch.uint8)
        chosen = runs[torch.randint(entries, (outputs, inputs // run), generator=generator)].flatten(1)
        codes = replace(codes, codes=chosen | codes.codes & 8, codebook=Codebook.of(runs))
    return codes


def defined(codes):
    levels = torch.arange(256, dtype=torch.uint8)
    levels = {Kind.FP8: levels.view(torch.float8_e4m3fn), Kind.FP4: torch.tensor(FP4)}.get(codes.kind, levels)
    levels = (levels if codes.table is None else codes.table).double()
    scales, offsets = codes.scales, torch.zeros(codes.scales.shape) if codes.offsets is None else codes.offsets
    if codes.scale_kind is ScaleKind.NIBBLES:
        scales, offsets = scales % 16, scales // 16
    scales = {
        ScaleKind.E4M3: lambda: scales.view(torch.float8_e4m3fn),
        ScaleKind.E8M0: lambda: 2 ** (scales.double() - 127),
    }.get(codes.scale_kind, lambda: scales)()
    scales, offsets = scales.double()[:, codes.groups], offsets.double()[:, codes.groups]
    if codes.super_scales is not None:
        scales *= codes.super_scales[:, codes.groups // codes.super_groups]
    if codes.super_offsets is not None:
        offsets *= codes.super_offsets[:, codes.groups // codes.super_groups]
    return (levels[codes.codes.long()] - codes.zero) * scales + offsets


def error(got, x, weight, bias=None):
    wanted = x.double().cpu() @ weight.double().T + (0 if bias is None else bias.double().cpu())
    return float(((got.cpu() - wanted).norm(dim=1) / wanted.norm(dim=1)).max())
