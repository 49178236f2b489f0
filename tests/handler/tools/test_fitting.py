"""Conversations as agents send them, through templates that are as strict as Gemma's and Mistral's."""

import pytest

from mainstay.handler.errors import TemplateFailed
from tests.handler.input.test_chat_template import NO_SYSTEM, PLAIN, prompt, template

_ALTERNATING = """{%% for m in messages if %s %%}\
{{ raise_exception('must alternate') if (m.role == 'user') != (loop.index0 is even) }}\
{{ raise_exception('empty') if m.role == 'assistant' and not m.content }}{%% endfor %%}"""
GEMMA_2 = _ALTERNATING % "true" + NO_SYSTEM
FIRST_SYSTEM = """{% for m in messages %}\
{% if loop.first or m.role != 'system' %}[{{ m.role }}]{{ m.content }}{% endif %}{% endfor %}"""
# It counts no call or result as a turn, and has the system's text only in a last message of the user's.
MISTRAL = (
    _ALTERNATING % "m.role in ('user', 'assistant') and not m.tool_calls"
    + """{{ tools | length if tools }}{% for m in messages if m.role != 'system' %}[{{ m.role }}]\
{{ messages[0].content + '|' if loop.last and m.role == 'user' and messages[0].role == 'system' }}{{ m.content }}\
{% for c in m.tool_calls %}[TOOL_CALLS]{{ c.function.name }}[ARGS]{{ c.function.arguments | tojson }}{% endfor %}\
{% endfor %}"""
)
ROLES = {"s": "system", "d": "developer", "u": "user", "a": "assistant", "t": "tool"}
CALL = {"role": "assistant", "tool_calls": [{"id": "1", "function": {"name": "f", "arguments": "{}"}}]}
WRITTEN = '<tool_call>[{"name": "f", "arguments": {}}]</tool_call>'


def messages(outline):
    """Each word is a role's initial and a text, or `call`."""
    return [CALL if word == "call" else {"role": ROLES[word[0]], "content": word[1:]} for word in outline.split()]


@pytest.mark.parametrize(
    ("source", "outline", "wanted"),
    [
        (PLAIN, "a1 s2 u3 u4 d5", "[assistant]1[system]2[user]3[user]4[system]5"),
        (FIRST_SYSTEM, "s1 u2 u3 d4", "[system]1\n\n4[user]2[user]3"),
        (FIRST_SYSTEM, "uyes a2 syes", "[system]yes[user]yes[assistant]2"),
        (GEMMA_2, "s1 u2 a3 d4 u5", "[user]1\n\n4\n\n2[assistant]3[user]5"),
        (GEMMA_2, "u1 u2 a3 a4 u5", "[user]1\n\n2[assistant]3\n\n4[user]5"),
        (GEMMA_2, "a1 u2", "[user][assistant]1[user]2"),
        (GEMMA_2, "s1 a2 u3", "[user]1[assistant]2[user]3"),
        (GEMMA_2, "s1", "[user]1"),
        (GEMMA_2, "u1 a u2", "[user]1\n\n2"),
        (GEMMA_2, "u1 call t2 u3", f"[user]1[assistant]{WRITTEN}[user]<tool_response>2</tool_response>\n\n3"),
        (MISTRAL, "s1 u2", "[user]1|2"),
        (MISTRAL, "s1 u2 call t3", "[user]1\n\n2[assistant][TOOL_CALLS]f[ARGS]{}[tool]3"),
        (MISTRAL, "u1 call t2 u3", "[user]1[assistant][TOOL_CALLS]f[ARGS]{}[tool]2[assistant]OK.[user]3"),
        (MISTRAL, "u1 call u2", "[user]1[assistant][TOOL_CALLS]f[ARGS]{}[assistant]OK.[user]2"),
    ],
)
def test_a_conversation_is_changed_only_as_far_as_its_template_needs(source, outline, wanted):
    assert prompt(template(source), messages=messages(outline), tools=None) == wanted


def test_an_error_is_that_of_the_conversation_as_it_was_sent():
    source = "{{ raise_exception('first is ' + messages[0].role) }}"
    with pytest.raises(TemplateFailed, match="first is system"):
        prompt(template(source), messages=messages("s1 u2"), tools=None)
