"""A request's choices, and the timings that are measured from them."""

from dataclasses import dataclass
from statistics import fmean

from mainstay.handler.generation.request_tracker import TrackedChoice
from mainstay.handler.input.request import ValidChoice
from mainstay.handler.observability.timing import Timings, milliseconds
from mainstay.handler.output.processor import OutputProcessor, TokenOutput


@dataclass(eq=False)
class Choice:
    """One sample of one prompt. The engine takes each for a request of its own."""

    index: int
    request: ValidChoice
    processor: OutputProcessor
    tracked: TrackedChoice

    @property
    def outputs(self) -> list[TokenOutput]:
        """One for each token generated so far."""
        return self.processor.outputs

    @property
    def mean_logprob(self) -> float:
        """What `best_of` ranks choices by."""
        return fmean(output.logprob for output in self.outputs) if self.outputs else 0.0

    @property
    def cached_tokens(self) -> int:
        started = self.tracked.started
        return min(started.cached_tokens, len(self.request.prompt_ids)) if started else 0


@dataclass
class Timestamps:
    """When a request reached each stage, on the monotonic clock."""

    arrived: float
    submitted: float | None = None
    first_token: float | None = None
    stopped: float | None = None


def one_per_prompt(choices: list[Choice]) -> list[Choice]:
    samples = choices[0].request.params.samples
    return choices[::samples]


def measure(choices: list[Choice], times: Timestamps, now: float) -> Timings:
    """Return the timings of a submitted request. A stage that it never reached takes no time."""
    end = times.stopped or now
    submitted = times.submitted or end
    scheduled = min([end, *(choice.tracked.started.at for choice in choices if choice.tracked.started)])
    inference_ms = milliseconds(scheduled, end)
    generated_tokens = sum(len(choice.outputs) for choice in choices)
    prompts = one_per_prompt(choices)
    return Timings(
        total_ms=milliseconds(times.arrived, end),
        validation_ms=milliseconds(times.arrived, submitted),
        queue_ms=milliseconds(submitted, scheduled),
        inference_ms=inference_ms,
        time_per_token_ms=round(inference_ms / max(generated_tokens, 1), 3),
        first_token_ms=milliseconds(times.arrived, times.first_token or end),  # time to first token
        prompt_tokens=sum(len(choice.request.prompt_ids) for choice in prompts),
        generated_tokens=generated_tokens,
        cached_tokens=sum(choice.cached_tokens for choice in prompts),
        resumes=max(choice.tracked.resumes for choice in choices),
        recomputed_tokens=sum(choice.tracked.recomputed_tokens for choice in choices),
        loop_period=max(choice.processor.loop_period for choice in choices),
    )
