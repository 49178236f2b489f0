"""Which tools are held to their schemas, and what a model may still write beside them."""

import json
from dataclasses import replace
from functools import cache

import pytest
from llguidance import LLMatcher

from mainstay.engine.protocol.model_info import ModelInfo
from mainstay.handler.errors import Invalid
from mainstay.handler.input import request_grammar as module
from mainstay.handler.input.request import GenerateRequest
from mainstay.handler.input.request_grammar import request_grammar
from mainstay.handler.input.tokenizer import Tokenizer
from mainstay.handler.input.tool_choice import (
    AllowedTools,
    Function,
    NamedToolChoice,
    Tool,
    ToolName,
    resolve_tool_choice,
)
from mainstay.handler.tools.formats import FORMATS
from mainstay.handler.tools.parser import ParserConfig
from tests.handler.tools.families import byte_tokenizer

# As LangGraph and Strands write a tool: with no `strict` and no `additionalProperties`.
STOCK = {
    "type": "object",
    "properties": {"days": {"type": "integer"}, "city": {"type": "string"}},
    "required": ["city"],
}
UNREADABLE = {"type": "object", "properties": {"a": {"$ref": "other.json"}}}
IMPOSSIBLE = {"type": "object", "properties": {"a": {"enum": []}}, "required": ["a"]}
HELD = [name for name, format in FORMATS.items() if module.can_hold_unasked(format)]


@cache
def tokenizer_of(format, special=True):
    markers = {*FORMATS[format].markers, *ParserConfig(framing=FORMATS[format].framing).markers, "<think>", "</think>"}
    backend = byte_tokenizer(sorted(markers) if special else [], special=special)
    return Tokenizer(backend, ModelInfo(None, None, backend.get_vocab_size(), frozenset({256}), None, {}))


def grammar_for(*schemas, choice="auto", strict=None, format="hermes", special=True, is_disabled=False, **request):
    """The tools are `f`, `g` and so on, and the first may be strict."""
    names = "fgh"
    tools = [Tool(Function(names[n], parameters=each, strict=strict and not n)) for n, each in enumerate(schemas)]
    tool_choice = resolve_tool_choice(tools, choice)
    framing = FORMATS[format].framing
    config = ParserConfig("maybe" if framing else "no", FORMATS[format], tool_choice.schemas, framing=framing)
    params = GenerateRequest(prompt="", prompt_field="", tool_choice=tool_choice, parser_config=config, **request)
    tokenizer = tokenizer_of(format, special)
    grammar = request_grammar(params, tokenizer, is_disabled, lambda: False)
    return grammar and (grammar, tokenizer)


def allows(compiled, text):
    grammar, tokenizer = compiled
    matcher = LLMatcher(tokenizer._llguidance, grammar.text, log_level=0)
    return matcher.consume_tokens(tokenizer.encode(text)) and matcher.is_accepting()


def call(arguments, name="f"):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


@pytest.mark.parametrize("special", [True, False])
@pytest.mark.parametrize("format", HELD)
def test_a_stock_tool_is_held_by_default_with_its_keys_in_any_order(format, special):
    grammar = grammar_for(STOCK, format=format, special=special)

    def allows_calls(*all_arguments):
        return allows(grammar, replace(FORMATS[format], writer=None).write([("f", each) for each in all_arguments]))

    assert allows_calls({"city": "Paris", "days": 2}, {"days": 2, "city": "Cork"})
    for wrong in ({"properties": {"city": "Paris"}}, {"days": 2}, {"city": 1}, {"city": "Paris", "more": 1}):
        assert not allows_calls(wrong)
    assert not allows_calls({"city": "Paris"}, {})


@pytest.mark.parametrize("special", [True, False])
@pytest.mark.parametrize(
    ("format", "text"),
    [
        ("hermes", 'So.<tool_call>{"name":"f","arguments":%s}</tool_call> Done.'),
        ("hermes", '<think>Hm</think><tool_call> [ {\n  "name" : "f",\n  "parameters": %s'),
        ("llama3", '<think>Hm</think>\n<|python_tag|>{"name": "f", "arguments": %s}'),
        ("harmony", " to=functions.f<|channel|>commentary json<|message|>%s"),
        (
            "harmony",
            "<|channel|>analysis<|message|><|end|><|start|><|channel|>analysis to=functions.f code<|message|>%s",
        ),
    ],
)
def test_a_call_is_held_however_it_is_laid_out(format, text, special):
    grammar = grammar_for(STOCK, format=format, special=special)
    assert [allows(grammar, text % arguments) for arguments in ('{"city":"Paris"}', '{"city":1}')] == [True, False]


@pytest.mark.parametrize(
    ("format", "text"),
    [
        ("hermes", 'Write <tool_call> and then {"name": "f", "about": "it"}. <think>'),
        ("hermes", call("{}", name="f2")),
        ("smollm2", "<tool_call>[]</tool_call>"),
        ("llama3", '{"name": "Ada", "age": 36}'),
        ("harmony", "<|channel|>analysis<|message|>I could, with to=functions.f, ask."),
        ("harmony", "<|channel|>commentary to=functions.f2<|message|>{}"),
    ],
)
def test_what_is_no_call_of_a_tool_stays_free(format, text):
    assert allows(grammar_for(STOCK, format=format), text)


def test_nested_keys_may_come_in_any_order_but_only_once():
    stops = {"anyOf": [{"type": "array", "items": {"$ref": "#/$defs/stop"}}, {"type": "null"}]}
    grammar = grammar_for({"properties": {"stops": stops, "free": {"properties": {}}}, "$defs": {"stop": STOCK}})
    assert allows(grammar, call('{"free": {"a": 1}, "stops": [{"city": "a", "days": 1}, {"days": 1, "city": "b"}]}'))
    assert not allows(grammar, call('{"stops": [{"city": "a", "city": "b"}]}'))


def test_keys_may_come_in_any_order_in_a_union_at_the_root():
    grammar = grammar_for(
        {"anyOf": [{"$ref": "#/$defs/stop"}, {"type": "object", "required": ["x"]}], "$defs": {"stop": STOCK}}
    )
    assert [allows(grammar, call(each)) for each in ('{"city": "a", "days": 1}', '{"x": 1}', "{}")] == [
        True,
        True,
        False,
    ]


def test_a_strict_tool_keeps_its_order_and_its_neighbour_is_held_too():
    grammar = grammar_for(STOCK, STOCK, strict=True)
    reordered = json.dumps({"city": "Paris", "days": 2})
    calls = (call(reordered), call(reordered, "g"), call("{}", "g"))
    assert [allows(grammar, text) for text in calls] == [False, True, False]


@pytest.mark.parametrize("choice", ["auto", "required", "f"])
def test_a_tool_with_no_properties_takes_no_arguments(choice):
    empty = {"type": "object", "properties": {}}
    copied = call('{"argument_name": "value"}')
    assert [allows(grammar_for(empty, choice=choice), text) for text in (call("{}"), copied)] == [True, False]
    assert allows(grammar_for(empty | {"additionalProperties": True}, choice=choice), copied)


@pytest.mark.parametrize("bad", [UNREADABLE, IMPOSSIBLE])
def test_a_tool_that_cannot_be_held_fails_the_request_only_if_it_is_strict(bad):
    assert grammar_for(bad) is None
    grammar = grammar_for(bad, STOCK)
    assert (list(grammar[0].schemas), allows(grammar, call("{}")), allows(grammar, call("{}", "g"))) == (
        ["g"],
        True,
        False,
    )
    for demand in ({"strict": True}, {"choice": "required"}):
        with pytest.raises(Invalid, match="at `#/properties/a` of the tool `f`"):
            grammar_for(bad, STOCK, **demand)


def test_where_calls_cannot_be_held_unasked_they_are_free(monkeypatch):
    assert grammar_for(STOCK, format="qwen3-coder") is None
    assert grammar_for(STOCK, ignore_eos=True) is None
    assert grammar_for(STOCK, is_disabled=True) is None
    with pytest.raises(Invalid, match="DISABLE_GRAMMAR_SUPPORT"):
        grammar_for(STOCK, is_disabled=True, strict=True)
    monkeypatch.setattr(module, "OPTIONAL_SECONDS", 0)
    assert grammar_for(STOCK) is None
    monkeypatch.setattr(module, "STRICT_SECONDS", 0)
    with pytest.raises(Invalid, match="take too long"):
        grammar_for(STOCK, strict=True)


@pytest.mark.parametrize("mode", ["auto", "required"])
def test_only_the_allowed_tools_can_be_called(mode):
    grammar = grammar_for(STOCK, STOCK, choice=NamedToolChoice(allowed_tools=AllowedTools(mode, [ToolName(name="g")])))
    texts = (call('{"city": "a"}', "g"), call('{"city": "a"}'), "No.")
    assert [allows(grammar, text) for text in texts] == [True, False, mode == "auto"]
    with pytest.raises(Invalid, match="must name one of the `tools`"):
        grammar_for(STOCK, choice=NamedToolChoice(allowed_tools=AllowedTools(mode, [ToolName(name="other")])))
