"""Deletes a failed endpoint and recreates it, since SageMaker cannot update one.

An endpoint's tags hold its history and its scaling, and are deleted with it. So the new endpoint's tags are first
backed up on a spare endpoint config. A run that stops between the deletion and the creation is resumed from there.
"""

from mainstay.infra.planning import autoscaling, names, removal, updates
from mainstay.infra.planning.spec import Spec
from mainstay.infra.planning.state import AccountState, Endpoint
from mainstay.infra.planning.steps import Step, add_tags, call, delete_tags
from mainstay.infra.planning.updates import Target


def _was_in_service(failed: Endpoint) -> bool:
    """Return whether anything shows that it served once. `Failed` also follows an update or a change of count."""
    updated = len(names.history(failed.tags)) > 1 or "LastDeploymentConfig" in failed.description
    return updated or bool(failed.registered_scaling or failed.component) or not failed.runs_mainstay


def needs_confirmation(state: AccountState, failed: Endpoint) -> bool:
    """Return whether it is more than a first deploy that failed, which has nothing to lose."""
    resized = failed.spec.count not in (0, updates.initial_count(state, failed.config_name, failed.spec))
    return _was_in_service(failed) or resized


def as_tags(failed: Endpoint, target: Target) -> dict[str, str]:
    """Return the tags that carry its history and its copies over, and mark the new endpoint until that is complete."""
    history = " ".join(_history(failed, target))
    return {names.HISTORY: history, names.RECREATING: target.config} | updates.copy_count_tag(failed)


def _history(failed: Endpoint, target: Target) -> list[str]:
    is_same_release = failed.spec.release_content == target.spec.release_content
    history = names.history(failed.tags)
    if is_same_release and target.spec.kind != "scale-to-zero" and failed.release in history:
        # Another count may have renamed it.
        return [target.release if release == failed.release else release for release in history]
    history = []
    if before := names.release_before(failed.tags, failed.release):
        history.append(before)
    if not is_same_release and _was_in_service(failed) and names.RECREATING not in failed.tags:
        history.append(failed.release)
    return [*history, target.release]


def back_up_tags(state: AccountState, target: Target, tags: dict[str, str]) -> list[Step]:
    """Return the steps that put `tags` on the backup config."""
    name = state.endpoint_id.backup_config
    state.require_no_conflict(name)
    if state.deleted_endpoint:  # the backup is the only record left, so it is edited and never deleted
        arn = state.owned.configs[name]["EndpointConfigArn"]
        dropped = [key for key in state.deleted_endpoint.tags if key not in tags and not key.startswith("aws:")]
        changed = {key: value for key, value in tags.items() if state.deleted_endpoint.tags.get(key) != value}
        return add_tags(arn, changed) + delete_tags(arn, dropped)
    arguments = target.spec.config_arguments(target.config) | {"EndpointConfigName": name}
    create = call("sagemaker", "create_endpoint_config", **arguments, Tags=names.tag_list(tags))
    return [*delete_stale_backup(state), create]


def delete_backup(state: AccountState) -> list[Step]:
    return [call("sagemaker", "delete_endpoint_config", EndpointConfigName=state.endpoint_id.backup_config)]


def delete_stale_backup(state: AccountState) -> list[Step]:
    """Return the step that deletes a backup that an earlier run left, if there is one."""
    return delete_backup(state) if state.endpoint_id.backup_config in state.owned.configs else []


def delete_failed(failed: Endpoint, tags: dict[str, str]) -> list[Step]:
    """Return the steps that delete it. Its scaling and its component go first, so those of `tags` are saved on it."""
    keys = []
    if failed.registered_scaling and not names.packed_keys(failed.tags, names.SAVED_SCALING):
        keys += names.packed_keys(tags, names.SAVED_SCALING)
    if failed.component:  # once that has gone, the last of the history is taken for its release
        keys += [key for key in (names.HISTORY, names.COPIES) if key in tags]
    steps = add_tags(failed.arn, {key: tags[key] for key in keys})
    steps += autoscaling.steps(autoscaling.target_of(failed.name, failed.spec), failed.registered_scaling, wanted=None)
    return steps + removal.delete_endpoint(failed.name, has_component=failed.component is not None)


def losses(old: Endpoint, whole_endpoint: bool) -> list[str]:
    """Return notes on what is lost when its component, or the whole endpoint, is recreated."""
    notes = []
    if policies := autoscaling.user_step_policies(old.registered_scaling):
        notes.append(f"These step policies get new ARNs, which you must put into their alarms: {', '.join(policies)}.")
    if whole_endpoint and (reserved := sorted(key for key in old.tags if key.startswith("aws:"))):
        notes.append(f"These tags are lost, since only AWS may set them: {', '.join(reserved)}.")
    return notes


def describe_new(failed: Endpoint, spec: Spec) -> str:
    """Return a note on what the new endpoint starts with."""
    kept = "It keeps its tags, its scaling and its earlier releases"
    if spec.kind != "instances":
        return f"{kept}."
    note = f"{kept}, and starts {max(spec.count, 1)} of {' or '.join(spec.instance_types)}."
    if not any("DesiredInstanceCount" in variant for variant in failed.description.get("ProductionVariants", [])):
        note += " SageMaker no longer says how many it had: --instances or --min-instances sets that."
    return note
