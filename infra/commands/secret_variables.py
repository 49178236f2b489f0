"""Takes a release's secret variables out of Secrets Manager for deploy's checks, and puts them back afterwards."""

import argparse
import copy

from mainstay.infra import console
from mainstay.infra.aws import secret_checks
from mainstay.infra.aws import secrets as store
from mainstay.infra.aws.secrets import Stored
from mainstay.infra.aws.session import Aws
from mainstay.infra.errors import CommandError
from mainstay.infra.planning import secrets
from mainstay.infra.planning.names import EndpointId
from mainstay.infra.planning.secrets import VARIABLE
from mainstay.infra.planning.spec import Spec
from mainstay.infra.planning.steps import Step


def read(aws: Aws | None, base: Spec, arguments: argparse.Namespace) -> Stored:
    """Read the secret that the options name, or else the one that the endpoint has."""
    kept = "" if VARIABLE in arguments.unset else base.environment.get(VARIABLE, "")
    stored = store.read(aws, dict(arguments.env).get(VARIABLE, kept).strip())
    if stored.unreadable and not stored.gone:
        console.say(
            f"The secret {stored.arn} cannot be read ({stored.unreadable}), so the checks do without its variables."
            " If they need a token from it, pass --skip-checks."
        )
    return stored


def merged(base: Spec, stored: Stored) -> Spec:
    """Return `base` with the secret's variables among its own, as the server gets them."""
    spec = copy.deepcopy(base)
    spec.container["Environment"] = stored.values | spec.environment
    spec.environment.pop(VARIABLE, None)
    return spec


def extract(
    aws: Aws | None,
    endpoint_id: EndpointId,
    base: Spec,
    spec: Spec,
    stored: Stored,
    arguments: argparse.Namespace,
    is_copy: bool,
) -> list[Step]:
    """Move the secret variables of `spec` to `spec.secrets`, name their secret in it, and return the steps for that.

    `base` is what the endpoint was, not merged. With `is_copy` it is another endpoint, so none of it is deployed here.
    """
    env_names = {key for key, _ in arguments.env}
    new = set() if arguments.plain_secrets else _to_move(base, spec, env_names, is_copy)
    untouched = stored.values.keys() - base.environment.keys() - env_names
    spec.secrets = {key: spec.environment.pop(key) for key in sorted(new | untouched) if key in spec.environment}
    removed = [key for key in arguments.unset if key not in base.environment]
    changed = bool(new or removed) if stored.unreadable else spec.secrets != stored.values
    number = secrets.number_of(endpoint_id, stored.arn)
    role = spec.model["ExecutionRoleArn"]

    steps: list[Step] = []
    if stored.gone and not (new and secrets.made_by_deploy(stored.arn)):
        raise CommandError(
            f"the secret {stored.arn} has been deleted: pass its variables again with --env, or --unset {VARIABLE}"
        )
    if stored.arn and not secrets.made_by_deploy(stored.arn):
        _refuse_edits(stored, spec, new, removed)
        arn = stored.arn
    elif number and not changed:
        arn = stored.arn
        if aws and role != base.model.get("ExecutionRoleArn"):
            steps = store.grant(aws, arn, role)
    elif stored.unreadable and not stored.gone:
        raise CommandError(
            f"the variables in {stored.arn} cannot be carried over: {stored.unreadable}. {secrets.OPT_OUT}"
        )
    elif spec.secrets:  # another endpoint's secret is copied too, since it goes when that is deleted
        arn, steps = store.plan(aws, endpoint_id, spec, after=number)
    else:
        return []
    spec.environment[VARIABLE] = arn
    if _access_settings(spec) != _access_settings(base):
        secret_checks.check(None if arguments.skip_checks else aws, spec, arn)
    return steps


def _to_move(base: Spec, spec: Spec, env_names: set[str], is_copy: bool) -> set[str]:
    """Return the secret variables that would be new to the endpoint's model, and say which stay in it."""
    plain = [(key, value) for key, value in spec.environment.items() if key in env_names or key in base.environment]
    new = secrets.newly_secret(plain, {} if is_copy else base.environment)
    if staying := sorted(secrets.newly_secret(plain, {}) - new):
        console.say(
            f"The model already holds {', '.join(staying)}, which stays readable to whoever may call DescribeModel. A"
            " new value in --env goes to Secrets Manager."
        )
    return new


def _refuse_edits(stored: Stored, spec: Spec, new: set[str], removed: list[str]) -> None:
    """Raise if the options would edit a secret that the user made."""
    differing = [key for key in new if stored.values.get(key) != spec.secrets[key]]
    if edited := sorted(differing + [key for key in removed if key in stored.values]):
        raise CommandError(
            f"{VARIABLE} names a secret of your own, which deploy does not edit: change {edited[0]} there, or pass"
            f" --unset {VARIABLE}"
        )


def _access_settings(spec: Spec) -> tuple[object, ...]:
    """Return all that decides whether the containers can read their secret."""
    of_model = (spec.model.get(key) for key in ("ExecutionRoleArn", "VpcConfig", "EnableNetworkIsolation"))
    return spec.environment.get(VARIABLE), spec.container.get("Image"), *of_model
