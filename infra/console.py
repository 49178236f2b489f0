"""All that the commands print. Results go to standard output; progress, questions and errors to standard error."""

import json
import re
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from tqdm import tqdm

from mainstay.infra.errors import CommandError
from mainstay.infra.planning.variables import HIDDEN, is_secret

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_HUB_TOKEN = re.compile(r"\bhf_[A-Za-z0-9]{20,}")
# A shorter one would also match ordinary words and numbers. Where variables are listed, it is hidden by its name.
_SHORTEST_SECRET = 8
_secrets: set[str] = set()


def hide(environment: Mapping[str, str]) -> None:
    """Keep these variables' secrets out of all later output. AWS quotes a request's values in its errors."""
    values = (value.strip() for name, value in environment.items() if is_secret(name, value))
    _secrets.update(value for value in values if len(value) >= _SHORTEST_SECRET)


def inert(text: str) -> str:
    """Escape control characters. Logs and answers hold callers' text, which must not drive the terminal."""
    return _CONTROLS.sub(lambda match: f"\\x{ord(match[0]):02x}", text)


def redact(text: str) -> str:
    for secret in sorted(_secrets, key=len, reverse=True):
        text = text.replace(secret, HIDDEN).replace(json.dumps(secret)[1:-1], HIDDEN)
    return _HUB_TOKEN.sub(HIDDEN, text)


def say(text: str) -> None:
    """Print progress, a note or an error, to standard error."""
    print(inert(redact(text)), file=sys.stderr, flush=True)


def show(text: str) -> None:
    """Print a result, to standard output."""
    print(inert(redact(text)), flush=True)


def show_json(document: object) -> None:
    print(redact(json.dumps(document, default=lambda moment: moment.isoformat())), flush=True)


def table(rows: Iterable[tuple[str, ...]]) -> str:
    rows = list(rows)
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def changes(heading: str, changed: Sequence[Mapping[str, str | None]]) -> None:
    lines = []
    for change in changed:
        old, new = ("(none)" if value is None else value for value in (change["from"], change["to"]))
        lines.append(f"  {change['setting']}: {old} -> {new}")
    if lines:
        say("\n".join([heading, *lines]))


def progress(label: str, total: int, unit: str = "B", done: int = 0) -> "tqdm[Any]":
    """Return a progress bar. Off a terminal it is redrawn rarely, since each redraw stays in the log."""
    seconds = 0.1 if sys.stderr.isatty() else 30
    scaled = unit == "B"
    return tqdm(
        desc=label, total=total, initial=done, unit=unit, unit_scale=scaled, unit_divisor=1024, mininterval=seconds
    )


def confirm(question: str, already_confirmed: bool) -> None:
    """Ask the user, and raise unless the answer is yes."""
    if already_confirmed:
        return
    if not sys.stdin.isatty():
        raise CommandError("nothing was changed: there is no terminal to ask on, so pass --yes to go ahead")
    print(f"{question} [y/N] ", end="", file=sys.stderr, flush=True)
    if sys.stdin.readline().strip().lower() not in ("y", "yes"):
        raise CommandError("nothing was changed")
