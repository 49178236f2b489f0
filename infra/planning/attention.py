"""Whether the attention back end that the settings ask for can run on a machine.

The back ends' own objections need torch and the device. These are those that follow from the instance type, the
settings and the model, and a test holds the two together.
"""

from collections.abc import Mapping

from mainstay.container.config.settings import Settings
from mainstay.engine.protocol.errors import StartError
from mainstay.engine.protocol.model_config import ModelConfig
from mainstay.infra.planning.instances import Machine

_MAX_HEAD_SIZE = 256
_SIXTEEN_BITS = "it needs float16 or bfloat16"


def check(settings: Settings, machine: Machine, shape: ModelConfig | None, environment: Mapping[str, str]) -> None:
    """Raise as the engine would for a back end that it cannot use. `shape` is None if the model was not read."""
    asked, objection = settings.attention_backend, None
    if asked in ("flash-attn", "torch-flash"):
        objection = _to_flash(settings, machine, shape)
    elif asked == "triton":
        objection = _to_triton(settings, machine, shape, environment.get("TRITON_INTERPRET") == "1")
    if objection:
        raise StartError(f"--attention-backend {asked} cannot be used: {objection}")


def _to_flash(settings: Settings, machine: Machine, shape: ModelConfig | None) -> str | None:
    if not machine.gpus or machine.is_turing:
        return "it needs a GPU of compute capability 8.0 or more"
    if settings.dtype == "float32":
        return _SIXTEEN_BITS
    if shape and (shape.head_size > _MAX_HEAD_SIZE or shape.head_size % 8):
        return f"it takes heads in multiples of 8 up to {_MAX_HEAD_SIZE}, and this model's are {shape.head_size}"
    if shape and shape.score_cap and settings.attention_backend == "torch-flash":
        return "it has no soft cap, which this model needs"
    return None


def _to_triton(settings: Settings, machine: Machine, shape: ModelConfig | None, interpreted: bool) -> str | None:
    if machine.gpus and settings.dtype == "float32":
        return _SIXTEEN_BITS
    if shape and shape.head_size > _MAX_HEAD_SIZE:
        return f"it takes heads of up to {_MAX_HEAD_SIZE}, and this model's are {shape.head_size}"
    if not (machine.gpus or interpreted):
        return "it needs a GPU, or TRITON_INTERPRET=1"
    if machine.is_turing and settings.dtype == "bfloat16":
        return "in bfloat16 it needs compute capability 8.0"
    return None
