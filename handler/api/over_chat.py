"""What the Responses and Messages dialects share: each rewrites its body as a chat body, and answers in blocks.

So a conversation has the same prompt, grammar and sampling defaults in all three.
"""

import re
from abc import abstractmethod
from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import cached_property
from itertools import groupby
from typing import Any, TypeVar

from msgspec import Struct, structs

from mainstay.engine.protocol.messages import Capacity
from mainstay.handler.api import parameter_aliases
from mainstay.handler.api.base import Dialect, Reply
from mainstay.handler.api.body import Json, convert
from mainstay.handler.api.common_parameters import CommonParameters
from mainstay.handler.api.openai.chat import ChatBody, turn_request
from mainstay.handler.errors import Unsupported
from mainstay.handler.generation.choice import Choice
from mainstay.handler.generation.context import RequestContext
from mainstay.handler.input.messages import ContentPart, Message
from mainstay.handler.input.request import GenerateRequest
from mainstay.handler.output.blocks import Blocks, Change
from mainstay.handler.output.content_tokens import ContentTokens
from mainstay.handler.output.processor import TokenOutput
from mainstay.handler.protocol.json_lines import one_line_json


class ChatExtensions(CommonParameters, kw_only=True):
    """The fields that mean here what they mean in a chat body."""

    model: str | None = None
    stream: bool | None = None
    truncate_prompt_tokens: int | None = None
    chat_template_kwargs: dict[str, Any] | None = None

    def as_chat(self, **own: Any) -> ChatBody:
        """Return a chat body with these fields, and with those of the dialect's `own` that are not None."""
        shared = {name: getattr(self, name) for name in ChatExtensions.__struct_fields__}
        return ChatBody(**shared | {name: value for name, value in own.items() if value is not None})


Body = TypeVar("Body", bound=ChatExtensions)


def parse_body(body: Json, body_type: type[Body], refused: Mapping[str, str]) -> Body:
    """Read a body. `refused` has the keys that cannot be served, each with what to do instead."""
    for key, advice in refused.items():
        if body.get(key) not in (None, False, "", []):
            raise Unsupported(key, advice)
    if body.get("best_of") not in (None, 1):
        raise Unsupported("best_of", "leave it out or send 1")
    return convert(parameter_aliases.gather(body, body_type.__struct_fields__), body_type)


def unsupported_type(field: str, type: str, advice: str) -> Unsupported:
    """Return the refusal of a tool, item or block, which names its type."""
    return Unsupported(field, f"it has the type `{type}`, and {advice}")


def text_part(text: str) -> ContentPart:
    return ContentPart(type="text", text=text)


def join_runs(messages: list[Message], roles: Collection[str]) -> list[Message]:
    """Make one message of each run of messages with one of these roles. Their content must be lists of parts."""
    joined = []
    for role, group in groupby(messages, lambda message: message.role):
        run = list(group)
        if role not in roles:
            joined += run
            continue
        parts = [part for message in run for part in message.content or () if isinstance(part, ContentPart)]
        calls = [call for message in run for call in message.tool_calls or ()]
        reasoning = "\n".join(message.reasoning for message in run if message.reasoning)
        joined.append(Message(role, parts, tool_calls=calls, reasoning=reasoning))
    return joined


def without_reasoning_before(index: int, messages: list[Message]) -> list[Message]:
    return [structs.replace(message, reasoning=None) for message in messages[:index]] + messages[index:]


def prompt_room(capacity: Capacity, max_output_tokens: int | None) -> int:
    """Return how long a prompt may stay. The answer is left a quarter of the context, or its limit if that is less."""
    quarter = capacity.max_total_tokens // 4
    for_answer = min(max_output_tokens or quarter, quarter)
    return min(capacity.max_total_tokens - for_answer, capacity.max_input_tokens)


def in_own_words(text: str, names: Mapping[str, str]) -> str:
    """Return an error's message with each chat field that it names, a pattern in `names`, as the dialect calls it."""
    for pattern, name in names.items():
        text = re.sub(f"(?<=`){pattern}(?=`)", name, text)
    return text


class NamedEvent(Reply):
    """A server-sent event whose name is its `type`."""

    type: str


class OverChat(Dialect):
    """The base of both dialects: one choice, whose blocks are streamed as named events."""

    def __init__(self, context: RequestContext, body: Json) -> None:
        super().__init__(context, body)
        self.stream_opened = False

    def wants_stream(self) -> bool:
        return parameter_aliases.wants_stream(self.body)

    def request_for(self, body: ChatBody, prompt_only: bool) -> GenerateRequest:
        """Return a chat body's request. With `prompt_only`, it fills the prefix cache and generates nothing."""
        if body.truncate_prompt_tokens == -1:  # as much as fits, and here the limit may be larger than the context
            body = structs.replace(body, truncate_prompt_tokens=prompt_room(self.context.capacity, body.max_tokens))
        request = turn_request(self.context, structs.replace(body, max_tokens=1) if prompt_only else body)
        # Agents send their model's largest output as the limit, whatever room the context has left.
        return replace(request, limit_is_ceiling=True, prompt_only=prompt_only)

    @property
    def choice(self) -> Choice:
        return self.context.choices[0]

    @cached_property
    def blocks(self) -> Blocks:
        wants_logprobs = self.choice.request.sampling.logprobs
        return Blocks(ContentTokens(self.context.state.tokenizer) if wants_logprobs else None)

    def reply(self) -> object:
        for output in self.choice.outputs:
            self.blocks.add(output)
        return self.whole_reply()

    def events(self, choice: Choice, output: TokenOutput) -> list[NamedEvent]:
        events = [] if self.stream_opened else self.opening_events()
        self.stream_opened = True
        if not choice.request.params.prompt_only:
            events += [event for change in self.blocks.add(output) for event in self.block_events(change)]
        return events + self.closing_events() if output.finish_reason else events

    def frame(self, event: Struct) -> bytes:
        assert isinstance(event, NamedEvent)
        return b"event: %s\ndata: %s\n\n" % (event.type.encode(), one_line_json(event))

    @abstractmethod
    def whole_reply(self) -> Reply:
        """Return the reply that `blocks` make, once the choice has finished."""

    @abstractmethod
    def opening_events(self) -> list[NamedEvent]: ...

    @abstractmethod
    def block_events(self, change: Change) -> list[NamedEvent]: ...

    @abstractmethod
    def closing_events(self) -> list[NamedEvent]: ...
