"""What the back ends with kernels of their own share: they read the pages in place, through a table.

Their decodes depend on nothing but tensors, so a CUDA graph can hold them.
"""

from abc import abstractmethod

from torch import Tensor

from mainstay.engine.attention.base import AttendPart, AttentionBackend, Span
from mainstay.engine.device.transfers import upload


class PagedAttention(AttentionBackend):
    is_custom = True
    copies_context = False

    @abstractmethod
    def decoder(self, table: Tensor, lengths: Tensor) -> AttendPart:
        """A length counts the new token. Neither tensor may be read before the part is called."""

    @abstractmethod
    def prefills(self, spans: list[Span]) -> list[tuple[int, AttendPart]]: ...

    def graph_contexts(self, rows: int) -> tuple[int, ...]:
        """Context limits, in tokens, that are worth a graph of their own beside the one for the longest."""
        return ()

    def parts(self, spans: list[Span]) -> list[tuple[int, AttendPart]]:
        singles = next((index for index, span in enumerate(spans) if span.size > 1), len(spans))
        parts = self.prefills(spans[singles:]) if singles < len(spans) else []
        if singles:
            lengths = upload([span.end for span in spans[:singles]], self.hardware.device)
            parts.insert(0, (singles, self.decoder(self.table(spans[:singles]), lengths)))
        return parts
