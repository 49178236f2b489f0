"""Checks that the attention back end that the settings name can run on a machine.

The back ends' own checks need torch and the device. This repeats those that follow from the instance type, the
settings and the model, and a test keeps the two in agreement.
"""

from collections.abc import Mapping

from mainstay.container.config.settings import Settings
from mainstay.engine.protocol.errors import CANNOT_READ_FP8, CUDNN_NEEDS_HOPPER, FP8_NEEDS_A_GPU, StartError
from mainstay.engine.protocol.model_config import AttentionShape, ModelConfig
from mainstay.infra.planning.instances import Machine

_CUDNN_HEAD_SIZE = 128
_FLASH_HEAD_SIZE = 256
_TRITON_HEAD_SIZE = 512
_TRITON_ROTARY_SIZE = 64
_SIXTEEN_BITS = "it needs float16 or bfloat16"


def check(settings: Settings, machine: Machine, config: ModelConfig | None, environment: Mapping[str, str]) -> None:
    """Raise as the engine would for a back end that it cannot use. `config` is None if the model was not read."""
    backend = settings.attention_backend
    shapes = config.attention_shapes if config else []
    reason = None
    if settings.kv_cache_dtype and not machine.gpus and backend == "auto":
        raise StartError(FP8_NEEDS_A_GPU)
    if backend == "triton-cudnn":
        reason = _flash_unsupported_reason(settings, machine, shapes) or _cudnn_unsupported_reason(machine, shapes)
    elif backend in ("triton-flash", "flash-attn", "torch-flash"):
        reason = _flash_unsupported_reason(settings, machine, shapes)
    elif backend == "triton":
        reason = _triton_unsupported_reason(settings, machine, shapes, environment.get("TRITON_INTERPRET") == "1")
    if reason:
        raise StartError(f"--attention-backend {backend} cannot be used: {reason}")


def _cudnn_unsupported_reason(machine: Machine, shapes: list[AttentionShape]) -> str | None:
    if not machine.is_hopper_or_b200:
        return CUDNN_NEEDS_HOPPER
    size = max((shape.head_size for shape in shapes), default=0)
    if size > _CUDNN_HEAD_SIZE:
        return f"it takes heads of up to {_CUDNN_HEAD_SIZE}, and this model's are {size}"
    return None


def _flash_unsupported_reason(settings: Settings, machine: Machine, shapes: list[AttentionShape]) -> str | None:
    if not machine.gpus or machine.is_turing:
        return "it needs a GPU of compute capability 8.0 or more"
    if settings.dtype == "float32":
        return _SIXTEEN_BITS
    for shape in shapes:
        if shape.head_size > _FLASH_HEAD_SIZE or shape.head_size % 8:
            return f"it takes heads in multiples of 8 up to {_FLASH_HEAD_SIZE}, and this model's are {shape.head_size}"
    if any(shape.latent_size for shape in shapes):
        return "it has no latent attention (MLA), which this model needs"
    if settings.kv_cache_dtype:
        return CANNOT_READ_FP8
    if settings.attention_backend != "flash-attn":
        if any(shape.score_cap for shape in shapes):
            return "it has no soft cap, which this model needs"
        if any(shape.has_sinks for shape in shapes):
            return "it has no attention sinks, which this model needs"
    return None


def _triton_unsupported_reason(
    settings: Settings, machine: Machine, shapes: list[AttentionShape], interpreted: bool
) -> str | None:
    if machine.gpus and settings.dtype == "float32":
        return _SIXTEEN_BITS
    for shape in shapes:
        size = shape.latent_size or shape.head_size
        if size > _TRITON_HEAD_SIZE:
            return f"it takes heads of up to {_TRITON_HEAD_SIZE}, and this model's are {size}"
        if (rest := shape.head_size - size) > _TRITON_ROTARY_SIZE:
            return f"it takes rotary keys of up to {_TRITON_ROTARY_SIZE} beside a latent, and this model's are {rest}"
    if not (machine.gpus or interpreted):
        return "it needs a GPU, or TRITON_INTERPRET=1"
    if machine.is_turing and settings.dtype == "bfloat16":
        return "in bfloat16 it needs compute capability 8.0"
    return None
