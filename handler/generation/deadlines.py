"""Ends a call on `/invocations` just before SageMaker or botocore would, so that the caller learns why.

SageMaker cuts a call at 60 s and a stream at 8 minutes. botocore gives up after 60 s of silence and sends the call
again, which doubles the load on a server that is already late.
"""

from mainstay.handler.errors import PastDeadline
from mainstay.handler.protocol.config import HandlerConfig


def check(settings: HandlerConfig, *, stream: bool, age: float, silence: float, tokens: int, healing: bool) -> None:
    """Raise `PastDeadline` if a limit is reached. `age` and `silence` are seconds since the arrival and a token."""
    if stream:
        limits = [
            (age, settings.stream_seconds, "MAINSTAY_STREAM_SECONDS", "Ask for fewer tokens"),
            (silence, settings.silence_seconds, "MAINSTAY_SILENCE_SECONDS", "Shorten the prompt or add instances"),
        ]
    else:
        advice = "Stream the answer or ask for fewer tokens"
        limits = [(age, settings.invocation_seconds, "MAINSTAY_INVOCATION_SECONDS", advice)]
    for spent, limit, setting, advice in limits:
        if limit and spent >= limit:
            reason = "The engine was healing and did not finish" if healing else "The request took too long to finish"
            action = "Send the request again" if healing else advice
            raise PastDeadline(
                f"{reason} within the limit of {limit:g} s ({tokens} tokens were generated)."
                f" {action}, or raise {setting} if your callers wait longer."
            )
