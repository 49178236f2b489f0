"""The names and tags of all that deploy creates. Users' accounts hold these, so none is ever changed or removed.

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

# A resource has the lowest format that describes it, so that older versions go on managing what they understand.
FIRST_FORMAT = 1
FORMAT = 2  # of an endpoint that is asynchronous or has instance pools
PREFIX = "mainstay:"

# On every resource. A key that ends in a colon is the prefix of a value that `pack` has spread over several tags.
OWNER = "mainstay:endpoint"
VERSION = "mainstay:format"
# On the endpoint.
HISTORY = "mainstay:history"
ROLLOUT_POLICY = "mainstay:guard:"
# On the endpoint while a change is under way, so that the next run can finish one that was interrupted.
SAVED_SCALING = "mainstay:scaling:"  # autoscaling that is deregistered or suspended meanwhile
BAKING = "mainstay:baking"  # the release that a lone copy rolls back to
COPIES = "mainstay:copies"  # the copy count of a component that is being recreated
RECREATING = "mainstay:remake"  # the config that a failed endpoint is being recreated with
# On the model of a release that scales to zero.
CONFIG = "mainstay:config"
COMPONENT = "mainstay:component:"

STACK = "aws:cloudformation:stack-name"  # AWS sets this one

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
        """The default bucket. It is the SageMaker SDK's, which AWS's managed policies already let a role read."""
        return f"sagemaker-{self.region}-{self.account}"

    @property
    def upload_prefix(self) -> str:
        return f"mainstay/{self.account}/{self.region}/{self.name}/"

    @property
    def dashboard(self) -> str:
        """The dashboard's name. It includes the region, since dashboards are global."""
        return f"mainstay_{self.region}_{self.name}"

    @property
    def backup_config(self) -> str:
        """The name of the endpoint config that holds the endpoint's tags while that is deleted and recreated."""
        return by_content(self.name, RECREATING)

    def upload_bucket(self, uri: str | None) -> str | None:
        """Return the bucket of `uri` if that is an upload of this endpoint's, else None."""
        match = re.match(rf"s3://([^/]+)/{re.escape(self.upload_prefix)}", uri or "")
        return match[1] if match else None

    def alarm(self, kind: str) -> str:
        return f"mainstay/{self.name}/{kind}"


def stem(name: str) -> str:
    """Return what the names of the endpoint's models and configs begin with."""
    return name[:_STEM_CHARACTERS] + "-"


def async_prefix(name: str) -> str:
    """Return the default folder of an asynchronous endpoint's calls. `delete` never looks there."""
    return f"mainstay-async/{name}/"


def by_content(name: str, content: object) -> str:
    """Return a name with a hash of `content`, so that a repeated run finds the immutable model or config again."""
    digest = hashlib.sha256(json.dumps([name, content], sort_keys=True).encode()).hexdigest()
    return stem(name) + digest[:_DIGEST_CHARACTERS]


def owner_tags(name: str, tag_format: int = FIRST_FORMAT) -> dict[str, str]:
    return {OWNER: name, VERSION: str(tag_format)}


def is_ours(tags: Tags, name: str) -> bool:
    """Return whether the tags mark a resource as the endpoint `name`'s. Raises if their format is another."""
    if tags.get(OWNER) != name:
        return False
    if tags.get(VERSION) not in [str(known) for known in range(FIRST_FORMAT, FORMAT + 1)]:
        raise CommandError(
            f"{name} has resources tagged {VERSION}={tags.get(VERSION, '')}, and this Mainstay reads formats up to"
            f" {FORMAT}: upgrade it"
        )
    return True


def user_tags(tags: Tags) -> dict[str, str]:
    """Return the tags that are the user's. AWS reserves `aws:` for those that it sets itself."""
    return {key: value for key, value in tags.items() if not key.lower().startswith((PREFIX, "aws:"))}


def within_limit(tags: dict[str, str]) -> dict[str, str]:
    """Return `tags`, or raise if AWS would refuse so many."""
    if len(tags) > MAX_TAGS:
        raise CommandError(f"the endpoint would have {len(tags)} tags with Mainstay's, and AWS allows {MAX_TAGS}")
    return tags


def tag_list(tags: Tags) -> list[dict[str, str]]:
    return [{"Key": key, "Value": value} for key, value in tags.items()]


def tag_dict(tags: Sequence[Mapping[str, str]]) -> dict[str, str]:
    return {tag["Key"]: tag["Value"] for tag in tags}


def history(tags: Tags) -> list[str]:
    """Return the releases, oldest first. The tag is written before a change, so the last may never have served."""
    return tags.get(HISTORY, "").split()


def release_before(tags: Tags, current: str) -> str | None:
    releases = history(tags)
    earlier = [index for index, release in enumerate(releases) if release == current and index > 0]
    return releases[earlier[-1] - 1] if earlier else None


def rollback_target(tags: Tags, current: str) -> str | None:
    """Return the release to roll back to. That is `current` if SageMaker or a rollback has undone the last already.

    So a rollback can be run again, and `deploy || rollback` does not go back one release too far.
    """
    releases = history(tags)
    return current if current in releases and current != releases[-1] else release_before(tags, current)


def pack(value: object, prefix: str) -> dict[str, str]:
    """Return the tags that hold `value`, numbered after `prefix`."""
    text = base64.b64encode(zlib.compress(json.dumps(value, default=str).encode())).decode()
    starts = range(0, len(text), _TAG_CHARACTERS)
    return {f"{prefix}{index}": text[start : start + _TAG_CHARACTERS] for index, start in enumerate(starts)}


def packed_keys(tags: Tags, prefix: str) -> list[str]:
    """Return the keys of the tags that `pack` made with `prefix`, in order."""
    return sorted((key for key in tags if key.startswith(prefix)), key=lambda key: (len(key), key))


def unpack(tags: Tags, prefix: str) -> Any:
    if not (keys := packed_keys(tags, prefix)):
        return None
    try:
        return json.loads(zlib.decompress(base64.b64decode("".join(tags[key] for key in keys))))
    except (ValueError, zlib.error):
        raise CommandError(f"the {prefix}* tags were edited: remove them, and give those options again") from None
