"""The back end that gives prompts to torch's FlashAttention 2, and to our Triton kernel what must be split."""

from functools import cached_property

from torch import Tensor

from mainstay.engine.attention.base import AttentionLayer, Span
from mainstay.engine.attention.paged import Prefills
from mainstay.engine.attention.torch_flash import TorchFlashAttention
from mainstay.engine.attention.triton import UNSPLIT_PREFILL_TOKENS, TritonAttention
from mainstay.engine.device.hardware import Hardware
from mainstay.engine.protocol.model_config import ModelConfig

# So many queries fill a GPU by themselves: with 32 heads they are 512 of FlashAttention's programs.
_LONG_CHUNK_TOKENS = 1024


class TritonFlashAttention(TritonAttention):
    """FlashAttention splits all decodes of a batch alike, whatever their lengths, and never splits a prefill.

    The graphs of mixed steps must suit any chunks, so they use Triton alone.
    """

    name = "triton-flash"
    best_page_tokens = TorchFlashAttention.best_page_tokens

    @classmethod
    def objection(cls, config: ModelConfig, hardware: Hardware) -> str | None:
        return TorchFlashAttention.objection(config, hardware) or super().objection(config, hardware)

    def prefill(self, q: Tensor, layer: AttentionLayer, prefills: Prefills) -> Tensor:
        if any(map(needs_splitting, prefills.spans)):
            return super().prefill(q, layer, prefills)
        return self._flash.prefill(q, layer, prefills)

    @cached_property
    def _flash(self) -> TorchFlashAttention:
        return TorchFlashAttention(self.cache, self.hardware)


def needs_splitting(span: Span) -> bool:
    """Return whether it is a short chunk on a long prefix."""
    return span.size < _LONG_CHUNK_TOKENS and span.start >= 2 * UNSPLIT_PREFILL_TOKENS
