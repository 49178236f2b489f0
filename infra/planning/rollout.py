"""Plans a deploy or a rollback: the steps from the observed state to the wanted one.

Every step is derived from what was observed, and in an order such that a run cut short after any of them leaves a
state from which the next run plans the rest.
"""

from dataclasses import asdict

from mainstay.infra.errors import CommandError
from mainstay.infra.planning import (
    alarm_steps,
    autoscaling,
    deployment_config,
    in_place,
    names,
    recreate,
    release_tags,
    updates,
)
from mainstay.infra.planning.deployment_config import RolloutPolicy
from mainstay.infra.planning.spec import Spec
from mainstay.infra.planning.state import AccountState, Endpoint
from mainstay.infra.planning.steps import NEW_ENDPOINT_ARN, Plan, Step, Wait, call, delete_tags
from mainstay.infra.planning.updates import Target, changes_type


def target_for(state: AccountState, spec: Spec) -> Target:
    """Name the model and the config that `spec` needs. `state` has been searched for a config named after `spec`."""
    name = state.endpoint_id.name
    old = state.latest
    release = spec.release_name(name)
    config = spec.config_name(name)
    # For a fleet that starts with its config's count, where a config from earlier may have another.
    name_with_count = names.by_content(name, [spec.release_content, spec.count])
    if old and spec.kind == "instances" and changes_type(old, spec) and spec.count != old.spec.count:
        release = config = name_with_count
    # What SageMaker describes has its defaults filled in, and so would be named differently from what was sent.
    if old and old.runs_mainstay:
        if _is_same_release(state, old, spec):
            release = old.release
        is_same_config = (
            old.effective_spec.fleet_config == spec.fleet_config
            if spec.kind == "scale-to-zero"
            else release == old.release
        )
        if is_same_config:
            config = old.config_name
    is_created = not old or old.status == "Failed"
    if is_created and spec.kind == "instances" and updates.initial_count(state, config, spec) != max(spec.count, 1):
        release = config = name_with_count
    return Target(spec, release, config)


def _is_same_release(state: AccountState, old: Endpoint, spec: Spec) -> bool:
    if old.spec.release_content == spec.release_content:
        return True
    only_model_is_known = spec.kind == "scale-to-zero" and not (
        old.component or release_tags.component_of(state, old.release)
    )
    return only_model_is_known and old.spec.model == spec.model


def check_canary(old: Endpoint | None, spec: Spec) -> None:
    count = max(spec.count, old.spec.count) if old and updates.keeps_count(old, spec) else spec.count
    if spec.kind != "instances" or count < 2:
        raise CommandError("--canary-percent needs an endpoint with two instances or more, and no scaling to zero")


def check_rolling(old: Endpoint | None, spec: Spec) -> None:
    """Raise if no update of this endpoint could roll. One that can scale to two instances keeps the policy for then."""
    if spec.kind != "instances":
        raise CommandError(
            "--rolling-percent is for plain instances: a component's copies always roll, and serverless has no fleet"
        )
    most = spec.scaling.most if spec.scaling else max(spec.count, old.spec.count if old else 0)
    if most < 2:
        raise CommandError(
            "--rolling-percent needs two instances or more, since SageMaker rolls at most half of them at a time."
            " A single instance is always replaced by starting a second one"
        )


def deploy(state: AccountState, target: Target, policy: RolloutPolicy) -> Plan:
    """Plan a deploy, which creates the endpoint, recreates one that has failed, or updates it in place."""
    old = state.endpoint if state.endpoint and state.endpoint.status != "Failed" else None
    if old:
        in_place.check_possible(old, target.spec)
    steps = (
        _create_model(state, target) + _create_config(state, target) + alarm_steps.sync_monitoring(state, target.spec)
    )
    if old:
        return in_place.update(state, old, target, policy, is_rollback=False).preceded_by(steps)
    steps += release_tags.write(state, target.spec, target.release, target.config)
    return Plan(target.release, steps + _create_endpoint(state, target, policy))


def rollback(state: AccountState, old: Endpoint, target: Target) -> Plan:
    """Plan a rollback. It has no alarms and no baking: the release has served before, and the user is in a hurry."""
    in_place.check_possible(old, target.spec)
    steps = _create_config(state, target) if target.spec.kind == "scale-to-zero" else []
    return in_place.update(state, old, target, deployment_config.last_policy(old), is_rollback=True).preceded_by(steps)


def _create_model(state: AccountState, target: Target) -> list[Step]:
    spec, release, config = target
    if release in state.owned.models:
        return []
    state.require_no_conflict(release)
    tags = names.within_limit(spec.tags | names.owner_tags(state.endpoint_id.name) | release_tags.as_tags(spec, config))
    return [call("sagemaker", "create_model", **spec.model_arguments(release), Tags=names.tag_list(tags))]


def _create_config(state: AccountState, target: Target) -> list[Step]:
    spec, _, config = target
    if config in state.owned.configs:
        return []
    state.require_no_conflict(config)
    tags = spec.tags | names.owner_tags(state.endpoint_id.name)
    return [call("sagemaker", "create_endpoint_config", **spec.config_arguments(config), Tags=names.tag_list(tags))]


def _create_endpoint(state: AccountState, target: Target, policy: RolloutPolicy) -> list[Step]:
    spec, release, config = target
    name = state.endpoint_id.name
    failed = state.latest
    saved_scaling = names.pack(asdict(spec.scaling), names.SAVED_SCALING) if spec.scaling else {}
    history = recreate.as_tags(failed, target) if failed else {names.HISTORY: release}
    owner = names.owner_tags(name, spec.tag_format)
    tags = names.within_limit(spec.tags | owner | history | saved_scaling | deployment_config.as_tags(policy))

    create = call(
        "sagemaker", "create_endpoint", EndpointName=name, EndpointConfigName=config, Tags=names.tag_list(tags)
    )
    if failed:
        steps = recreate.back_up_tags(state, target, tags)
        if state.endpoint:
            steps += recreate.delete_failed(failed, tags)
        steps += [create, *recreate.delete_backup(state)]
    else:
        steps = [create, *recreate.delete_stale_backup(state)]
    steps.append(Wait("endpoint", name, config))

    if spec.kind == "scale-to-zero":
        steps += updates.create_component(name, spec, release, copies=failed.copies if failed else 1)
    steps += autoscaling.steps(autoscaling.target_of(name, spec), current=None, wanted=spec.scaling)
    steps += alarm_steps.sync_wake_alarm(state, spec)
    temporary = [key for key in saved_scaling | history if key != names.HISTORY]
    return steps + delete_tags(NEW_ENDPOINT_ARN, temporary) + alarm_steps.delete_stale_rollback_alarms(state)
