"""Who may call: the API key, and which origins a browser may call from."""

from hashlib import sha256
from hmac import compare_digest

from flask import Flask, request
from flask_cors import CORS

from handler.errors import Unauthorized
from handler.timing import HEADER_NAMES


def require_key(key: str | None) -> None:
    if key is None:
        return
    scheme, _, given = request.headers.get("Authorization", "").partition(" ")
    # Digests have one length, so not even the key's can be timed. WSGI hands over a header's bytes as Latin-1.
    matches = compare_digest(sha256(given.encode("latin-1").strip()).digest(), sha256(key.encode()).digest())
    if not (matches and scheme.lower() == "bearer"):
        raise Unauthorized("This server needs the header `Authorization: Bearer KEY`, with its API_KEY")


def allow_origins(app: Flask, origins: tuple[str, ...] | None) -> None:
    CORS(app, origins=list(origins or "*"), methods=["GET", "POST"], expose_headers=HEADER_NAMES, send_wildcard=True)
