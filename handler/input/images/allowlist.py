"""Decides whether MAINSTAY_IMAGE_SOURCES lets an image be fetched. A URL is read by the parser that fetches it."""

import re
from collections.abc import Sequence

from yarl import URL

S3 = "s3://"
_WEB_SCHEMES = ("http", "https")
# Only this matches a wildcard. The parser lets more through, such as a NUL, at which the resolver ends a name.
_DNS_NAME = re.compile(r"[\w.-]+", re.ASCII)


class Allowlist:
    """Hosts, as `[SCHEME://][*.]HOST[:PORT]`, and buckets, as `s3://BUCKET[/FOLDER]`."""

    def __init__(self, entries: Sequence[str]) -> None:
        self._folders = tuple(entry.rstrip("/") + "/" for entry in entries if entry.startswith(S3))
        self._hosts = [URL(entry if "://" in entry else f"//{entry}") for entry in entries if not entry.startswith(S3)]

    def has_object(self, uri: str) -> bool:
        climbs = ".." in uri.split("/")  # S3 takes that for a name, but a store like it may not
        return uri.startswith(self._folders) and not climbs

    def has_url(self, url: URL) -> bool:
        return url.scheme in _WEB_SCHEMES and any(_matches(entry, url) for entry in self._hosts)


def _matches(entry: URL, url: URL) -> bool:
    listed = entry.raw_host or ""
    host = url.raw_host or ""
    is_under_wildcard = listed.startswith("*.") and host.endswith(listed[1:]) and bool(_DNS_NAME.fullmatch(host))
    has_host = is_under_wildcard or host == listed
    has_port = url.is_default_port() if entry.explicit_port is None else url.port == entry.explicit_port
    return has_host and has_port and entry.scheme in ("", url.scheme)
