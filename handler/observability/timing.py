"""A request's timings and counts, and the headers that carry them. Every duration is from the monotonic clock."""

from msgspec import Struct, structs

CUSTOM_ATTRIBUTES = "X-Amzn-SageMaker-Custom-Attributes"


class Timings(Struct, frozen=True):
    total_ms: float
    validation_ms: float
    queue_ms: float
    inference_ms: float
    time_per_token_ms: float
    first_token_ms: float
    prompt_tokens: int
    generated_tokens: int
    cached_tokens: int
    resumes: int
    loop_period: int  # in tokens; 0 unless the output fell into a loop


def milliseconds(start: float, end: float) -> float:
    return round((end - start) * 1000, 3)


def headers(request_id: str, compute_type: str, characters: int, timings: Timings | None) -> dict[str, str]:
    """A stream's headers leave before it has timings."""
    attributes = structs.asdict(timings) if timings else {}
    attributes |= {"compute_type": compute_type, "compute_characters": characters, "request_id": request_id}
    fields: dict[str, object] = {
        "x-compute-type": compute_type,
        "x-compute-characters": characters,
        # SageMaker drops every other header.
        CUSTOM_ATTRIBUTES: ";".join(f"{name}={value}" for name, value in attributes.items()),
    }
    if timings:
        spans = ("total", "validation", "queue", "inference", "first_token")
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
            "x-loop-period": timings.loop_period,
            "Server-Timing": ", ".join(f"{span};dur={attributes[f'{span}_ms']}" for span in spans),
        }
    return {name: str(value) for name, value in fields.items()}


HEADER_NAMES = ["x-request-id", *headers("", "", 0, Timings(*[0] * len(Timings.__struct_fields__)))]
