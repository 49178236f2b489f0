"""`mainstay status`: shows an endpoint's state, release, scaling and alarms."""

import argparse
from dataclasses import asdict

from mainstay.infra import console
from mainstay.infra.aws import adapters, async_results, observe
from mainstay.infra.aws.session import Aws
from mainstay.infra.commands import options
from mainstay.infra.errors import CommandError
from mainstay.infra.planning import asynchronous, capacity, names, sizing, variables
from mainstay.infra.planning.spec import POOLS, Json
from mainstay.infra.planning.state import AccountState, Endpoint

RELEASES_SHOWN = 10


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_common(parser)


def run(arguments: argparse.Namespace) -> int:
    aws = Aws(arguments.profile, arguments.region)
    name = arguments.name
    state = observe.read(aws, name)
    if not state.endpoint:
        raise CommandError(f"there is no endpoint {name} in {aws.region}")
    observe.look_up(aws, state, observe.release_names(aws, name)[:RELEASES_SHOWN])
    facts = _facts(state, state.endpoint)
    listed = adapters.on_endpoint(aws, name) if state.endpoint.component else []
    facts["adapters"] = {adapter.name: adapter.status for adapter in listed}
    if facts["async"]:
        facts["async"]["backlog"] = async_results.backlog(aws, name)
    if arguments.json:
        console.show_json(facts)
    else:
        console.show(console.table((label, text) for label, text in _rows(facts) if text is not None))
    return 0


def _facts(state: AccountState, endpoint: Endpoint) -> Json:
    spec = endpoint.spec
    description = endpoint.description
    component = endpoint.component or {}
    variant: Json = next(iter(description.get("ProductionVariants", [])), {})
    running = {pool["InstanceType"]: pool["CurrentInstanceCount"] for pool in variant.get(POOLS, [])}
    target = names.rollback_target(endpoint.tags, endpoint.release)
    releases = sorted(state.owned.models.values(), key=lambda model: model["CreationTime"], reverse=True)
    return {
        "endpoint": endpoint.name,
        "region": state.endpoint_id.region,
        "managed": endpoint.is_managed,
        "kind": spec.kind,
        "status": endpoint.status,
        "component_status": endpoint.component_status,
        "failure": component.get("FailureReason") or description.get("FailureReason"),
        "release": endpoint.release,
        "pending_release": description.get("PendingDeploymentSummary", {}).get("EndpointConfigName"),
        "previous_release": None if target == endpoint.release else target,
        "image": spec.container["Image"],
        "model": spec.data_uri or variables.model_id(spec.environment),
        "instance_type": next(iter(spec.instance_types), None),
        "instance_pools": {name: running.get(name, 0) for name in spec.instance_types if POOLS in spec.variant},
        "reservation": capacity.reservation_of(spec),
        "reservation_free": variant.get(capacity.RESERVATION, {}).get("AvailableInstanceCount"),
        "async": asynchronous.facts(spec) if spec.is_async else None,
        "ami_version": spec.variant.get(sizing.AMI),
        "instances": variant.get("CurrentInstanceCount"),
        "desired_instances": variant.get("DesiredInstanceCount"),
        "copies": component.get("RuntimeConfig", {}).get("CurrentCopyCount"),
        "serverless": spec.variant.get("ServerlessConfig"),
        "scaling": endpoint.registered_scaling and asdict(endpoint.registered_scaling),
        "scaling_set_aside": bool(names.packed_keys(endpoint.tags, names.SAVED_SCALING)),
        "alarms": {name.rpartition("/")[2]: alarm["StateValue"] for name, alarm in state.owned.alarms.items()},
        "alarm_topic": spec.alerts and spec.alerts.topic,
        "dashboard": state.endpoint_id.dashboard if state.owned.dashboard else None,
        "variables": variables.shown(spec.environment),
        "releases": [{"name": model["ModelName"], "created": model["CreationTime"]} for model in releases],
    }


def _rows(facts: Json) -> list[tuple[str, str | None]]:
    def listed(label: str, lines: list[str]) -> list[tuple[str, str | None]]:
        return [("" if index else label, line) for index, line in enumerate(lines)]

    serverless = facts["serverless"]
    scales = None
    if scaling := facts["scaling"]:
        scales = f"{scaling['least']} to {scaling['most']}, by {', '.join(scaling['policies'] | scaling['schedules'])}"
    releases = [f"{release['name']}  {release['created']:%Y-%m-%d %H:%M %Z}" for release in facts["releases"]]
    pools = ", ".join(f"{count} {name}" for name, count in facts["instance_pools"].items())
    types = f"({pools})" if pools else facts["instance_type"]
    instances = f"{facts['instances'] or 0} of {facts['desired_instances'] or 0} {types}"
    free = "" if facts["reservation_free"] is None else f", with {facts['reservation_free']} free"
    queue = facts["async"] or {}
    copies = f"{facts['component_status'] or 'missing'}, with {facts['copies'] or 0} running"
    return [
        ("Endpoint", f"{facts['endpoint']} in {facts['region']}{'' if facts['managed'] else ', not made by Mainstay'}"),
        ("Status", facts["status"]),
        ("Component", copies if facts["kind"] == "scale-to-zero" else None),
        *listed("Adapters", [f"{name}: {status}" for name, status in facts["adapters"].items()]),
        ("Last failure", facts["failure"]),
        ("Release", facts["release"]),
        ("Going out", facts["pending_release"]),
        ("Rollback to", facts["previous_release"]),
        ("Image", facts["image"]),
        ("Model", facts["model"]),
        ("Instances", None if serverless else instances),
        ("Serverless", serverless and f"{serverless['MemorySizeInMB']} MB, {serverless['MaxConcurrency']} at once"),
        ("Reservation", facts["reservation"] and facts["reservation"] + free),
        ("Backlog", None if queue.get("backlog") is None else f"{queue['backlog']} waiting or running"),
        ("Calls at once", f"{queue['concurrency']} on each instance" if queue.get("concurrency") else None),
        ("Answers", queue.get("output")),
        ("Failures", queue.get("failures")),
        ("Success topic", queue.get("success_topic")),
        ("Error topic", queue.get("error_topic")),
        ("AMI", facts["ami_version"]),
        ("Scaling", "set aside, until a deploy or rollback ends" if facts["scaling_set_aside"] else scales),
        *listed("Alarms", [f"{name}: {state}" for name, state in facts["alarms"].items()]),
        ("Alarm topic", facts["alarm_topic"]),
        ("Dashboard", facts["dashboard"]),
        *listed("Variables", [f"{name}={value}" for name, value in sorted(facts["variables"].items())]),
        *listed("Releases", releases),
    ]
