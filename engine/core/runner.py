"""What the engine loop needs of a model runner, and what it gets back. `worker.model_runner` is the real one."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from mainstay.engine.core.sequence import ScheduledChunk, TopLogprobs


class SampledToken(NamedTuple):
    """A token, with its logprobs if the request asked for them."""

    id: int
    logprob: float = 0.0
    top: TopLogprobs = ()


@dataclass(slots=True)
class StepOutput:
    """What one chunk of a step gave."""

    tokens: list[SampledToken] = field(default_factory=list)  # none in mid-prefill; several if drafts were accepted
    prompt_logprobs: list[float] = field(default_factory=list)
    prompt_top: list[TopLogprobs] = field(default_factory=list)
    finite: bool = True  # whether its logits were
    error: str = ""  # why its grammar cannot be followed further
    checksums: list[int] = field(default_factory=list)  # if the KV cache is kept: for each token, in each page table
    snapshot_checksums: Sequence[int] = ()  # likewise for each snapshot that it wrote, in the order of their planning


class Runner(Protocol):
    """Runs steps on a model. `forward` and `sample` raise `MemoryError` for a step that is too large."""

    vocab_size: int  # the size of the vocabulary
    on_progress: Callable[[], None]  # it calls this after each piece of a step's sampling

    def work(self, chunks: list[ScheduledChunk]) -> int:
        """Return a step's cost in tokens, counting attention too. The watchdog scales its hang timeout by it."""

    def forward(self, chunks: list[ScheduledChunk]) -> Any:
        """Launch the forward pass, and return what `sample` needs of it.

        With overlap, a decode's input token may still be on the device. It is then read from the last step's output.
        """

    def sample(self, chunks: list[ScheduledChunk], for_sampling: Any) -> Callable[[], list[StepOutput]]:
        """Launch the sampling, and return a function that waits for the device and gives each chunk's output."""

    def copy_pages(self, sources: list[int], targets: list[int]) -> None:
        """Copy a page for each page table, after every step that has been launched and before any later one."""

    def clear(self, pages: list[int]) -> None:
        """Fill these pages of the KV cache with zeros."""
