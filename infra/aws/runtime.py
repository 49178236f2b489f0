"""Calls an endpoint through SageMaker's runtime API."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from urllib.parse import urlsplit

import urllib3
from botocore.config import Config
from botocore.exceptions import ClientError, EventStreamError

from mainstay.infra.aws import errors, observe
from mainstay.infra.aws.session import LOCAL_IDENTITY, Aws
from mainstay.infra.errors import CommandError
from mainstay.infra.planning.spec import ASYNC, Json

# By default boto3 gives up just before SageMaker does, and then has the answer generated twice more.
_NO_RETRIES = Config(read_timeout=70, retries={"total_max_attempts": 1})
_LOOPBACK = ("127.0.0.1", "localhost", "::1")


class Runtime:
    """A client of InvokeEndpoint, and its streamed and asynchronous forms, for one endpoint."""

    def __init__(
        self, name: str, component: str | None, profile: str | None, region: str | None, url: str | None
    ) -> None:
        aws = Aws(profile, region)
        self.can_stream = True
        self.async_config: Json | None = None  # of an asynchronous endpoint
        self.is_idle = False  # it has scaled to zero instances
        self.instances = 1
        self.request_id: str | None = None
        self._target = {"EndpointName": name, "ContentType": "application/json"}
        is_rehearsal = url and urlsplit(url).hostname in _LOOPBACK
        identity = LOCAL_IDENTITY if is_rehearsal else {"region_name": aws.region}
        self.aws = Aws(profile, region, local_url=url) if is_rehearsal else aws  # for S3
        self._client = aws.session.client("sagemaker-runtime", endpoint_url=url, config=_NO_RETRIES, **identity)
        if not url and not component:
            component = self._inspect(aws, name)
        if component:
            self._target["InferenceComponentName"] = component

    def _inspect(self, aws: Aws, name: str) -> str | None:
        """Note what kind of endpoint it is, and return the component of the endpoint's own name, or its only one."""
        with suppress(ClientError):  # a caller may be allowed to invoke and nothing else
            description = observe.describe_endpoint(aws, name) or {}
            variants = description.get("ProductionVariants", [])
            self.async_config = description.get(ASYNC)
            self.is_idle = any(variant.get("CurrentInstanceCount") == 0 for variant in variants)
            self.instances = sum(variant.get("CurrentInstanceCount", 0) for variant in variants) or 1
            self.can_stream = not any("CurrentServerlessConfig" in variant for variant in variants)
            if any("ManagedInstanceScaling" in variant for variant in variants):
                components = observe.components_on(aws, name)
                if name in components:
                    return name
                return components[0] if len(components) == 1 else None
        return None

    def reply(self, body: Json) -> Json:
        """Return a whole reply, with its timings under the key where a stream's last event has them."""
        with _explained():
            response = self._client.invoke_endpoint(**self._target, Body=json.dumps(body | {"stream": False}))
            reply = decode_reply(response["Body"].read())
        attributes = self._attributes(response)
        numbers = {name: value for name, value in attributes.items() if name not in ("request_id", "compute_type")}
        with suppress(ValueError):  # another server's attributes
            return {"timings": {name: json.loads(value) for name, value in numbers.items()}} | reply
        return reply

    @property
    def takes_inline_body(self) -> bool:
        """Whether this botocore can queue a body that is not in S3."""
        return "Body" in self._client.meta.service_model.operation_model("InvokeEndpointAsync").input_shape.members

    def enqueue(self, **parameters: object) -> Json:
        """Queue an asynchronous call, and return its id and the addresses of its result."""
        response: Json = self._client.invoke_endpoint_async(**self._target, **parameters)
        self.request_id = response.get("InferenceId")
        return response

    def events(self, body: Json) -> Iterator[Json]:
        with _explained():
            call = self._client.invoke_endpoint_with_response_stream
            response = call(**self._target, Body=json.dumps(body | {"stream": True}))
            self._attributes(response)
            unread = b""
            for part in response["Body"]:  # a part may end anywhere, even inside a character
                *lines, unread = (unread + part.get("PayloadPart", {}).get("Bytes", b"")).split(b"\n")
                yield from map(decode_reply, _event_data(lines))

    def _attributes(self, response: Json) -> dict[str, str]:
        pairs = (pair.partition("=") for pair in response.get("CustomAttributes", "").split(";") if pair)
        attributes = {name: value for name, _, value in pairs}
        self.request_id = attributes.get("request_id")
        return attributes


def _event_data(lines: list[bytes]) -> list[bytes]:
    """Return the JSON in the lines of a stream, which are server-sent events or LMI's bare JSON lines."""
    data = (line.removeprefix(b"data:").strip() for line in lines if line.startswith((b"data:", b"{", b"[")))
    return [payload for payload in data if payload != b"[DONE]"]


def decode_reply(data: bytes) -> Json:
    """Return a reply or an event. If LMI's output formatter has streamed a reply unasked, its last event has it all."""
    for candidate in (data, *_event_data(data.split(b"\n"))[-1:]):
        with suppress(ValueError):
            document = json.loads(candidate)
            document = document[0] if isinstance(document, list) and document else document
            if isinstance(document, dict):
                return document if candidate is data else document | {"token": None}
    raise CommandError(f"the endpoint's reply is not TGI's, LMI's or OpenAI's: {data[:200]!r}")


def error_message(body: str) -> str:
    """Return the words in the body of an error reply, or else all of it."""
    with suppress(ValueError, LookupError, TypeError):
        error = json.loads(body)["error"]
        return str(error.get("message", error) if isinstance(error, dict) else error)
    return body


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except EventStreamError as error:
        raise CommandError(f"SageMaker ended the stream: {errors.message(error)}") from error
    except urllib3.exceptions.HTTPError as error:
        raise CommandError(f"the stream was cut: {error}") from error
    except ClientError as error:
        if "no capacity" in errors.message(error).lower():
            raise CommandError(
                "the endpoint has scaled to zero, and this call wakes it: try again in some minutes"
            ) from error
        if not error.response.get("OriginalMessage"):
            raise
        message = error_message(error.response["OriginalMessage"])
        raise CommandError(f"the server answered {error.response.get('OriginalStatusCode')}: {message}") from error
