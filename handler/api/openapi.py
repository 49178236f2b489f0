"""The OpenAPI description, with each body's schema taken from the type that reads it."""

from typing import Any, NamedTuple

import msgspec

from mainstay.handler.api import replies
from mainstay.handler.api.base import Json
from mainstay.handler.api.openai.chat import ChatBody
from mainstay.handler.api.openai.completion import CompletionBody
from mainstay.handler.api.replies import ChatChunk, ChatCompletion, Completion, Error, Generated, TokenEvent
from mainstay.handler.api.tgi import GenerateBody
from mainstay.handler.input.tokenizer import TokenSpan


class _Operation(NamedTuple):
    summary: str
    bodies: tuple[Any, ...] = ()
    replies: tuple[Any, ...] = ()
    events: tuple[Any, ...] = ()
    text: bool = False


_HEALTH = _Operation("Health")
_OPERATIONS = {
    ("post", "/invocations"): _Operation(
        "SageMaker's route: any of the bodies",
        (GenerateBody, ChatBody, CompletionBody),
        (list[Generated], ChatCompletion, Completion),
        (TokenEvent, ChatChunk, Completion),
    ),
    ("post", "/"): _Operation(
        "Generate, as the Hub's pipeline does", (GenerateBody,), (list[Generated],), (TokenEvent,)
    ),
    ("post", "/generate"): _Operation("Generate", (GenerateBody,), (Generated,)),
    ("post", "/generate_stream"): _Operation("Generate, an event a token", (GenerateBody,), events=(TokenEvent,)),
    ("post", "/v1/chat/completions"): _Operation("OpenAI's chat", (ChatBody,), (ChatCompletion,), (ChatChunk,)),
    ("post", "/v1/completions"): _Operation("OpenAI's completions", (CompletionBody,), (Completion,), (Completion,)),
    ("post", "/tokenize"): _Operation("The tokens of `inputs`", (GenerateBody,), (list[TokenSpan],)),
    ("post", "/chat_tokenize"): _Operation("A chat body's prompt and its tokens", (ChatBody,), (replies.ChatTokens,)),
    ("post", "/ping"): _HEALTH,
    ("get", "/"): _HEALTH,
    ("get", "/ping"): _HEALTH,
    ("get", "/health"): _HEALTH,
    ("get", "/info"): _Operation("The model and its limits", replies=(replies.Info,)),
    ("get", "/status"): _Operation("The engine's state and its latest incidents", replies=(replies.ServerStatus,)),
    ("get", "/metrics"): _Operation("Prometheus metrics", text=True),
    ("get", "/v1/models"): _Operation("The model that is served", replies=(replies.Models,)),
    ("get", "/openapi.json"): _Operation("This description", replies=(Json,)),
}
# These need no key.
OPEN = {("get", "/"), ("get", "/ping"), ("post", "/ping"), ("get", "/health"), ("get", "/metrics")}


def describe(version: str, needs_key: bool) -> Json:
    types = [Error, *(kind for each in _OPERATIONS.values() for kind in each.bodies + each.replies + each.events)]
    listed, schemas = msgspec.json.schema_components(types, ref_template="#/components/schemas/{name}")
    references = dict(zip(types, listed, strict=True))

    def any_of(kinds: tuple[Any, ...]) -> Json:
        return references[kinds[0]] if len(kinds) == 1 else {"anyOf": [references[each] for each in kinds]}

    def as_json(kinds: tuple[Any, ...]) -> Json:
        return {"application/json": {"schema": any_of(kinds)}} if kinds else {}

    paths: dict[str, Json] = {}
    for (method, path), given in _OPERATIONS.items():
        content: Json = as_json(given.replies) | ({"text/plain": {}} if given.text else {})
        if given.events:  # OpenAPI 3.1 has no word for what each event's `data` holds
            content["text/event-stream"] = {"x-event-data": any_of((*given.events, Error))}
        responses = {
            "200": {"description": "Success", "content": content},
            "default": {"description": "An error", "content": as_json((Error,))},
        }
        operation: Json = {"summary": given.summary, "responses": responses}
        if given.bodies:
            operation["requestBody"] = {"required": True, "content": as_json(given.bodies)}
        if needs_key and (method, path) not in OPEN:
            operation["security"] = [{"key": []}]
        paths.setdefault(path, {})[method] = operation
    return {
        "openapi": "3.1.0",
        "info": {"title": "Mainstay", "version": version},
        "paths": paths,
        "components": {"schemas": schemas, "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}}},
    }
