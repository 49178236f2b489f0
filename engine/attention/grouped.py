"""What the back ends made of torch's own operators share: decodes in padded groups, and prefills one by one."""

from abc import abstractmethod
from collections.abc import Iterator

import torch
from torch import Tensor

from mainstay.engine.attention import dense
from mainstay.engine.attention.base import AttendPart, AttentionBackend, Span
from mainstay.engine.device.transfers import upload

# Bounds the padded context of one group, and with it the memory that a step needs beside the pool.
GROUP_TOKENS = 1 << 16
# Padding that costs less than one more group would.
FREE_PADDING_TOKENS = 256


def groups(spans: list[Span]) -> Iterator[list[Span]]:
    """Runs of single tokens with contexts of like length. Any longer span stands alone."""
    group: list[Span] = []
    for span in spans:
        if group and not (
            span.size == group[0].size == 1
            and group[-1].end <= span.end <= 2 * group[0].end + FREE_PADDING_TOKENS
            and (len(group) + 1) * span.end <= GROUP_TOKENS
        ):
            yield group
            group = []
        group.append(span)
    yield group


class GroupedAttention(AttentionBackend):
    @abstractmethod
    def decoder(self, slots: Tensor, padding: Tensor, hidden: dict[int, Tensor]) -> AttendPart:
        """All are [rows, padded context]. A padding slot repeats its row's first, so it is safe to read.

        `hidden` has, for each of the model's windows, the padding and the slots that have left the window.
        """

    def parts(self, spans: list[Span]) -> list[tuple[int, AttendPart]]:
        return [
            (len(group), self._decodes(group)) if group[0].size == 1 else (group[0].size, dense.prefill(self, group[0]))
            for group in groups(spans)
        ]

    def _decodes(self, group: list[Span]) -> AttendPart:
        size, device = self.page_tokens, self.hardware.device
        slots = (self.table(group)[:, :, None] * size + torch.arange(size, device=device)).flatten(1)
        behind = upload([span.start for span in group], device)[:, None] - torch.arange(slots.shape[1], device=device)
        padding = behind < 0
        hidden = {window: padding | (behind >= window) if window else padding for window in {0, *self.shape.windows}}
        return self.decoder(torch.where(padding, slots[:, :1], slots), padding, hidden)
