"""The steps that delete an endpoint and what was made for it."""

from collections.abc import Mapping

from mainstay.infra.planning import secrets
from mainstay.infra.planning.spec import Spec
from mainstay.infra.planning.state import AccountState
from mainstay.infra.planning.steps import Step, Wait, call


def delete_component(name: str) -> list[Step]:
    delete = call("sagemaker", "delete_inference_component", InferenceComponentName=name)
    return [delete, Wait("component", name, release=None)]


def delete_endpoint(name: str, has_component: bool) -> list[Step]:
    steps = delete_component(name) if has_component else []
    return [*steps, call("sagemaker", "delete_endpoint", EndpointName=name), Wait("endpoint", name, release=None)]


def delete_alarms(names: list[str]) -> list[Step]:
    return [call("cloudwatch", "delete_alarms", AlarmNames=names)] if names else []


def delete_dashboard(state: AccountState) -> list[Step]:
    if not state.owned.dashboard:
        return []
    return [call("cloudwatch", "delete_dashboards", DashboardNames=[state.endpoint_id.dashboard])]


def delete_objects(uploads: Mapping[str, list[str]]) -> list[Step]:
    """Return the steps that delete these keys, which are given by bucket."""
    return [call("s3", "delete_object", Bucket=bucket, Key=key) for bucket, keys in uploads.items() for key in keys]


def upload_buckets(state: AccountState) -> set[str]:
    """Return the buckets that the releases' uploads went to."""
    uris = (Spec(model=model).data_uri for model in state.owned.models.values())
    return {bucket for uri in uris if (bucket := state.endpoint_id.upload_bucket(uri))}


def delete_owned(state: AccountState, uploads: Mapping[str, list[str]], secret_arns: list[str]) -> list[Step]:
    """Return the steps that delete all but the endpoint. Models go last: a second run finds the rest through them."""
    steps = delete_alarms(sorted(state.owned.alarms)) + delete_dashboard(state)
    steps += delete_objects(uploads)
    for arn in reversed(secret_arns):  # newest first: a second run looks from the first secret up to a gap
        steps.append(call(secrets.SERVICE, "delete_secret", SecretId=arn, ForceDeleteWithoutRecovery=True))
    for name in sorted(state.owned.configs):
        steps.append(call("sagemaker", "delete_endpoint_config", EndpointConfigName=name))
    for name in sorted(state.owned.models):
        steps.append(call("sagemaker", "delete_model", ModelName=name))
    return steps
