"""`/v1/models`, which lists the model and the adapters that any caller may name. Anthropic's API has the same paths."""

from typing import Literal

from flask import Response, request

from mainstay.handler.api.base import Reply
from mainstay.handler.api.body import json_response
from mainstay.handler.api.openai.chat import Chat
from mainstay.handler.api.routes import Route
from mainstay.handler.errors import NotFound
from mainstay.handler.worker_state import WorkerState

_UNKNOWN_DATE = "1970-01-01T00:00:00Z"


class Model(Reply):
    """A model, as OpenAI lists it."""

    id: str
    object: Literal["model"]
    created: int
    owned_by: str


class AnthropicModel(Reply):
    """A model, as Anthropic lists it. The limits are null while it loads."""

    id: str
    type: Literal["model"]
    display_name: str
    created_at: str
    lifecycle: Literal["active"]
    max_input_tokens: int | None
    max_tokens: int | None


class Models(Reply):
    """The list of models."""

    object: Literal["list"]
    data: list[Model]


class AnthropicModels(Reply):
    """The list of models, as Anthropic's one and only page."""

    data: list[AnthropicModel]
    first_id: str
    last_id: str
    has_more: bool


def _list_models(state: WorkerState) -> Response:
    names = _names(state)
    if _speaks_anthropic():
        models = [_anthropic_model(state, name) for name in names]
        return json_response(AnthropicModels(models, first_id=names[0], last_id=names[-1], has_more=False))
    return json_response(Models(object="list", data=[_model(state, name) for name in names]))


def _get_model(state: WorkerState, id: str) -> Response:
    if id not in _names(state):
        raise NotFound(f"The model {id!r} is not served here; `/v1/models` lists those that are", "model")
    return json_response(_anthropic_model(state, id) if _speaks_anthropic() else _model(state, id))


def _names(state: WorkerState) -> list[str]:
    return [*state.settings.model_names, *state.settings.adapter_names]


def _speaks_anthropic() -> bool:
    return "anthropic-version" in request.headers


def _model(state: WorkerState, name: str) -> Model:
    return Model(id=name, object="model", created=0, owned_by=state.settings.model_id)


def _anthropic_model(state: WorkerState, name: str) -> AnthropicModel:
    capacity = state.status().capacity
    return AnthropicModel(
        id=name,
        type="model",
        display_name=name,
        created_at=_UNKNOWN_DATE,
        lifecycle="active",
        max_input_tokens=capacity.max_input_tokens if capacity else None,
        max_tokens=capacity.max_total_tokens - 1 if capacity else None,
    )


ROUTES = [
    Route("GET", "/v1/models", "The models", _list_models, reply_type=(Models, AnthropicModels)),
    Route("GET", "/v1/models/{id}", "One model", _get_model, reply_type=(Model, AnthropicModel), dialect=Chat),
]
