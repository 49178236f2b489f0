"""`/execution-parameters`, from which a batch transform job learns how to call this server."""

from flask import Response

from mainstay.handler.api.base import Reply
from mainstay.handler.api.body import json_response
from mainstay.handler.api.routes import Route
from mainstay.handler.errors import NotFound
from mainstay.handler.protocol import batch_calls
from mainstay.handler.worker_state import WorkerState


class ExecutionParameters(Reply):
    """What SageMaker takes for each value that the job does not name."""

    MaxConcurrentTransforms: int
    BatchStrategy: str
    MaxPayloadInMB: int


def _execution_parameters(state: WorkerState) -> Response:
    settings = state.settings
    if not settings.sagemaker_batch:
        raise NotFound("/execution-parameters is for batch transform jobs, which set SAGEMAKER_BATCH")
    capacity = state.status().capacity
    calls = batch_calls.choose(
        slots=settings.max_concurrent_requests,
        on_gpu=capacity is not None and capacity.device != "cpu",
        strategy=settings.sagemaker_batch_strategy,
        concurrency=settings.sagemaker_max_concurrent_transforms,
        payload_mb=settings.sagemaker_max_payload_in_mb,
    )
    return json_response(ExecutionParameters(calls.concurrency, calls.strategy, calls.payload_mb))


ROUTES = [
    Route(
        "GET",
        "/execution-parameters",
        "How a batch transform job is to call this server",
        _execution_parameters,
        reply_type=ExecutionParameters,
        needs_key=False,
        is_on=lambda settings: settings.sagemaker_batch,
    )
]
