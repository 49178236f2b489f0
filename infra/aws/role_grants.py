"""Warns of what an execution role may not do. It is no error, since a bucket's or a topic's policy may allow it."""

from collections.abc import Mapping
from contextlib import suppress

from botocore.exceptions import ClientError

from mainstay.infra import console
from mainstay.infra.aws.session import Aws
from mainstay.infra.planning.names import EndpointId


def objects_arn(endpoint_id: EndpointId, uri: str) -> str:
    """Return the ARN of all objects under an s3:// address."""
    return f"arn:{endpoint_id.partition}:s3:::{uri.removeprefix('s3://').rstrip('/')}/*"


def warn_of_missing(aws: Aws, role_arn: str, needs: Mapping[str, str], page: str) -> None:
    """Name the `needs`, an action for each resource, that the role lacks, and the page of the docs that lists them."""
    missing = []
    for resource, action in sorted(needs.items()):
        query = {"PolicySourceArn": role_arn, "ActionNames": [action], "ResourceArns": [resource]}
        with suppress(ClientError):
            [result] = aws.call("iam", "simulate_principal_policy", **query)["EvaluationResults"]
            if result["EvalDecision"] != "allowed":
                missing.append(f"{action} on {resource}")
    if missing:
        console.say(f"The role's own policies do not allow {', '.join(missing)}. SageMaker needs that: {page}.")
