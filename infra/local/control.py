"""The calls of SageMaker's control plane that manage adapter components. Each answers once its work is done."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Annotated, Any

import msgspec
from aiohttp import web
from msgspec import Meta, Struct

from mainstay.infra.local import rules
from mainstay.infra.local.adapters import Adapters, Component
from mainstay.infra.local.errors import ApiError
from mainstay.infra.planning.spec import Json

_ARN = "arn:aws:sagemaker:local:000000000000"
_CONTENT_TYPE = "application/x-amz-json-1.1"
_Name = Annotated[str, Meta(pattern=rf"^{rules.NAME.pattern}\Z")]


class _Container(Struct, rename="pascal"):
    artifact_url: Annotated[str, Meta(pattern=r"^s3://[^/]+/.", max_length=1024)]


class _Artifact(Struct, rename="pascal"):
    container: _Container


class _Specification(_Artifact):
    base_inference_component_name: _Name


class _Named(Struct, rename="pascal"):
    inference_component_name: _Name


class _Create(_Named):
    endpoint_name: _Name
    specification: _Specification
    tags: list[dict[str, str]] = []


class _Update(_Named):
    specification: _Artifact


class _List(Struct, rename="pascal"):
    endpoint_name_equals: str | None = None


class _ListTags(Struct, rename="pascal"):
    resource_arn: str


class ControlPlane:
    """Serves boto3's `sagemaker` client, for adapter components alone."""

    def __init__(self, adapters: Adapters, endpoint: str | None) -> None:
        self._adapters = adapters
        self._endpoint = endpoint
        self._operations: dict[str, tuple[type[Struct], Callable[[Any], Awaitable[Json]]]] = {
            "CreateInferenceComponent": (_Create, self._create),
            "UpdateInferenceComponent": (_Update, self._update),
            "DeleteInferenceComponent": (_Named, self._delete),
            "DescribeInferenceComponent": (_Named, self._describe),
            "ListInferenceComponents": (_List, self._list),
            "ListTags": (_ListTags, self._list_tags),
        }

    async def serve(self, request: web.Request) -> web.Response:
        name = request.headers.get("X-Amz-Target", "").removeprefix("SageMaker.")
        if name not in self._operations:
            message = f"Of SageMaker's control plane, `mainstay local` has only {', '.join(self._operations)}."
            raise _refusal(message, 404, "UnknownOperationException")
        parameters_type, operation = self._operations[name]
        try:
            parameters = msgspec.json.decode(await request.read(), type=parameters_type)
        except (msgspec.DecodeError, UnicodeError) as error:
            raise _refusal(f"This is no valid {name} of an adapter component: {error}") from None

        async def run() -> Json:
            async with self._adapters.lock:
                return await operation(parameters)

        # As on AWS, the work goes on if the caller leaves.
        return web.json_response(await asyncio.shield(run()), content_type=_CONTENT_TYPE)

    async def _create(self, asked: _Create) -> Json:
        name = asked.inference_component_name
        base = asked.specification.base_inference_component_name
        rules.check_endpoint(asked.endpoint_name, self._endpoint)
        if name in self._adapters.components or name in (base, asked.endpoint_name):
            raise _refusal(f"Cannot create already existing inference component {name}.")
        if base in self._adapters.components:
            raise _refusal(f"The base {base} is an adapter itself.")
        component = Component(name, asked.endpoint_name, base, asked.specification.container.artifact_url, asked.tags)
        await self._adapters.load(component)
        return {"InferenceComponentArn": _arn(component)}

    async def _update(self, asked: _Update) -> Json:
        component = self._find(asked.inference_component_name)
        if component.failure:
            raise _refusal(f"Cannot update the failed inference component {component.name}.")
        await self._adapters.unload(component)
        component.artifact_url = asked.specification.container.artifact_url
        await self._adapters.load(component)
        return {"InferenceComponentArn": _arn(component)}

    async def _delete(self, asked: _Named) -> Json:
        component = self._find(asked.inference_component_name)
        del self._adapters.components[component.name]
        await self._adapters.unload(component)
        return {}

    async def _describe(self, asked: _Named) -> Json:
        return _description(self._find(asked.inference_component_name))

    async def _list(self, asked: _List) -> Json:
        components = self._adapters.components.values()
        listed = [component for component in components if asked.endpoint_name_equals in (None, component.endpoint)]
        return {"InferenceComponents": [*map(_description, listed)]}

    async def _list_tags(self, asked: _ListTags) -> Json:
        return {"Tags": self._find(asked.resource_arn.rpartition("/")[2]).tags}

    def _find(self, name: str) -> Component:
        if name not in self._adapters.components:
            raise _refusal(f"Could not find inference component {name}.")
        return self._adapters.components[name]


def _refusal(message: str, status: int = 400, code: str = "ValidationException") -> ApiError:
    return ApiError(status, code, message, __type=code)  # the control plane's clients read the code from the body


def _arn(component: Component) -> str:
    return f"{_ARN}:inference-component/{component.name}"


def _description(component: Component) -> Json:
    return {
        "InferenceComponentName": component.name,
        "InferenceComponentArn": _arn(component),
        "EndpointName": component.endpoint,
        "EndpointArn": f"{_ARN}:endpoint/{component.endpoint}",
        "VariantName": "AllTraffic",
        "Specification": {
            "BaseInferenceComponentName": component.base,
            "Container": {"ArtifactUrl": component.artifact_url},
        },
        "InferenceComponentStatus": "Failed" if component.failure else "InService",
        "FailureReason": component.failure,
        "CreationTime": component.created,
        "LastModifiedTime": component.modified,
    }
