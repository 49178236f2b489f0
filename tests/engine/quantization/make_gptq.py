"""Writes gptq.safetensors: random matrices that GPTQModel quantized and packed, with digests of what it unpacks.

GPTQModel is too heavy for the tests' venv. Where it is installed (7.7.0 was used), run this file with
TORCHDYNAMO_DISABLE=1.
"""

import hashlib
from pathlib import Path

import torch
from safetensors.torch import save_file

FILE = Path(__file__).with_name("gptq.safetensors")
SHAPES = {
    "q_proj": (64, 64),
    "k_proj": (32, 64),
    "v_proj": (32, 64),
    "o_proj": (64, 64),
    "gate_proj": (192, 64),
    "up_proj": (192, 64),
    "down_proj": (64, 192),
}
_USUAL = {"bits": 4, "group_size": 32, "sym": False, "desc_act": False, "checkpoint_format": "gptq"}
VARIANTS = {
    "gptq": (_USUAL | {"sym": True}, SHAPES),
    "gptq-desc-act": (_USUAL | {"desc_act": True}, SHAPES),
    "gptq-v2": (_USUAL | {"checkpoint_format": "gptq_v2"}, ["v_proj", "o_proj"]),
    "gptq-no-groups": (_USUAL | {"group_size": -1}, ["v_proj", "o_proj"]),
    "gptq-ragged": (_USUAL | {"group_size": 128}, ["down_proj"]),
    **{f"gptq-{bits}": (_USUAL | {"bits": bits}, ["v_proj", "o_proj"]) for bits in (2, 3, 8)},
}


def digest(weight):
    return torch.tensor(list(hashlib.sha256((weight.half() + 0).contiguous().numpy()).digest()), dtype=torch.uint8)


def main():
    from gptqmodel import QuantizeConfig
    from gptqmodel.nn_modules.qlinear.torch import TorchLinear
    from gptqmodel.quantization.gptq import GPTQ
    from gptqmodel.utils.model import convert_gptq_v2_to_v1_format_module

    torch.manual_seed(0)
    tensors, seen = {}, {width: torch.randn(1, 512, width) * torch.rand(width) for width in (64, 192)}
    for variant, (config, names) in VARIANTS.items():
        settings = {key: config[key] for key in ("bits", "group_size", "sym", "desc_act")}
        for name in names:
            outputs, inputs = SHAPES[name]
            linear = torch.nn.Linear(inputs, outputs, bias=False)
            linear.weight.data.normal_(0, 0.2)[3].abs_()  # a zero point of 0, which the first format cannot hold
            search = GPTQ(linear, QuantizeConfig(**settings, act_group_aware=False))
            search.quantizer.configure(perchannel=True)
            search.add_batch(seen[inputs], None)
            linear.weight.data, scales, zeros, groups, *_ = search.quantize()
            packed = TorchLinear(**settings, in_features=inputs, out_features=outputs)
            packed.pack_original(linear, scales, zeros, groups)
            packed.post_init()
            unpacked = packed.dequantize_weight().T
            torch.testing.assert_close(unpacked.float(), linear.weight.data.float(), atol=2e-3, rtol=0)
            if config["checkpoint_format"] == "gptq":
                convert_gptq_v2_to_v1_format_module(packed, QuantizeConfig(**settings))
            saved = {key: getattr(packed, key) for key in ("qweight", "qzeros", "scales", "g_idx")}
            tensors |= {f"{variant}.{name}.{key}": each.clone().contiguous() for key, each in saved.items()}
            tensors[f"{variant}.{name}.digest"] = digest(unpacked)
    save_file(tensors, FILE)


if __name__ == "__main__":
    main()
