"""SageMaker's limits and the headers that it forwards. botocore checks none, so a caller meets them here or on AWS."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from mainstay.infra.local.errors import Invalid, ModelError

_PREFIX = "X-Amzn-SageMaker-"
CUSTOM_ATTRIBUTES = _PREFIX + "Custom-Attributes"
_VARIANT = _PREFIX + "Target-Variant"


@dataclass(frozen=True)
class Limits:
    """SageMaker's limits on a call."""

    payload_bytes: int = 6 << 20
    invocation_seconds: float = 60.0
    stream_seconds: float = 480.0


class Form(NamedTuple):
    """The pattern that a value must match, and its description for an error."""

    pattern: str
    in_words: str

    def fits(self, text: str) -> bool:
        return re.fullmatch(self.pattern, text) is not None


NAME = Form(r"(?!-)[a-zA-Z0-9-]{1,63}(?<!-)", "up to 63 letters, digits and hyphens, with no hyphen first or last")
_TEXT = Form(r"[ -~]{0,1024}", "up to 1024 visible ASCII characters")
_ID = Form(r"[ -~]{1,64}", "1 to 64 visible ASCII characters")
_SESSION = Form(r"NEW_SESSION|(?!-)[a-zA-Z0-9-]{1,256}(?<!-)", "up to 256 letters, digits and hyphens")

_EITHER = {
    "Content-Type": _TEXT,
    CUSTOM_ATTRIBUTES: _TEXT,
    _VARIANT: NAME,
    _PREFIX + "Inference-Id": _ID,
    _PREFIX + "Target-Container-Hostname": NAME,
    _PREFIX + "Inference-Component": NAME,
    _PREFIX + "Session-Id": _SESSION,
    _PREFIX + "Prefix-Aware-Id": _ID,
}
PLAIN = _EITHER | {"Accept": _TEXT, _PREFIX + "Target-Model": _TEXT, _PREFIX + "Enable-Explanations": _ID}
STREAMED = _EITHER | {_PREFIX + "Accept": _TEXT}

INFERENCE_ID = _PREFIX + "Inference-Id"
INPUT_LOCATION = _PREFIX + "InputLocation"
PATH_EXTENSION = _PREFIX + "S3OutputPathExtension"
FILENAME = _PREFIX + "Filename"
TIME_TO_LIVE = _PREFIX + "RequestTTLSeconds"
TIME_LIMIT = _PREFIX + "InvocationTimeoutSeconds"
_SECONDS = Form(r"[0-9]{1,9}", "a whole number")
QUEUED = {_PREFIX + "Content-Type": _TEXT, _PREFIX + "Accept": _TEXT, CUSTOM_ATTRIBUTES: _TEXT, INFERENCE_ID: _ID}
# These are for SageMaker's queue, and do not reach the container.
FOR_QUEUE = {
    INPUT_LOCATION: Form(r"(?=.{1,1024}\Z)(https|s3)://[^/]+.*", "an s3:// address of up to 1024 characters"),
    PATH_EXTENSION: Form(r"[a-zA-Z0-9!_.*'()/-]{1,512}", "up to 512 letters, digits and !_.*'()/-"),
    FILENAME: Form(r"(?!.*\..*\.)[a-zA-Z0-9][a-zA-Z0-9_.-]{0,31}", "up to 32 letters, digits, _, - and one dot"),
    TIME_TO_LIVE: _SECONDS,
    TIME_LIMIT: _SECONDS,
}
_RENAMED = {_PREFIX + "Accept": "Accept", _PREFIX + "Content-Type": "Content-Type"}


def check_endpoint(name: str, only: str | None) -> None:
    if not NAME.fits(name):
        raise Invalid(f"The endpoint's name must be {NAME.in_words}. Given: {name!r}")
    if only and name.lower() != only.lower():
        raise Invalid(f"Endpoint {name} not found. The one served here is {only}.", ErrorCode="NO_SUCH_ENDPOINT")


def to_container(request_headers: Mapping[str, str], allowed: Mapping[str, Form]) -> dict[str, str]:
    headers = {name: request_headers[name] for name in allowed if name in request_headers}
    for name, value in headers.items():
        if not allowed[name].fits(value):  # not quoted: custom attributes may be secret
            raise Invalid(f"{name} must be {allowed[name].in_words}. Given: {len(value)} characters")
    return {_RENAMED.get(name, name): value for name, value in headers.items()}


def to_caller(reply: Mapping[str, str], sent: Mapping[str, str], streamed: bool) -> dict[str, str]:
    kept = ["Content-Type", CUSTOM_ATTRIBUTES]
    if not streamed:
        kept += [_PREFIX + "New-Session-Id", _PREFIX + "Closed-Session-Id"]
    headers = {name: reply[name] for name in kept if name in reply}
    for name, value in headers.items():
        if not _TEXT.fits(value):
            raise ModelError(0, f"The reply's {name} must be {_TEXT.in_words}. Given: {len(value)} characters")
    if streamed:
        if "Content-Type" in headers:
            headers[_PREFIX + "Content-Type"] = headers["Content-Type"]
        headers["Content-Type"] = "application/vnd.amazon.eventstream"
    return headers | {"x-Amzn-Invoked-Production-Variant": sent.get(_VARIANT, "AllTraffic")}


class Cutter:
    """Regroups a stream into parts of one size, so that a part may hold several lines, or half a character."""

    def __init__(self, part_bytes: int | None) -> None:
        self._size = part_bytes
        self._held = b""

    def feed(self, data: bytes) -> list[bytes]:
        if not self._size:
            return [data]
        data = self._held + data
        whole = len(data) - len(data) % self._size
        self._held = data[whole:]
        return [data[start : start + self._size] for start in range(0, whole, self._size)]

    def rest(self) -> list[bytes]:
        return [self._held] if self._held else []
