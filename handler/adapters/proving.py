"""Proves an adapter with a one-token request. It is no caller's, so it takes no slot, and no metric counts it."""

import secrets
import time
from collections.abc import Callable
from contextlib import suppress
from queue import Empty, SimpleQueue

from mainstay.engine.protocol.adapter import Adapter
from mainstay.engine.protocol.messages import Submit, Token
from mainstay.handler.errors import Dropped, RequestError, Unavailable
from mainstay.handler.generation.dispatcher import PERIOD_SECONDS
from mainstay.handler.generation.request_tracker import TrackedChoice
from mainstay.handler.worker_state import WorkerState


def failure_of(adapter: Adapter, state: WorkerState, is_disconnected: Callable[[], bool]) -> str | None:
    """Have the engine load the adapter and run it. Return why it cannot, or None. A heal only delays the answer."""
    key = secrets.randbits(63) + 1
    submit = Submit(
        ticket=0,
        key=key,
        fingerprint=key,
        tokens=[0],
        prompt_length=1,
        max_length=2,
        since=time.monotonic(),
        adapter=adapter,
    )
    outcomes: SimpleQueue[Token | RequestError] = SimpleQueue()
    tracked = TrackedChoice(f"{key:016x}", submit, deliver=outcomes.put)
    state.engine.open(tracked)
    try:
        while not is_disconnected():
            with suppress(Empty):
                outcome = outcomes.get(timeout=PERIOD_SECONDS)
                return str(outcome).removeprefix(outcome.prefix) if isinstance(outcome, RequestError) else None
            if state.recent_status().closing or state.abandoned():
                raise Unavailable("The server is stopping, or has no engine")
        raise Dropped
    finally:
        state.engine.close(tracked)
