"""Anthropic's Messages dialect, `/v1/messages`, and its count of a prompt's tokens."""

from dataclasses import replace
from typing import Any

import jiter
from flask import Response
from msgspec import UNSET, UnsetType

from mainstay.handler.api import packed_reasoning
from mainstay.handler.api.anthropic import reply
from mainstay.handler.api.anthropic.body import MessagesBody, parse_body
from mainstay.handler.api.body import json_response, read_body
from mainstay.handler.api.openai.chat import call_id, turn_finish_reason
from mainstay.handler.api.over_chat import NamedEvent, OverChat, in_own_words
from mainstay.handler.api.routes import GenerationRoute, Route
from mainstay.handler.api.tokenize import count_prompt_tokens
from mainstay.handler.errors import RequestError, TooLong
from mainstay.handler.input.request import GenerateRequest
from mainstay.handler.observability.timing import Timings
from mainstay.handler.output.blocks import Block, Change
from mainstay.handler.worker_state import WorkerState

_ERROR_TYPES = {
    400: "invalid_request_error",
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "invalid_request_error",
    429: "rate_limit_error",
    503: "overloaded_error",
    504: "timeout_error",
}
_OWN_NAMES = {
    "response_format": "output_config.format",
    "stop": "stop_sequences",
    r"(tools\[\d+\])\.function\.name": r"\1.name",
    r"(tools\[\d+\])\.function\.parameters": r"\1.input_schema",
    r"messages\[\d+\](\.content\[\d+\])?\.(image_url|tool_calls)[\w.]*": "messages",  # chat messages are counted apart
}


class Messages(OverChat):
    """Answers a conversation with blocks of thinking, text and tool use."""

    body_type = MessagesBody
    reply_type = reply.ReplyMessage
    event_types = reply.EVENT_TYPES
    error_reply_type = reply.AnthropicErrorReply
    keep_alive = b'event: ping\ndata: {"type":"ping"}\n\n'
    request_id_header = "request-id"
    span_name = "messages"

    def requests(self) -> list[GenerateRequest]:
        body = parse_body(self.body)
        self._omits_thinking = bool(body.thinking and body.thinking.display == "omitted")
        request = self.request_for(body.chat_body(), prompt_only=body.max_tokens == 0)
        return [replace(request, reasoning_budget=body.thinking.budget_tokens if body.thinking else None)]

    def whole_reply(self) -> reply.ReplyMessage:
        message = self._empty_message()
        message.content = [self._whole_block(block) for block in self.blocks.all]
        ending = self._ending()
        message.stop_reason = ending.stop_reason
        message.stop_sequence = ending.stop_sequence
        return message

    def opening_events(self) -> list[NamedEvent]:
        return [reply.MessageStart("message_start", self._empty_message())]

    def block_events(self, change: Change) -> list[NamedEvent]:
        block = change.block
        if change.kind == "start":
            return [reply.BlockStart("content_block_start", block.index, self._empty_block(block))]
        events: list[NamedEvent] = []
        if delta := self._delta(change):
            events.append(reply.BlockDelta("content_block_delta", block.index, delta))
        if change.kind == "stop":
            events.append(reply.BlockStop("content_block_stop", block.index))
        return events

    def closing_events(self) -> list[NamedEvent]:
        return [
            reply.MessageDelta("message_delta", self._ending(), self._usage()),
            reply.MessageStop("message_stop", self.context.timings()),
        ]

    @staticmethod
    def error(error: RequestError, timings: Timings | UnsetType = UNSET) -> tuple[reply.AnthropicErrorReply, int]:
        status = 400 if error.status == 422 else error.status
        if isinstance(error, TooLong):  # agents compact their conversation on these words
            message = f"prompt is too long: {error.prompt_tokens} tokens > {error.limit} maximum"
        else:
            message = in_own_words(str(error), _OWN_NAMES)
        error_object = reply.ErrorObject(_ERROR_TYPES.get(status, "api_error"), message)
        if error.param == "thread":  # the SDK's tool runner asks for one, and on this code goes on without
            error_object.details = reply.ErrorCode("thread_unsupported_request")
        return reply.AnthropicErrorReply("error", error_object, error.error_type, timings), status

    def _empty_message(self) -> reply.ReplyMessage:
        return reply.ReplyMessage(
            id=f"msg_{self.context.key:016x}",
            role="assistant",
            model=self.context.model,
            content=[],
            stop_reason=None,
            stop_sequence=None,
            usage=self._usage(),
        )

    def _empty_block(self, block: Block) -> reply.ContentBlock:
        if block.kind == "call":
            return reply.ToolUseBlock(call_id(self.choice, block.call_index), block.name, input={})
        return reply.TextBlock("") if block.kind == "content" else reply.ThinkingBlock("", signature="")

    def _whole_block(self, block: Block) -> reply.ContentBlock:
        if block.kind == "call":
            return reply.ToolUseBlock(call_id(self.choice, block.call_index), block.name, _input(block.text))
        if block.kind == "content":
            return reply.TextBlock(block.text)
        return reply.ThinkingBlock("" if self._omits_thinking else block.text, self._signature(block))

    def _delta(self, change: Change) -> reply.Delta | None:
        kind = change.block.kind
        if change.kind == "stop":
            return reply.SignatureDelta(self._signature(change.block)) if kind == "reasoning" else None
        if kind == "reasoning":
            return reply.ThinkingDelta("" if self._omits_thinking else change.text)  # so that the stream is not silent
        return reply.TextDelta(change.text) if kind == "content" else reply.InputJsonDelta(change.text)

    def _signature(self, block: Block) -> str:
        """Return a signature, which holds the reasoning only where the block does not. Clients drop an empty one."""
        return packed_reasoning.pack(block.text if self._omits_thinking else "")

    def _ending(self) -> reply.Ending:
        choice = self.choice
        calls = [block for block in self.blocks.all if block.kind == "call"]
        if turn_finish_reason(choice) == "length" or not all(call.is_whole_call for call in calls):
            length = len(choice.request.prompt_ids) + len(choice.outputs)
            fills_context = length >= self.context.capacity.max_total_tokens
            return reply.Ending("model_context_window_exceeded" if fills_context else "max_tokens", None)
        if calls:
            return reply.Ending("tool_use", None)
        stop_string = choice.processor.stop_strings.matched
        return reply.Ending("stop_sequence" if stop_string else "end_turn", stop_string)

    def _usage(self) -> reply.MessageUsage:
        timings = self.context.timings()
        return reply.MessageUsage(
            input_tokens=timings.prompt_tokens - timings.cached_tokens,
            cache_read_input_tokens=timings.cached_tokens,
            cache_creation_input_tokens=0,  # every prompt is cached, at no cost of its own
            output_tokens=timings.generated_tokens,
            output_tokens_details=reply.ThinkingTokens(self.blocks.reasoning_tokens),
        )


def _input(arguments: str) -> dict[str, Any]:
    """Decode a call's arguments. Of a call that was cut off, give what the SDK makes of the same stream."""
    try:
        decoded: dict[str, Any] = jiter.from_json(arguments.encode(), partial_mode=True)
    except ValueError:
        return {}
    return decoded


def _count_tokens(state: WorkerState) -> Response:
    state.require_loaded()
    body = parse_body(read_body(state.settings.payload_limit))
    return json_response(reply.TokenCount(count_prompt_tokens(state, body.chat_body())))


ROUTES = [
    GenerationRoute("/v1/messages", "Anthropic's Messages", Messages),
    Route(
        "POST",
        "/v1/messages/count_tokens",
        "The length of a Messages body's prompt",
        _count_tokens,
        MessagesBody,
        reply.TokenCount,
        invocable=True,
        dialect=Messages,
    ),
]
