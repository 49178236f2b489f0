"""Keeps the fields of AWS's JSON APIs that are newer than the installed botocore, in both directions.

botocore drops them from a reply and refuses them in a request, so an update would lose those settings.
"""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from botocore.model import Shape

from mainstay.infra.planning.spec import Json

# Those whose descriptions are sent back to them.
SERVICES = ("sagemaker", "application-autoscaling")


def known_part(shape: Shape, value: Any) -> Any:
    """Return `value` without the fields, at any depth, that `shape` lacks."""
    if shape.type_name == "structure":
        return {key: known_part(shape.members[key], inner) for key, inner in value.items() if key in shape.members}
    if shape.type_name == "list":
        return [known_part(shape.member, inner) for inner in value]
    return value


def add_unknown(shape: Shape, known: Any, whole: Any) -> None:
    """Add to `known`, at every depth, the fields of `whole` that `shape` lacks."""
    if shape.type_name == "structure":
        for key, inner in whole.items():
            if key in shape.members:
                if key in known:
                    add_unknown(shape.members[key], known[key], inner)
            elif inner is not None and key != "__type":
                known[key] = inner
    elif shape.type_name == "list":
        for known_item, whole_item in zip(known, whole, strict=True):
            add_unknown(shape.member, known_item, whole_item)


@contextmanager
def kept(client: Any, operation: str, parameters: Json) -> Iterator[tuple[Json, Callable[[Json], Json]]]:
    """Yield the parameters to call `operation` with, and a function that completes its latest reply."""
    service = client.meta.service_model
    if service.service_name not in SERVICES or service.resolved_protocol != "json":
        yield parameters, lambda reply: reply
        return
    model = service.operation_model(client.meta.method_to_api_mapping[operation])
    bodies: list[bytes] = []

    def send(params: Json, **_: object) -> None:
        body = json.loads(params["body"])
        add_unknown(model.input_shape, body, parameters)
        params["body"] = json.dumps(body).encode()

    def receive(response_dict: Json, **_: object) -> None:
        bodies.append(response_dict["body"])

    def complete(reply: Json) -> Json:
        if model.output_shape and bodies and bodies[-1]:
            add_unknown(model.output_shape, reply, json.loads(bodies[-1]))
        return reply

    client.meta.events.register("before-call", send)
    client.meta.events.register("before-parse", receive)
    try:
        yield known_part(model.input_shape, parameters), complete
    finally:
        client.meta.events.unregister("before-call", send)
        client.meta.events.unregister("before-parse", receive)
