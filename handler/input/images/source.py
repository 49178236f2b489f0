"""Where an image comes from, and the bytes of a `data:` URL."""

import base64
import binascii
from dataclasses import dataclass, field
from urllib.parse import unquote_to_bytes

from mainstay.handler.errors import Invalid

_DATA = "data:"
_FROM_URL_SAFE = bytes.maketrans(b"-_", b"+/")


@dataclass(frozen=True)
class ImageSource:
    """An image that a body names. Its URL holds the image, or may hold a secret, so nothing ever quotes it."""

    url: str = field(repr=False)
    param: str  # the field that has it
    number: int | None = None  # from 1, where that field can have several

    @property
    def is_inline(self) -> bool:
        return self.url[: len(_DATA)].lower() == _DATA

    def refusal(self, cause: str) -> Invalid:
        """Return the error that says what is wrong with this image."""
        which = "the image" if self.number is None else f"image {self.number}"
        return Invalid(f"{which} in `{self.param}` {cause}", self.param)


def inline_bytes(source: ImageSource) -> bytes:
    """Return the file in a `data:` URL. Its media type is often wrong, so the file's own signature decides."""
    header, comma, payload = source.url.partition(",")
    if not comma:
        raise source.refusal("must have the form data:image/png;base64,DATA")
    data = unquote_to_bytes(payload)
    if not header.rstrip().lower().endswith("base64"):
        return data
    digits = data.translate(_FROM_URL_SAFE, delete=b" \t\r\n").rstrip(b"=")
    padding = b"=" * (-len(digits) % 4)
    try:
        return base64.b64decode(digits + padding, validate=True)
    except binascii.Error:
        raise source.refusal("is not valid base64: it is cut off, or has other characters in it") from None
