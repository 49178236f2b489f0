"""Tells callers apart, and so decides with whom a request may share the prefix cache.

A hit in the prefix cache shows in `cached_tokens` and in the timings, so whoever shares a page can test guesses at it.
"""

from collections.abc import Mapping
from hashlib import blake2b
from typing import NamedTuple

import msgspec

from mainstay.engine.protocol.messages import Scope
from mainstay.handler.input.request import ValidChoice
from mainstay.handler.protocol.config import HandlerConfig

SESSION_HEADER = "x-amzn-sagemaker-session-id"
_CREDENTIAL_HEADERS = ("authorization", "x-api-key")
# A client can write these too. So they count whole and beside the address, and can only narrow what it shares.
_PROXY_HEADERS = ("x-forwarded-for", "forwarded", "x-real-ip")


class Caller(NamedTuple):
    """All that the server can tell about who sent a request."""

    credential: str = ""
    address: str = ""
    session: str = ""
    hidden: bool = False  # behind SageMaker, where all callers have its address and no credential
    forwarded: tuple[str, ...] = ()  # what proxies say of the client


def identify(route: str, headers: Mapping[str, str], address: str, settings: HandlerConfig) -> Caller:
    credential = "\n".join(headers.get(name, "") for name in _CREDENTIAL_HEADERS)
    session = headers.get(SESSION_HEADER, "")
    if session == "NEW_SESSION":  # which asks for an id, and is none
        session = ""
    if settings.behind_sagemaker or route == "/invocations":
        return Caller(credential, address, session, hidden=True)
    return Caller(credential, address, session, forwarded=tuple(headers.get(name, "") for name in _PROXY_HEADERS))


def scope(caller: Caller, request: ValidChoice, request_key: int, single_tenant: bool) -> Scope:
    """Return the salts of a request's pages. The choices of one HTTP request share theirs."""
    params = request.params
    if single_tenant:
        return Scope(own=_salt(params.cache_salt))
    tenant = (caller.credential, caller.address, caller.forwarded, caller.hidden, params.cache_salt)
    anonymous = caller.hidden and not (params.user or caller.session or params.cache_salt)
    own = _salt(request_key) if anonymous else _salt(params.user, caller.session)
    return Scope(_salt(*tenant), request.shared_tokens, own, anonymous)


def _salt(*names: object) -> bytes:
    return blake2b(msgspec.json.encode(names), digest_size=16).digest()
