"""How an update moves traffic and is watched: SageMaker's `DeploymentConfig`, and what carries over from the last."""

import math
from dataclasses import asdict, dataclass, field, replace

from mainstay.infra.planning import names
from mainstay.infra.planning.live import Endpoint
from mainstay.infra.planning.spec import DOWNLOAD, STARTUP, Json, Spec

BAKE_SECONDS = 300
# SageMaker's limit. The old instances stay this long after their last request, so that open streams can end.
LONGEST_STREAM_SECONDS = 480

ALL_AT_ONCE, CANARY, LINEAR, ROLLING = "ALL_AT_ONCE", "CANARY", "LINEAR", "ROLLING"
_SIZE_KEY = {CANARY: "CanarySize", LINEAR: "LinearStepSize", ROLLING: "MaximumBatchSize"}
# The least share of the fleet that SageMaker takes as one step. The most is always half.
_LEAST_PERCENT = {CANARY: 1, LINEAR: 10, ROLLING: 5}
_WAIT = "WaitIntervalInSeconds"
_LINGER = "TerminationWaitInSeconds"
_TIMEOUT = "MaximumExecutionTimeoutInSeconds"
_ROLLBACK_SIZE = "RollbackMaximumBatchSize"


@dataclass(frozen=True)
class RolloutPolicy:
    """How an update moves traffic, and what watches it."""

    bake_seconds: int = BAKE_SECONDS
    shift: str = ALL_AT_ONCE
    step: Json = field(default_factory=dict)  # a CapacitySize
    rest: Json = field(default_factory=dict)  # what else the user's own policy has
    alarms: list[str] = field(default_factory=list)  # the user's own


def last_guard(old: Endpoint | None) -> RolloutPolicy:
    """Return what the endpoint's last update hands on to the next."""
    if old is None:
        return RolloutPolicy()
    if remembered := names.unpack(old.tags, names.GUARD):
        return RolloutPolicy(**remembered)
    return _described(old)


def _described(old: Endpoint) -> RolloutPolicy:
    """Return the guard of the last update that SageMaker describes."""
    last = (old.component or old.description).get("LastDeploymentConfig", {})
    watching = [each["AlarmName"] for each in last.get("AutoRollbackConfiguration", {}).get("Alarms", [])]
    alarms = [name for name in watching if not name.startswith("mainstay/")]
    if old.spec.kind != "instances":
        return RolloutPolicy(alarms=alarms)
    rest = dict(last.get("RollingUpdatePolicy") or last.get("BlueGreenUpdatePolicy", {}))
    if "RollingUpdatePolicy" in last:
        return RolloutPolicy(rest.pop(_WAIT), ROLLING, rest.pop(_SIZE_KEY[ROLLING]), rest, alarms)
    routing = rest.pop("TrafficRoutingConfiguration", {})
    shift = routing.get("Type", ALL_AT_ONCE)
    step = routing.get(_SIZE_KEY.get(shift), {})
    return _lasting(RolloutPolicy(routing.get(_WAIT, BAKE_SECONDS), shift if step else ALL_AT_ONCE, step, rest, alarms))


def _lasting(guard: RolloutPolicy) -> RolloutPolicy:
    """Drop what was for one update alone: a short bake, and the times that follow from the model."""
    if guard.shift in (LINEAR, ROLLING):
        return guard
    rest = {key: value for key, value in guard.rest.items() if key not in (_TIMEOUT, _LINGER)}
    if guard.rest.get(_LINGER, 0) > LONGEST_STREAM_SECONDS:
        rest[_LINGER] = guard.rest[_LINGER]
    return replace(guard, bake_seconds=max(guard.bake_seconds, BAKE_SECONDS), rest=rest)


def with_options(
    guard: RolloutPolicy, bake_seconds: int | None, canary_percent: int | None, alarms: list[str]
) -> RolloutPolicy:
    if canary_percent is not None:
        rest = {} if guard.shift == ROLLING else guard.rest
        step = {"Type": "CAPACITY_PERCENT", "Value": canary_percent} if canary_percent else {}
        guard = _lasting(replace(guard, shift=CANARY if step else ALL_AT_ONCE, step=step, rest=rest))
    if bake_seconds is not None:
        guard = replace(guard, bake_seconds=bake_seconds)
    if alarms:
        guard = replace(guard, alarms=[name for name in alarms if name])
    return guard


def is_news(guard: RolloutPolicy, old: Endpoint) -> bool:
    """Say whether `guard` hands on to the next update anything else than the endpoint does now."""
    return _lasting(guard) != _lasting(last_guard(old))


def as_tags(guard: RolloutPolicy, old: Endpoint | None = None) -> dict[str, str]:
    """Return the tags that remember a guard which SageMaker will not describe as the last.

    The default needs none, unless SageMaker describes another for `old`.
    """
    lasting = _lasting(guard)
    needless = lasting == RolloutPolicy() and (old is None or _described(old) == RolloutPolicy())
    return {} if needless else names.pack(asdict(lasting), names.GUARD)


def _instances(size: Json, count: int) -> int:
    return int(math.ceil(size["Value"] * count / 100) if size["Type"] == "CAPACITY_PERCENT" else size["Value"])


def fitted(guard: RolloutPolicy, count: int) -> RolloutPolicy:
    """Return the nearest guard that SageMaker takes for a fleet of `count` instances."""
    if guard.shift == ALL_AT_ONCE:
        return guard
    if count < 2:
        return replace(guard, shift=ALL_AT_ONCE, step={}, rest={})
    least, most = math.ceil(_LEAST_PERCENT[guard.shift] * count / 100), count // 2
    instances = _instances(guard.step, count)
    if not least <= instances <= most:
        guard = replace(guard, step={"Type": "INSTANCE_COUNT", "Value": min(max(instances, least), most)})
    if _ROLLBACK_SIZE in guard.rest and _instances(guard.rest[_ROLLBACK_SIZE], count) > count:
        guard = replace(guard, rest={key: value for key, value in guard.rest.items() if key != _ROLLBACK_SIZE})
    return guard


def _timeout(guard: RolloutPolicy, spec: Spec, batches: int) -> int:
    each = spec.variant.get(DOWNLOAD, 0) + spec.variant.get(STARTUP, 0) + guard.bake_seconds
    needed = 3600 + max(batches, 2) * each + guard.rest.get(_LINGER, 0)
    return int(min(28800, max(needed, guard.rest.get(_TIMEOUT, 0))))


def _rolled_back_by(alarms: list[str]) -> Json:
    return {"AutoRollbackConfiguration": {"Alarms": [{"AlarmName": name} for name in alarms]}} if alarms else {}


def for_fleet(guard: RolloutPolicy, spec: Spec, count: int, alarms: list[str]) -> Json:
    """Return the DeploymentConfig of an endpoint's update. `guard` has been fitted to `count`."""
    batches = math.ceil(count / _instances(guard.step, count)) if guard.shift in (LINEAR, ROLLING) else 2
    policy = guard.rest | {_TIMEOUT: _timeout(guard, spec, batches)}
    pace: Json = {_WAIT: guard.bake_seconds}
    if guard.step:
        pace[_SIZE_KEY[guard.shift]] = guard.step
    if guard.shift == ROLLING:
        return {"RollingUpdatePolicy": policy | pace} | _rolled_back_by(alarms)
    idle_while_baking = guard.bake_seconds if guard.shift == ALL_AT_ONCE else 0
    policy[_LINGER] = max(LONGEST_STREAM_SECONDS - idle_while_baking, guard.rest.get(_LINGER, 0))
    policy["TrafficRoutingConfiguration"] = {"Type": guard.shift} | pace
    return {"BlueGreenUpdatePolicy": policy} | _rolled_back_by(alarms)


def batch_of(copies: int) -> Json:
    """Return the largest step that SageMaker takes. It would round 50% of an odd count up, to over half."""
    return {_SIZE_KEY[ROLLING]: {"Type": "COPY_COUNT", "Value": copies // 2}}


def for_component(guard: RolloutPolicy, spec: Spec, copies: int, alarms: list[str]) -> Json:
    """Return the DeploymentConfig that rolls a release through two copies or more."""
    policy = {
        **batch_of(copies),
        _WAIT: guard.bake_seconds,
        _TIMEOUT: _timeout(guard, spec, batches=3),  # half of an odd count is rounded down
    }
    return {"RollingUpdatePolicy": policy} | _rolled_back_by(alarms)
