"""Conversations with tools, through small templates that have the habits of the real ones."""

import pytest
from tokenizers import Tokenizer, models

from mainstay.container.config import settings
from mainstay.engine.protocol.model_info import ModelInfo
from mainstay.handler.api.body import convert
from mainstay.handler.api.openai.chat import ChatBody
from mainstay.handler.errors import TemplateFailed
from mainstay.handler.input.chat import render
from mainstay.handler.input.chat_template import ChatTemplate
from mainstay.handler.input.control_tokens import ControlTokens
from mainstay.handler.tools.formats import FORMATS
from mainstay.handler.tools.reasoning import REASONING_FORMATS

PLAIN = "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}"
NO_SYSTEM = "{{ raise_exception('no system') if messages[0].role == 'system' }}" + PLAIN
LISTING = "{{ tools | tojson if tools }}" + PLAIN
NATIVE = """{{ tools | map(attribute='function.name') | join(',') if tools }}\
{% for m in messages %}[{{ m.role }}]{{ m.content }}{% if 'tool_calls' in m %}{% for c in m.tool_calls %}\
({{ c.id }} {{ c.function.name }} {{ c.function.arguments.values() | join }}){% endfor %}{% endif %}\
{% if m.role == 'tool' %}({{ m.tool_call_id }} {{ m.name }}){% endif %}{% endfor %}"""

TOOLS = [{"type": "function", "function": {"name": "tide", "parameters": {"type": "object"}}}]
CALLS = [
    {"id": "call_one", "type": "function", "function": {"name": "tide", "arguments": '{"port": "Brest"}'}},
    {"id": "a1B2c3D4e", "type": "function", "function": {"name": "tide", "arguments": {"port": "Cork"}}},
]
HISTORY = [
    {"role": "user", "content": "When?", "tool_calls": []},
    {"role": "assistant", "content": None, "tool_calls": CALLS},
    {"role": "tool", "tool_call_id": "a1B2c3D4e", "content": "noon"},
    {"role": "tool", "tool_call_id": "call_one", "content": [{"type": "text", "text": "dawn"}]},
]


def template(text, setting="auto", for_tools=None):
    return ChatTemplate(ModelInfo(None, None, 1, frozenset(), text, {}, for_tools), setting)


def prompt(chosen, **body):
    tokens = ControlTokens(Tokenizer(models.BPE()), ModelInfo(None, None, 1, frozenset(), None, {}))
    return render(convert({"messages": HISTORY, "tools": TOOLS} | body, ChatBody).conversation(), chosen, tokens).text


@pytest.mark.parametrize(
    ("text", "setting", "wanted"),
    [
        (LISTING + "<tool_call>", "auto", ("hermes", True)),
        (LISTING + "<tool_call>\n<function=", "auto", ("qwen3-coder", True)),
        (LISTING + "[TOOL_CALLS]", "auto", ("mistral-array", True)),
        (LISTING + "[TOOL_CALLS][ARGS]", "auto", ("mistral", True)),
        (LISTING + "ipython parameters", "auto", ("llama3", True)),
        (NATIVE + "<tool_call>", "auto", ("smollm2", False)),  # its calls are not those of any parser
        (PLAIN + "<|channel|>final", "auto", ("harmony", False)),
        (NATIVE + "<tool_call>", "llama3", ("llama3", True)),
        (NATIVE, "auto", ("smollm2", False)),
        (PLAIN + "<tool_call>", "auto", ("smollm2", False)),
        (PLAIN, "hermes", ("hermes", False)),
        (None, "auto", ("smollm2", False)),
    ],
)
def test_the_format_follows_the_template_unless_it_is_set(text, setting, wanted):
    chosen = template(text, setting)
    assert (chosen.format_name, chosen.tool_support.lists_tools) == wanted


def test_history_reaches_a_template_with_its_arguments_parsed():
    chosen = template(PLAIN, "hermes", for_tools=NATIVE)
    assert prompt(chosen) == (
        "tide[user]When?[assistant](call_one tide Brest)(a1B2c3D4e tide Cork)"
        "[tool]noon(a1B2c3D4e tide)[tool]dawn(call_one tide)"
    )
    assert prompt(chosen, tools=[], messages=HISTORY[:1]) == "[user]When?"


def test_mistral_gets_ids_of_nine_characters_alike_on_both_sides():
    text = prompt(template(NATIVE, "mistral"))
    short = text.partition("[assistant](")[2][:10]
    assert (short[:9].isalnum(), short[9], text.count(short), text.count("a1B2c3D4e")) == (True, " ", 2, 2)


def test_llama_gets_one_call_a_turn_each_with_its_result():
    assert prompt(template(NATIVE, "llama3")) == (
        "tide[user]When?[assistant](a1B2c3D4e tide Cork)[tool]noon(a1B2c3D4e tide)"
        "[assistant](call_one tide Brest)[tool]dawn(call_one tide)"
    )


@pytest.mark.parametrize(("text", "first"), [(PLAIN, "[system]You have"), (NO_SYSTEM, "[user]You have")])
def test_a_template_that_knows_no_tools_gets_them_as_text(text, first):
    written = prompt(template(text), tool_prompt="Be brief.")
    assert written.startswith(first)
    assert '<tools>[{"type": "function", "function": {"name": "tide"' in written
    assert written.endswith(
        'When?\n---\nBe brief.[assistant]<tool_call>[{"name": "tide", "arguments": {"port": "Brest"}}, '
        '{"name": "tide", "arguments": {"port": "Cork"}}]</tool_call>'
        "[user]<tool_response>noon</tool_response>\n<tool_response>dawn</tool_response>"
    )


def test_variables_and_earlier_reasoning_reach_the_template():
    chosen = template("{{ enable_thinking }} {{ mood }} {{ messages[0].reasoning_content }}")
    body = {"tools": None, "messages": [{"role": "assistant", "reasoning": "Hm"}, {"role": "user", "content": ""}]}
    assert prompt(chosen, **body, reasoning_effort="none", chat_template_kwargs={"mood": "calm"}) == "False calm Hm"


def test_tools_that_the_template_cannot_write_go_as_text_and_bad_messages_still_fail():
    loop = "{% for t in tools %}{{ t.function.name + t.function.parameters.get('title', '') }}{% endfor %}"
    picky = "{{ raise_exception('no tool first') if messages[0].role == 'tool' }}"
    chosen = template(PLAIN, "hermes", for_tools=picky + loop + PLAIN)
    odd = [{"function": {"name": "tide", "parameters": {"title": 1}}}]
    assert "<tool_response>noon" in prompt(chosen, tools=None)
    assert prompt(chosen, tools=odd).startswith("[system]You have")
    with pytest.raises(TemplateFailed, match="no tool first"):
        prompt(chosen, messages=HISTORY[2:])


def test_system_messages_become_one_with_the_tools_in_it():
    messages = [{"role": "system", "content": "One."}, {"role": "developer", "content": "Two."}, HISTORY[0]]
    assert prompt(template(PLAIN), messages=messages).startswith("[system]One.\n\nTwo.\n\nYou have")


def test_a_template_that_reads_only_parts_gets_text_as_a_part():
    chosen = template("{% for m in messages %}[{% for part in m.content %}{{ part.text }}{% endfor %}]{% endfor %}")
    assert prompt(chosen, tools=None, messages=HISTORY[:1]) == "[When?]"


def test_a_schema_that_the_template_fails_on_leaves_the_history_in_its_own_form():
    picky = "{% for t in tools or [] %}{{ t.function.parameters.get('title', '') + '' }}{% endfor %}"
    text = prompt(
        template(picky + NATIVE, "hermes"), tools=[{"function": {"name": "tide", "parameters": {"title": 1}}}]
    )
    assert text.startswith("[system]You have")
    assert "(call_one tide Brest)" in text


def test_the_settings_name_every_format():
    assert (sorted(FORMATS), sorted(REASONING_FORMATS)) == ([*settings.TOOL_FORMATS], [*settings.REASONING_FORMATS])


def test_the_reasoning_format_can_be_set():
    chosen = ChatTemplate(ModelInfo(None, None, 1, frozenset(), PLAIN, {}), "auto", "mistral")
    assert (chosen.supports_thinking, chosen.thinking_after("Hi[THINK]", None)) == (True, "begun")


def test_a_template_that_lists_tools_only_in_a_system_message_gets_one():
    chosen = template("{{ tools | tojson if messages[0].role == 'system' }}" + PLAIN + "<tool_call>")
    assert prompt(chosen, messages=HISTORY[:1]).endswith("}}}][system][user]When?<tool_call>")


def test_a_template_that_cannot_do_without_tools_gets_an_empty_list():
    assert prompt(template("{{ tools | length }}" + PLAIN), tools=None, messages=HISTORY[:1]) == "0[user]When?"


def test_a_call_that_is_written_only_without_content_proves_the_format():
    call = "<tool_call>{{ m.tool_calls[0].function | tojson }}</tool_call>"
    chosen = template(PLAIN + "{% for m in messages if m.content is none %}" + call + "{% endfor %}")
    assert (chosen.format_name, prompt(chosen).count('"port": "')) == ("hermes", 2)
