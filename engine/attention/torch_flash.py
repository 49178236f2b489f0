"""The back end on the FlashAttention 2 that is built into torch, which reads pages from torch 2.13 on."""

import torch
from torch import Tensor

from mainstay.engine.attention import flash
from mainstay.engine.attention.base import AttentionLayer
from mainstay.engine.attention.paged import Decodes, PagedAttention, Prefills
from mainstay.engine.device.hardware import Hardware
from mainstay.engine.protocol.model_config import ModelConfig

# What `torch.nn.attention.varlen.varlen_attn` calls. That wrapper would import torch's compiler into every process.
_OPERATOR = torch.ops.aten._flash_attention_forward.default
_UNBOUNDED = -1


def reads_pages() -> bool:
    return any(argument.name == "block_table" for argument in _OPERATOR._schema.arguments)


class TorchFlashAttention(PagedAttention):
    """One operator, for both decode and prefill."""

    name = "torch-flash"
    is_custom = False
    best_page_tokens = flash.PAGE_TOKENS

    @classmethod
    def objection(cls, config: ModelConfig, hardware: Hardware) -> str | None:
        if objection := flash.objection(config, hardware):
            return objection
        if any(shape.score_cap for shape in config.attention_shapes):
            return "it has no soft cap, which this model needs"
        # Sinks would need a decode's log-sum-exps, whose order depends on whether the operator split the context.
        if any(shape.has_sinks for shape in config.attention_shapes):
            return "it has no attention sinks, which this model needs"
        return None if reads_pages() else f"that of torch {torch.__version__} cannot read pages"

    def graph_contexts(self, rows: int) -> tuple[int, ...]:
        return flash.graph_contexts(rows)

    def decode(self, q: Tensor, layer: AttentionLayer, decodes: Decodes) -> Tensor:
        table_tokens = decodes.page_table.shape[1] * self.page_tokens
        out, _ = self._varlen(q, layer, decodes, longest_query=1, longest_context=table_tokens)
        return out.flatten(1)

    def prefill(self, q: Tensor, layer: AttentionLayer, prefills: Prefills) -> Tensor:
        out, _ = self._varlen(q, layer, prefills, prefills.longest_query, prefills.longest_context)
        return out.flatten(1)

    def prefill_with_log_sums(self, q: Tensor, layer: AttentionLayer, prefills: Prefills) -> tuple[Tensor, Tensor]:
        """Return the output as [token, head, head size], and the log-sum-exps of its scores as [token, head]."""
        out, log_sums = self._varlen(q, layer, prefills, prefills.longest_query, prefills.longest_context)
        return out, log_sums.T

    def _varlen(
        self, q: Tensor, layer: AttentionLayer, part: Decodes | Prefills, longest_query: int, longest_context: int
    ) -> tuple[Tensor, Tensor]:
        keys, values = self.cache.layers[layer.index]
        window_left = layer.window - 1 if 0 < layer.window < longest_context else _UNBOUNDED
        # Only with no mask at all does it read a KV head once for all its queries, and split a long context.
        window_right = _UNBOUNDED if longest_query == 1 and window_left == _UNBOUNDED else 0
        out, log_sums, *_ = _OPERATOR(
            q,
            keys,
            values,
            cum_seq_q=part.query_starts,
            cum_seq_k=part.query_starts,  # it must be given, but `seqused_k` and the page table take its place
            max_q=longest_query,
            max_k=longest_context,
            dropout_p=0.0,
            is_causal=window_left == _UNBOUNDED and window_right == 0,
            return_debug_mask=False,
            scale=layer.scale,
            window_size_left=window_left,
            window_size_right=window_right,
            seqused_k=part.context_lengths,
            block_table=part.page_table,
        )
        return out, log_sums
