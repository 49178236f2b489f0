"""The user's own prompts: a file of request bodies in JSON Lines, or of plain lines."""

import json
import random
import secrets
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from mainstay.infra.bench.apis import APIS
from mainstay.infra.bench.workload import Request
from mainstay.infra.errors import CommandError
from mainstay.infra.planning.spec import Json

_API_BY_KEY = {api.prompt_key: name for name, api in APIS.items()}


@dataclass(frozen=True)
class Prompts:
    """Request bodies that all have one API."""

    api: str
    bodies: list[Json]

    def draw(self, output_tokens: int) -> Iterator[Request]:
        """Yield requests without end, in the same order in each run.

        Each pass over the file has its own `cache_salt`. So what prompts have in common is cached, but no repeat is.
        """
        order = random.Random(0)
        while True:
            salt = {"cache_salt": secrets.token_hex(8)}
            for body in order.sample(self.bodies, len(self.bodies)):
                yield Request([], output_tokens, own_body=body | salt)


def read(path: Path, api: str | None) -> Prompts:
    """Read a file of prompts. A plain line is a user's message, unless `api` is one that takes raw prompts."""
    try:
        text = path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise CommandError(f"--prompts must be a file in UTF-8: {error}") from None
    lines = {number: line for number, line in enumerate(text.split("\n"), 1) if line.strip()}
    if not lines:
        raise CommandError(f"{path} has no prompts")
    records: dict[int, Json | str]
    if path.suffix.lower() in (".json", ".jsonl", ".ndjson") or all(line[0] == "{" for line in lines.values()):
        records = {number: _record(f"{path}, line {number}", line) for number, line in lines.items()}
    else:
        records = dict(lines)

    bodies = []
    for number, record in records.items():
        body = APIS[api or "chat"].body_of_text(record) if isinstance(record, str) else record
        own_api = next((name for key, name in _API_BY_KEY.items() if key in body), None)
        api = api or own_api
        if own_api is None or own_api != api:
            keys = APIS[api].prompt_key if api else "`, `".join(_API_BY_KEY)
            raise CommandError(f"{path}, line {number}: the body must have {'' if api else 'one of '}`{keys}`")
        if not isinstance(body.get("parameters"), dict | None):
            raise CommandError(f"{path}, line {number}: `parameters` must be an object")
        bodies.append(body)
    assert api
    return Prompts(api, bodies)


def _record(place: str, line: str) -> Json | str:
    try:
        record = json.loads(line)
    except ValueError as error:
        raise CommandError(f"{place} is not JSON, and each line must be: {error}") from None
    if not isinstance(record, dict | str):
        raise CommandError(f"{place} must be a JSON object or string. Given: {type(record).__name__}")
    return record
