"""A request's timings and counts, and the headers that carry them. Every duration is from the monotonic clock."""

from msgspec import Struct, structs

CUSTOM_ATTRIBUTES = "X-Amzn-SageMaker-Custom-Attributes"


class Timings(Struct, frozen=True):
    """A request's latencies and token counts. The total is validation, queue time and inference together."""

    total_ms: float
    validation_ms: float
    queue_ms: float  # from its submission to its first engine step
    inference_ms: float  # prefill and decode
    time_per_token_ms: float  # as TGI has it; unlike time per output token (TPOT), it includes the prefill
    first_token_ms: float  # time to first token (TTFT), from the request's arrival
    prompt_tokens: int
    generated_tokens: int
    cached_tokens: int  # prompt tokens that were prefix cache hits
    resumes: int  # how often it was resubmitted to an engine
    recomputed_tokens: int  # that those resumes had to compute again
    loop_period: int  # in tokens; 0 unless the output fell into a loop


def milliseconds(start: float, end: float) -> float:
    return round((end - start) * 1000, 3)


def headers(request_id: str, compute_type: str, characters: int, timings: Timings | None) -> dict[str, str]:
    """Return a reply's headers. A stream's are sent before it has timings."""
    attributes = structs.asdict(timings) if timings else {}
    attributes |= {"compute_type": compute_type, "compute_characters": characters, "request_id": request_id}
    fields: dict[str, object] = {
        "x-compute-type": compute_type,
        "x-compute-characters": characters,
        # SageMaker drops every other header.
        CUSTOM_ATTRIBUTES: ";".join(f"{name}={value}" for name, value in attributes.items()),
    }
    if timings:
        stages = ("total", "validation", "queue", "inference", "first_token")
        fields |= {
            "x-compute-time": f"{timings.total_ms / 1000:.6f}",
            "x-total-time": int(timings.total_ms),
            "x-validation-time": int(timings.validation_ms),
            "x-queue-time": int(timings.queue_ms),
            "x-inference-time": int(timings.inference_ms),
            "x-time-per-token": int(timings.time_per_token_ms),
            "x-time-to-first-token": int(timings.first_token_ms),
            "x-prompt-tokens": timings.prompt_tokens,
            "x-generated-tokens": timings.generated_tokens,
            "x-resumes": timings.resumes,
            "x-recomputed-tokens": timings.recomputed_tokens,
            "x-loop-period": timings.loop_period,
            "Server-Timing": ", ".join(f"{stage};dur={attributes[f'{stage}_ms']}" for stage in stages),
        }
    return {name: str(value) for name, value in fields.items()}


_ZERO = Timings(**dict.fromkeys(Timings.__struct_fields__, 0))
HEADER_NAMES = ["x-request-id", "request-id", *headers(request_id="", compute_type="", characters=0, timings=_ZERO)]
