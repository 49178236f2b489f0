"""The names and tags of all that deploy creates. Users' accounts hold these, so they only ever grow.

A change that an older Mainstay would misread takes a new FORMAT, and this one must stay readable.
"""

import base64
import hashlib
import json
import re
import zlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from mainstay.infra.errors import CommandError

FORMAT = 1
PREFIX = "mainstay:"
OWNER = "mainstay:endpoint"
VERSION = "mainstay:format"
HISTORY = "mainstay:history"
PARKED = "mainstay:scaling:"
GUARD = "mainstay:guard:"
BAKING = "mainstay:baking"
COPIES = "mainstay:copies"
REMAKE = "mainstay:remake"
CONFIG = "mainstay:config"
COMPONENT = "mainstay:component:"

MAX_TAGS = 50
_TAG_CHARACTERS = 256
_DIGEST_CHARACTERS = 10
_STEM_CHARACTERS = 63 - 1 - _DIGEST_CHARACTERS

Tags = Mapping[str, str]


class EndpointId(NamedTuple):
    """An endpoint's name, and where it is."""

    partition: str
    region: str
    account: str
    name: str

    @property
    def bucket(self) -> str:
        """The SageMaker SDK's default, which AWS's managed policies already let a role read."""
        return f"sagemaker-{self.region}-{self.account}"

    @property
    def uploads(self) -> str:
        return f"mainstay/{self.account}/{self.region}/{self.name}/"

    @property
    def dashboard(self) -> str:
        """Dashboards belong to no region."""
        return f"mainstay_{self.region}_{self.name}"

    @property
    def keeper(self) -> str:
        """The config that holds the endpoint's tags while that is deleted and made anew."""
        return by_content(self.name, REMAKE)

    def upload_bucket(self, uri: str | None) -> str | None:
        """None unless `uri` is an upload of this endpoint's."""
        found = re.match(rf"s3://([^/]+)/{re.escape(self.uploads)}", uri or "")
        return found[1] if found else None

    def alarm(self, kind: str) -> str:
        return f"mainstay/{self.name}/{kind}"


def stem(name: str) -> str:
    return name[:_STEM_CHARACTERS] + "-"


def by_content(name: str, content: object) -> str:
    """Models and configs cannot be edited. Named by their content, they are found again by a run that is repeated."""
    digest = hashlib.sha256(json.dumps([name, content], sort_keys=True).encode()).hexdigest()
    return stem(name) + digest[:_DIGEST_CHARACTERS]


def marks(name: str) -> dict[str, str]:
    return {OWNER: name, VERSION: str(FORMAT)}


def is_ours(tags: Tags, name: str) -> bool:
    if tags.get(OWNER) != name:
        return False
    if tags.get(VERSION) != str(FORMAT):
        raise CommandError(
            f"{name} has resources tagged {VERSION}={tags.get(VERSION, '')}, and this Mainstay reads format {FORMAT}:"
            " upgrade it"
        )
    return True


def users_own(tags: Tags) -> dict[str, str]:
    """AWS reserves `aws:` for tags that it sets itself."""
    return {key: value for key, value in tags.items() if not key.lower().startswith((PREFIX, "aws:"))}


def listed(tags: Tags) -> list[dict[str, str]]:
    return [{"Key": key, "Value": value} for key, value in tags.items()]


def mapped(tags: Sequence[Mapping[str, str]]) -> dict[str, str]:
    return {tag["Key"]: tag["Value"] for tag in tags}


def history(tags: Tags) -> list[str]:
    """Releases, oldest first. It is written before a change, so the last one may never have gone live."""
    return tags.get(HISTORY, "").split()


def release_before(tags: Tags, live: str) -> str | None:
    releases = history(tags)
    earlier = [index for index, release in enumerate(releases) if release == live and index > 0]
    return releases[earlier[-1] - 1] if earlier else None


def rollback_target(tags: Tags, live: str) -> str | None:
    """`live` itself if the last release has been undone already, by SageMaker or by a rollback.

    So a rollback can be run again, and `deploy || rollback` does not go back one release too far.
    """
    releases = history(tags)
    return live if live in releases and live != releases[-1] else release_before(tags, live)


def pack(value: object, prefix: str) -> dict[str, str]:
    """Return the tags that hold `value`, numbered after `prefix`."""
    text = base64.b64encode(zlib.compress(json.dumps(value, default=str).encode())).decode()
    starts = range(0, len(text), _TAG_CHARACTERS)
    return {f"{prefix}{index}": text[start : start + _TAG_CHARACTERS] for index, start in enumerate(starts)}


def pieces(tags: Tags, prefix: str) -> list[str]:
    return sorted((key for key in tags if key.startswith(prefix)), key=lambda key: (len(key), key))


def unpack(tags: Tags, prefix: str) -> Any:
    if not (keys := pieces(tags, prefix)):
        return None
    try:
        return json.loads(zlib.decompress(base64.b64decode("".join(tags[key] for key in keys))))
    except (ValueError, zlib.error):
        raise CommandError(f"the {prefix}* tags were edited: remove them, and give those options again") from None


def park(scaling: object) -> dict[str, str]:
    """Scaling that is not registered at the moment waits in tags, so that an interrupted run does not lose it."""
    return pack(scaling, PARKED)


def parking(tags: Tags) -> list[str]:
    return pieces(tags, PARKED)


def parked(tags: Tags) -> Any:
    return unpack(tags, PARKED)
