"""OpenAI's Responses dialect, `/v1/responses`, and its count of a prompt's tokens. No response is stored."""

import time
from collections.abc import Iterable
from dataclasses import replace
from itertools import count
from typing import Any

from flask import Response
from msgspec import UNSET, Struct, UnsetType, structs

from mainstay.handler.api import packed_reasoning
from mainstay.handler.api.body import Json, json_response, read_body
from mainstay.handler.api.openai.base import OpenAI, OpenAIErrorReply
from mainstay.handler.api.openai.chat import ChatBody, ChosenLogprob, call_id, chosen_logprob, turn_finish_reason
from mainstay.handler.api.openai.chat_forms import custom_input
from mainstay.handler.api.openai.responses import reply, tools, truncation
from mainstay.handler.api.openai.responses.body import (
    ReasoningOptions,
    ResponsesBody,
    TextFormat,
    TextOptions,
    parse_body,
)
from mainstay.handler.api.over_chat import NamedEvent, OverChat, in_own_words, prompt_room
from mainstay.handler.api.routes import GenerationRoute, Route
from mainstay.handler.api.tokenize import count_prompt_tokens
from mainstay.handler.errors import RequestError
from mainstay.handler.generation.context import RequestContext
from mainstay.handler.input.messages import Message
from mainstay.handler.input.request import GenerateRequest
from mainstay.handler.observability.timing import Timings
from mainstay.handler.output.blocks import Block, Change
from mainstay.handler.output.content_tokens import ContentToken
from mainstay.handler.worker_state import WorkerState

_ID_PREFIXES = {"reasoning": "rs", "content": "msg", "call": "fc"}
_OWN_NAMES = {
    r"messages[\w.\[\]]*": "input",  # with no index, since items are counted otherwise than chat messages
    "max_tokens": "max_output_tokens",
    "response_format": "text.format",
    r"(tools\S+\.format)\.grammar(\.\w+)": r"\1\2",
    r"(tools\[\d+\])\.function(\.\w+)": r"\1\2",
}


class Responses(OverChat):
    """Answers a conversation with items of reasoning, messages and function calls."""

    body_type = ResponsesBody
    reply_type = reply.ResponseObject
    event_types = reply.EVENT_TYPES
    error_reply_type = OpenAIErrorReply
    keep_alive = b":\n\n"
    span_name = "responses"

    def __init__(self, context: RequestContext, body: Json) -> None:
        super().__init__(context, body)
        self._created_at = int(time.time())
        self._sequence_numbers = count()

    def requests(self) -> list[GenerateRequest]:
        body = self._request = parse_body(self.body)
        chat_body = _fitted_chat_body(self.context.state, body, self.context)
        self._callees = {callee.for_chat.function.name: callee for callee in tools.callees(body.tools)}
        prewarms = bool(body.prompt_cache_options and body.prompt_cache_options.prewarm)
        return [replace(self.request_for(chat_body, prompt_only=prewarms), prompt_field="input")]

    # The response.

    def whole_reply(self) -> reply.ResponseObject:
        if not self._is_cut_off:
            response = self._ended_response("completed")
            response.completed_at = int(time.time())
            return response
        response = self._ended_response("incomplete")
        response.incomplete_details = reply.IncompleteDetails("max_output_tokens")
        return response

    @property
    def _is_cut_off(self) -> bool:
        """Whether the output has ended before the model ended it, or has not ended at all."""
        return turn_finish_reason(self.choice) in ("length", None) and not self.choice.request.params.prompt_only

    def _empty_response(self, status: reply.ResponseStatus) -> reply.ResponseObject:
        body = self._request
        sampling = self.choice.request.sampling
        text = body.text or TextOptions()
        metadata = body.metadata or {}
        return reply.ResponseObject(
            id=f"resp_{self.context.key:016x}",
            created_at=self._created_at,
            status=status,
            model=self.context.model,
            instructions=body.instructions,
            max_output_tokens=body.max_output_tokens,
            metadata={key: value for key, value in metadata.items() if isinstance(value, str)},
            parallel_tool_calls=body.parallel_tool_calls,
            reasoning=body.reasoning or ReasoningOptions(),
            temperature=sampling.temperature,
            text=TextOptions(text.format or TextFormat("text"), text.verbosity or "medium"),
            tool_choice=body.tool_choice,
            tools=body.tools,
            top_logprobs=sampling.top_tokens,
            top_p=sampling.top_p,
            truncation=body.truncation,
        )

    def _ended_response(self, status: reply.ResponseStatus) -> reply.ResponseObject:
        timings = self.context.timings()
        response = self._empty_response(status)
        response.output = [self._whole_item(block) for block in self.blocks.all]
        response.usage = reply.ResponseUsage(
            input_tokens=timings.prompt_tokens,
            input_tokens_details=reply.InputTokensDetails(timings.cached_tokens),
            output_tokens=timings.generated_tokens,
            output_tokens_details=reply.OutputTokensDetails(self.blocks.reasoning_tokens),
            total_tokens=timings.prompt_tokens + timings.generated_tokens,
        )
        return response

    # Its items.

    def _item_id(self, block: Block) -> str:
        return f"{_ID_PREFIXES[block.kind]}_{self.context.key:016x}{block.index:04x}"

    def _empty_item(self, block: Block) -> reply.OutputItem:
        id = self._item_id(block)
        if block.kind == "call":
            callee = self._callees[block.name]
            item_type = reply.CustomCallItem if callee.is_custom else reply.FunctionCallItem
            return item_type(
                "",
                id=id,
                status="in_progress",
                call_id=call_id(self.choice, block.call_index),
                name=callee.name,
                namespace=callee.namespace or UNSET,
            )
        if block.kind == "content":
            return reply.MessageItem(id, "in_progress", content=[])
        return reply.ReasoningItem(id, "in_progress", content=[], summary=[])

    def _whole_item(self, block: Block) -> reply.OutputItem:
        item = self._empty_item(block)
        is_whole = block.is_whole_call if block.kind == "call" else not self._is_cut_off_in(block)
        if isinstance(item, reply.FunctionCallItem):
            item.arguments = block.text
        elif isinstance(item, reply.CustomCallItem):
            item.input = custom_input(block.text)
        elif isinstance(item, reply.MessageItem):
            item.content = [reply.OutputText(block.text, self._logprobs(block.tokens))]
        else:
            if self._request.wants_summary:
                item.summary = [reply.SummaryText(block.text)]
            else:
                item.content = [reply.ReasoningText(block.text)]
            if "reasoning.encrypted_content" in self._request.include:
                item.encrypted_content = packed_reasoning.pack(block.text)
        item.status = "completed" if is_whole else "incomplete"
        return item

    def _is_cut_off_in(self, block: Block) -> bool:
        return block is self.blocks.all[-1] and self._is_cut_off

    def _logprobs(self, tokens: Iterable[ContentToken]) -> list[ChosenLogprob]:
        return [chosen_logprob(self.context.state.tokenizer, token) for token in tokens]

    # The stream.

    def opening_events(self) -> list[NamedEvent]:
        response = self._empty_response("in_progress")
        return [
            reply.ResponseEvent("response.created", response),
            reply.ResponseEvent("response.in_progress", response),
        ]

    def block_events(self, change: Change) -> list[NamedEvent]:
        block = change.block
        place: dict[str, Any] = {"item_id": self._item_id(block), "output_index": block.index}
        inner = self._call_events(change, place) if block.kind == "call" else self._part_events(change, place)
        if change.kind == "start":
            return [reply.ItemEvent("response.output_item.added", block.index, self._empty_item(block)), *inner]
        if change.kind == "stop":
            return [*inner, reply.ItemEvent("response.output_item.done", block.index, self._whole_item(block))]
        return inner

    def _call_events(self, change: Change, place: dict[str, Any]) -> list[NamedEvent]:
        block = change.block
        callee = self._callees[block.name]
        if callee.is_custom and change.kind == "stop":  # the model writes it inside JSON, so it is sent whole
            text = custom_input(block.text)
            return [
                reply.DeltaEvent("response.custom_tool_call_input.delta", text, **place),
                reply.InputDoneEvent("response.custom_tool_call_input.done", text, **place),
            ]
        if callee.is_custom or change.kind == "start":
            return []
        if change.kind == "delta":
            return [reply.DeltaEvent("response.function_call_arguments.delta", change.text, **place)]
        return [reply.ArgumentsDoneEvent("response.function_call_arguments.done", callee.name, block.text, **place)]

    def _part_events(self, change: Change, place: dict[str, Any]) -> list[NamedEvent]:
        """Return the events of a message's or a reasoning item's one part. The three kinds differ in their names."""
        block = change.block
        text = block.text if change.kind == "stop" else change.text
        part: reply.OutputText | reply.ReasoningText | reply.SummaryText
        if block.kind == "content":
            part = reply.OutputText(text, self._logprobs(block.tokens if change.kind == "stop" else change.tokens))
            part_name, text_name, index_name = "content_part", "output_text", "content_index"
        elif self._request.wants_summary:
            part = reply.SummaryText(text)
            part_name, text_name, index_name = "reasoning_summary_part", "reasoning_summary_text", "summary_index"
        else:
            part = reply.ReasoningText(text)
            part_name, text_name, index_name = "content_part", "reasoning_text", "content_index"
        place = place | {index_name: 0}
        logprobs = part.logprobs if isinstance(part, reply.OutputText) else UNSET
        if change.kind == "start":
            return [reply.PartEvent(f"response.{part_name}.added", part, **place)]
        if change.kind == "delta":
            return [reply.DeltaEvent(f"response.{text_name}.delta", text, logprobs, **place)]
        return [
            reply.TextDoneEvent(f"response.{text_name}.done", text, logprobs, **place),
            reply.PartEvent(f"response.{part_name}.done", part, **place),
        ]

    def closing_events(self) -> list[NamedEvent]:
        response = self.whole_reply()
        if response.status == "completed":
            return [reply.ResponseEvent("response.completed", response, self.context.timings())]
        return [reply.ResponseEvent("response.incomplete", response, self.context.timings())]

    def failure_events(self, error: RequestError, timings: Timings) -> list[Struct]:
        error_reply, status = self.error(error)
        details = error_reply.error
        response = self._ended_response("failed")
        response.error = reply.Failure("invalid_prompt" if status == 400 else "server_error", details.message)
        if response.output:
            response.output[-1].status = "incomplete"
        opening = [] if self.stream_opened else self.opening_events()
        last = reply.ErrorEvent(
            "error", error.error_type, details.message, details.param, details, error.error_type, timings
        )
        return [*opening, reply.ResponseEvent("response.failed", response), last]

    def frame(self, event: Struct) -> bytes:
        assert isinstance(event, reply.SequencedEvent)
        event.sequence_number = next(self._sequence_numbers)
        return super().frame(event)

    @staticmethod
    def error(error: RequestError, timings: Timings | UnsetType = UNSET) -> tuple[OpenAIErrorReply, int]:
        error_reply, status = OpenAI.error(error, timings)
        details = error_reply.error
        details.message = in_own_words(details.message, _OWN_NAMES)
        details.param = details.param and in_own_words(f"`{details.param}`", _OWN_NAMES).strip("`")
        return error_reply, status


def _fitted_chat_body(state: WorkerState, body: ResponsesBody, context: RequestContext | None = None) -> ChatBody:
    """Return the chat body, without its oldest turns if the caller allows that and they do not fit."""
    chat_body = body.chat_body()
    if body.truncation == "disabled":
        return chat_body
    room = prompt_room(context.capacity if context else state.require_loaded(), body.max_output_tokens)
    should_abort = context.should_abort if context else None

    def fits(messages: list[Message]) -> bool:
        return count_prompt_tokens(state, structs.replace(chat_body, messages=messages), should_abort) <= room

    return structs.replace(chat_body, messages=truncation.latest_that_fit(chat_body.messages, fits))


def _count_tokens(state: WorkerState) -> Response:
    state.require_loaded()
    body = parse_body(read_body(state.settings.payload_limit))
    return json_response(reply.InputTokenCount(count_prompt_tokens(state, _fitted_chat_body(state, body))))


ROUTES = [
    GenerationRoute("/v1/responses", "OpenAI's Responses", Responses),
    Route(
        "POST",
        "/v1/responses/input_tokens",
        "The length of a Responses body's prompt",
        _count_tokens,
        ResponsesBody,
        reply.InputTokenCount,
        invocable=True,
        dialect=Responses,
    ),
]
