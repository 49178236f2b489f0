"""The steps that remove an endpoint and what was made for it."""

from collections.abc import Mapping

from mainstay.infra.planning import secrets
from mainstay.infra.planning.live import Live
from mainstay.infra.planning.spec import Spec
from mainstay.infra.planning.steps import Step, Wait, call


def component(name: str) -> list[Step]:
    return [call("sagemaker", "delete_inference_component", InferenceComponentName=name), Wait("component", name, None)]


def endpoint(name: str, has_component: bool) -> list[Step]:
    first = component(name) if has_component else []
    return [*first, call("sagemaker", "delete_endpoint", EndpointName=name), Wait("endpoint", name, None)]


def alarms(names: list[str]) -> list[Step]:
    return [call("cloudwatch", "delete_alarms", AlarmNames=names)] if names else []


def dashboard(live: Live) -> list[Step]:
    return (
        [call("cloudwatch", "delete_dashboards", DashboardNames=[live.place.dashboard])]
        if live.around.dashboard
        else []
    )


def buckets(live: Live) -> set[str]:
    """Those that the releases' uploads went to."""
    found = (live.place.upload_bucket(Spec(model=model).data_uri) for model in live.around.models.values())
    return set(filter(None, found))


def surroundings(live: Live, uploads: Mapping[str, list[str]], secret_arns: list[str]) -> list[Step]:
    """The models go last, because they are how a second run would find the uploads and the secrets."""
    steps = alarms(sorted(live.around.alarms)) + dashboard(live)
    steps += [call("s3", "delete_object", Bucket=bucket, Key=key) for bucket, keys in uploads.items() for key in keys]
    # Newest first: a second run looks from the first secret up to a gap.
    steps += [
        call(secrets.SERVICE, "delete_secret", SecretId=arn, ForceDeleteWithoutRecovery=True)
        for arn in reversed(secret_arns)
    ]
    steps += [
        call("sagemaker", "delete_endpoint_config", EndpointConfigName=name) for name in sorted(live.around.configs)
    ]
    return steps + [call("sagemaker", "delete_model", ModelName=name) for name in sorted(live.around.models)]
