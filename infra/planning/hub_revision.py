"""Pins a release to the commit of a Hub model that was checked, so that all of its instances load the same files.

The commit goes into HF_MODEL_REVISION. The branch or tag that it came from is kept in REVISION, which the server passes
over beside the other, so that a later `--model` follows the same one.
"""

import re
from collections.abc import Collection

from mainstay.infra.planning import variables
from mainstay.infra.planning.variables import Environment

PIN, FOLLOWED = variables.REVISION
_DEFAULT_BRANCH = "main"


def is_pinned(environment: Environment) -> bool:
    """Return whether deploy chose the commit. One that the user named has no REVISION beside it."""
    return bool(
        re.fullmatch(r"[0-9a-f]{40}", variables.value_of(environment, PIN))
        and variables.first_set(environment, FOLLOWED)
    )


def forget(environment: dict[str, str], keep: Collection[str]) -> None:
    """Remove the pin and what it followed, but for the variables in `keep`."""
    for name in {PIN, FOLLOWED}.difference(keep):
        environment.pop(name, None)


def pin(environment: dict[str, str], commit: str, revision: str | None) -> None:
    """Pin the commit of `revision`, which the server's settings have asked for under any of that setting's names."""
    if revision != commit:
        variables.remove(environment, variables.names_of("revision"))
        environment.update({PIN: commit, FOLLOWED: revision or _DEFAULT_BRANCH})
