"""TGI's and vLLM's tokenizer routes, which show tokens and generate nothing.

Both have a `/tokenize`. TGI's body has `inputs`, and vLLM's has `prompt` or `messages`.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import cast

from flask import Response
from msgspec import Raw, Struct

from mainstay.handler.api.base import Reply
from mainstay.handler.api.body import Json, convert, json_response, read_body
from mainstay.handler.api.openai.chat import ChatBody, parse_chat
from mainstay.handler.api.routes import Route
from mainstay.handler.api.tgi import GenerateBody, Parameters, check_inputs
from mainstay.handler.errors import SchemaError
from mainstay.handler.input.chat import build_prompt
from mainstay.handler.input.images import expansion, markdown
from mainstay.handler.input.request import GenerateRequest
from mainstay.handler.input.tokenizer import TokenSpan
from mainstay.handler.input.validation import check_ids
from mainstay.handler.worker_state import WorkerState


class TokenIdOptions(Struct, kw_only=True):
    """What vLLM's `/tokenize` takes beside a prompt or a chat body."""

    return_token_strs: bool | None = None


class PromptBody(TokenIdOptions):
    """A text for vLLM's `/tokenize`."""

    prompt: str
    add_special_tokens: bool | None = None


class TokenIds(Reply):
    """The reply of vLLM's `/tokenize`. `token_strs` has the tokens as the vocabulary spells them."""

    count: int
    max_model_len: int
    tokens: list[int]
    token_strs: list[str] | None


def _tokenize(state: WorkerState) -> Response:
    capacity = state.require_loaded()
    body = read_body(state.settings.payload_limit)
    if body.get("inputs") is not None:
        return Response(_spans_of_inputs(body, state), mimetype="application/json")
    if body.get("messages") is not None:
        chat_body, _ = parse_chat(body)
        request = _chat_prompt(chat_body, state)
    elif body.get("prompt") is not None:
        text = convert(body, PromptBody)
        adds = text.add_special_tokens is not False
        request = GenerateRequest(prompt=text.prompt, prompt_field="prompt", add_special_tokens=adds)
    else:
        raise SchemaError("the body must have `inputs`, `messages` or `prompt`")
    tokenizer = state.tokenizer
    prompt = cast(str, request.prompt)
    ids = tokenizer.encode(prompt, request.add_special_tokens, should_abort=None, controls=request.controls)
    pieces = list(map(tokenizer.token_piece, ids)) if convert(body, TokenIdOptions).return_token_strs else None
    return json_response(TokenIds(len(ids), capacity.max_total_tokens, ids, pieces))


def _spans_of_inputs(raw_body: Json, state: WorkerState) -> bytes:
    check_inputs(raw_body)
    body = convert(raw_body, GenerateBody)
    parameters = body.parameters or Parameters()
    if not isinstance(body.inputs, str):
        check_ids(body.inputs, "inputs", state.tokenizer)
    prompt, sources = markdown.extract_images(body.inputs, state.tokenizer.model_info.image_placeholder, "inputs")
    request = _expanded(GenerateRequest(prompt=prompt, prompt_field="inputs", image_sources=sources), state)
    return state.tokenizer.token_spans(request.prompt, parameters.add_special_tokens is not False)


class ChatTokens(Reply):
    """A conversation's prompt, as tokens and as text."""

    tokenize_response: list[TokenSpan]
    templated_text: str


def _chat_tokenize(state: WorkerState) -> Response:
    state.require_loaded()
    body, _ = parse_chat(read_body(state.settings.payload_limit))
    request = _chat_prompt(body, state)
    spans_json = state.tokenizer.token_spans(request.prompt, request.add_special_tokens, request.controls)
    return json_response(ChatTokens(cast(list[TokenSpan], Raw(spans_json)), cast(str, request.prompt)))


def count_prompt_tokens(state: WorkerState, body: ChatBody, should_abort: Callable[[], bool] | None = None) -> int:
    """Return the length of a chat body's prompt, however long. A request with no slot gives no `should_abort`."""
    request = _chat_prompt(body, state, should_abort)
    prompt = cast(str, request.prompt)
    return len(state.tokenizer.encode(prompt, request.add_special_tokens, None, should_abort, request.controls))


def _chat_prompt(body: ChatBody, state: WorkerState, should_abort: Callable[[], bool] | None = None) -> GenerateRequest:
    prompt = build_prompt(body.conversation(), state.tokenizer, state.chat_template, should_abort)
    request = GenerateRequest(
        prompt=prompt.text,
        prompt_field="messages",
        controls=prompt.controls,
        image_sources=prompt.image_sources,
        add_special_tokens=bool(body.add_special_tokens),
    )
    return _expanded(request, state)


def _expanded(request: GenerateRequest, state: WorkerState) -> GenerateRequest:
    """Return the request with each image's tokens written out in its prompt."""
    with state.images.loaded_without_a_slot([request]) as [loaded]:
        return replace(expansion.expand(loaded, state.tokenizer).request, images=())


class DetokenizeBody(Struct):
    """Token ids to be turned into text."""

    tokens: list[int]


class Detokenized(Reply):
    """The text of token ids, with the special tokens spelled out."""

    prompt: str


def _detokenize(state: WorkerState) -> Response:
    state.require_loaded()
    ids = convert(read_body(state.settings.payload_limit), DetokenizeBody).tokens
    check_ids(ids, "tokens", state.tokenizer)
    return json_response(Detokenized(state.tokenizer.decode_queued(ids)))


class TokenizerInfo(Reply):
    """What a client needs to use the tokenizer from afar, under the names of `tokenizer_config.json`."""

    bos_token: str | None
    eos_token: str | None
    pad_token: str | None
    unk_token: str | None
    model_max_length: int
    chat_template: str | None


def _tokenizer_info(state: WorkerState) -> Response:
    capacity = state.require_loaded()
    model_info = state.tokenizer.model_info
    named = model_info.special_tokens
    end_tokens = map(state.tokenizer.token_piece, sorted(model_info.eos_ids))
    info = TokenizerInfo(
        bos_token=named.get("bos_token"),
        eos_token=named.get("eos_token") or next(end_tokens, None),
        pad_token=named.get("pad_token"),
        unk_token=named.get("unk_token"),
        model_max_length=capacity.max_total_tokens,
        chat_template=model_info.chat_template,
    )
    return json_response(info)


ROUTES = [
    Route(
        "POST",
        "/tokenize",
        "The tokens of `inputs` as TGI gives them, or of `prompt` or `messages` as vLLM does",
        _tokenize,
        (GenerateBody, PromptBody, ChatBody),
        (list[TokenSpan], TokenIds),
        invocable=True,
    ),
    Route(
        "POST",
        "/chat_tokenize",
        "A chat body's prompt and its tokens",
        _chat_tokenize,
        ChatBody,
        ChatTokens,
        invocable=True,
    ),
    Route("POST", "/detokenize", "The text of token ids", _detokenize, DetokenizeBody, Detokenized, invocable=True),
    Route("GET", "/tokenizer_info", "The special tokens", _tokenizer_info, reply_type=TokenizerInfo, invocable=True),
]
