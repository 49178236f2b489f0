"""Drives autoawq, which is retired, on a current transformers and on a CPU as well as a GPU."""

import json
import shutil
import warnings
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import save_torch_state_dict
from safetensors import SafetensorError
from torch import Tensor
from transformers import AutoModelForCausalLM

from mainstay.engine.checkpoint import model_files, quantization_config
from mainstay.engine.protocol.errors import StartError

with warnings.catch_warnings(record=True):  # it announces its retirement, past any filter
    from awq.models.auto import AWQ_CAUSAL_LM_MODEL_MAP
    from awq.quantize.quantizer import AwqQuantizer

FAMILIES = ("llama", "mistral", "qwen2", "qwen3", "phi3", "gemma2")
_SHRINKS = [1 - step / 20 for step in range(10)]


class _Quantizer(AwqQuantizer):  # type: ignore[misc]
    def _compute_best_scale(
        self, x: Tensor, w_mean: Tensor, x_mean: Tensor, module: torch.nn.Module, *rest: Any
    ) -> Any:
        """Run autoawq's search for scales on a real copy of the weights.

        It saves them with `.cpu()`, which on a CPU is no copy, and then scales them in place.
        """

        def copy(_module: object, state: dict[str, Tensor], *_: object) -> None:
            state.update({name: tensor.clone() for name, tensor in state.items()})

        with module.register_state_dict_post_hook(copy):
            return super()._compute_best_scale(x, w_mean, x_mean, module, *rest)

    @torch.no_grad()
    def _compute_best_clip(self, weight: Tensor, inputs: Tensor) -> Tensor:
        """Find autoawq's clipping limits, but through each group's Gram matrix.

        Its own search takes hours on a CPU, and accepts only some sizes.
        """
        grouped = inputs.to(weight.device).float().view(-1, weight.shape[1] // self.group_size, self.group_size)
        gram = torch.einsum("tgi,tgj->gij", grouped, grouped)
        groups = weight.view(len(weight), -1, self.group_size)
        limits = torch.stack([groups.abs().amax(-1, keepdim=True) * shrink for shrink in _SHRINKS])

        def error(limit: Tensor) -> Tensor:
            rounded = self.pseudo_quantize_tensor(groups.clamp(-limit, limit).flatten(1))[0]
            change = (rounded.view_as(groups) - groups).float()
            return torch.sum(torch.einsum("ogi,gij->ogj", change, gram) * change, -1, keepdim=True)

        best: Tensor = limits.gather(0, torch.stack([error(limit) for limit in limits]).argmin(0, keepdim=True))[0]
        return best


def check(folder: Path, config: Any) -> None:
    """Refuse a model that autoawq cannot quantize."""
    if saved := quantization_config.saved_config(folder):
        raise StartError(f"the model is already quantized ({saved.get('quant_method')}): start from its 16-bit form")
    if config.model_type not in FAMILIES:
        raise StartError(f"autoawq cannot quantize {config.model_type}, only {', '.join(FAMILIES)}")


def quantize(folder: Path, out: Path, group_size: int, samples: list[list[int]]) -> None:
    model = _load(folder)
    model_type = model.config.model_type
    awq_model = AWQ_CAUSAL_LM_MODEL_MAP[model_type](
        model, model_type, is_quantized=False, config=model.config, quant_config=None, processor=None
    )
    awq_model.quantize(
        quant_config={"w_bit": 4, "q_group_size": group_size, "zero_point": True, "version": "gemm"},
        calib_data=samples,
        max_calib_samples=len(samples),
        max_calib_seq_len=len(samples[0]),
        quantizer_cls=_Quantizer,
    )
    save(model, folder, out, group_size)


def _load(folder: Path) -> Any:
    try:
        loaded: Any = AutoModelForCausalLM.from_pretrained(
            folder,
            dtype="auto" if torch.cuda.is_available() else torch.float32,  # most CPUs are slow in 16 bits
            use_safetensors=True,
            trust_remote_code=False,
            output_loading_info=True,
        )
    except SafetensorError as error:
        raise StartError(f"a file of the model is not a whole safetensors file: {error}") from error
    model, report = loaded
    if missing := sorted(report["missing_keys"]):  # transformers would fill them at random
        raise StartError(f"the checkpoint has no tensor {missing[0]}, which its config.json calls for")
    if broken := [name for name, weight in model.named_parameters() if not weight.isfinite().all()]:
        raise StartError(f"{broken[0]} holds values that are not finite")
    model.config.use_cache = False
    return model


def save(model: Any, original: Path, out: Path, group_size: int) -> None:
    """Write the quantized checkpoint.

    The small files are copied from the original: transformers would respell them in a way that older servers misread.
    """
    config = json.loads((original / "config.json").read_bytes())
    dtype = "bfloat16" if (config.get("dtype") or config.get("torch_dtype")) == "bfloat16" else "float16"
    # A tied head is not among the parameters. What autoawq has packed are buffers.
    tensors = {name: weight.detach().to("cpu", getattr(torch, dtype)) for name, weight in model.named_parameters()}
    tensors |= {name: buffer.cpu() for name, buffer in model.named_buffers() if name.startswith("model.layers.")}
    try:
        save_torch_state_dict(tensors, out)
    except SafetensorError as error:
        raise StartError(f"the weights could not be written: {error}") from error
    for file in model_files.small_files(original):
        if file.name not in model_files.INDEXES:
            copy = out / model_files.own_name(file)
            copy.parent.mkdir(exist_ok=True)
            shutil.copyfile(file, copy)
    config |= {key: dtype for key in ("dtype", "torch_dtype") if key in config}
    config["quantization_config"] = {
        "quant_method": "awq",
        "bits": 4,
        "group_size": group_size,
        "zero_point": True,
        "version": "gemm",
        "modules_to_not_convert": None,
    }
    (out / "config.json").write_text(json.dumps(config, indent=2) + "\n")
    for file in out.glob("*.safetensors"):  # written for their owner alone, and a container runs as another user
        shutil.copymode(out / "config.json", file)
