"""What the handler and the engine must agree on about a model's images. Each family of vision models is one file.

Nothing here imports torch or transformers: the handler counts an image's tokens from its size alone.
"""

from typing import Any, get_args

from msgspec import Struct

from mainstay.engine.protocol.vision.base import Family
from mainstay.engine.protocol.vision.gemma3 import Gemma3
from mainstay.engine.protocol.vision.gemma4 import Gemma4
from mainstay.engine.protocol.vision.idefics3 import Idefics3
from mainstay.engine.protocol.vision.mistral3 import Mistral3
from mainstay.engine.protocol.vision.qwen import Qwen

AnyFamily = Gemma3 | Gemma4 | Idefics3 | Mistral3 | Qwen

FAMILIES: dict[str, type[Family]] = {
    model_type: family for family in get_args(AnyFamily) for model_type in family.PROCESSORS
}


class VisionConfig(Struct, frozen=True):
    """All that builds and sizes a model's vision tower."""

    family: AnyFamily
    config_json: str  # transformers' config of the whole model
    processor_settings: dict[str, Any]
    weights: int  # the number of the tower's, with its projector's
    activations: int  # an estimate of how many values the tower holds at once for the largest image

    def activations_for(self, tokens: int) -> int:
        """Return the same estimate for an image of up to this many tokens."""
        return self.activations * self.family.patches_for(tokens) // self.family.patches_at_once()
