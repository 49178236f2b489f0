"""`mainstay list`: shows the region's endpoints, a line each."""

import argparse

from botocore.exceptions import ClientError

from mainstay.infra import console
from mainstay.infra.aws import errors, observe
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
    unknown = 0
    for summary in sorted(summaries, key=lambda summary: summary["EndpointName"]):
        name = summary["EndpointName"]
        is_managed = _is_managed(aws, summary)
        if is_managed is None:
            unknown += 1
        if not (is_managed or arguments.all):
            others += is_managed is False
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
    if unknown:
        console.say(f"You may not read the tags of {unknown}, so who made them is unknown. --all lists them.")
    return 0


def _is_managed(aws: Aws, summary: Json) -> bool | None:
    """Return whether Mainstay made the endpoint, or None if the user's policy covers only other names.

    It goes by the owner's tag alone, so that one of a later format does not stop the list.
    """
    try:
        tags = aws.find("sagemaker", "list_tags", ResourceArn=summary["EndpointArn"], MaxResults=names.MAX_TAGS) or {}
    except ClientError as error:
        if errors.is_denied(error):
            return None
        raise
    return bool(names.tag_dict(tags.get("Tags", [])).get(names.OWNER) == summary["EndpointName"])


def _facts(aws: Aws, description: Json, is_managed: bool | None) -> Json:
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
        f"{facts['endpoint']} (not Mainstay's)" if facts["managed"] is False else facts["endpoint"],
        facts["status"],
        f"{hosting} (async)" if facts["asynchronous"] else hosting,
        facts["model"] or "-",
        f"{facts['changed']:%Y-%m-%d %H:%M %Z}",
    )
