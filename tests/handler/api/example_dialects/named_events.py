"""A whole dialect: chat in, server-sent events with names out, and errors of its own shape.

Copied into `handler/api/`, this file would be served on its route and on `/invocations`, and be in `/openapi.json`.
"""

from dataclasses import replace
from typing import Any

from msgspec import UNSET, Struct, UnsetType

from mainstay.engine.protocol.messages import Sampling
from mainstay.handler.api.base import Dialect, Reply
from mainstay.handler.api.body import Json, convert
from mainstay.handler.api.routes import GenerationRoute
from mainstay.handler.errors import RequestError
from mainstay.handler.generation.choice import Choice
from mainstay.handler.generation.context import RequestContext
from mainstay.handler.input.chat import Conversation, chat_request
from mainstay.handler.input.messages import Message
from mainstay.handler.input.request import GenerateRequest
from mainstay.handler.observability.timing import Timings
from mainstay.handler.output.processor import TokenOutput
from mainstay.handler.protocol.json_lines import one_line_json
from mainstay.handler.tools.output import join_parts


class TurnBody(Struct):
    """The request."""

    turn_version: int
    messages: list[Message]
    max_tokens: int
    system: str = ""
    stream: bool = False
    temperature: float = 1.0
    end_user: str = ""


class Turn(Reply):
    """The unstreamed reply."""

    text: str
    input_tokens: int


class TurnDelta(Reply, tag="text_delta"):
    """An event for each token. msgspec writes the tag first, as `type`."""

    text: str


class TurnStop(Reply, tag="turn_stop"):
    """The last event."""

    reason: str


class TurnError(Reply, tag="error"):
    """An error, as a reply or as an event."""

    code: str
    message: str


class NamedEvents(Dialect):
    """Answers `/v1/turns`."""

    prompt_key = "messages"
    priority = 1  # OpenAI's chat has `messages` too
    body_type = TurnBody
    reply_type = Turn
    event_types = (TurnDelta, TurnStop)
    error_reply_type = TurnError
    keep_alive = b"event: ping\ndata: {}\n\n"
    span_name = "turns"

    @classmethod
    def recognizes(cls, context: RequestContext, body: Json) -> bool:
        return "turn_version" in body

    def requests(self) -> list[GenerateRequest]:
        body = convert(self.body, TurnBody)
        system = [Message("system", body.system)] if body.system else []
        state = self.context.state
        conversation = Conversation(messages=system + body.messages)
        request = chat_request(conversation, state.tokenizer, state.chat_template, self.context.should_abort)
        sampling = Sampling(temperature=body.temperature)  # its default is greedy
        # `user` keeps one end user's prompts out of another's prefix cache.
        return [replace(request, max_new_tokens=body.max_tokens, sampling=sampling, user=body.end_user)]

    def reply(self) -> Turn:
        [choice] = self.context.choices
        return Turn(join_parts(choice.processor.parts).content, len(choice.request.prompt_ids))

    def events(self, choice: Choice, output: TokenOutput) -> list[Any]:
        delta = TurnDelta(join_parts(output.parts).content)
        return [delta, TurnStop(output.finish_reason)] if output.finish_reason else [delta]

    def frame(self, event: Struct) -> bytes:
        name = str(event.__struct_config__.tag)
        return b"event: %s\ndata: %s\n\n" % (name.encode(), one_line_json(event))

    @staticmethod
    def error(error: RequestError, timings: Timings | UnsetType = UNSET) -> tuple[Struct, int]:
        return TurnError(error.error_type, str(error)), 400 if error.status == 422 else error.status


ROUTES = [GenerationRoute("/v1/turns", "The next turn of a conversation", NamedEvents)]
