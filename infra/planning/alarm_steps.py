"""The steps that create, update and delete the alarms and the dashboard that `monitoring` defines."""

import json
from collections.abc import Mapping

from mainstay.infra.planning import autoscaling, monitoring, names, removal
from mainstay.infra.planning.spec import Json, Spec
from mainstay.infra.planning.state import AccountState
from mainstay.infra.planning.steps import WAKE_POLICY_ARN, Step, call

# A put replaces the whole alarm, and someone may have silenced it or given it more actions.
_KEPT_FIELDS = ("ActionsEnabled", "OKActions", "InsufficientDataActions")


def put(state: AccountState, spec: Spec, alarms: Mapping[str, Json]) -> list[Step]:
    steps: list[Step] = []
    for name, alarm in alarms.items():
        state.require_no_conflict(name)
        existing = state.owned.alarms.get(name, {})
        kept = {key: existing[key] for key in _KEPT_FIELDS if key in existing}
        tags = names.tag_list(spec.tags | names.owner_tags(state.endpoint_id.name))
        steps.append(call("cloudwatch", "put_metric_alarm", AlarmName=name, **kept, **alarm, Tags=tags))
    return steps


def _put_changed(state: AccountState, spec: Spec, alarms: Mapping[str, Json]) -> list[Step]:
    existing = state.owned.alarms
    changed = {name: alarm for name, alarm in alarms.items() if not monitoring.matches(existing.get(name), alarm)}
    return put(state, spec, changed)


def sync_monitoring(state: AccountState, spec: Spec) -> list[Step]:
    """Return the steps that bring the permanent alarms and the dashboard in line with `spec`."""
    endpoint_id = state.endpoint_id
    wanted = monitoring.alarms(endpoint_id, spec)
    existing = [name for name in monitoring.permanent_names(endpoint_id) if name in state.owned.alarms]
    steps = _put_changed(state, spec, wanted) + removal.delete_alarms([name for name in existing if name not in wanted])
    if not spec.alerts:
        return steps + removal.delete_dashboard(state)
    body = monitoring.dashboard(endpoint_id, spec)
    if json.loads(state.owned.dashboard or "null") != json.loads(body):
        state.require_no_conflict(endpoint_id.dashboard)
        steps.append(call("cloudwatch", "put_dashboard", DashboardName=endpoint_id.dashboard, DashboardBody=body))
    return steps


def sync_wake_alarm(state: AccountState, spec: Spec, policy_arn: str | None = None) -> list[Step]:
    """Return the step that makes or removes the wake policy's alarm. Without `policy_arn`, the policy is new."""
    name = state.endpoint_id.alarm(monitoring.WAKE)
    if not autoscaling.wakes(spec.scaling):
        return removal.delete_alarms([name] if name in state.owned.alarms else [])
    alarm = monitoring.wake_alarm(state.endpoint_id, spec, policy_arn or WAKE_POLICY_ARN)
    return _put_changed(state, spec, {name: alarm})


def delete_stale_rollback_alarms(state: AccountState) -> list[Step]:
    """Return the step that deletes an earlier try's. One that is still in alarm would roll this update back at once."""
    prefix = state.endpoint_id.alarm(monitoring.ROLLBACK)
    return removal.delete_alarms([name for name in state.owned.alarms if name.startswith(prefix)])
