"""TGI's `/tokenize` and `/chat_tokenize`, which show the tokens of a prompt and generate nothing."""

from dataclasses import replace
from typing import cast

from flask import Response
from msgspec import Raw

from mainstay.handler.api.base import Reply
from mainstay.handler.api.body import convert, json_response, read_body
from mainstay.handler.api.openai.base import parse_body
from mainstay.handler.api.openai.chat import ChatBody
from mainstay.handler.api.routes import Route
from mainstay.handler.api.tgi import GenerateBody, Parameters
from mainstay.handler.input.chat import build_prompt
from mainstay.handler.input.images import expansion, markdown
from mainstay.handler.input.request import GenerateRequest
from mainstay.handler.input.tokenizer import TokenSpan
from mainstay.handler.input.validation import check_ids
from mainstay.handler.worker_state import WorkerState


def _tokenize(state: WorkerState) -> Response:
    state.require_loaded()
    body = convert(read_body(state.settings.payload_limit), GenerateBody)
    parameters = body.parameters or Parameters()
    if not isinstance(body.inputs, str):
        check_ids(body.inputs, "inputs", state.tokenizer)
    prompt, sources = markdown.extract_images(body.inputs, state.tokenizer.model_info.image_placeholder, "inputs")
    request = _expanded(GenerateRequest(prompt=prompt, prompt_field="inputs", image_sources=sources), state)
    spans_json = state.tokenizer.token_spans(request.prompt, parameters.add_special_tokens is not False)
    return Response(spans_json, mimetype="application/json")


class ChatTokens(Reply):
    """A conversation's prompt, as tokens and as text."""

    tokenize_response: list[TokenSpan]
    templated_text: str


def _chat_tokenize(state: WorkerState) -> Response:
    state.require_loaded()
    body = parse_body(read_body(state.settings.payload_limit), ChatBody)
    prompt = build_prompt(body.conversation(), state.tokenizer, state.chat_template)
    request = GenerateRequest(
        prompt=prompt.text, prompt_field="messages", controls=prompt.controls, image_sources=prompt.image_sources
    )
    request = _expanded(request, state)
    spans_json = state.tokenizer.token_spans(request.prompt, bool(body.add_special_tokens), request.controls)
    return json_response(ChatTokens(cast(list[TokenSpan], Raw(spans_json)), cast(str, request.prompt)))


def _expanded(request: GenerateRequest, state: WorkerState) -> GenerateRequest:
    """Return the request with each image's tokens written out in its prompt."""
    with state.images.loaded_without_a_slot([request]) as [loaded]:
        return replace(expansion.expand(loaded, state.tokenizer).request, images=())


ROUTES = [
    Route("POST", "/tokenize", "The tokens of `inputs`", _tokenize, GenerateBody, list[TokenSpan], invocable=True),
    Route(
        "POST",
        "/chat_tokenize",
        "A chat body's prompt and its tokens",
        _chat_tokenize,
        ChatBody,
        ChatTokens,
        invocable=True,
    ),
]
