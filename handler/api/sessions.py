"""SageMaker's sticky sessions, which send a conversation to the instance that has its prefix cached.

SageMaker does the routing, and the prefix cache is all the state that there is. So an id is made and never stored, any
id is accepted, and a session outlasts a heal or a restart.
"""

import uuid
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime, timedelta

from flask import Response, request

from mainstay.handler.api.base import Reply
from mainstay.handler.api.body import json_response, read_body
from mainstay.handler.errors import RequestError
from mainstay.handler.http.auth import require_key
from mainstay.handler.protocol.config import HandlerConfig

SESSION_ID = "X-Amzn-SageMaker-Session-Id"
NEW_SESSION = "NEW_SESSION"

_NEW_SESSION_ID = "X-Amzn-SageMaker-New-Session-Id"
_CLOSED_SESSION_ID = "X-Amzn-SageMaker-Closed-Session-Id"
_LONGEST_MESSAGE_BYTES = 1024  # a longer body is a prompt, and is not parsed twice
_LONGEST_BARE_MESSAGE_BYTES = 64  # the same with no session header, as on most calls


class Session(Reply):
    """The reply to a message that opens or closes a session. Callers read the headers."""

    session_id: str


def is_involved(settings: HandlerConfig) -> bool:
    """Return whether the call names a session or asks for one. As in AWS's containers, the body alone can ask."""
    if request.headers.get(SESSION_ID):
        return True
    return _request_type(settings, _LONGEST_BARE_MESSAGE_BYTES) == NEW_SESSION


def serve(settings: HandlerConfig, generate: Callable[[], Response]) -> Response:
    """Open or close a session, or else `generate` in it."""
    session_id = request.headers.get(SESSION_ID, NEW_SESSION)
    request_type = _request_type(settings, _LONGEST_MESSAGE_BYTES)
    if request_type == "CLOSE":
        response = json_response(Session(session_id))
        response.headers[_CLOSED_SESSION_ID] = session_id
        return response
    if NEW_SESSION not in (session_id, request_type):
        return generate()

    session_id = str(uuid.uuid4())
    if request_type == NEW_SESSION:
        response = json_response(Session(session_id))
    else:  # a prompt came with it, and its pages are the session's first
        request.environ["HTTP_X_AMZN_SAGEMAKER_SESSION_ID"] = session_id
        response = generate()
        if response.status_code >= 400:
            return response
    expires = datetime.now(UTC) + timedelta(seconds=settings.session_seconds)
    announcement = f"{session_id}; Expires={expires:%Y-%m-%dT%H:%M:%SZ}"
    # AWS's guide names the first of these headers, and its library the second.
    response.headers[SESSION_ID] = response.headers[_NEW_SESSION_ID] = announcement
    return response


def _request_type(settings: HandlerConfig, longest_bytes: int) -> object:
    if 0 < (request.content_length or 0) <= longest_bytes:
        with suppress(RequestError):  # the route will refuse it in its own words, and log it
            require_key(settings.api_key)
            return read_body(settings.payload_limit).get("requestType")
    return None
