"""The back end that gives the bulk of a long prompt's attention to cuDNN, on GPUs where it outruns FlashAttention 2.

cuDNN cannot read pages, and compiles a plan for each shape that it meets. So it only ever gets one shape: a tile of
queries, and a copy of one block of the keys and values that all of them see, which needs no mask. FlashAttention takes
the rest of the context, and the results are merged by their log-sum-exps.
"""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from mainstay.engine.attention.base import AttentionLayer, Span
from mainstay.engine.attention.paged import PagedMetadata, Prefills
from mainstay.engine.attention.triton_flash import TritonFlashAttention, needs_splitting
from mainstay.engine.device.hardware import Hardware
from mainstay.engine.protocol.errors import CUDNN_NEEDS_HOPPER
from mainstay.engine.protocol.model_config import ModelConfig

TILE_TOKENS = 4096  # a step's default budget
MAX_HEAD_SIZE = 128
# With more padding than this share of its tiles, a chunk would lose what cuDNN gains.
_MAX_PADDING = 0.25
# In 16 bits: the queries, their padded copy, the output and two blocks' results. In float32: the merged and one result.
_BYTES_PER_QUERY_NUMBER = 5 * 2 + 2 * 4
# Keys and values in 16 bits: of two blocks, and of the self-check's own cache, which is at most two more.
_BYTES_PER_KEY_NUMBER = 2 * 2 * 4

_OPERATOR = torch.ops.aten._scaled_dot_product_cudnn_attention.default


@dataclass
class _WithBlocks(Prefills):
    """Prefills of which at least one has blocks for cuDNN."""

    remainder: Prefills = field(kw_only=True)  # the same chunks, with their contexts cut to what follows the blocks


class TritonCudnnAttention(TritonFlashAttention):
    """`triton-flash`, but for a long chunk on a long prefix in a layer with no window."""

    name = "triton-cudnn"
    copied_block_tokens = 8192

    @classmethod
    def objection(cls, config: ModelConfig, hardware: Hardware) -> str | None:
        if objection := super().objection(config, hardware):
            return objection
        if hardware.capability // 10 not in (9, 10):
            return CUDNN_NEEDS_HOPPER
        size = max((shape.head_size for shape in config.attention_shapes), default=0)
        return f"it takes heads of up to {MAX_HEAD_SIZE}, and this model's are {size}" if size > MAX_HEAD_SIZE else None

    @classmethod
    def scratch_bytes(cls, config: ModelConfig) -> int:
        query_numbers = max((shape.heads * shape.head_size for shape in config.attention_shapes), default=0)
        key_numbers = max((shape.kv_heads * shape.head_size for shape in config.attention_shapes), default=0)
        return (
            _BYTES_PER_QUERY_NUMBER * TILE_TOKENS * query_numbers
            + _BYTES_PER_KEY_NUMBER * cls.copied_block_tokens * key_numbers
        )

    def plan(self, spans: list[Span]) -> PagedMetadata:
        metadata = super().plan(spans)
        prefills = metadata.prefills
        if (
            prefills
            and any(map(self._pages_in_blocks, prefills.spans))
            and not any(map(needs_splitting, prefills.spans))
        ):
            remainders = [span.after_pages(self._pages_in_blocks(span), self.page_tokens) for span in prefills.spans]
            remainder = Prefills(remainders, self.page_table(remainders))
            metadata.prefills = _WithBlocks(prefills.spans, prefills.page_table, remainder=remainder)
        return metadata

    def prefill(self, q: Tensor, layer: AttentionLayer, prefills: Prefills) -> Tensor:
        if layer.window or not isinstance(prefills, _WithBlocks):
            return super().prefill(q, layer, prefills)
        out, log_sums = self._flash.prefill_with_log_sums(q, layer, prefills.remainder)
        first_token = 0
        for span, pages in zip(prefills.spans, prefills.page_table, strict=True):
            end_token = first_token + span.size
            if block_pages := self._pages_in_blocks(span):
                for start in range(first_token, end_token, TILE_TOKENS):
                    tile = slice(start, min(start + TILE_TOKENS, end_token))
                    self._merge_blocks(q[tile], layer, pages[:block_pages], out[tile], log_sums[tile])
            first_token = end_token
        return out.flatten(1)

    def _pages_in_blocks(self, span: Span) -> int:
        """Return how many of the first pages of a chunk's context go to cuDNN."""
        padding = -span.size % TILE_TOKENS
        if padding > _MAX_PADDING * (span.size + padding):
            return 0
        return (span.start - span.start % self.copied_block_tokens) // self.page_tokens

    def _merge_blocks(self, q: Tensor, layer: AttentionLayer, pages: Tensor, out: Tensor, log_sums: Tensor) -> None:
        """Merge one tile's attention to these pages into `out`, whose log-sum-exps are [token, head]."""
        tokens = len(q)
        padded = q.new_zeros(TILE_TOKENS, layer.heads, layer.head_size)
        padded[:tokens] = q
        queries = padded.transpose(0, 1)[None]
        merged = out.float()
        for block in pages.split(self.copied_block_tokens // self.page_tokens):
            keys, values = self.read_pages(layer, block)
            attended, block_log_sums, *_ = _OPERATOR(
                queries, keys[None], values[None], attn_bias=None, compute_log_sumexp=True, scale=layer.scale
            )
            block_log_sums = block_log_sums.reshape(layer.heads, TILE_TOKENS).T[:tokens]
            share = (block_log_sums - log_sums).sigmoid()
            merged.lerp_(attended[0].transpose(0, 1)[:tokens].float(), share[..., None])
            log_sums = log_sums.logaddexp(block_log_sums)
        out.copy_(merged)
