"""What is asked for, and when. Lengths and times are the same in each run; the ids are new, so no cache has them."""

import random
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from mainstay.infra.planning.spec import Json

# Within the vocabulary of nearly every model, and clear of the special tokens at its ends.
ORDINARY_IDS = range(1000, 30000)


class Request(NamedTuple):
    """A prompt's token ids, and how many tokens to generate."""

    prompt: list[int]
    output_tokens: int
    own_body: Json | None = None  # the user's, which is sent in place of `prompt`; its answer may end sooner

    @property
    def exact_tokens(self) -> int:
        """The length that its answer should have, or 0 if that is the model's choice."""
        return 0 if self.own_body else self.output_tokens


@dataclass(frozen=True, kw_only=True)
class Workload:
    """A closed loop of `clients`, or an open one in which requests arrive at `rate` a second."""

    requests: int
    prompt_tokens: int
    output_tokens: int
    shared_tokens: int = 0
    spread: float = 0.0
    clients: int | None = None
    rate: float | None = None

    def lengths(self) -> Iterator[tuple[int, int]]:
        """Return the length of each prompt, without the shared prefix, and of its answer."""
        sizes = random.Random(0)

        def about(mean: int) -> int:
            return sizes.randint(max(int(mean * (1 - self.spread)), 1), int(mean * (1 + self.spread)))

        return ((about(self.prompt_tokens), about(self.output_tokens)) for _ in range(self.requests))

    def draw(self) -> Iterator[Request]:
        shared = random.choices(ORDINARY_IDS, k=self.shared_tokens)
        return (Request(shared + random.choices(ORDINARY_IDS, k=length), output) for length, output in self.lengths())

    def start_seconds(self) -> list[float]:
        """Return when each request is due. With a rate, that is a Poisson process with exactly this many arrivals."""
        if self.rate is None:
            return [0.0] * self.requests
        times = random.Random(0)
        return [0.0, *sorted(times.uniform(0, self.requests / self.rate) for _ in range(self.requests - 1))]
