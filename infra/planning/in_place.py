"""Plans the update of an endpoint that exists, with one function for each kind of endpoint.

Around those steps, `update` writes the tags from which an interrupted run is resumed, and removes them at the end.
"""

from dataclasses import asdict, dataclass, field

from mainstay.infra.errors import CommandError
from mainstay.infra.planning import (
    alarm_steps,
    autoscaling,
    capacity,
    deployment_config,
    monitoring,
    names,
    recreate,
    release_tags,
    removal,
    updates,
)
from mainstay.infra.planning.deployment_config import RolloutPolicy
from mainstay.infra.planning.spec import Json, Scaling, Spec
from mainstay.infra.planning.state import AccountState, Endpoint
from mainstay.infra.planning.steps import Plan, Step, add_tags, delete_tags
from mainstay.infra.planning.updates import Target, changes_type


@dataclass(frozen=True, kw_only=True)
class _Update:
    """The part of an update that depends on the kind of endpoint."""

    steps: list[Step]
    is_rollout: bool  # it calls UpdateEndpoint or UpdateInferenceComponent
    interim_scaling: Scaling | None  # what is registered while the new containers start
    rollback_alarms: list[str] = field(default_factory=list)  # those that the steps create
    temporary_tags: dict[str, str] = field(default_factory=dict)
    sends_whole_policy: bool = False  # SageMaker describes only the DeploymentConfig that it was last sent
    recreates_component: bool = False
    notes: tuple[str, ...] = ()


def check_possible(old: Endpoint, spec: Spec) -> None:
    """Raise if the endpoint cannot become `spec` in place."""
    beside = f"make a new endpoint beside it, with `mainstay deploy NEW-NAME --from-endpoint {old.name} ...`"
    if old.spec.kind != spec.kind:
        raise CommandError(f"{old.name} cannot change from {old.spec.kind} to {spec.kind} in place: {beside}")
    if old.spec.is_async != spec.is_async:
        raise CommandError(f"{old.name} cannot change between real-time and asynchronous in place: {beside}")
    if changes_type(old, spec) and spec.kind == "scale-to-zero":
        raise CommandError(f"{old.name} scales to zero, so its instance type cannot change in place: {beside}")
    if (
        changes_type(old, spec)
        and spec.scaling
        and (policies := autoscaling.user_step_policies(old.registered_scaling))
    ):
        raise CommandError(
            f"a new instance type needs scaling registered anew, which would cut the step policy {policies[0]} from"
            f" its alarms: remove that policy, or {beside}"
        )


def update(state: AccountState, old: Endpoint, target: Target, policy: RolloutPolicy, is_rollback: bool) -> Plan:
    """Plan the update of `old` to `target`."""
    spec = target.spec
    _check_not_stuck(old, target)
    if spec.kind == "instances":
        change = _update_instances(state, old, target, policy, is_rollback)
    elif spec.kind == "scale-to-zero":
        change = _update_scale_to_zero(state, old, target, policy, is_rollback)
    else:
        change = _update_serverless(state, old, target, policy)

    tags = change.temporary_tags | _history_tag(old, target, is_rollback, change.recreates_component)
    notes = change.notes
    outdated_keys = []
    if change.is_rollout or deployment_config.differs_from_last(policy, old):
        if not change.sends_whole_policy:
            tags |= deployment_config.as_tags(policy, old)
        outdated_keys += [key for key in names.packed_keys(old.tags, names.ROLLOUT_POLICY) if key not in tags]
        if not change.is_rollout:
            notes += ("How an update moves and is watched is kept for the next release.",)
    outdated_keys += [key for key in (names.BAKING, names.COPIES, names.RECREATING) if key in old.tags | tags]
    # A copy that an earlier run saved is not overwritten, since part of the scaling may have been removed since.
    if (
        old.registered_scaling
        and change.interim_scaling != old.registered_scaling
        and not names.packed_keys(old.tags, names.SAVED_SCALING)
    ):
        tags |= names.pack(asdict(old.registered_scaling), names.SAVED_SCALING)
    saved_scaling_keys = names.packed_keys(old.tags | tags, names.SAVED_SCALING)

    steps = _write_tags(old, spec, tags) + recreate.delete_stale_backup(state) + change.steps
    steps += delete_tags(old.arn, saved_scaling_keys + outdated_keys) + removal.delete_alarms(change.rollback_alarms)

    recovery: list[Step] = []
    if saved_scaling_keys and not change.recreates_component:
        recovery += autoscaling.steps(autoscaling.target_of(old.name, spec), change.interim_scaling, old.spec.scaling)
        if not autoscaling.wakes(change.interim_scaling):  # a policy that is put anew has another ARN
            recovery += alarm_steps.sync_wake_alarm(state, old.spec)
        recovery += delete_tags(old.arn, saved_scaling_keys)
    return Plan(target.release, steps, tuple(recovery), notes)


def _update_serverless(state: AccountState, old: Endpoint, target: Target, policy: RolloutPolicy) -> _Update:
    """Plan for a serverless endpoint, which takes no DeploymentConfig and so no rollback alarms."""
    new_config = target.config != old.config_name
    steps = alarm_steps.delete_stale_rollback_alarms(state)
    if new_config:
        steps += updates.update_endpoint(old, target, count=1, policy=policy, alarms=[])
    steps += autoscaling.steps(
        autoscaling.target_of(old.name, target.spec), old.registered_scaling, target.spec.scaling
    )
    return _Update(steps=steps, is_rollout=new_config, interim_scaling=old.registered_scaling)


def _update_instances(
    state: AccountState, old: Endpoint, target: Target, policy: RolloutPolicy, is_rollback: bool
) -> _Update:
    """Plan for a fleet of instances, which SageMaker itself bakes and rolls back."""
    spec, release, config = target
    new_config = config != old.config_name
    new_type = changes_type(old, spec)
    count = updates.fleet_size(state, old, target, policy) if new_config else old.spec.count
    monitored = new_config and not is_rollback
    alarms = monitoring.rollback_alarms(state.endpoint_id, spec, release, state.owned.alarms) if monitored else {}
    scalable_target = autoscaling.target_of(old.name, spec)
    interim_scaling = None if new_type else old.registered_scaling  # SageMaker refuses a new type while there is any
    resize = updates.resize(old, config, spec.count) if spec.count not in (0, count) else []

    steps = alarm_steps.delete_stale_rollback_alarms(state) + alarm_steps.put(state, spec, alarms)
    steps += autoscaling.steps(scalable_target, old.registered_scaling, interim_scaling)
    if new_config:
        steps += updates.update_endpoint(old, target, count, policy, [*alarms, *policy.alarms] if monitored else [])
    # The count is set only while autoscaling is not registered.
    if spec.scaling and new_type:
        steps += resize
    steps += autoscaling.steps(scalable_target, interim_scaling, spec.scaling)
    if not spec.scaling:
        steps += resize
    wake_arn = old.policy_arns.get(autoscaling.WAKE) if interim_scaling else None
    steps += alarm_steps.sync_wake_alarm(state, spec, wake_arn)
    notes = _traffic_notes(policy, count) if monitored and old.spec.count else ()
    if new_config:
        notes += capacity.reservation_notes(old, spec, deployment_config.extra_instances(policy, count))
    return _Update(
        steps=steps,
        is_rollout=new_config,
        interim_scaling=interim_scaling,
        rollback_alarms=list(alarms),
        sends_whole_policy=monitored and deployment_config.fitted(policy, count) == policy,
        notes=notes,
    )


def _update_scale_to_zero(
    state: AccountState, old: Endpoint, target: Target, policy: RolloutPolicy, is_rollback: bool
) -> _Update:
    """Plan for an inference component. Its endpoint's config and its own model change independently."""
    if old.component_status in (None, "Failed"):
        return _recreate_component(state, old, target, policy)
    spec, release, config = target
    new_config = config != old.config_name
    new_model = release != old.release
    is_rollout = new_config or new_model
    bake_from = None if is_rollback else _release_before_bake(old, new_model)
    # With no copy there are no callers to judge by. That the new release's copy starts is the proof.
    monitored = not is_rollback and bool(new_config or bake_from or (new_model and old.copies > 0))
    alarms: dict[str, Json] = {}
    alarm_names = []
    if monitored:
        alarms = monitoring.rollback_alarms(state.endpoint_id, spec, release, state.owned.alarms)
        alarm_names = [*alarms, *policy.alarms]
    scalable_target = autoscaling.target_of(old.name, spec)
    interim_scaling = old.registered_scaling
    if old.registered_scaling and is_rollout and old.copies < 2:  # an idle copy must keep running to prove the update
        interim_scaling = autoscaling.without_scale_in(old.registered_scaling)

    steps = _record_old_release(state, old, target)
    resumes_bake = bake_from and not new_model
    if not resumes_bake:
        steps += alarm_steps.delete_stale_rollback_alarms(state)
    steps += alarm_steps.put(state, spec, alarms)
    steps += autoscaling.steps(scalable_target, old.registered_scaling, interim_scaling)
    if new_config:
        if old.copies == 0 and not new_model:  # or the new fleet would have nothing to run
            steps += updates.start_first_copy(old)
        steps += updates.update_endpoint(
            old, target, updates.fleet_size(state, old, target, policy), policy, alarm_names
        )
    if new_model:
        steps += updates.update_component(old, target, policy, alarm_names)
    if bake_from:
        steps.append(updates.bake(state, old, bake_from, policy, alarm_names))
    steps += _record_new_release(state, old, target)
    steps += autoscaling.steps(scalable_target, interim_scaling, spec.scaling)
    steps += alarm_steps.sync_wake_alarm(state, spec, old.policy_arns.get(autoscaling.WAKE))
    return _Update(
        steps=steps,
        is_rollout=is_rollout,
        interim_scaling=interim_scaling,
        rollback_alarms=list(alarms),
        temporary_tags={names.BAKING: bake_from} if bake_from else {},
    )


def _recreate_component(state: AccountState, old: Endpoint, target: Target, policy: RolloutPolicy) -> _Update:
    """Plan for an inference component that is missing or has failed, which SageMaker cannot update."""
    spec, release, config = target
    new_config = config != old.config_name
    scalable_target = autoscaling.target_of(old.name, spec)

    steps = _record_old_release(state, old, target) + alarm_steps.delete_stale_rollback_alarms(state)
    steps += autoscaling.steps(scalable_target, old.registered_scaling, wanted=None)
    if new_config:
        steps += updates.update_endpoint(old, target, updates.fleet_size(state, old, target, policy), policy, alarms=[])
    if old.component:
        steps += removal.delete_component(old.name)
    steps += updates.create_component(old.name, spec, release, old.copies)
    steps += _record_new_release(state, old, target)
    steps += autoscaling.steps(scalable_target, current=None, wanted=spec.scaling)
    steps += alarm_steps.sync_wake_alarm(state, spec)
    return _Update(
        steps=steps,
        is_rollout=new_config,
        interim_scaling=None,
        temporary_tags=updates.copy_count_tag(old),
        recreates_component=True,
    )


def _release_before_bake(old: Endpoint, new_model: bool) -> str | None:
    """Return the release that a lone copy rolls back to while this command bakes it, or None if there is no bake."""
    if new_model:
        return old.release if old.copies == 1 else None
    interrupted = old.tags.get(names.BAKING)  # a bake that was cut short begins again
    return None if interrupted == old.release else interrupted


def _record_old_release(state: AccountState, old: Endpoint, target: Target) -> list[Step]:
    """Return the step that tags the outgoing release's model, if it lacks what a rollback to it needs."""
    if target.release == old.release or not old.component or release_tags.config_of(state, old.release):
        return []
    return release_tags.write(state, old.spec, old.release, old.config_name)


def _record_new_release(state: AccountState, old: Endpoint, target: Target) -> list[Step]:
    """Return the step that tags the incoming release's model with the config that it now runs on."""
    changed = target.release != old.release or target.config != old.config_name
    # A config that came with a release which was then rolled back is not this release's.
    is_latest = names.history(old.tags)[-1:] == [old.release]
    if changed or (is_latest and release_tags.config_of(state, old.release)):
        return release_tags.write(state, target.spec, target.release, target.config)
    return []


def _check_not_stuck(old: Endpoint, target: Target) -> None:
    if old.status in ("OutOfService", "UpdateRollbackFailed") and target.config == old.config_name:
        reason = old.description.get("FailureReason") or "SageMaker gives no reason"
        raise CommandError(
            f"{old.name} is {old.status}: {reason}. Only a config other than its own can end that: mend the cause, then"
            " deploy a change, even one such as --env RETRY=1"
        )


def _traffic_notes(policy: RolloutPolicy, count: int) -> tuple[str, ...]:
    if policy.shift == deployment_config.ALL_AT_ONCE:
        return ()
    subject = f"The {policy.shift.lower()} policy"
    step = deployment_config.fitted(policy, count).step
    if not step:
        second = ", to a second instance" if policy.shift == deployment_config.ROLLING else ""
        return (f"{subject} needs two instances, so this update moves all at once{second}. It is kept for later ones.",)
    if step != policy.step:
        return (f"{subject} moves {step['Value']} of {count} instances in a step, the nearest that SageMaker takes.",)
    return (f"{subject} applies to this update.",)


def _history_tag(old: Endpoint, target: Target, is_rollback: bool, recreates_component: bool) -> dict[str, str]:
    if target.release == old.release:
        return {}
    before = names.release_before(old.tags, old.release)
    history: list[str | None]
    if is_rollback:
        history = [target.release, old.release]
    elif recreates_component:  # one that is missing or has failed is nothing to return to
        history = [before, target.release]
    else:
        history = [before, old.release, target.release]
    return {names.HISTORY: " ".join(filter(None, history))}


def _write_tags(old: Endpoint, spec: Spec, mainstay_tags: dict[str, str]) -> list[Step]:
    """Return the steps that give the endpoint the user's tags of `spec`, and add `mainstay_tags`."""
    # The format is never lowered, since a rollback may return to a release that needs it.
    tag_format = max(spec.tag_format, int(old.tags[names.VERSION]) if old.is_managed else old.spec.tag_format)
    tags = spec.tags | names.owner_tags(old.name, tag_format) | mainstay_tags
    dropped = [key for key in names.user_tags(old.tags) if key not in spec.tags]
    names.within_limit({key: value for key, value in old.tags.items() if key not in dropped} | tags)
    changed = {key: value for key, value in tags.items() if old.tags.get(key) != value}
    return delete_tags(old.arn, dropped) + add_tags(old.arn, changed)
