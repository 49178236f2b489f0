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
from mainstay.handler.tools.formats import FALLBACK_FORMAT, FORMATS, detect_format
from mainstay.handler.tools.history import TemplateMessage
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
# To learn whether a template renders a part of its input, this is put there and looked for in the prompt.
_PROBE = "mainstay_probe"
_PROBE_TOOL = {
    "type": "function",
    "function": {"name": _PROBE, "description": "", "parameters": {"type": "object", "properties": {}}},
}
_USER = {"role": "user", "content": "Hello"}


class ChatTemplate:
    """Renders conversations. Where the template knows no tools, they are written into the messages as text."""

    def __init__(self, model_info: ModelInfo, tool_format: str) -> None:
        self._model_info = model_info
        self._tool_template = model_info.tool_template or model_info.chat_template
        self.supports_thinking = END_THINK in (model_info.chat_template or "")
        name = detect_format(self._tool_template or "") if tool_format == "auto" else tool_format
        self.knows_tools = bool(name) and self._shows_probe([_USER], [_PROBE_TOOL], self._tool_template)
        self.format_name = name if name and (self.knows_tools or tool_format != "auto") else FALLBACK_FORMAT
        self.tool_format = FORMATS[self.format_name]

    def render(
        self,
        messages: list[TemplateMessage],
        tools: list[dict[str, Any]],
        add_generation_prompt: bool,
        continue_final_message: bool,
        variables: Mapping[str, Any],
    ) -> str:
        if reserved := sorted(_RESERVED & variables.keys()):
            raise Invalid(f"`chat_template_kwargs` cannot set `{reserved[0]}`", "chat_template_kwargs")
        ending = {"add_generation_prompt": add_generation_prompt, "continue_final_message": continue_final_message}
        if tools or any(message["role"] == "tool" or "tool_calls" in message for message in messages):
            try:
                if self.knows_tools:
                    native = history.for_template(messages, self.tool_format)
                    return self._render(self._tool_template, native, {**variables, **ending, "tools": tools or None})
            except TemplateFailed:
                # Hermes's fails without tools, and on some schemas. If it takes these, the messages are at fault.
                if self._shows_probe([_USER | {"content": _PROBE}], tools or None, self._tool_template):
                    raise
            messages = history.as_plain_text(messages, tools, self.tool_format, self._takes_system)
        return self._render(self._model_info.chat_template, messages, {**variables, **ending})

    def shared_prefix(
        self, prompt: str, system: list[TemplateMessage], tools: list[dict[str, Any]], variables: Mapping[str, Any]
    ) -> str:
        """Return the start of `prompt` that any conversation with these system messages and tools would have."""
        try:
            other = self.render(
                [*system, _USER | {"content": _PROBE}],
                tools,
                add_generation_prompt=True,
                continue_final_message=False,
                variables=variables,
            )
        except TemplateFailed:
            return ""
        before_the_turn, probe, _ = unmarked(other).partition(_PROBE)
        return commonprefix([prompt, before_the_turn]) if probe else ""  # noqa: RUF071 (these are texts, not paths)

    @cached_property
    def _takes_system(self) -> bool:
        return self._shows_probe([{"role": "system", "content": _PROBE}, _USER], None, self._model_info.chat_template)

    def _shows_probe(
        self, messages: list[TemplateMessage], tools: list[dict[str, Any]] | None, template: str | None
    ) -> bool:
        try:
            return _PROBE in self._render(template, messages, {"tools": tools})
        except TemplateFailed:
            return False

    def _render(self, template: str | None, messages: list[TemplateMessage], variables: dict[str, Any]) -> str:
        if template is None:
            raise TemplateFailed("this model has no chat template; send a prompt instead of `messages`")
        variables = self._model_info.special_tokens | variables
        try:
            rendered, _ = render_jinja_template(  # type: ignore[str-unpack]
                [messages], chat_template=template, **variables
            )
        except Exception as error:  # a template is a program, and can fail in any way
            # Later lines quote the conversation, and this message is logged.
            first_line = unmarked(str(error)).partition("\n")[0]
            raise TemplateFailed(first_line.partition("Final message")[0]) from error
        return str(rendered[0])
