"""`mainstay list`: shows the region's endpoints, a line each."""

import argparse

from mainstay.infra import console
from mainstay.infra.aws import observe
from mainstay.infra.aws.session import Aws
from mainstay.infra.commands import options
from mainstay.infra.planning import names, variables
from mainstay.infra.planning.spec import ASYNC, Json, instance_types_of, specification_of


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_account(parser)
    parser.add_argument("--all", action="store_true", help="also those that Mainstay did not make")


def run(arguments: argparse.Namespace) -> int:
    aws = Aws(arguments.profile, arguments.region)
    summaries = aws.paginate("sagemaker", "list_endpoints", "Endpoints")
    endpoints = []
    others = 0
    for summary in sorted(summaries, key=lambda summary: summary["EndpointName"]):
        name = summary["EndpointName"]
        # By the owner's tag alone, so that one of a later format does not stop the list.
        tags = aws.find("sagemaker", "list_tags", ResourceArn=summary["EndpointArn"], MaxResults=names.MAX_TAGS) or {}
        is_managed = names.tag_dict(tags.get("Tags", [])).get(names.OWNER) == name
        if not (is_managed or arguments.all):
            others += 1
        elif description := observe.describe_endpoint(aws, name):  # it may have been deleted meanwhile
            endpoints.append(_facts(aws, description, is_managed))
    if arguments.json:
        console.show_json({"region": aws.region, "endpoints": endpoints})
    elif endpoints:
        console.show(console.table([("Name", "Status", "Instances", "Model", "Changed"), *map(_row, endpoints)]))
    else:
        console.say(f"There is no endpoint{'' if arguments.all else ' of Mainstay'} in {aws.region}.")
    if others:
        console.say(f"--all also lists the {others} that Mainstay did not make.")
    return 0


def _facts(aws: Aws, description: Json, is_managed: bool) -> Json:
    """Describe any endpoint, even one whose config or model has been deleted."""
    name = description["EndpointName"]
    config = aws.find("sagemaker", "describe_endpoint_config", EndpointConfigName=description["EndpointConfigName"])
    variant: Json = config["ProductionVariants"][0] if config else {}
    container = _container(aws, name, variant)
    environment = container.get("Environment", {})
    data_uri = container.get("ModelDataSource", {}).get("S3DataSource", {}).get("S3Uri", container.get("ModelDataUrl"))
    return {
        "endpoint": name,
        "managed": is_managed,
        "status": description["EndpointStatus"],
        "serverless": "ServerlessConfig" in variant,
        "asynchronous": ASYNC in (config or description),
        "instance_types": instance_types_of(variant),
        "instances": sum(
            running.get("CurrentInstanceCount", 0) for running in description.get("ProductionVariants", [])
        ),
        "image": container.get("Image"),
        "model": data_uri or variables.model_id(environment) or None,
        "changed": description["LastModifiedTime"],
    }


def _container(aws: Aws, name: str, variant: Json) -> Json:
    """Return the container of a variant's model, or else that of the component with the endpoint's name."""
    model_name = variant.get("ModelName")
    if not model_name and (component := observe.describe_component(aws, name)):
        model_name = specification_of(component).get("ModelName")
    model = aws.find("sagemaker", "describe_model", ModelName=model_name) if model_name else None
    if model is None:
        return {}
    container: Json = model.get("PrimaryContainer") or next(iter(model.get("Containers", [])), {})
    return container


def _row(facts: Json) -> tuple[str, ...]:
    hosting = "serverless" if facts["serverless"] else f"{facts['instances']} {', '.join(facts['instance_types'])}"
    return (
        facts["endpoint"] if facts["managed"] else f"{facts['endpoint']} (not Mainstay's)",
        facts["status"],
        f"{hosting} (async)" if facts["asynchronous"] else hosting,
        facts["model"] or "-",
        f"{facts['changed']:%Y-%m-%d %H:%M %Z}",
    )
