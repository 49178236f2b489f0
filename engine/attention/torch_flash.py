"""The FlashAttention 2 that is built into torch, which reads pages from torch 2.13 on."""

from itertools import accumulate

import torch
from torch import Tensor

from mainstay.engine.attention import flash
from mainstay.engine.attention.base import AttendPart, Span
from mainstay.engine.attention.paged import PagedAttention
from mainstay.engine.device.hardware import Hardware
from mainstay.engine.device.transfers import upload
from mainstay.engine.protocol.model_config import ModelConfig

# What `torch.nn.attention.varlen.varlen_attn` calls. That wrapper would import torch's compiler into every process.
_OPERATOR = torch.ops.aten._flash_attention_forward.default
_UNBOUNDED = -1


def reads_pages() -> bool:
    return any(argument.name == "block_table" for argument in _OPERATOR._schema.arguments)


class TorchFlashAttention(PagedAttention):
    name = "torch-flash"
    is_custom = False
    best_page_tokens = flash.PAGE_TOKENS

    @classmethod
    def objection(cls, shape: ModelConfig, hardware: Hardware) -> str | None:
        if objection := flash.objection(shape, hardware):
            return objection
        if shape.score_cap:
            return "it has no soft cap, which this model needs"
        return None if reads_pages() else f"that of torch {torch.__version__} cannot read pages"

    def graph_contexts(self, rows: int) -> tuple[int, ...]:
        return flash.graph_contexts(rows)

    def decoder(self, table: Tensor, lengths: Tensor) -> AttendPart:
        bounds = torch.arange(len(lengths) + 1, dtype=torch.int32, device=lengths.device)
        return self._part(table, bounds, lengths, most_queries=1, most_keys=table.shape[1] * self.page_tokens)

    def prefills(self, spans: list[Span]) -> list[tuple[int, AttendPart]]:
        sizes, ends = [span.size for span in spans], [span.end for span in spans]
        bounds = upload(list(accumulate(sizes, initial=0)), self.hardware.device)
        lengths = upload(ends, self.hardware.device)
        return [(sum(sizes), self._part(self.table(spans), bounds, lengths, max(sizes), max(ends)))]

    def _part(self, table: Tensor, bounds: Tensor, lengths: Tensor, most_queries: int, most_keys: int) -> AttendPart:
        """`bounds` says where each sequence's queries begin. They are the last of its `lengths` tokens."""

        def attend(layer: int, q: Tensor) -> Tensor:
            window = self.shape.window(layer)
            before = window - 1 if 0 < window < most_keys else _UNBOUNDED
            # Only with no mask at all does it read a KV head once for all its queries, and split a long context.
            after = _UNBOUNDED if most_queries == 1 and before == _UNBOUNDED else 0
            out: Tensor = _OPERATOR(
                q,
                *self.by_page[layer],
                cum_seq_q=bounds,
                cum_seq_k=bounds,  # it must be given, but `seqused_k` and the table take its place
                max_q=most_queries,
                max_k=most_keys,
                dropout_p=0.0,
                is_causal=(before, after) == (_UNBOUNDED, 0),
                return_debug_mask=False,
                scale=self.shape.scale,
                window_size_left=before,
                window_size_right=after,
                seqused_k=lengths,
                block_table=table,
            )[0]
            return out.flatten(1)

        return attend
