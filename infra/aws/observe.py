"""Reads an endpoint and what belongs to it. The account is the only record: nothing is kept on the user's machine."""

import re
from collections.abc import Iterable
from datetime import datetime

from mainstay.infra import console
from mainstay.infra.aws.session import Aws
from mainstay.infra.errors import CommandError
from mainstay.infra.planning import instances, monitoring, names, records, scaling, variables
from mainstay.infra.planning.live import Endpoint, Live
from mainstay.infra.planning.names import EndpointId
from mainstay.infra.planning.spec import SHARED, Json, Kind, Scaling, Spec

_AUTOSCALING = "application-autoscaling"
_POLICY = ("PolicyType", "TargetTrackingScalingPolicyConfiguration", "StepScalingPolicyConfiguration")
_PACKAGED = ("Image", "ModelDataUrl", "ModelDataSource", "AdditionalModelDataSources")
_SCHEDULE = ("Schedule", "Timezone", "StartTime", "EndTime", "ScalableTargetAction")


def tags_of(aws: Aws, arn: str) -> dict[str, str]:
    return names.mapped(aws.every("sagemaker", "list_tags", "Tags", ResourceArn=arn))


def describe_endpoint(aws: Aws, name: str) -> Json | None:
    return aws.find("sagemaker", "describe_endpoint", EndpointName=name)


def describe_component(aws: Aws, name: str) -> Json | None:
    return aws.find("sagemaker", "describe_inference_component", InferenceComponentName=name)


def components_on(aws: Aws, name: str) -> list[str]:
    found = aws.every("sagemaker", "list_inference_components", "InferenceComponents", EndpointNameEquals=name)
    return [each["InferenceComponentName"] for each in found]


def own_component(aws: Aws, name: str) -> Json | None:
    found = describe_component(aws, name)
    if found and found["EndpointName"] == name and names.is_ours(tags_of(aws, found["InferenceComponentArn"]), name):
        return found
    return None


def surroundings(aws: Aws, place: EndpointId) -> Live:
    """The alarms and the dashboard."""
    live = Live(place)
    for alarm in aws.every("cloudwatch", "describe_alarms", "MetricAlarms", AlarmNamePrefix=place.alarm("")):
        tags = aws.call("cloudwatch", "list_tags_for_resource", ResourceARN=alarm["AlarmArn"])["Tags"]
        _file(live, live.around.alarms, alarm["AlarmName"], alarm, names.mapped(tags))
    if dashboard := aws.find("cloudwatch", "get_dashboard", DashboardName=place.dashboard):
        if monitoring.dashboard_mark(place.name) in dashboard["DashboardBody"]:
            live.around.dashboard = dashboard["DashboardBody"]
        else:
            live.around.taken.add(place.dashboard)
    return live


def read(aws: Aws, name: str) -> Live:
    live = surroundings(aws, aws.place(name))
    if description := describe_endpoint(aws, name):
        live.endpoint = _endpoint(aws, live, description, tags_of(aws, description["EndpointArn"]))
    if not live.endpoint or live.endpoint.status == "Failed" or names.REMAKE in live.endpoint.tags:
        look_up(aws, live, [live.place.keeper])
    if not live.endpoint and (keeper := live.around.configs.get(live.place.keeper)):
        tags = tags_of(aws, keeper["EndpointConfigArn"])
        gone = {"EndpointConfigName": tags[names.REMAKE], "EndpointStatus": "Failed"}
        live.remains = _endpoint(aws, live, gone, tags)
    return live


def _file(live: Live, shelf: dict[str, Json], name: str, description: Json, tags: names.Tags) -> None:
    if names.is_ours(tags, live.place.name):
        shelf[name] = description
    else:
        live.around.taken.add(name)


def look_up(aws: Aws, live: Live, releases: Iterable[str]) -> None:
    """Add the models and configs of these names. An old endpoint has too many to read them all each time."""
    for name in set(releases) - live.around.models.keys() - live.around.configs.keys():
        if model := aws.find("sagemaker", "describe_model", ModelName=name):
            live.around.model_tags[name] = tags_of(aws, model["ModelArn"])
            _file(live, live.around.models, name, model, live.around.model_tags[name])
        if config := aws.find("sagemaker", "describe_endpoint_config", EndpointConfigName=name):
            _file(live, live.around.configs, name, config, tags_of(aws, config["EndpointConfigArn"]))


def release_names(aws: Aws, name: str) -> list[str]:
    """Of the models and configs that are named like this endpoint's, newest first."""
    stem = names.stem(name)
    found = aws.every("sagemaker", "list_endpoint_configs", "EndpointConfigs", NameContains=stem)
    found += aws.every("sagemaker", "list_models", "Models", NameContains=stem)
    found.sort(key=lambda each: each["CreationTime"], reverse=True)
    listed = dict.fromkeys(each.get("ModelName") or each["EndpointConfigName"] for each in found)
    return [each for each in listed if re.fullmatch(rf"{stem}[0-9a-f]+", each)]


def _endpoint(aws: Aws, live: Live, description: Json, tags: dict[str, str]) -> Endpoint:
    name, config_name = live.place.name, description["EndpointConfigName"]
    ours = names.is_ours(tags, name)
    config = _config(aws, config_name)
    release, component = config_name, None
    if "ModelName" not in config["ProductionVariants"][0]:
        if not (ours and names.history(tags)):
            raise CommandError(
                f"{name} serves inference components that Mainstay did not make, and cannot read: deploy under another"
                " name, with its --model, --env and --role"
            )
        component = own_component(aws, name)
        release = component["Specification"]["ModelName"] if component else names.history(tags)[-1]
    look_up(aws, live, [release, config_name, tags.get(names.BAKING) or release])
    specification = component["Specification"] if component else records.component_of(live, release)
    spec = records.with_component(release_spec(aws, config_name, release), specification)
    variant: Json = next(iter(description.get("ProductionVariants", [])), {})
    spec.count = variant.get("DesiredInstanceCount", spec.count)
    spec.tags = names.users_own(tags)
    if variables.METRICS_ENDPOINT in spec.environment:
        spec.alerts = monitoring.alerts_of(live.place, live.around.alarms)
    scalable = scaling.is_possible(spec.variant.get("ServerlessConfig"))
    registered, policy_arns = read_scaling(aws, scaling.target_of(name, spec)) if scalable else (None, {})
    parked = names.parked(tags)
    spec.scaling = Scaling(**parked) if parked else registered
    runs_mainstay = release in live.around.models and config_name in live.around.configs
    shared = {key: config[key] for key in SHARED if config.get(key)}
    return Endpoint(name, description, tags, spec, release, runs_mainstay, component, registered, policy_arns, shared)


def _config(aws: Aws, name: str) -> Json:
    config = aws.find("sagemaker", "describe_endpoint_config", EndpointConfigName=name)
    if not config:
        raise CommandError(f"the endpoint config {name} no longer exists, so its settings cannot be read")
    variant, *others = config["ProductionVariants"] + config.get("ShadowProductionVariants", [])
    if others or variant.get("InstancePools"):
        raise CommandError(
            f"the endpoint config {name} has several variants or instance types, and Mainstay manages one"
        )
    return config


def release_spec(aws: Aws, config_name: str, release: str) -> Spec:
    """`release` names the model where the config does not."""
    config = aws.arguments_of("EndpointConfig", _config(aws, config_name))
    del config["EndpointConfigName"]
    (variant,) = config.pop("ProductionVariants")
    kind: Kind = "serverless" if "ServerlessConfig" in variant else "instances"
    if "ModelName" not in variant:
        kind, config = "scale-to-zero", {key: value for key, value in config.items() if key not in SHARED}
        variant.pop("ManagedInstanceScaling", None)
    if kind == "serverless" or instances.has_local_disk(variant["InstanceType"]):
        variant.pop("VolumeSizeInGB", None)  # described, but refused if it is sent back
    model = _model(aws, variant.pop("ModelName", release))
    return Spec(kind, model, config, variant, variant.pop("InitialInstanceCount", 1))


def _model(aws: Aws, name: str) -> Json:
    if not (found := aws.find("sagemaker", "describe_model", ModelName=name)):
        raise CommandError(f"the model {name} no longer exists, so its settings cannot be read")
    model = aws.arguments_of("Model", found)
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
    own = {key: value for key, value in container.items() if value}
    name, chosen = own.pop("ModelPackageName"), own.pop("InferenceSpecificationName", None)
    package = aws.call("sagemaker", "describe_model_package", ModelPackageName=name)
    additional = {each["Name"]: each for each in package.get("AdditionalInferenceSpecifications", [])}
    specification = additional.get(chosen) if chosen else package.get("InferenceSpecification")
    containers = (specification or {}).get("Containers", [])
    if len(containers) != 1:
        raise CommandError(f"the model package {name} has {len(containers)} containers, and Mainstay manages one")
    (packaged,) = containers
    if packaged.get("ProductId"):
        raise CommandError(
            f"the model package {name} is from the Marketplace, whose weights only its own image may read"
        )
    environment = packaged.get("Environment", {}) | own.get("Environment", {})
    return {key: packaged[key] for key in _PACKAGED if packaged.get(key)} | own | {"Environment": environment}


def adapters_of(aws: Aws, name: str) -> list[str]:
    """Return the components that are based on the endpoint's own. SageMaker deletes them with it."""
    found = filter(None, (describe_component(aws, each) for each in components_on(aws, name)))
    based = (each for each in found if each.get("Specification", {}).get("BaseInferenceComponentName") == name)
    return [each["InferenceComponentName"] for each in based]


def read_scaling(aws: Aws, where: Json) -> tuple[Scaling | None, dict[str, str]]:
    """With the ARN of each policy."""
    query = {key: value for key, value in where.items() if key != "ResourceId"}
    targets = aws.every(
        _AUTOSCALING, "describe_scalable_targets", "ScalableTargets", **query, ResourceIds=[where["ResourceId"]]
    )
    if not targets:
        return None, {}
    policies = aws.every(_AUTOSCALING, "describe_scaling_policies", "ScalingPolicies", **where)
    schedules = aws.every(_AUTOSCALING, "describe_scheduled_actions", "ScheduledActions", **where)
    found = Scaling(
        targets[0]["MinCapacity"],
        targets[0]["MaxCapacity"],
        {each["PolicyName"]: _some(each, _POLICY) for each in policies},
        {each["ScheduledActionName"]: _some(each, _SCHEDULE) for each in schedules},
        {key: True for key, suspended in targets[0].get("SuspendedState", {}).items() if suspended},
    )
    return found, {each["PolicyName"]: each["PolicyARN"] for each in policies}


def _some(description: Json, keys: tuple[str, ...]) -> Json:
    """Times become text, which boto3 takes as well and a tag can hold."""
    values = {key: description[key] for key in keys if description.get(key)}
    return {key: value.isoformat() if isinstance(value, datetime) else value for key, value in values.items()}
