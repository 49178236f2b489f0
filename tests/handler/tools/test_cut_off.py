"""Whatever arguments the server has written, it takes back."""

import json

import pytest

from mainstay.handler.input.messages import FunctionCall, Message, MessageToolCall, template_messages
from mainstay.handler.tools.formats import FORMATS
from tests.handler.tools.families import FAMILIES, write
from tests.handler.tools.test_families import ASK, TOOLS, prompt
from tests.handler.tools.test_parser import read


def taken_back(arguments):
    [message] = template_messages([Message("assistant", tool_calls=[MessageToolCall(FunctionCall("f", arguments))])])
    return message["tool_calls"][0]["function"]["arguments"]


@pytest.mark.parametrize(
    ("text", "wanted"),
    [
        ("", {}),
        ("{", {}),
        ('{"a": 1, "b', {"a": 1}),
        ('{"a": 1, "b": ', {"a": 1}),
        ('{"a": "x\\n\\"y, }', {"a": 'x\n"y, }'}),
        ('{"a": "x\\', {"a": "x"}),
        ('{"a": "\\ud83e\\udd8a\\ud83e\\udd', {"a": "🦊"}),
        ('{"a": [1, {"b": null}, [2.5, tr', {"a": [1, {"b": None}, [2.5, "tr"]]}),
        ('{"a": "C:\\dock\nline", "b": Brest, "c": 1,}', {"a": "C:\\dock\nline", "b": "Brest", "c": 1}),
    ],
)
def test_all_that_there_is_of_the_arguments_is_kept(text, wanted):
    assert taken_back(text) == wanted


def test_nesting_is_cut_at_the_limit():
    assert json.dumps(taken_back('{"a": ' + "[" * 5000)).count("[") == 127


@pytest.mark.slow
@pytest.mark.parametrize("format", FORMATS)
def test_a_call_that_is_cut_anywhere_is_taken_back(format):
    text = write(format, [("tide", {"port": 'B"🦊\n', "days": 12, "more": [{"a": True}]})])
    ports = set()
    for end in range(len(text)):
        for _, arguments in read([text[:end]], format, natural=False)["calls"]:
            ports.add(taken_back(arguments).get("port", ""))
    assert {"B", 'B"🦊\n'} <= ports


@pytest.mark.parametrize("name", FAMILIES)
def test_the_conversation_goes_on_after_a_cut_off_call(name):
    call = {"id": "1", "function": {"name": "tide", "arguments": '{"port": "Bres'}}
    assert "Bres" in prompt(name, messages=[*ASK, {"role": "assistant", "tool_calls": [call]}, *ASK], tools=TOOLS)
