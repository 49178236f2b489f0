"""What carries over when an endpoint that has failed is deleted and made anew, which is all that SageMaker allows.

Its tags are its record, and go with it. So the new endpoint's tags wait on a spare config, the keeper, from before the
deletion until the creation, and a run that is cut short between the two is resumed from there.
"""

from mainstay.infra.planning import moves, names, removal, scaling
from mainstay.infra.planning.live import Endpoint, Live
from mainstay.infra.planning.moves import Target
from mainstay.infra.planning.spec import Spec
from mainstay.infra.planning.steps import Step, call


def _has_past(failed: Endpoint) -> bool:
    """Say whether anything shows that it was in service once. `Failed` also follows an update or a change of count."""
    updated = len(names.history(failed.tags)) > 1 or "LastDeploymentConfig" in failed.description
    return updated or bool(failed.registered or failed.component) or not failed.runs_mainstay


def needs_consent(live: Live, failed: Endpoint) -> bool:
    """Say whether it is more than a first deploy that failed, which has nothing to lose."""
    resized = failed.spec.count not in (0, moves.first_count(live, failed.config_name, failed.spec))
    return _has_past(failed) or resized


def as_tags(failed: Endpoint, target: Target) -> dict[str, str]:
    """Return the tags that carry its history and its copies over, and mark the new endpoint until that is complete."""
    spec, release, config = target
    same = failed.spec.release == spec.release
    history = names.history(failed.tags)
    if same and spec.kind != "scale-to-zero" and failed.release in history:  # another count may have renamed it
        history = [release if each == failed.release else each for each in history]
    else:
        served = _has_past(failed) and names.REMAKE not in failed.tags
        before = names.release_before(failed.tags, failed.release)
        history = list(filter(None, [before, failed.release if served and not same else None, release]))
    return {names.HISTORY: " ".join(history), names.REMAKE: config} | moves.copies_noted(failed)


def keep(live: Live, target: Target, tags: dict[str, str]) -> list[Step]:
    """Return the steps that put `tags` on the keeper."""
    name = live.place.keeper
    if live.remains:  # it is the only record, so it is never without one
        arn = live.around.configs[name]["EndpointConfigArn"]
        dropped = [key for key in live.remains.tags if key not in tags and not key.startswith("aws:")]
        changed = {key: value for key, value in tags.items() if live.remains.tags.get(key) != value}
        add = [call("sagemaker", "add_tags", ResourceArn=arn, Tags=names.listed(changed))] if changed else []
        return [*add, *([call("sagemaker", "delete_tags", ResourceArn=arn, TagKeys=dropped)] if dropped else [])]
    arguments = target.spec.config_arguments(target.config) | {"EndpointConfigName": name}
    return [*drop_keeper(live), call("sagemaker", "create_endpoint_config", **arguments, Tags=names.listed(tags))]


def drop_keeper(live: Live, made_now: bool = False) -> list[Step]:
    """Return the step that deletes the keeper, if there is one."""
    there = made_now or live.place.keeper in live.around.configs
    return [call("sagemaker", "delete_endpoint_config", EndpointConfigName=live.place.keeper)] if there else []


def tear_down(failed: Endpoint, tags: dict[str, str]) -> list[Step]:
    """Return the steps that delete it. What goes before the endpoint itself is first noted on it, from `tags`."""
    keys = names.parking(tags) if failed.registered and not names.parking(failed.tags) else []
    if failed.component:  # without that, the last of the history is taken for its release
        keys += [key for key in (names.HISTORY, names.COPIES) if key in tags]
    noted = names.listed({key: tags[key] for key in keys})
    steps: list[Step] = [call("sagemaker", "add_tags", ResourceArn=failed.arn, Tags=noted)] if noted else []
    steps += scaling.steps(scaling.target_of(failed.name, failed.spec), failed.registered, None)
    return steps + removal.endpoint(failed.name, failed.component is not None)


def losses(old: Endpoint, whole: bool) -> list[str]:
    """Return what cannot be kept when its component, or the `whole` endpoint, is made anew."""
    found = []
    if policies := scaling.driven_by_alarms(old.registered):
        found.append(f"These step policies get new ARNs, which you must put into their alarms: {', '.join(policies)}.")
    if whole and (reserved := sorted(key for key in old.tags if key.startswith("aws:"))):
        found.append(f"These tags are lost, since only AWS may set them: {', '.join(reserved)}.")
    return found


def outlook(failed: Endpoint, spec: Spec) -> str:
    """Say what the new endpoint starts with."""
    described = any("DesiredInstanceCount" in each for each in failed.description.get("ProductionVariants", []))
    kept = "It keeps its tags, its scaling and its earlier releases"
    if spec.kind != "instances":
        return f"{kept}."
    unknown = (
        "" if described else " SageMaker no longer says how many it had: --instances or --min-instances sets that."
    )
    return f"{kept}, and starts {max(spec.count, 1)} of {spec.variant['InstanceType']}.{unknown}"
