"""How a batch transform job is to call the server: with how many records, how large, and how many calls at once.

SageMaker sizes a call of many records in whole megabytes, and gives it 600 s. One megabyte of short prompts can be
hours of work. So a call is to have one record, and the engine's batch is filled by many calls at once.
"""

from typing import NamedTuple

MB = 1 << 20
MAX_MB = 100  # SageMaker's limit on a call, and on all concurrent calls together
DEFAULT_MB = 6
SINGLE_RECORD = "SINGLE_RECORD"
MULTI_RECORD = "MULTI_RECORD"

_CPU_CALLS = 32  # a larger batch is hardly faster there, and each call would take longer
_MULTI_RECORD_CALLS = 2  # the second fills the slots that the first one's last records leave free


class Calls(NamedTuple):
    """A job's `BatchStrategy`, `MaxConcurrentTransforms` and `MaxPayloadInMB`."""

    strategy: str
    concurrency: int
    payload_mb: int


def choose(
    slots: int, on_gpu: bool, strategy: str | None = None, concurrency: int | None = None, payload_mb: int | None = None
) -> Calls:
    """Return the values that are given, and for the others those that suit them and a server of `slots` requests."""
    strategy = strategy or SINGLE_RECORD
    if not concurrency:
        filling = min(slots, MAX_MB if on_gpu else _CPU_CALLS)
        wanted = filling if strategy == SINGLE_RECORD else _MULTI_RECORD_CALLS
        concurrency = min(wanted, MAX_MB // (payload_mb or 1))
    if payload_mb is None:
        largest_mb = DEFAULT_MB if strategy == SINGLE_RECORD else 1
        payload_mb = max(min(largest_mb, MAX_MB // concurrency), 1)
    return Calls(strategy, concurrency, payload_mb)


def body_limit(payload_mb: int | None) -> int:
    """Return the bytes of the largest body that a job may send. A payload of 0 comes in chunks, with no stated size."""
    return MB * (DEFAULT_MB if payload_mb is None else payload_mb or MAX_MB)
