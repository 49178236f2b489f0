"""Builds SageMaker's `DeploymentConfig`: blue/green or rolling traffic shifting, baking and auto-rollback alarms.

An endpoint keeps its policy from one update to the next.
"""

import math
from dataclasses import asdict, dataclass, field, replace

from mainstay.infra.errors import CommandError
from mainstay.infra.planning import names
from mainstay.infra.planning.spec import DOWNLOAD_TIMEOUT, PROVISION_TIMEOUT, STARTUP_TIMEOUT, Json, Spec
from mainstay.infra.planning.state import Endpoint

BAKE_SECONDS = 300
# SageMaker's limit. The old instances stay this long after their last request, so that open streams can end.
LONGEST_STREAM_SECONDS = 480
_LONGEST_UPDATE_SECONDS = 28800

ALL_AT_ONCE = "ALL_AT_ONCE"
CANARY = "CANARY"
LINEAR = "LINEAR"
ROLLING = "ROLLING"
_SIZE_KEY = {CANARY: "CanarySize", LINEAR: "LinearStepSize", ROLLING: "MaximumBatchSize"}
# The least share of the fleet that SageMaker takes as one step. The most is always half.
_MIN_STEP_PERCENT = {CANARY: 1, LINEAR: 10, ROLLING: 5}
_WAIT = "WaitIntervalInSeconds"
_TERMINATION_WAIT = "TerminationWaitInSeconds"
_TIMEOUT = "MaximumExecutionTimeoutInSeconds"
_ROLLBACK_SIZE = "RollbackMaximumBatchSize"


@dataclass(frozen=True)
class RolloutPolicy:
    """How an update shifts traffic, and which alarms roll it back. The fields' names are stored in tags."""

    bake_seconds: int = BAKE_SECONDS
    shift: str = ALL_AT_ONCE
    step: Json = field(default_factory=dict)  # a CapacitySize
    rest: Json = field(default_factory=dict)  # the other fields of the user's own update policy
    alarms: list[str] = field(default_factory=list)  # the user's own


def last_policy(old: Endpoint | None) -> RolloutPolicy:
    """Return the policy that the next update inherits from the endpoint."""
    if old is None:
        return RolloutPolicy()
    if saved := names.unpack(old.tags, names.ROLLOUT_POLICY):
        return RolloutPolicy(**saved)
    return _described_policy(old)


def _described_policy(old: Endpoint) -> RolloutPolicy:
    """Return the policy in the endpoint's `LastDeploymentConfig`."""
    last = (old.component or old.description).get("LastDeploymentConfig", {})
    all_alarms = [alarm["AlarmName"] for alarm in last.get("AutoRollbackConfiguration", {}).get("Alarms", [])]
    alarms = [name for name in all_alarms if not name.startswith("mainstay/")]
    if old.spec.kind != "instances":
        return RolloutPolicy(alarms=alarms)
    if "RollingUpdatePolicy" in last:
        rest = dict(last["RollingUpdatePolicy"])
        bake_seconds = rest.pop(_WAIT)
        step = rest.pop(_SIZE_KEY[ROLLING])
        return RolloutPolicy(bake_seconds, ROLLING, step, rest, alarms)
    rest = dict(last.get("BlueGreenUpdatePolicy", {}))
    routing = rest.pop("TrafficRoutingConfiguration", {})
    step = routing.get(_SIZE_KEY.get(routing.get("Type")), {})
    shift = routing["Type"] if step else ALL_AT_ONCE
    return _inherited_part(RolloutPolicy(routing.get(_WAIT, BAKE_SECONDS), shift, step, rest, alarms))


def _inherited_part(policy: RolloutPolicy) -> RolloutPolicy:
    """Drop what was for one update alone: a short bake, and the times that follow from the model."""
    if policy.shift in (LINEAR, ROLLING):
        return policy
    rest = {key: value for key, value in policy.rest.items() if key not in (_TIMEOUT, _TERMINATION_WAIT)}
    if policy.rest.get(_TERMINATION_WAIT, 0) > LONGEST_STREAM_SECONDS:
        rest[_TERMINATION_WAIT] = policy.rest[_TERMINATION_WAIT]
    return replace(policy, bake_seconds=max(policy.bake_seconds, BAKE_SECONDS), rest=rest)


def with_options(
    policy: RolloutPolicy,
    bake_seconds: int | None,
    canary_percent: int | None,
    rolling_percent: int | None,
    alarms: list[str],
) -> RolloutPolicy:
    """Return `policy` with the options of `mainstay deploy` applied."""
    if rolling_percent:
        batch = {"Type": "CAPACITY_PERCENT", "Value": rolling_percent}
        kept = policy.rest if policy.shift == ROLLING else {}
        # By default SageMaker rolls back on a whole second fleet, for which there may be no room.
        policy = replace(policy, shift=ROLLING, step=batch, rest=kept | {_ROLLBACK_SIZE: batch})
    elif canary_percent is not None or (rolling_percent == 0 and policy.shift == ROLLING):
        rest = {} if policy.shift == ROLLING else policy.rest
        step = {"Type": "CAPACITY_PERCENT", "Value": canary_percent} if canary_percent else {}
        policy = _inherited_part(replace(policy, shift=CANARY if step else ALL_AT_ONCE, step=step, rest=rest))
    if bake_seconds is not None:
        policy = replace(policy, bake_seconds=bake_seconds)
    if alarms:
        policy = replace(policy, alarms=[name for name in alarms if name])
    return policy


def differs_from_last(policy: RolloutPolicy, old: Endpoint) -> bool:
    """Return whether the next update would inherit anything from `policy` that it would not from the endpoint."""
    return _inherited_part(policy) != _inherited_part(last_policy(old))


def as_tags(policy: RolloutPolicy, old: Endpoint | None = None) -> dict[str, str]:
    """Return the tags that store a policy which will not be in `LastDeploymentConfig`.

    The default needs none, unless SageMaker describes another for `old`.
    """
    inherited = _inherited_part(policy)
    if inherited == RolloutPolicy() and (old is None or _described_policy(old) == RolloutPolicy()):
        return {}
    return names.pack(asdict(inherited), names.ROLLOUT_POLICY)


def _instances(size: Json, count: int) -> int:
    """Return how many instances a CapacitySize is, in a fleet of `count`."""
    return int(math.ceil(size["Value"] * count / 100) if size["Type"] == "CAPACITY_PERCENT" else size["Value"])


def fitted(policy: RolloutPolicy, count: int) -> RolloutPolicy:
    """Return the nearest policy that SageMaker takes for a fleet of `count` instances."""
    if policy.shift == ALL_AT_ONCE:
        return policy
    if count < 2:
        return replace(policy, shift=ALL_AT_ONCE, step={}, rest={})
    least = math.ceil(_MIN_STEP_PERCENT[policy.shift] * count / 100)
    most = count // 2
    instances = _instances(policy.step, count)
    if not least <= instances <= most:
        step = {"Type": "INSTANCE_COUNT", "Value": min(max(instances, least), most)}
        rolls_back_alike = policy.rest.get(_ROLLBACK_SIZE) == policy.step
        policy = replace(policy, step=step, rest=policy.rest | ({_ROLLBACK_SIZE: step} if rolls_back_alike else {}))
    if _ROLLBACK_SIZE in policy.rest and _instances(policy.rest[_ROLLBACK_SIZE], count) > count:
        policy = replace(policy, rest={key: value for key, value in policy.rest.items() if key != _ROLLBACK_SIZE})
    return policy


def extra_instances(policy: RolloutPolicy, count: int) -> int:
    """Return how many instances an update to a fleet of `count` runs beside the old ones."""
    policy = fitted(policy, count)
    return _instances(policy.step, count) if policy.shift == ROLLING else count


def _timeout_seconds(policy: RolloutPolicy, spec: Spec, batches: int) -> int:
    if batches * policy.bake_seconds >= _LONGEST_UPDATE_SECONDS:
        raise CommandError(
            f"{batches} steps that each bake for {policy.bake_seconds} s would outlast the 8 hours that SageMaker gives"
            " an update: pass fewer --bake-seconds, or a larger --rolling-percent"
        )
    start_seconds = sum(spec.variant.get(key, 0) for key in (PROVISION_TIMEOUT, DOWNLOAD_TIMEOUT, STARTUP_TIMEOUT))
    batch_seconds = start_seconds + policy.bake_seconds
    needed = 3600 + max(batches, 2) * batch_seconds + policy.rest.get(_TERMINATION_WAIT, 0)
    return int(min(_LONGEST_UPDATE_SECONDS, max(needed, policy.rest.get(_TIMEOUT, 0))))


def _auto_rollback(alarms: list[str]) -> Json:
    return {"AutoRollbackConfiguration": {"Alarms": [{"AlarmName": name} for name in alarms]}} if alarms else {}


def for_fleet(policy: RolloutPolicy, spec: Spec, count: int, alarms: list[str]) -> Json:
    """Return the DeploymentConfig of an endpoint's update. `policy` has been fitted to `count`."""
    batches = math.ceil(count / _instances(policy.step, count)) if policy.shift in (LINEAR, ROLLING) else 2
    update_policy = policy.rest | {_TIMEOUT: _timeout_seconds(policy, spec, batches)}
    pace: Json = {_WAIT: policy.bake_seconds}
    if policy.step:
        pace[_SIZE_KEY[policy.shift]] = policy.step
    if policy.shift == ROLLING:
        return {"RollingUpdatePolicy": update_policy | pace} | _auto_rollback(alarms)
    idle_while_baking = policy.bake_seconds if policy.shift == ALL_AT_ONCE else 0
    update_policy[_TERMINATION_WAIT] = max(
        LONGEST_STREAM_SECONDS - idle_while_baking, policy.rest.get(_TERMINATION_WAIT, 0)
    )
    update_policy["TrafficRoutingConfiguration"] = {"Type": policy.shift} | pace
    return {"BlueGreenUpdatePolicy": update_policy} | _auto_rollback(alarms)


def rolling_batch(copies: int) -> Json:
    """Return the largest batch of copies that SageMaker takes. It would round 50% of an odd count up, to over half."""
    return {_SIZE_KEY[ROLLING]: {"Type": "COPY_COUNT", "Value": copies // 2}}


def for_component(policy: RolloutPolicy, spec: Spec, copies: int, alarms: list[str]) -> Json:
    """Return the DeploymentConfig that rolls a release through two copies or more."""
    update_policy = {
        **rolling_batch(copies),
        _WAIT: policy.bake_seconds,
        _TIMEOUT: _timeout_seconds(policy, spec, batches=3),  # half of an odd count is rounded down
    }
    return {"RollingUpdatePolicy": update_policy} | _auto_rollback(alarms)
