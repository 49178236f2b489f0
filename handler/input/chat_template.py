"""The model's chat template, and what it knows of tools."""

import re
from collections.abc import Mapping, Sequence
from functools import cached_property
from os.path import commonprefix
from typing import Any, NamedTuple

from transformers.utils.chat_template_utils import render_jinja_template

from mainstay.engine.protocol.model_info import ModelInfo
from mainstay.handler.errors import Invalid, TemplateFailed
from mainstay.handler.input.control_tokens import unmarked
from mainstay.handler.input.images import parts
from mainstay.handler.input.images.source import ImageSource
from mainstay.handler.tools import history
from mainstay.handler.tools.detection import ToolSupport, adapt_history, detect_reasoning, detect_tools
from mainstay.handler.tools.fitting import fittings
from mainstay.handler.tools.formats import FORMATS
from mainstay.handler.tools.history import TemplateMessage
from mainstay.handler.tools.reasoning import REASONING_FORMATS, Thinking

# These are the renderer's own arguments, and not a caller's to set.
_RESERVED = {
    "messages",
    "conversations",
    "tools",
    "documents",
    "chat_template",
    "add_generation_prompt",
    "continue_final_message",
    "return_assistant_tokens_mask",
}
# To learn whether a template renders a part of its input, this is put there and looked for in the prompt.
_PROBE = "mainstay_probe"
_NUMBERED_PROBE = re.compile(rf"{_PROBE}_[0-9]+")
_USER = {"role": "user", "content": "Hello"}
_NO_THINK = "/no_think"


class Rendered(NamedTuple):
    """What a template made of a conversation."""

    text: str
    image_order: list[int]  # for each placeholder in the text, its image's index in the request


class ChatDefaults(NamedTuple):
    """The server's settings for every conversation."""

    variables: Mapping[str, Any] = {}  # of the template; a request's own win
    continues_final_message: bool = True  # one that is the assistant's, unless the request says otherwise
    separates_reasoning: bool = True


class ChatTemplate:
    """Renders conversations. What the template cannot render of tools is written into the messages as text."""

    def __init__(
        self,
        model_info: ModelInfo,
        tool_format: str,
        reasoning_format: str = "auto",
        defaults: ChatDefaults | None = None,
    ) -> None:
        self.defaults = defaults or ChatDefaults()
        self._model_info = model_info
        self._tool_template = model_info.tool_template or model_info.chat_template
        self._needs_parts = self._needs_tools = False
        if not self._try_render(model_info.chat_template, [_USER]):  # some fail unless `tools` is at least a list
            self._needs_tools = bool(self._try_render(model_info.chat_template, [_USER], tools=[]))
        if _PROBE not in self._try_render(model_info.chat_template, [_USER | {"content": _PROBE}]):
            # The templates of some models that see images read only a list of parts, and drop a string silently.
            self._needs_parts = True
            self._needs_parts = _PROBE in self._try_render(model_info.chat_template, [_USER | {"content": _PROBE}])
        source = model_info.chat_template or ""
        is_chosen = reasoning_format != "auto"
        self.reasoning = REASONING_FORMATS[reasoning_format] if is_chosen else detect_reasoning(source)
        self.tool_format, self.tool_support = detect_tools(
            self._tool_template or "", self._render_probe, None if tool_format == "auto" else FORMATS[tool_format]
        )
        self.format_name = self.tool_format.name
        self.supports_thinking = is_chosen or self.reasoning.sign in source or bool(self.tool_format.framing)

    def check_images(self, sources: Sequence[ImageSource]) -> None:
        """Refuse images if the model takes none."""
        if sources and not self._model_info.image_placeholder:
            reason = self._model_info.no_images_reason or "it takes only text"
            raise sources[0].refusal(f"cannot be shown, since the model is served without images: {reason}")

    def render(
        self,
        messages: list[TemplateMessage],
        tools: list[dict[str, Any]],
        add_generation_prompt: bool,
        continue_final_message: bool,
        variables: Mapping[str, Any],
        answer_schema: str = "",
    ) -> Rendered:
        if reserved := sorted(_RESERVED & variables.keys()):
            raise Invalid(f"`chat_template_kwargs` cannot set `{reserved[0]}`", "chat_template_kwargs")
        variables = self._with_own_names(variables)
        variables |= {"add_generation_prompt": add_generation_prompt, "continue_final_message": continue_final_message}
        messages = list(map(self.reasoning.for_template, messages))
        if variables.get("enable_thinking") is False and self._is_switched_by_text:
            messages = history.with_one_system_message([*messages, {"role": "system", "content": _NO_THINK}])
        if tools or any(message["role"] == "tool" or "tool_calls" in message for message in messages):
            rendered = self._render_with_tools(messages, tools, variables, answer_schema)
        else:
            adapted = adapt_history(messages, self.tool_format, self.tool_support)
            rendered = self._render_fitted(self._model_info.chat_template, adapted, variables)
        self._check_images_shown(messages, rendered)
        return rendered

    def thinking_after(self, prompt: str, prefilled: str | None) -> Thinking:
        """Return where a prompt leaves reasoning. `prefilled` is the start of the answer, if the caller gave one."""
        if framing := self.tool_format.framing:
            return framing.thinking_after(prompt) if prefilled is None else "no"
        return self.reasoning.thinking_after(prompt, prefilled) if self.defaults.separates_reasoning else "no"

    def shared_prefix(
        self,
        prompt: str,
        system: list[TemplateMessage],
        tools: list[dict[str, Any]],
        variables: Mapping[str, Any],
        answer_schema: str = "",
    ) -> str:
        """Return the start of `prompt` that any conversation with these system messages and tools would have."""
        try:
            other = self.render(
                [*system, _USER | {"content": _PROBE}],
                tools,
                add_generation_prompt=True,
                continue_final_message=False,
                variables=variables,
                answer_schema=answer_schema,
            )
        except TemplateFailed:
            return ""
        before_the_turn, probe, _ = unmarked(other.text).partition(_PROBE)
        if other.image_order:  # from an image on, the text no longer says what the tokens are
            before_the_turn = before_the_turn.partition(self._model_info.image_placeholder)[0]
        return commonprefix([prompt, before_the_turn]) if probe else ""  # noqa: RUF071 (these are texts, not paths)

    def _check_images_shown(self, messages: list[TemplateMessage], rendered: Rendered) -> None:
        """Refuse a prompt that lacks an image's placeholder. Those that a caller spelled have marks in them."""
        roles = [message["role"] for message in messages for _ in parts.image_indexes(message["content"])]
        if not roles:
            return
        shown = rendered.text.count(self._model_info.image_placeholder)
        if not shown == len(rendered.image_order) == len(roles):
            other_roles = " or ".join(f"`{role}`" for role in sorted(set(roles) - {"user"}))
            advice = f"; move those of {other_roles} messages to a `user` message" if other_roles else ""
            raise TemplateFailed(f"the chat template shows {shown} of the {len(roles)} images{advice}")

    def _render_with_tools(
        self,
        messages: list[TemplateMessage],
        tools: list[dict[str, Any]],
        variables: dict[str, Any],
        answer_schema: str,
    ) -> Rendered:
        """Render with all that the template supports, and with less where it fails on these tools.

        Several templates fail on some schemas, and Hermes's also fails without tools.
        """
        for support in dict.fromkeys([self.tool_support, self.tool_support._replace(lists_tools=False)]):
            if not (support.lists_tools or support.writes_calls):
                break
            listed = tools if tools and support.lists_tools else None
            try:
                adapted = self._adapted(messages, tools, support, answer_schema)
                return self._render_fitted(self._tool_template, adapted, variables | {"tools": listed})
            except TemplateFailed:
                if self._try_render(self._tool_template, [_USER], tools=listed):  # so the messages are at fault
                    raise
        adapted = self._adapted(messages, tools, ToolSupport(), answer_schema)
        return self._render_fitted(self._model_info.chat_template, adapted, variables)

    def _adapted(
        self, messages: list[TemplateMessage], tools: list[dict[str, Any]], support: ToolSupport, answer_schema: str
    ) -> list[TemplateMessage]:
        messages = adapt_history(messages, self.tool_format, support)
        if tools and not support.lists_tools:
            return history.with_tools_described(messages, tools, self.tool_format.write, answer_schema)
        if answer_schema:
            messages = history.with_answer_described(messages, answer_schema)
        if tools and support.needs_system:
            return history.with_one_system_message([*messages, {"role": "system", "content": ""}])
        return messages

    def _render_fitted(
        self, template: str | None, messages: list[TemplateMessage], variables: dict[str, Any]
    ) -> Rendered:
        """Render the first form of a conversation that the template takes without dropping a system message."""
        errors = []
        for fitted in fittings(messages):
            try:
                if self._shows_system_messages(template, fitted, variables):
                    return self._render(template, fitted, variables)
            except TemplateFailed as error:
                errors.append(error)
        raise errors[0]  # the last form has no system message to drop, so it has failed

    def _shows_system_messages(
        self, template: str | None, messages: list[TemplateMessage], variables: dict[str, Any]
    ) -> bool:
        """Tell whether the template shows each one, which may depend on all the other roles.

        Templates trim, escape and edit a text, so this is tried with a numbered probe in its place.
        """
        wanted = set()
        outline = []
        for index, message in enumerate(messages):
            content = message["content"] and "text"
            if message["role"] == "system" and message["content"].strip():
                content = f"{_PROBE}_{index}"
                wanted.add(content)
            outline.append(message | {"content": content})
        return not wanted or wanted <= set(_NUMBERED_PROBE.findall(self._render(template, outline, variables).text))

    def _with_own_names(self, variables: Mapping[str, Any]) -> dict[str, Any]:
        """Return the variables with the reasoning switch and effort as this model's template knows them."""
        own = dict(variables)
        enable_thinking = own.get("enable_thinking")
        if isinstance(enable_thinking, bool):
            own.setdefault("thinking", enable_thinking)  # DeepSeek's and Granite's name for it
        effort = own.get("reasoning_effort", "none" if enable_thinking is False else None)
        if isinstance(effort, str) and effort in self.tool_format.efforts:
            own["reasoning_effort"] = self.tool_format.efforts[effort]
        return own

    @cached_property
    def _is_switched_by_text(self) -> bool:
        """Whether only `/no_think` in a message turns reasoning off, as with Nemotron Nano 2."""
        template = self._model_info.chat_template
        if _NO_THINK not in (template or ""):
            return False
        on, off = (
            self._try_render(template, [_USER], add_generation_prompt=True, enable_thinking=enabled)
            for enabled in (True, False)
        )
        return on == off

    def _render_probe(self, messages: list[TemplateMessage], tools: list[dict[str, Any]] | None) -> str:
        messages = list(map(self.reasoning.for_template, messages))
        return self._try_render(self._tool_template, messages, tools=tools, add_generation_prompt=True)

    def _try_render(self, template: str | None, messages: list[TemplateMessage], **variables: Any) -> str:
        try:
            return self._render(template, messages, variables).text
        except TemplateFailed:
            return ""

    def _render(self, template: str | None, messages: list[TemplateMessage], variables: dict[str, Any]) -> Rendered:
        if template is None:
            raise TemplateFailed("this model has no chat template; send a prompt instead of `messages`")
        variables = self._model_info.special_tokens | variables
        if self._needs_tools:
            variables["tools"] = variables.get("tools") or []
        image_order = [index for message in messages for index in parts.image_indexes(message["content"] or "")]
        messages = list(map(self._with_parts, messages))
        try:
            rendered, _ = render_jinja_template(  # type: ignore[str-unpack]
                [messages], chat_template=template, **variables
            )
        except Exception as error:  # a template is a program, and can fail in any way
            # Later lines quote the conversation, and this message is logged.
            first_line = unmarked(str(error)).partition("\n")[0]
            raise TemplateFailed(first_line.partition("Final message")[0]) from error
        return Rendered(str(rendered[0]), image_order)

    def _with_parts(self, message: TemplateMessage) -> TemplateMessage:
        content = message["content"] or ""
        if self._needs_parts or parts.image_indexes(content):
            return message | {"content": parts.split(content)}
        return message
