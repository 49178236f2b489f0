"""Who may call: the API key, and which origins a browser may call from."""

from functools import partial
from hashlib import sha256
from hmac import compare_digest

from flask import Flask, request
from flask_cors import CORS

from mainstay.handler.errors import Forbidden, Unauthorized
from mainstay.handler.observability.timing import HEADER_NAMES

_TYPES_WITHOUT_PREFLIGHT = ("", "text/plain", "application/x-www-form-urlencoded", "multipart/form-data")


def require_key(key: str | None) -> None:
    """Refuse the current request unless it has the API key, or the server has none."""
    if key is None:
        return
    scheme, _, token = request.headers.get("Authorization", "").partition(" ")
    is_bearer = _is_key(token, key) and scheme.lower() == "bearer"
    if not (is_bearer or _is_key(request.headers.get("x-api-key", ""), key)):
        raise Unauthorized("This server needs the header `Authorization: Bearer KEY` or `x-api-key`, with its API_KEY")


def _is_key(given: str, key: str) -> bool:
    # Digests have one length, so not even the key's can be timed. WSGI hands over a header's bytes as Latin-1.
    matches = compare_digest(sha256(given.encode("latin-1").strip()).digest(), sha256(key.encode()).digest())
    return matches and bool(given)


def allow_origins(app: Flask, origins: tuple[str, ...] | None) -> None:
    """Set up CORS for the listed origins, and refuse the pages of all others."""
    listed = origins or ()
    if listed:
        CORS(app, origins=list(listed), methods=["GET", "POST"], expose_headers=HEADER_NAMES, send_wildcard=True)
    if "*" not in listed:
        app.before_request(partial(_refuse_other_origins, {origin.lower() for origin in listed}))


def _refuse_other_origins(listed: set[str]) -> None:
    """Refuse the POSTs that a browser sends without asking first. The page gets no answer, but the model would run."""
    origin = request.headers.get("Origin", "").lower()
    if request.method != "POST" or not origin or request.mimetype not in _TYPES_WITHOUT_PREFLIGHT:
        return
    same_origin = (
        origin.partition("://")[2] == request.host.lower() or request.headers.get("Sec-Fetch-Site") == "same-origin"
    )
    if not same_origin and origin not in listed:
        raise Forbidden("A page may call this server only from an origin that CORS_ALLOW_ORIGIN lists")
