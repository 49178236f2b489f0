"""The model's chat template, and what it knows of tools."""

from collections.abc import Mapping
from functools import cached_property
from os.path import commonprefix
from typing import Any

from transformers.utils.chat_template_utils import render_jinja_template

from mainstay.engine.protocol.model_info import ModelInfo
from mainstay.handler.errors import Invalid, TemplateFailed
from mainstay.handler.input.control_tokens import unmarked
from mainstay.handler.tools import history
from mainstay.handler.tools.formats import FORMATS, PROMPTED, format_of
from mainstay.handler.tools.history import Message
from mainstay.handler.tools.parser import END_THINK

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
_PROBE = "mainstay_probe"
_USER = {"role": "user", "content": "Hello"}


class Template:
    def __init__(self, card: ModelInfo, tool_format: str) -> None:
        self._card = card
        self._for_tools = card.tool_template or card.chat_template
        self.thinks = END_THINK in (card.chat_template or "")
        own = format_of(self._for_tools or "") if tool_format == "auto" else tool_format
        function = {"name": _PROBE, "description": "", "parameters": {"type": "object", "properties": {}}}
        self.knows_tools = bool(own) and self._shows_probe(
            [_USER], [{"type": "function", "function": function}], self._for_tools
        )
        self.format_name = own if own and (self.knows_tools or tool_format != "auto") else PROMPTED
        self.format = FORMATS[self.format_name]

    def render(
        self,
        messages: list[Message],
        tools: list[Message],
        add_generation_prompt: bool,
        continue_final_message: bool,
        variables: Mapping[str, Any],
    ) -> str:
        if reserved := sorted(_RESERVED & variables.keys()):
            raise Invalid(f"`chat_template_kwargs` cannot set `{reserved[0]}`", "chat_template_kwargs")
        ending = {"add_generation_prompt": add_generation_prompt, "continue_final_message": continue_final_message}
        if tools or any(each["role"] == "tool" or "tool_calls" in each for each in messages):
            try:
                if self.knows_tools:
                    native = history.for_template(messages, self.format)
                    return self._render(self._for_tools, native, {**variables, **ending, "tools": tools or None})
            except TemplateFailed:
                # Hermes's fails without tools, and on some schemas. If it takes these, the messages are at fault.
                if self._shows_probe([_USER | {"content": _PROBE}], tools or None, self._for_tools):
                    raise
            messages = history.as_plain_text(messages, tools, self.format, self._takes_system)
        return self._render(self._card.chat_template, messages, {**variables, **ending})

    def shared_start(
        self, prompt: str, system: list[Message], tools: list[Message], variables: Mapping[str, Any]
    ) -> str:
        """Return the start of `prompt` that any conversation with these system messages and tools would have."""
        try:
            other = self.render([*system, _USER | {"content": _PROBE}], tools, True, False, variables)
        except TemplateFailed:
            return ""
        before_the_turn, found, _ = unmarked(other).partition(_PROBE)
        return commonprefix([prompt, before_the_turn]) if found else ""  # noqa: RUF071 (these are texts, not paths)

    @cached_property
    def _takes_system(self) -> bool:
        return self._shows_probe([{"role": "system", "content": _PROBE}, _USER], None, self._card.chat_template)

    def _shows_probe(self, messages: list[Message], tools: list[Message] | None, template: str | None) -> bool:
        try:
            return _PROBE in self._render(template, messages, {"tools": tools})
        except TemplateFailed:
            return False

    def _render(self, template: str | None, messages: list[Message], variables: dict[str, Any]) -> str:
        if template is None:
            raise TemplateFailed("this model has no chat template; send a prompt instead of `messages`")
        variables = self._card.special_tokens | variables
        try:
            rendered, _ = render_jinja_template(  # type: ignore[str-unpack]
                [messages], chat_template=template, **variables
            )
        except Exception as error:  # a template is a program, and can fail in any way
            # Later lines quote the conversation, and this message is logged.
            raise TemplateFailed(unmarked(str(error)).partition("\n")[0].partition("Final message")[0]) from error
        return str(rendered[0])
