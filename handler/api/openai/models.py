"""`/v1/models`, which lists the one model that is served."""

from typing import Literal

from flask import Response

from mainstay.handler.api.base import Reply
from mainstay.handler.api.body import json_response
from mainstay.handler.api.routes import Route
from mainstay.handler.worker_state import WorkerState


class Model(Reply):
    """A model, as OpenAI lists it."""

    id: str
    object: Literal["model"]
    created: int
    owned_by: str


class Models(Reply):
    """The list of models."""

    object: Literal["list"]
    data: list[Model]


def _list_models(state: WorkerState) -> Response:
    model = Model(id=state.settings.model_id, object="model", created=0, owned_by=state.settings.model_id)
    return json_response(Models(object="list", data=[model]))


ROUTES = [Route("GET", "/v1/models", "The model that is served", _list_models, reply_type=Models)]
