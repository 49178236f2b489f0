"""Builds the prompt and the parser's config for a conversation. Any dialect that has messages maps its body to this."""

from collections.abc import Callable, Mapping
from functools import partial
from itertools import takewhile
from typing import Any, NamedTuple

from msgspec import Struct, json

from mainstay.handler.errors import Invalid
from mainstay.handler.input import limits
from mainstay.handler.input.chat_template import ChatTemplate
from mainstay.handler.input.control_tokens import ControlSpans, ControlTokens
from mainstay.handler.input.images.source import ImageSource
from mainstay.handler.input.messages import Message, image_sources, template_messages
from mainstay.handler.input.request import GenerateRequest
from mainstay.handler.input.structured_output import Constraint
from mainstay.handler.input.tokenizer import Tokenizer
from mainstay.handler.input.tool_choice import NamedToolChoice, Tool, resolve_tool_choice
from mainstay.handler.tools.history import TemplateMessage
from mainstay.handler.tools.parser import ParserConfig
from mainstay.handler.tools.reasoning import Thinking


class Conversation(Struct, kw_only=True):
    """Messages and tools, with the options that decide how the chat template renders them."""

    messages: list[Message]
    tools: list[Tool] = []
    tool_choice: str | NamedToolChoice | None = None
    tool_prompt: str | None = None  # added to the last user message, where there are tools
    answer_schema: Mapping[str, Any] | None = None  # shown only to a model that chooses between a call and an answer
    parallel_tool_calls: bool = True
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    reasoning_effort: str | None = None
    enable_thinking: bool | None = None
    template_kwargs: dict[str, Any] = {}


class ChatPrompt(NamedTuple):
    """A rendered conversation."""

    text: str
    controls: ControlSpans
    thinking: Thinking
    shared_text: str  # the start of `text` that no turn of the conversation has a part in
    image_sources: tuple[ImageSource, ...] = ()  # one for each placeholder in `text`
    continues: bool = False  # the model goes on with the last message


def chat_request(
    conversation: Conversation,
    tokenizer: Tokenizer,
    template: ChatTemplate,
    should_abort: Callable[[], bool],
    constraint: Constraint | None = None,
    ignore_eos: bool = False,
) -> GenerateRequest:
    """Return the request for a conversation's next turn. The dialect then adds its limits and sampling parameters."""
    tool_choice = resolve_tool_choice(conversation.tools, conversation.tool_choice)
    prompt = build_prompt(conversation, tokenizer, template, should_abort)
    fully_constrained = constraint is not None or tool_choice.forced
    thinking = prompt.thinking
    # A model that does not reason is not let out of its constraint to try.
    may_begin = thinking == "maybe" and template.supports_thinking and not _spells_opening(constraint, template)
    if fully_constrained and thinking != "begun" and not may_begin:
        thinking = "no"
    one_call = not conversation.parallel_tool_calls or tool_choice.mode == "named"
    if constraint and tool_choice.forced:
        if constraint.field != "response_format":
            raise Invalid(f"`{constraint.field}` cannot be given when `tool_choice` forces a call", constraint.field)
        constraint = None  # the forced call takes its place
    parser_config = ParserConfig(
        thinking=thinking,
        format=template.tool_format if tool_choice.functions else None,
        schemas=tool_choice.schemas,
        one_call=one_call,
        constrained=constraint is not None,
        reasoning=template.reasoning,
        framing=template.tool_format.framing,
    )
    return GenerateRequest(
        prompt=prompt.text,
        prompt_field="messages",
        controls=prompt.controls,
        shared_text=prompt.shared_text,
        image_sources=prompt.image_sources,
        add_special_tokens=False,  # the template brings its own BOS
        begins_text=not prompt.continues,
        ignore_eos=ignore_eos,
        # A grammar for the whole output decides where it ends, and may need the marker's text.
        end_markers=() if fully_constrained or ignore_eos else tokenizer.model_info.end_markers,
        constraint=constraint,
        tool_choice=tool_choice,
        parser_config=parser_config,
    )


def _spells_opening(constraint: Constraint | None, template: ChatTemplate) -> bool:
    """Tell whether the parser could take the start of a constrained answer for the opening of reasoning."""
    if constraint is None or constraint.schema is not None or template.tool_format.framing:
        return False
    return template.reasoning.opening in constraint.unescaped


def build_prompt(
    conversation: Conversation,
    tokenizer: Tokenizer,
    template: ChatTemplate,
    should_abort: Callable[[], bool] | None = None,
) -> ChatPrompt:
    """Render a conversation. A long one is queued, since a template takes much memory and holds the GIL."""
    work = partial(render, conversation, template, tokenizer.control_tokens)
    image_characters = sum(len(source.url) for source in image_sources(conversation.messages))
    return tokenizer.run_queued(work, len(json.encode(conversation)) - image_characters, should_abort)


def render(conversation: Conversation, template: ChatTemplate, control_tokens: ControlTokens) -> ChatPrompt:
    """Apply the chat template, such that none of the caller's text becomes a control token."""
    messages = [control_tokens.mark_message(message) for message in _checked_messages(conversation)]
    tools = control_tokens.mark([tool.for_template() for tool in conversation.tools])
    answer_schema = control_tokens.mark(_schema_to_show(conversation))
    own_variables = {name: control_tokens.mark(value) for name, value in _template_variables(conversation).items()}
    variables = {**template.defaults.variables, **own_variables}
    continues = _continues_final_message(conversation, messages[-1], template.defaults.continues_final_message)
    sources = image_sources(conversation.messages)
    template.check_images(sources)
    marked_text, image_order = template.render(
        messages,
        tools,
        add_generation_prompt=not continues and conversation.add_generation_prompt is not False,
        continue_final_message=continues,
        variables=variables,
        answer_schema=answer_schema,
    )
    text, controls = control_tokens.unmark_prompt(marked_text)
    thinking = template.thinking_after(marked_text, prefilled=messages[-1]["content"] if continues else None)

    system_messages = list(takewhile(lambda message: message["role"] == "system", messages))
    # Any other variable may hold a user's own text.
    flags = {name: value for name, value in variables.items() if isinstance(value, bool) or name == "reasoning_effort"}
    shared_variables = {**template.defaults.variables, **flags}
    shared_text = template.shared_prefix(text, system_messages, tools, shared_variables, answer_schema)
    return ChatPrompt(text, controls, thinking, shared_text, tuple(sources[index] for index in image_order), continues)


def _checked_messages(conversation: Conversation) -> list[TemplateMessage]:
    if not conversation.messages:
        raise Invalid("`messages` cannot be empty", "messages")
    if conversation.add_generation_prompt and conversation.continue_final_message:
        raise Invalid("`add_generation_prompt` and `continue_final_message` cannot both be true")
    messages = list(template_messages(conversation.messages))
    limits.at_most(limits.MAX_TOOLS, conversation.tools, "tools", "tools")
    user_messages = [message for message in messages if message["role"] == "user"]
    if conversation.tools and conversation.tool_prompt and user_messages:
        user_messages[-1]["content"] += f"\n---\n{conversation.tool_prompt}"
    return messages


def _schema_to_show(conversation: Conversation) -> str:
    """Return the answer's schema as JSON if the model may also call a tool, and else "".

    Untold, it would begin its answer in words. The grammar forbids those, which leaves another call as the likeliest.
    """
    schema = conversation.answer_schema
    if schema is None or resolve_tool_choice(conversation.tools, conversation.tool_choice).mode != "auto":
        return ""
    return json.encode(schema).decode()


def _continues_final_message(conversation: Conversation, final: TemplateMessage, by_default: bool) -> bool:
    """Tell whether the model goes on with the last message. By default it does with an assistant's, as in TGI 3."""
    if conversation.continue_final_message is not None:
        return conversation.continue_final_message
    is_prefill = final["role"] == "assistant" and "tool_calls" not in final
    return by_default and is_prefill and conversation.add_generation_prompt is None


def _template_variables(conversation: Conversation) -> dict[str, Any]:
    variables: dict[str, Any] = {}
    if effort := conversation.reasoning_effort:
        variables = {"reasoning_effort": effort, "enable_thinking": effort != "none"}
    variables |= conversation.template_kwargs
    if conversation.enable_thinking is not None:
        if conversation.template_kwargs.get("enable_thinking") not in (None, conversation.enable_thinking):
            names = "`enable_thinking` and `chat_template_kwargs.enable_thinking`"
            raise Invalid(f"{names} mean the same, so they cannot differ", "enable_thinking")
        variables["enable_thinking"] = conversation.enable_thinking
    return variables
