"""Builds transformers' own module tree for a config, with no weights, and says which of its modules we host."""

import json
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from transformers import CONFIG_MAPPING, AutoModelForCausalLM, AutoModelForImageTextToText
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
from transformers.pytorch_utils import Conv1D

from mainstay.engine.models.config import HfConfig

Net = Any  # a `transformers.PreTrainedModel` with an LM head

# The tree is built in this dtype, so that the tensors which a model wants in float32 stand out.
NOMINAL_DTYPE = torch.bfloat16
# Models multiply by these modules' weights themselves: routers, and what latent attention folds into its queries.
_LEFT_TO_TORCH = ("gate", "shared_expert_gate", "router", "classifier", "wg", "kv_b_proj")
# What a trainer may have left in a config. With it the model would return a tuple, or keep each layer's outputs.
_PLAIN_OUTPUT = {
    "return_dict": True,
    "output_hidden_states": False,
    "output_attentions": False,
    "output_router_logits": False,
}


def parse(config_json: str) -> HfConfig:
    fields = json.loads(config_json, object_hook=_with_plain_output)
    return CONFIG_MAPPING[fields["model_type"]].from_dict(fields)


def _with_plain_output(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: _PLAIN_OUTPUT.get(name, value) for name, value in fields.items()}


def build(config_json: str, attention: str, experts: str, with_towers: bool = False) -> Net:
    """Return the model with its saved tensors on the meta device. Those that follow from the config are computed.

    Without `with_towers`, it may be the text model alone.
    """
    config = parse(config_json)
    is_causal = config.model_type in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES and not with_towers
    auto_class: Any = AutoModelForCausalLM if is_causal else AutoModelForImageTextToText
    with torch.device("meta"):
        net = auto_class.from_config(
            config,
            dtype=NOMINAL_DTYPE,
            attn_implementation=attention,
            experts_implementation=experts,
            trust_remote_code=False,
        )
    _compute_buffers(net)
    return net.eval().requires_grad_(False)


def _compute_buffers(net: Net) -> None:
    """Fill the buffers that no checkpoint holds, such as RoPE's frequencies, in float32."""
    for tensor in net.state_dict(keep_vars=True).values():
        tensor._is_hf_initialized = True
    for module in net.modules():
        module.nominal_buffers = []
        for name, buffer in list(computed_buffers(module)):
            if buffer.dtype == NOMINAL_DTYPE:
                module.nominal_buffers.append(name)
            dtype = torch.float32 if buffer.is_floating_point() else buffer.dtype
            module._buffers[name] = torch.zeros_like(buffer, dtype=dtype, device="cpu")
    net.initialize_weights()


def computed_buffers(module: nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    for name, buffer in module._buffers.items():
        if buffer is not None and name in module._non_persistent_buffers_set:
            yield name, buffer


def saved_tensors(module: nn.Module) -> dict[str, torch.Tensor]:
    """Return the module's own tensors that a checkpoint holds."""
    tensors = {**module._parameters, **module._buffers}
    return {
        name: tensor
        for name, tensor in tensors.items()
        if tensor is not None and name not in module._non_persistent_buffers_set
    }


def set_tensor(module: nn.Module, name: str, tensor: torch.Tensor | None) -> None:
    """Put a plain tensor in the place of a parameter or a buffer. An `nn.Parameter` could not be moved in place."""
    tensors: dict[str, Any] = module._parameters if name in module._parameters else module._buffers
    tensors[name] = tensor


def remove(net: Net, paths: tuple[str, ...]) -> None:
    for path in paths:
        parent, _, name = path.rpartition(".")
        setattr(net.get_submodule(parent), name, None)


def is_linear(path: str, module: nn.Module, net: Net) -> bool:
    """Return whether it is a plain matrix multiplication that our kernels may take over."""
    if type(module) is not Conv1D and type(module).forward is not nn.Linear.forward:
        return False
    names = path.split(".")
    wants_float32 = any(name in names for name in net._keep_in_fp32_modules_strict or ())
    return names[-1] not in _LEFT_TO_TORCH and "router" not in names and not wants_float32


def linear_size(module: Any) -> tuple[int, int]:
    """Return its outputs and inputs. GPT-2's `Conv1D` has them the other way round."""
    outputs, inputs = module.weight.T.shape if type(module) is Conv1D else module.weight.shape
    return outputs, inputs


def is_token_table(module: nn.Module, net: Net) -> bool:
    """Return whether it looks up token ids, and at most scales the result."""
    if type(module) is not nn.Embedding and not (isinstance(module, nn.Embedding) and hasattr(module, "embed_scale")):
        return False
    return bool(2 * module.num_embeddings > net.config.get_text_config().vocab_size)  # some have rows more or fewer


def is_experts(module: nn.Module) -> bool:
    """Return whether it calls transformers' experts interface."""
    return hasattr(module, "is_transposed") and hasattr(module, "has_gate")


def has_latents(module: nn.Module) -> bool:
    return hasattr(module, "expand_kv") and hasattr(module, "kv_b_proj")
