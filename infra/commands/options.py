"""Options that the commands share, and the argparse types of their values. None quotes what may be a secret."""

import argparse
import math
import os
import re
import time
from collections.abc import Callable
from datetime import UTC, datetime

from mainstay.infra import console
from mainstay.infra.planning import names

_UNIT_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 604800}


def add_common(parser: argparse.ArgumentParser, name_is_optional: bool = False) -> None:
    parser.add_argument("name", type=name, nargs="?" if name_is_optional else None, help="the endpoint's name")
    add_account(parser)


def add_account(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--region", type=str.strip, help="default: the one that the AWS CLI would use")
    parser.add_argument("--profile", help="a profile of the AWS CLI's")
    parser.add_argument("--json", action="store_true", help="print JSON, for scripts")


def add_dry_run(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--dry-run", action="store_true", help="print each call that changes something, and make none")


def matching(pattern: str, rule: str) -> Callable[[str], str]:
    def read(text: str) -> str:
        if not re.fullmatch(pattern, text.strip()):
            raise argparse.ArgumentTypeError(f"must be {rule}. Given: {text!r}")
        return text.strip()

    return read


name = matching(r"[a-zA-Z0-9]([a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?", "up to 63 letters, digits and inner hyphens")


loopback_url = matching(r"http://(127\.0\.0\.1|localhost):[0-9]{1,5}/?", "a URL such as http://127.0.0.1:8081")


def bucket(text: str) -> str:
    return matching(r"[a-z0-9.-]{3,63}", "a bucket's name")(text.strip().removeprefix("s3://").rstrip("/"))


def s3_folder(text: str) -> str:
    return matching(r"s3://[a-z0-9.-]{3,63}(/.{0,400})?", "an s3:// address")(text).rstrip("/") + "/"


def whole(least: int, most: int) -> Callable[[str], int]:
    def read(text: str) -> int:
        if not (re.fullmatch(r"[0-9]{1,10}", text.strip()) and least <= int(text) <= most):
            raise argparse.ArgumentTypeError(f"must be a whole number from {least} to {most}. Given: {text!r}")
        return int(text)

    return read


def number(least: float, most: float) -> Callable[[str], float]:
    def read(text: str) -> float:
        try:
            value = float(text)
        except ValueError:
            value = math.nan
        if not least <= value <= most:
            raise argparse.ArgumentTypeError(f"must be a number from {least:g} to {most:g}. Given: {text!r}")
        return value

    return read


def ids(prefix: str) -> Callable[[str], list[str]]:
    one = matching(rf"{prefix}-[0-9a-zA-Z]+", f"ids that begin with {prefix}-, with commas between them")
    return lambda text: [one(part) for part in text.replace(",", " ").split()]


def variable(text: str) -> tuple[str, str]:
    """Read NAME=VALUE. As for `docker run`, NAME alone takes the shell's value, so no secret need be typed."""
    key, equals, value = text.partition("=")
    key = key.strip()
    if not re.fullmatch(r"[a-zA-Z_][a-zA-Z0-9_]*", key):
        raise argparse.ArgumentTypeError("must be NAME=VALUE or NAME, with a name of letters, digits and underscores")
    if not equals and not (value := os.environ.get(key, "")):
        raise argparse.ArgumentTypeError(f"{key} is not set in this shell: export it, or pass {key}=VALUE")
    console.hide({key: value})
    return key, value


def tag(text: str) -> tuple[str, str]:
    key, equals, value = (part.strip() for part in text.partition("="))
    if not (equals and re.fullmatch(r"[\w .:/+@-]{1,128}", key) and re.fullmatch(r"[\w .:/=+@-]{0,256}", value)):
        raise argparse.ArgumentTypeError(f"must be KEY=VALUE, of letters, digits, spaces and _.:/=+-@. Given: {text!r}")
    if not names.user_tags({key: value}):
        raise argparse.ArgumentTypeError(f"keys that begin with aws: or {names.PREFIX} are reserved. Given: {key!r}")
    return key, value


def moment(text: str) -> float:
    """Read an age or a time, and return it in seconds since the epoch."""
    if ago := re.fullmatch(r"([0-9]{1,9}(?:\.[0-9]+)?) ?([smhdw])", text.strip().lower()):
        return time.time() - float(ago[1]) * _UNIT_SECONDS[ago[2]]
    try:
        parsed = datetime.fromisoformat(text.strip())
    except ValueError:
        rule = "an age such as 30s, 10m, 2h or 7d, or a time such as 2026-01-31T14:00"
        raise argparse.ArgumentTypeError(f"must be {rule}. Given: {text!r}") from None
    return parsed.replace(tzinfo=parsed.tzinfo or UTC).timestamp()
