"""Reads an endpoint and what belongs to it. The account is the only record: nothing is kept on the user's machine."""

import re
from collections.abc import Iterable
from datetime import datetime

from mainstay.infra import console
from mainstay.infra.aws.session import Aws
from mainstay.infra.errors import CommandError
from mainstay.infra.planning import autoscaling, instances, monitoring, names, release_tags, variables
from mainstay.infra.planning.names import EndpointId
from mainstay.infra.planning.spec import (
    POOLS,
    ROLE_AND_NETWORK,
    Json,
    Kind,
    Scaling,
    Spec,
    instance_types_of,
    specification_of,
)
from mainstay.infra.planning.state import AccountState, Endpoint

_POLICY_FIELDS = ("PolicyType", "TargetTrackingScalingPolicyConfiguration", "StepScalingPolicyConfiguration")
_PACKAGE_FIELDS = ("Image", "ModelDataUrl", "ModelDataSource", "AdditionalModelDataSources")
_SCHEDULE_FIELDS = ("Schedule", "Timezone", "StartTime", "EndTime", "ScalableTargetAction")


def tags_of(aws: Aws, arn: str) -> dict[str, str]:
    return names.tag_dict(aws.paginate("sagemaker", "list_tags", "Tags", ResourceArn=arn))


def describe_endpoint(aws: Aws, name: str) -> Json | None:
    return aws.find("sagemaker", "describe_endpoint", EndpointName=name)


def describe_component(aws: Aws, name: str) -> Json | None:
    return aws.find("sagemaker", "describe_inference_component", InferenceComponentName=name)


def components_on(aws: Aws, name: str) -> list[str]:
    components = aws.paginate("sagemaker", "list_inference_components", "InferenceComponents", EndpointNameEquals=name)
    return [component["InferenceComponentName"] for component in components]


def own_component(aws: Aws, name: str) -> Json | None:
    """Return the endpoint's inference component of the same name, if Mainstay made it."""
    component = describe_component(aws, name)
    if (
        component
        and component["EndpointName"] == name
        and names.is_ours(tags_of(aws, component["InferenceComponentArn"]), name)
    ):
        return component
    return None


def read_monitoring(aws: Aws, endpoint_id: EndpointId) -> AccountState:
    """Return a state that holds only the alarms and the dashboard."""
    state = AccountState(endpoint_id)
    for alarm in aws.paginate("cloudwatch", "describe_alarms", "MetricAlarms", AlarmNamePrefix=endpoint_id.alarm("")):
        tags = aws.call("cloudwatch", "list_tags_for_resource", ResourceARN=alarm["AlarmArn"])["Tags"]
        _add_if_owned(state, state.owned.alarms, alarm["AlarmName"], alarm, names.tag_dict(tags))
    if dashboard := aws.find("cloudwatch", "get_dashboard", DashboardName=endpoint_id.dashboard):
        if monitoring.dashboard_mark(endpoint_id.name) in dashboard["DashboardBody"]:
            state.owned.dashboard = dashboard["DashboardBody"]
        else:
            state.owned.name_conflicts.add(endpoint_id.dashboard)
    return state


def read(aws: Aws, name: str) -> AccountState:
    """Return the state of the endpoint `name`, with the model and the config that it runs."""
    state = read_monitoring(aws, aws.endpoint_id(name))
    if description := describe_endpoint(aws, name):
        state.endpoint = _read_endpoint(aws, state, description, tags_of(aws, description["EndpointArn"]))
    if not state.endpoint or state.endpoint.status == "Failed" or names.RECREATING in state.endpoint.tags:
        look_up(aws, state, [state.endpoint_id.backup_config])
    if not state.endpoint and (backup := state.owned.configs.get(state.endpoint_id.backup_config)):
        tags = tags_of(aws, backup["EndpointConfigArn"])
        deleted = {"EndpointConfigName": tags[names.RECREATING], "EndpointStatus": "Failed"}
        state.deleted_endpoint = _read_endpoint(aws, state, deleted, tags)
    return state


def _add_if_owned(state: AccountState, owned: dict[str, Json], name: str, description: Json, tags: names.Tags) -> None:
    if names.is_ours(tags, state.endpoint_id.name):
        owned[name] = description
    else:
        state.owned.name_conflicts.add(name)


def look_up(aws: Aws, state: AccountState, releases: Iterable[str]) -> None:
    """Add the models and configs of these names. An old endpoint has too many to read them all each time."""
    for name in set(releases) - state.owned.models.keys() - state.owned.configs.keys():
        if model := aws.find("sagemaker", "describe_model", ModelName=name):
            state.owned.model_tags[name] = tags_of(aws, model["ModelArn"])
            _add_if_owned(state, state.owned.models, name, model, state.owned.model_tags[name])
        if config := aws.find("sagemaker", "describe_endpoint_config", EndpointConfigName=name):
            _add_if_owned(state, state.owned.configs, name, config, tags_of(aws, config["EndpointConfigArn"]))


def release_names(aws: Aws, name: str) -> list[str]:
    """Return the names of the models and configs that are named like this endpoint's, newest first."""
    stem = names.stem(name)
    summaries = aws.paginate("sagemaker", "list_endpoint_configs", "EndpointConfigs", NameContains=stem)
    summaries += aws.paginate("sagemaker", "list_models", "Models", NameContains=stem)
    summaries.sort(key=lambda summary: summary["CreationTime"], reverse=True)
    releases = dict.fromkeys(summary.get("ModelName") or summary["EndpointConfigName"] for summary in summaries)
    return [release for release in releases if re.fullmatch(rf"{stem}[0-9a-f]+", release)]


def _read_endpoint(aws: Aws, state: AccountState, description: Json, tags: dict[str, str]) -> Endpoint:
    name = state.endpoint_id.name
    config_name = description["EndpointConfigName"]
    is_managed = names.is_ours(tags, name)
    config = _read_config(aws, config_name)
    release = config_name
    component = None
    if "ModelName" not in config["ProductionVariants"][0]:
        if not (is_managed and names.history(tags)):
            raise CommandError(
                f"{name} serves inference components that Mainstay did not make, and cannot read: deploy under another"
                " name, with its --model, --env and --role"
            )
        component = own_component(aws, name)
        release = specification_of(component)["ModelName"] if component else names.history(tags)[-1]
    look_up(aws, state, [release, config_name, tags.get(names.BAKING) or release])
    specification = specification_of(component) if component else release_tags.component_of(state, release)
    spec = release_tags.with_component(release_spec(aws, config_name, release), specification)
    variant: Json = next(iter(description.get("ProductionVariants", [])), {})
    spec.count = variant.get("DesiredInstanceCount", spec.count)
    spec.tags = names.user_tags(tags)
    if variables.METRICS_ENDPOINT in spec.environment:
        spec.alerts = monitoring.alerts_of(state.endpoint_id, state.owned.alarms)
    scalable = autoscaling.is_possible(spec.variant.get("ServerlessConfig"))
    registered, policy_arns = read_scaling(aws, autoscaling.target_of(name, spec)) if scalable else (None, {})
    saved = names.unpack(tags, names.SAVED_SCALING)
    spec.scaling = Scaling(**saved) if saved else registered
    return Endpoint(
        name=name,
        description=description,
        tags=tags,
        spec=spec,
        release=release,
        runs_mainstay=release in state.owned.models and config_name in state.owned.configs,
        component=component,
        registered_scaling=registered,
        policy_arns=policy_arns,
        config_role_and_network={key: config[key] for key in ROLE_AND_NETWORK if config.get(key)},
    )


def _read_config(aws: Aws, name: str) -> Json:
    config = aws.find("sagemaker", "describe_endpoint_config", EndpointConfigName=name)
    if not config:
        raise CommandError(f"the endpoint config {name} no longer exists, so its settings cannot be read")
    variant, *others = config["ProductionVariants"] + config.get("ShadowProductionVariants", [])
    if others:
        raise CommandError(f"the endpoint config {name} has several variants, and Mainstay manages one")
    if any(pool.get("ModelNameOverride") for pool in variant.get(POOLS, [])):
        raise CommandError(f"the endpoint config {name} has a model for each instance type, and Mainstay manages one")
    return config


def release_spec(aws: Aws, config_name: str, release: str) -> Spec:
    """Return the spec of an endpoint config and its model. `release` names the model where the config does not."""
    config = aws.create_arguments("EndpointConfig", _read_config(aws, config_name))
    del config["EndpointConfigName"]
    (variant,) = config.pop("ProductionVariants")
    kind: Kind = "serverless" if "ServerlessConfig" in variant else "instances"
    if "ModelName" not in variant:
        kind = "scale-to-zero"
        config = {key: value for key, value in config.items() if key not in ROLE_AND_NETWORK}
        variant.pop("ManagedInstanceScaling", None)
    if variant.get(POOLS):
        variant.pop("InstanceType", None)  # only one of the two may be sent
    else:
        variant.pop(POOLS, None)
    if kind == "serverless" or any(map(instances.has_local_disk, instance_types_of(variant))):
        variant.pop("VolumeSizeInGB", None)  # described, but refused if it is sent back
    model = _read_model(aws, variant.pop("ModelName", release))
    count = variant.pop("InitialInstanceCount", 1)
    return Spec(kind, model, config, variant, count)


def _read_model(aws: Aws, name: str) -> Json:
    if not (description := aws.find("sagemaker", "describe_model", ModelName=name)):
        raise CommandError(f"the model {name} no longer exists, so its settings cannot be read")
    model = aws.create_arguments("Model", description)
    container, *others = model.pop("Containers", None) or [model["PrimaryContainer"]]
    if "ModelPackageName" in container and not others:
        container = _unpackaged(aws, container)
    if others or container.get("Mode") == "MultiModel" or "Image" not in container:
        raise CommandError(
            f"the model {name} is not one container with an image of its own, which is what Mainstay manages"
        )
    container = container | {"Environment": dict(container.get("Environment", {}))}
    container["Environment"].pop(variables.METRICS_RELEASE, None)
    if "ModelDataUrl" in container:  # then it is described under both names, and only one may be sent
        container.pop("ModelDataSource", None)
    for key in ("ModelName", "InferenceExecutionConfig", "Tags"):
        model.pop(key, None)
    console.hide(container["Environment"])
    return model | {"PrimaryContainer": container}


def _unpackaged(aws: Aws, container: Json) -> Json:
    """Return a container from the Model Registry as a plain one. What the model itself sets wins over the package."""
    from_model = {key: value for key, value in container.items() if value}
    name = from_model.pop("ModelPackageName")
    chosen = from_model.pop("InferenceSpecificationName", None)
    package = aws.call("sagemaker", "describe_model_package", ModelPackageName=name)
    additional = {entry["Name"]: entry for entry in package.get("AdditionalInferenceSpecifications", [])}
    specification = additional.get(chosen) if chosen else package.get("InferenceSpecification")
    containers = (specification or {}).get("Containers", [])
    if len(containers) != 1:
        raise CommandError(f"the model package {name} has {len(containers)} containers, and Mainstay manages one")
    (packaged,) = containers
    if packaged.get("ProductId"):
        raise CommandError(
            f"the model package {name} is from the Marketplace, whose weights only its own image may read"
        )
    environment = packaged.get("Environment", {}) | from_model.get("Environment", {})
    return (
        {key: packaged[key] for key in _PACKAGE_FIELDS if packaged.get(key)} | from_model | {"Environment": environment}
    )


def read_scaling(aws: Aws, scalable_target: Json) -> tuple[Scaling | None, dict[str, str]]:
    """Return the registered autoscaling, if there is any, and the ARN of each policy."""
    query = dict(scalable_target)
    query["ResourceIds"] = [query.pop("ResourceId")]
    targets = aws.paginate(autoscaling.SERVICE, "describe_scalable_targets", "ScalableTargets", **query)
    if not targets:
        return None, {}
    policies = aws.paginate(autoscaling.SERVICE, "describe_scaling_policies", "ScalingPolicies", **scalable_target)
    actions = aws.paginate(autoscaling.SERVICE, "describe_scheduled_actions", "ScheduledActions", **scalable_target)
    registered = Scaling(
        least=targets[0]["MinCapacity"],
        most=targets[0]["MaxCapacity"],
        policies={policy["PolicyName"]: _select(policy, _POLICY_FIELDS) for policy in policies},
        schedules={action["ScheduledActionName"]: _select(action, _SCHEDULE_FIELDS) for action in actions},
        suspended={key: True for key, suspended in targets[0].get("SuspendedState", {}).items() if suspended},
    )
    return registered, {policy["PolicyName"]: policy["PolicyARN"] for policy in policies}


def _select(description: Json, keys: tuple[str, ...]) -> Json:
    """Return those of these fields that are set. Times become text, which boto3 takes as well and a tag can hold."""
    values = {key: description[key] for key in keys if description.get(key)}
    return {key: value.isoformat() if isinstance(value, datetime) else value for key, value in values.items()}
