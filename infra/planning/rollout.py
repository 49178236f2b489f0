"""The steps from what is live to what is wanted, for deploy and rollback.

Every step is derived from what was observed, and in an order such that a run cut short after any of them leaves a
state from which the next run plans the rest.
"""

import json
from dataclasses import asdict, replace
from typing import NamedTuple

from mainstay.infra.errors import CommandError
from mainstay.infra.planning import deployment, monitoring, moves, names, records, remake, removal, scaling
from mainstay.infra.planning.deployment import RolloutPolicy
from mainstay.infra.planning.live import Endpoint, Live
from mainstay.infra.planning.moves import Target, changes_type
from mainstay.infra.planning.spec import Json, Scaling, Spec
from mainstay.infra.planning.steps import NEW_ENDPOINT_ARN, WAKE_POLICY_ARN, Call, Plan, Step, Wait, call


def _sagemaker(operation: str, **parameters: object) -> Call:
    return call("sagemaker", operation, **parameters)


def target_for(live: Live, spec: Spec) -> Target:
    """Name the model and the config that `spec` needs. `live` has been searched for a config named after `spec`."""
    name, old = live.place.name, live.latest
    release, config = spec.release_name(name), spec.config_name(name)
    # For a fleet that starts with its config's count, where a config from earlier may have another.
    counted = names.by_content(name, [spec.release, spec.count])
    if old and spec.kind == "instances" and changes_type(old, spec) and spec.count != old.spec.count:
        release = config = counted
    # What SageMaker describes has its defaults filled in, and so would be named differently from what was sent.
    if old and old.runs_mainstay:
        only_model = spec.kind == "scale-to-zero" and not (old.component or records.component_of(live, old.release))
        if old.spec.release == spec.release or (only_model and old.spec.model == spec.model):
            release = old.release
        same = old.in_effect.fleet == spec.fleet if spec.kind == "scale-to-zero" else release == old.release
        config = old.config_name if same else config
    is_created = not old or old.status == "Failed"
    if is_created and spec.kind == "instances" and moves.first_count(live, config, spec) != max(spec.count, 1):
        release = config = counted
    return Target(spec, release, config)


def check_canary(old: Endpoint | None, spec: Spec) -> None:
    count = max(spec.count, old.spec.count) if old and moves.keeps_count(old, spec) else spec.count
    if spec.kind != "instances" or count < 2:
        raise CommandError("--canary-percent needs an endpoint with two instances or more, and no scaling to zero")


def deploy(live: Live, target: Target, guard: RolloutPolicy) -> Plan:
    old, spec = live.endpoint, target.spec
    usable = old if old and old.status != "Failed" else None
    if usable:
        _check_in_place(usable, spec)
    steps = _model(live, target) + _config(live, target) + _monitor(live, spec)
    if not usable:
        return Plan(target.release, steps + records.write(live, *target) + _create(live, target, guard))
    rest = _change(live, usable, target, guard, is_rollback=False)
    return rest._replace(steps=steps + rest.steps)


def rollback(live: Live, old: Endpoint, target: Target) -> Plan:
    """No alarms and no baking: the release has been live before, and whoever asks is in a hurry."""
    _check_in_place(old, target.spec)
    steps = _config(live, target) if target.spec.kind == "scale-to-zero" else []
    rest = _change(live, old, target, deployment.last_guard(old), is_rollback=True)
    return rest._replace(steps=steps + rest.steps)


def _model(live: Live, target: Target) -> list[Step]:
    spec, release, config = target
    if release in live.around.models:
        return []
    _claim(live, release)
    tags = spec.tags | names.marks(live.place.name) | records.as_tags(spec, config)
    return [_sagemaker("create_model", **spec.model_arguments(release), Tags=names.listed(_checked(tags)))]


def _config(live: Live, target: Target) -> list[Step]:
    spec, _, config = target
    if config in live.around.configs:
        return []
    _claim(live, config)
    tags = spec.tags | names.marks(live.place.name)
    return [_sagemaker("create_endpoint_config", **spec.config_arguments(config), Tags=names.listed(tags))]


def _claim(live: Live, name: str) -> None:
    if name in live.around.taken:
        raise CommandError(f"{name} exists without the tag {names.OWNER}={live.place.name}: remove it, or tag it")


def _check_in_place(old: Endpoint, spec: Spec) -> None:
    beside = f"make a new endpoint beside it, with `mainstay deploy NEW-NAME --from-endpoint {old.name} ...`"
    if old.spec.kind != spec.kind:
        raise CommandError(f"{old.name} cannot change from {old.spec.kind} to {spec.kind} in place: {beside}")
    if changes_type(old, spec) and spec.kind == "scale-to-zero":
        raise CommandError(f"{old.name} scales to zero, so its instance type cannot change in place: {beside}")
    if changes_type(old, spec) and spec.scaling and (policies := scaling.driven_by_alarms(old.registered)):
        raise CommandError(
            f"a new instance type needs scaling registered anew, which would cut the step policy {policies[0]} from"
            f" its alarms: remove that policy, or {beside}"
        )


def _checked(tags: dict[str, str]) -> dict[str, str]:
    if len(tags) > names.MAX_TAGS:
        raise CommandError(f"the endpoint would have {len(tags)} tags with Mainstay's, and AWS allows {names.MAX_TAGS}")
    return tags


def _create(live: Live, target: Target, guard: RolloutPolicy) -> list[Step]:
    name, failed = live.place.name, live.latest
    spec, release, config = target
    parked = names.park(asdict(spec.scaling)) if spec.scaling else {}
    past = remake.as_tags(failed, target) if failed else {names.HISTORY: release}
    tags = _checked(spec.tags | names.marks(name) | past | parked | deployment.as_tags(guard))
    steps: list[Step] = []
    if failed:
        _claim(live, live.place.keeper)
        steps += remake.keep(live, target, tags) + (remake.tear_down(failed, tags) if live.endpoint else [])
    steps.append(_sagemaker("create_endpoint", EndpointName=name, EndpointConfigName=config, Tags=names.listed(tags)))
    steps += remake.drop_keeper(live, made_now=failed is not None)
    steps.append(Wait("endpoint", name, config))
    if spec.kind == "scale-to-zero":
        steps += moves.new_component(name, spec, release, failed.copies if failed else 1)
    steps += scaling.steps(scaling.target_of(name, spec), None, spec.scaling) + _wake(live, spec, None)
    passing = [key for key in parked | past if key != names.HISTORY]
    return steps + _untag(NEW_ENDPOINT_ARN, passing) + _drop_rollback_alarms(live)


class _Work(NamedTuple):
    """What of an endpoint has to change."""

    fleet: bool  # it gets another config
    component: bool  # its component gets another model
    component_anew: bool  # its component is missing or has failed, and SageMaker cannot update that
    baking_from: str | None  # the release to return to while a lone copy is watched from here


def _work(old: Endpoint, target: Target, is_rollback: bool) -> _Work:
    zero = target.spec.kind == "scale-to-zero"
    anew = zero and old.component_status in (None, "Failed")
    component = zero and not anew and target.release != old.release
    baking_from = None
    if component and old.copies == 1:
        baking_from = old.release
    elif not component and old.tags.get(names.BAKING) != old.release:  # a bake that was cut short begins again
        baking_from = old.tags.get(names.BAKING)
    return _Work(target.config != old.config_name, component, anew, None if is_rollback or anew else baking_from)


def _change(live: Live, old: Endpoint, target: Target, guard: RolloutPolicy, is_rollback: bool) -> Plan:
    spec, release, config = target
    where = scaling.target_of(old.name, spec)
    work = _work(old, target, is_rollback)
    if old.status in ("OutOfService", "UpdateRollbackFailed") and not work.fleet:
        reason = old.description.get("FailureReason") or "SageMaker gives no reason"
        raise CommandError(
            f"{old.name} is {old.status}: {reason}. Only a config other than its own can end that: mend the cause, then"
            " deploy a change, even one such as --env RETRY=1"
        )
    count = moves.fleet_size(live, old, target, guard) if work.fleet else old.spec.count
    meanwhile = _scaling_meanwhile(old, spec, work)

    # Those of an earlier try may still be in alarm, which would turn this one back at once.
    resumes_bake = work.baking_from and not work.component
    watching = [] if resumes_bake else _drop_rollback_alarms(live)
    watched = not is_rollback and _can_be_watched(old, spec, work)
    alarms = monitoring.rollback_alarms(live.place, spec, release, live.around.alarms) if watched else {}
    watching += [_put_alarm(live, spec, key, alarm) for key, alarm in alarms.items()]

    # SageMaker describes only the DeploymentConfig that it was last sent.
    sent_whole = watched and spec.kind == "instances" and deployment.fitted(guard, count) == guard
    record = _record(old, target, work, is_rollback)
    for_later = not (work.fleet or work.component) and deployment.is_news(guard, old)
    if work.fleet or work.component or for_later:
        record |= {} if sent_whole else deployment.as_tags(guard, old)
        outdated = [key for key in names.pieces(old.tags, names.GUARD) if key not in record]
    else:
        outdated = []
    outdated += [key for key in (names.BAKING, names.COPIES, names.REMAKE) if key in old.tags | record]
    steps, parked = _retag(old, spec, record, None if meanwhile == old.registered else old.registered)

    before, after = _release_records(live, old, target, work)
    steps += remake.drop_keeper(live) + before + watching + scaling.steps(where, old.registered, meanwhile)
    steps += _move(live, old, target, work, count, guard, [*alarms, *guard.alarms] if watched else []) + after
    resize = moves.resize(old, config, spec.count) if spec.kind == "instances" and spec.count not in (0, count) else []
    steps += resize if spec.scaling and changes_type(old, spec) else []  # while nothing else is setting the count
    steps += scaling.steps(where, meanwhile, spec.scaling)
    steps += _wake(live, spec, old.policy_arns.get(scaling.WAKE) if meanwhile else None)
    steps += [] if spec.scaling else resize
    steps += _untag(old.arn, parked + outdated) + removal.alarms(list(alarms))

    restore = scaling.steps(where, meanwhile, old.spec.scaling) + _untag(old.arn, parked)
    recovery = tuple(restore) if parked and not work.component_anew else ()
    notes = _notes(guard, count) if watched and spec.kind == "instances" else ()
    if for_later:
        notes += ("How an update moves and is watched is kept for the next release.",)
    return Plan(release, steps, recovery, notes)


def _release_records(live: Live, old: Endpoint, target: Target, work: _Work) -> tuple[list[Step], list[Step]]:
    """Return the steps that record a release before the move, and those after it."""
    recorded = records.config_of(live, old.release)
    if target.release != old.release:
        leaving = records.write(live, old.spec, old.release, old.config_name) if old.component and not recorded else []
        return leaving, records.write(live, *target)
    # A config that came with a release which was then turned back is not this release's.
    is_behind = recorded and names.history(old.tags)[-1:] == [old.release]
    return [], records.write(live, *target) if work.fleet or is_behind else []


def _scaling_meanwhile(old: Endpoint, spec: Spec, work: _Work) -> Scaling | None:
    """Return the scaling that is registered while the new containers start."""
    if changes_type(old, spec) or work.component_anew:  # SageMaker refuses a new type while there is any
        return None
    if old.registered and old.component and old.copies < 2 and (work.fleet or work.component):
        return moves.without_scale_in(old.registered)
    return old.registered


def _can_be_watched(old: Endpoint, spec: Spec, work: _Work) -> bool:
    if spec.kind == "serverless" or work.component_anew:
        return False
    # With no copy there are no callers to judge by. That the new release's copy starts is the proof.
    return work.fleet or bool(work.baking_from) or (work.component and old.copies > 0)


def _move(
    live: Live, old: Endpoint, target: Target, work: _Work, count: int, guard: RolloutPolicy, alarms: list[str]
) -> list[Step]:
    steps: list[Step] = []
    if work.fleet:
        if old.component and old.copies == 0 and not (work.component or work.component_anew):
            steps += moves.first_copy(old)  # or the new fleet would have nothing to run
        steps += moves.fleet(old, target, count, guard, alarms)
    if work.component_anew:
        steps += moves.component_anew(old, target)
    if work.component:
        steps += moves.component(old, target, guard, alarms)
    if work.baking_from:
        steps.append(moves.bake(live, old, work.baking_from, guard, alarms))
    return steps


def _notes(guard: RolloutPolicy, count: int) -> tuple[str, ...]:
    if guard.shift == deployment.ALL_AT_ONCE:
        return ()
    policy, step = f"The {guard.shift.lower()} policy", deployment.fitted(guard, count).step
    if not step:
        return (f"{policy} needs two instances, so this update moves all at once. It is kept for later ones.",)
    if step != guard.step:
        return (f"{policy} moves {step['Value']} of {count} instances in a step, the nearest that SageMaker takes.",)
    return (f"{policy} applies to this update.",)


def _record(old: Endpoint, target: Target, work: _Work, is_rollback: bool) -> dict[str, str]:
    """Return the tags from which a later run learns of this one."""
    tags = {names.BAKING: work.baking_from} if work.baking_from else {}
    if work.component_anew:
        tags |= moves.copies_noted(old)
    if target.release != old.release:
        # A component that is missing or has failed is nothing to return to.
        earlier = [names.release_before(old.tags, old.release), None if work.component_anew else old.release]
        history = [target.release, old.release] if is_rollback else [*earlier, target.release]
        tags[names.HISTORY] = " ".join(filter(None, history))
    return tags


def _retag(
    old: Endpoint, spec: Spec, record: dict[str, str], set_aside: Scaling | None
) -> tuple[list[Step], list[str]]:
    """With the keys of the tags that then hold scaling."""
    tags = spec.tags | names.marks(old.name) | record
    if set_aside and not names.parking(old.tags):  # else part of it has been removed already
        tags |= names.park(asdict(set_aside))
    dropped = [key for key in names.users_own(old.tags) if key not in spec.tags]
    steps = _untag(old.arn, dropped)
    if added := {key: value for key, value in tags.items() if old.tags.get(key) != value}:
        steps.append(_sagemaker("add_tags", ResourceArn=old.arn, Tags=names.listed(added)))
    return steps, names.parking(_checked({key: old.tags[key] for key in old.tags if key not in dropped} | tags))


def _untag(arn: str, keys: list[str]) -> list[Step]:
    return [_sagemaker("delete_tags", ResourceArn=arn, TagKeys=keys)] if keys else []


def _put_alarm(live: Live, spec: Spec, name: str, alarm: Json) -> Call:
    _claim(live, name)
    tags = names.listed(spec.tags | names.marks(live.place.name))
    # A put replaces the whole alarm, and someone may have silenced it or given it more actions.
    found = live.around.alarms.get(name, {})
    kept = {key: found[key] for key in ("ActionsEnabled", "OKActions", "InsufficientDataActions") if key in found}
    return call("cloudwatch", "put_metric_alarm", AlarmName=name, **kept, **alarm, Tags=tags)


def _drop_rollback_alarms(live: Live) -> list[Step]:
    return removal.alarms([key for key in live.around.alarms if key.startswith(live.place.alarm(monitoring.ROLLBACK))])


def _wake(live: Live, spec: Spec, policy_arn: str | None) -> list[Step]:
    if spec.kind != "scale-to-zero" or not spec.scaling:
        return []
    name, alarm = (
        live.place.alarm(monitoring.WAKE),
        monitoring.wake_alarm(live.place, spec, policy_arn or WAKE_POLICY_ARN),
    )
    return [] if monitoring.matches(live.around.alarms.get(name), alarm) else [_put_alarm(live, spec, name, alarm)]


def _monitor(live: Live, spec: Spec) -> list[Step]:
    place, found = live.place, live.around
    if not spec.alerts:
        standing = monitoring.alarms(place, replace(spec, alerts=monitoring.alerts_of(place, {})))
        return removal.alarms([name for name in standing if name in found.alarms]) + removal.dashboard(live)
    wanted = monitoring.alarms(place, spec).items()
    steps: list[Step] = [
        _put_alarm(live, spec, key, each) for key, each in wanted if not monitoring.matches(found.alarms.get(key), each)
    ]
    body = monitoring.dashboard(place, spec)
    if json.loads(found.dashboard or "null") != json.loads(body):
        _claim(live, place.dashboard)
        steps.append(call("cloudwatch", "put_dashboard", DashboardName=place.dashboard, DashboardBody=body))
    return steps
