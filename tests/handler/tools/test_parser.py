"""However a model's text is cut into tokens, the parts join to the same calls, and to the ones that were written."""

import ast
import json
import random
import re
import sys
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mainstay.handler.tools.formats import FORMATS
from mainstay.handler.tools.parser import OutputParser, ParserConfig
from mainstay.handler.tools.reasoning import REASONING_FORMATS, THINK
from tests.handler.tools.families import DSML, write

TIDE = {"tide": {"properties": {"port": {"type": "string"}, "days": {"type": "integer"}, "a": {"type": "string"}}}}
MARKERS = [
    "<tool_call>",
    "</tool_call>",
    "[TOOL_CALLS]",
    "[ARGS]",
    "<|python_tag|>",
    "</think>",
    "</parameter>",
    "<function=",
    "</arg_value>",
    "<|end|>",
    "<tool_call|>",
]
_JSON_TYPES = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}


def parser_of(format, schemas=TIDE, **config):
    if format and FORMATS[format].framing:
        config = {"thinking": "maybe", "framing": FORMATS[format].framing} | config
    return OutputParser(ParserConfig(format=FORMATS.get(format), schemas=schemas, **config))


def read(pieces, format=None, schemas=TIDE, natural=True, **config):
    parser = parser_of(format, schemas, **config)
    parts = [part for piece in pieces for part in parser.add(piece)] + parser.close(natural)

    def joined(kind, call=0):
        return "".join(part.text for part in parts if (part.kind, part.call_index) == (kind, call))

    calls = [(joined("name", call), joined("arguments", call)) for call in range(parser.output.calls_begun)]
    assert sum(part.kind == "name" for part in parts) == len(calls)
    cut = parser.output.calls_completed < parser.output.calls_begun
    return {"reasoning": joined("reasoning"), "content": joined("content"), "calls": calls, "cut": cut}


def read_however_cut(text, *given, step=1, **more):
    """Whole, a character at a time, and cut once at every place, or at every `step`."""
    whole = read([text], *given, **more)
    for pieces in [list(text), *([text[:at], text[at:]] for at in range(0, len(text), step))]:
        assert read(pieces, *given, **more) == whole
    return whole


def message(channel, text):
    return f"<|channel|>{channel}<|message|>{text}<|end|><|start|>assistant"


texts = st.lists(st.text(max_size=4) | st.sampled_from([*MARKERS, *'"\\\n{}[]<; ', "🦊", "é"]), max_size=4).map("".join)
scalars = texts | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False)
values = st.recursive(
    scalars,
    lambda inner: st.lists(inner | st.none(), max_size=2) | st.dictionaries(texts, inner, max_size=2),
    max_leaves=4,
)
names = st.sampled_from(["a", "b", "name", "arguments", "get_tide", "é"])
calls_by_name = st.dictionaries(names, st.dictionaries(names, values, max_size=3), min_size=1, max_size=3)


@pytest.mark.slow
@pytest.mark.parametrize("format", FORMATS)
@settings(max_examples=15, deadline=None, derandomize=True)
@given(calls_by_name, st.booleans(), st.sampled_from([None, 1]), st.sampled_from(["", "One moment <now>."]), st.data())
def test_calls_survive_every_cut(format, calls, ascii_only, indent, prose, data):
    schemas = {
        name: {"properties": {key: {"type": _JSON_TYPES[type(value)]} for key, value in arguments.items()}}
        for name, arguments in calls.items()
    }
    prose = prose if FORMATS[format].opening or format == "harmony" else ""
    reasoning = "" if FORMATS[format].framing and format != "harmony" else "Hm <tool_call>"
    text = f"<think>\nHm <tool_call>\n</think>\n\n{prose}\n" if reasoning else ""
    if format == "harmony":
        text = message("analysis", "Hm <tool_call>") + message("commentary", prose)
    text += write(format, calls.items(), ensure_ascii=ascii_only, indent=indent)
    whole = read_however_cut(text, format, schemas, step=11, thinking="maybe")
    assert [(name, json.loads(arguments)) for name, arguments in whole["calls"]] == list(calls.items())
    assert (whole["reasoning"], whole["content"], whole["cut"]) == (reasoning, prose, False)
    cuts = [0, *sorted(data.draw(st.lists(st.integers(0, len(text))))), len(text)]
    assert read([text[a:b] for a, b in pairwise(cuts)], format, schemas, thinking="maybe") == whole


@pytest.mark.parametrize("format", FORMATS)
def test_nonsense_reads_alike_however_cut_and_none_of_it_is_dropped(format):
    """The nonsense is a call in this format, with some of its words dropped and others put in."""
    rng = random.Random(0)
    words = re.findall(r"<[^<>]*>|\w+|.", write(format, [("tide", {"port": "a", "days": [2]})] * 2), re.DOTALL)
    strays = [*words, *MARKERS, *'{}[]()",:;\\\n >', *10 * "§"]
    for _ in range(30):
        mutated = words[: rng.randint(1, len(words))]
        for _ in range(rng.randint(1, 4)):
            at = rng.randrange(len(mutated) + 1)
            mutated[at : at + rng.randint(0, 1)] = rng.choices(strays, k=rng.randint(0, 2))
        text = "".join(mutated)
        whole = read([text], format)
        assert read(list(text), format) == whole, text
        if FORMATS[format].framing:  # whose headers are syntax, whatever is in them
            continue
        kept = whole["content"] + "".join(arguments for _, arguments in whole["calls"])
        assert kept.count("§") == text.count("§"), text
        assert whole["calls"] or "[]" in "".join(text.split()) or whole["content"] == text


@pytest.mark.parametrize(
    ("format", "tokens"),
    [
        ("hermes", ["<tool_call>\n", '{"name": "tide", "arguments": {"port": "Bre', 'st"}}\n</tool_call>']),
        ("mistral-array", ["[TOOL_CALLS]", '[{"name": "tide", "arguments": {"port": "Bre', 'st"}}]']),
    ],
)
def test_the_end_of_the_last_argument_is_not_lost(format, tokens):
    assert read(tokens, format)["calls"] == [("tide", '{"port": "Brest"}')]


def test_a_short_first_argument_name_does_not_break_mistral_s_json():
    tokens = ["[TOOL_CALLS]", '[{"', "name", '": "', "tide", '", "', "arguments", '": {"', "a", '": "', "a", '"}}]']
    assert read(tokens, "mistral-array")["calls"] == [("tide", '{"a": "a"}')]


@pytest.mark.parametrize("format", FORMATS)
def test_a_call_that_is_cut_off_never_looks_whole(format):
    text = write(format, [("tide", {"port": "Brest", "days": 12})])
    for end in range(text.index("port"), text.index("12") + 3):
        for natural in (False, True):
            got = read([text[:end]], format, natural=natural)
            if natural and re.search(r"(parameter|param|arg_value\S*|argument<\|sep\|)>\s*\Z", text[:end]):
                continue  # its closing tags may be missing
            assert (len(got["calls"]), got["cut"]) == (1, True), text[:end]
            with pytest.raises(json.JSONDecodeError):
                json.loads(got["calls"][0][1])


@pytest.mark.slow
@pytest.mark.parametrize("format", FORMATS)
def test_a_long_argument_streams_as_it_comes_in_linear_time(format):
    def work(repeats):
        text, steps = write(format, [("tide", {"port": 'a "<b>"\n' * repeats})]), 0
        parser, early = parser_of(format), []

        def count(*_):
            nonlocal steps
            steps += 1

        sys.setprofile(count)
        for at in range(0, text.rindex("<b>"), 3):
            early += parser.add(text[at : at + 3])
            assert len(parser._cursor._text) < 100
        sys.setprofile(None)
        assert "".join(part.text for part in early).count("<b>") >= repeats - 1
        return steps

    assert work(300) < 11 * work(30)


BREST = [("tide", '{"port": "Brest"}')]
CALL = '{"name": "tide", "arguments": {"port": "Brest"}}'


@pytest.mark.parametrize(
    ("format", "text", "content", "calls"),
    [
        ("hermes", f"<tool_call>{CALL}", "", BREST),
        ("hermes", f"<tool_call>{CALL[:-1]}\n</tool_call>", "", BREST),
        ("hermes", f"Use <tool_call> so.\n<tool_call>{CALL}</tool_call>\nDone. ", "Use <tool_call> so.\nDone.", BREST),
        ("hermes", '<tool_call>{"arguments": {"port": "Brest"}, "name": "tide"}</tool_call>', "", BREST),
        ("hermes", r'<tool_call>{"name": "tide", "arguments": "{\"port\": \"Brest\"}"}</tool_call>', "", BREST),
        ("hermes", '<tool_call>{"name": "tide"}</tool_call>', "", [("tide", "{}")]),
        ("hermes", '<tool_call>{"name": "tide", "arguments": null}</tool_call>', "", [("tide", "{}")]),
        ("smollm2", "<tool_call>[]</tool_call>", "", []),
        ("mistral-array", f'[TOOL_CALLS][{CALL[:-1]}, "id": "a1B2c3D4e"}}] There.', " There.", BREST),
        ("mistral", '[TOOL_CALLS]tide{"port": "Brest"}', "", BREST),
        ("mistral", '[TOOL_CALLS]tide[CALL_ID]a1B2c3D4e[ARGS]{"port": "Brest"}', "", BREST),
        ("llama3", f"<|python_tag|>{CALL};{CALL}", "", BREST * 2),
        ("qwen3-coder", f"<tool_call>\n{CALL}\n</tool_call>", "", BREST),
        (
            "qwen3-coder",
            "<tool_call>\n<function=tide>\n<parameter=port>\nBrest\n</parameter>"
            "\n\n  <parameter=days>\n2\n</parameter> \n</function>",
            "",
            [("tide", '{"port": "Brest", "days": 2}')],
        ),
        ("qwen3-coder", "<tool_call><function=tide><parameter=port>Brest</parameter>", "", BREST),
        (
            "qwen3-coder",
            "<tool_call>\n<function=tide>\n<parameter=port>\n007\n<parameter=days>\nsoon\n</function>\n</tool_call>",
            "",
            [("tide", '{"port": "007", "days": "soon"}')],
        ),
        ("glm", "<tool_call>tide\n<arg_key>port</arg_key>\n<arg_value>Brest</arg_value>\n</tool_call>", "", BREST),
        ("glm", "So.\n<tool_call>tide</tool_call>", "So.", [("tide", "{}")]),
        ("granite", f"<tool_call>[{CALL}]", "", BREST),
        ("kimi-k2", write("kimi-k2", [("tide", {"port": "Brest"})]).replace("functions.", " "), "", BREST),
        (
            "deepseek-v3.2",
            f'<{DSML}function_calls><{DSML}invoke name="tide"><{DSML}parameter name="days" string="true">2'
            f'</{DSML}parameter><{DSML}parameter name="port">7</{DSML}parameter></{DSML}function_calls>',
            "",
            [("tide", '{"days": "2", "port": "7"}')],
        ),
        (
            "gemma4",
            '<|tool_call>call:tide{port:29200, a:<|"|>C:\\n <|"|> "<|"|>,<|"|>days<|"|>: {x:[None,high]}}<tool_call|>',
            "",
            [("tide", r'{"port": "29200", "a": "C:\\n <|\"|> \"", "days": {"x": [null, "high"]}}')],
        ),
        ("lfm2", "<|tool_call_start|>[tide(port='Brest',)]<|tool_call_end|>Asking.", "Asking.", BREST),
        ("lfm2", "<|tool_call_start|>tide(port='l'eau')", "", [("tide", '{"port": "l\'eau"}')]),
        ("lfm2", f"<|tool_call_start|>[{CALL}, tide()]<|tool_call_end|>", "", [*BREST, ("tide", "{}")]),
        ("harmony", ' to=functions.tide<|channel|>commentary json<|message|>{"port": "Brest"}', "", BREST),
        ("harmony", '<|channel|>analysis to=functions.tide code<|message|> {"port": "Brest"}<|end|>', "", BREST),
        ("harmony", "<|channel|>commentary to=functions.tide<|message|>", "", [("tide", "{}")]),
        ("harmony", "<|channel|>commentary to=functions.other<|message|>{}", "to=functions.other {}", []),
        ("harmony", message("commentary", "So.") + "<|channel|>final<|message|> No. ", "So.\n No. ", []),
        ("harmony", "<|channel|>final<|message|>It is <|end|> here.<|end|>", "It is <|end|> here.", []),
    ],
)
def test_calls_as_models_really_write_them(format, text, content, calls):
    assert read_however_cut(text, format) == {"reasoning": "", "content": content, "calls": calls, "cut": False}


@pytest.mark.parametrize(
    ("schema", "text", "wanted"),
    [
        ({"type": "boolean"}, "True", True),
        ({"type": ["string", "null"]}, "None", None),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "12", "12"),
        ({"type": "string"}, "null", "null"),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"const": "1"}, "1", "1"),
        ({"$ref": "#/$defs/Code"}, "1", "1"),
        ({"$ref": "#/$defs/Port"}, '{"a": 1}', {"a": 1}),
        ({"type": "string"}, "\n  indented\n", "\n  indented\n"),
    ],
)
@pytest.mark.parametrize("format", ["qwen3-coder", "glm", "minimax-m2"])
def test_unquoted_values_take_their_schema_s_type(format, schema, text, wanted):
    parameters = {"properties": {"x": schema}, "$defs": {"Code": {"type": "string"}}}
    got = read_however_cut(write(format, [("f", {"x": text})]), format, {"f": parameters})
    assert json.loads(got["calls"][0][1]) == {"x": wanted}


@pytest.mark.parametrize(
    ("format", "text"),
    [
        ("hermes", " Models write <tool_call> and then JSON. <tool_"),
        ("hermes", '<tool_call>\n{"name": "other", "arguments": {}}\n</tool_call>\n'),
        ("hermes", '<tool_call>{"name": "tide", "port": "Brest"}</tool_call>'),
        ("hermes", '<tool_call>{"name": "ti'),
        ("mistral", "[TOOL_CALLS]other[ARGS]{}"),
        ("llama3", '{"name": "tide"}'),
        ("llama3", '{"name": "Brest", "parameters": {"tide": 1}}'),
        ("llama3", f"Call it so: {CALL}"),
        ("qwen3-coder", "<tool_call>\n<function=other>\n</function>\n</tool_call>"),
        ("glm", f"<tool_call>{CALL}</tool_call>"),
        ("glm", "<tool_call> tide is the word"),
        ("gemma4", "<|tool_call>call:other{a:1}<tool_call|>"),
        ("lfm2", "<|tool_call_start|>[__import__('os').getcwd()]<|tool_call_end|>"),
        ("harmony", " A text with no header."),
        ("harmony", "<|channel|>final" + 300 * "."),
        (None, f"<tool_call>{CALL}</tool_call>"),
    ],
)
def test_text_that_only_looks_like_a_call_comes_back_whole(format, text):
    assert read_however_cut(text, format, thinking="maybe") == {
        "reasoning": "",
        "content": text,
        "calls": [],
        "cut": False,
    }


@pytest.mark.parametrize("format", FORMATS)
def test_one_call_where_parallel_calls_are_off(format):
    text = write(format, [("tide", {"port": "Brest"}), ("tide", {"port": "Cork"})])
    assert read_however_cut(text, format, one_call=True) == {
        "reasoning": "",
        "content": "",
        "calls": BREST,
        "cut": False,
    }


@pytest.mark.parametrize(
    ("prompt", "text", "reasoning", "content"),
    [
        ("Hi", "<think>\nTwo a day.\n</think>\n\nAbout 12 hours.", "Two a day.", "About 12 hours."),
        ("Hi<think>\n", "Two < three.\n</think>\n\n  Indented.\n", "Two < three.", "  Indented.\n"),
        ("Hi<think>\n", " so.</think>Yes", " so.", "Yes"),
        ("Hi<think>\n", "Never closed </thin", "Never closed </thin", ""),
        ("Hi<think>\n\n</think>\n\n", "<think>x</think>", "", "<think>x</think>"),
        ("Hi", "\n Write <think> for that.", "", "\n Write <think> for that."),
        ("Hi", "<thi", "", "<thi"),
        ("Hi", "\n<think>Hm</think>\nYes", "Hm", "Yes"),
        ("Hi<think></think>", "\nYes", "", "Yes"),
    ],
)
def test_reasoning(prompt, text, reasoning, content):
    got = read_however_cut(text, thinking=THINK.thinking_after(prompt))
    assert (got["reasoning"], got["content"]) == (reasoning, content)


@pytest.mark.parametrize(
    ("format", "answer"), [("llama3", CALL), ("smollm2", '{"a": "use <tool_call>[]</tool_call> so"}')]
)
def test_nothing_inside_a_constrained_answer_is_a_call(format, answer):
    assert read_however_cut(answer, format, constrained=True)["content"] == answer
    assert read_however_cut(FORMATS[format].marker + CALL, format, constrained=True)["calls"] == BREST


def test_a_thought_that_the_caller_began():
    prefills = ["<think>\nLet me", "<think>a</think>So", "Write <think>"]
    assert [THINK.thinking_after("", each) for each in prefills] == ["begun", "no", "no"]
    assert THINK.thinking_after("Hi<think>\nLet me", "Let me") == "begun"


@pytest.mark.parametrize(
    ("name", "prompt", "text"),
    [
        ("mistral", "Hi[/INST]", "[THINK]A [b][/THINK]C <d>"),
        ("gemma4", "Hi", "<|channel>thought\nA [b]\n<channel|>C <d>"),
        ("gemma4", "Hi<|channel>thought\n", "A [b]<channel|>C <d>"),
        ("gemma4", "Hi<channel|>", "<|channel>thought\nA [b]<channel|>C <d>"),
        ("granite-3.2", "Hi", "Here is my thought process:\nA [b]\n\nHere is my response: C <d>"),
        ("apriel", "Here are my reasoning steps:\n", "A [b]\n[BEGIN FINAL RESPONSE]\nC <d>\n[END FINAL RESPONSE]"),
        ("hunyuan", "Hi", "<think>\nA [b]\n</think>\n<answer>\nC <d>\n</answer>"),
        ("seed-oss", "Hi", "<seed:think>A [b]</seed:think>C <d>"),
        ("hy3", "Hi<think:opensource>", "A [b]</think:opensource>C <d>"),
        ("k2-horizon", "Hi<ifm|think>\n", "A [b]</ifm|think>C <d>"),
        ("minimax-m3", "Hi", "<mm:think>A [b]</mm:think>C <d>"),
        ("granite-3.3", "Hi", "<think>A [b]</think><response>C <d></response>"),
    ],
)
def test_reasoning_between_other_marks(name, prompt, text):
    reasoning = REASONING_FORMATS[name]
    got = read_however_cut(text, reasoning=reasoning, thinking=reasoning.thinking_after(prompt))
    assert (got["reasoning"], got["content"]) == ("A [b]", "C <d>")


def test_a_harmony_header_that_a_limit_cuts_is_not_content():
    text = message("analysis", "Hm") + "<|channel|>commentary to=functions.tide <|constrain|>json<|message|>"
    got = read_however_cut(text.removesuffix("<|message|>"), "harmony", natural=False)
    assert got == {"reasoning": "Hm", "content": "", "calls": [], "cut": False}
    assert read_however_cut(text, "harmony", natural=False)["cut"]


@pytest.mark.parametrize(
    "source",
    [
        r"'\x41\101\u00e9\U0001f98a\t\\\'' ",
        '"""Two "quoted"\nlines"""',
        "(1, [True, None], {'a': -2.5e3, 'b': ''})",
    ],
)
def test_python_s_literals_mean_what_they_do_in_python(source):
    [(_, arguments)] = read_however_cut(f"<|tool_call_start|>[tide(x={source})]", "lfm2")["calls"]
    assert json.loads(arguments) == json.loads(json.dumps({"x": ast.literal_eval(source)}))


def test_python_that_is_no_literal_makes_no_whole_call():
    assert read_however_cut("<|tool_call_start|>[tide(days=len('ab'))]", "lfm2")["cut"]


def test_literals_nest_deeper_than_python_s_stack():
    nested = 3000 * "[" + 3000 * "]"
    assert read([f"<|tool_call>call:tide{{x:{nested}}}"], "gemma4")["calls"] == [("tide", f'{{"x": {nested}}}')]


@pytest.mark.parametrize(
    ("name", "format", "prompt", "text", "reasoning", "content"),
    [
        ("apertus", "apertus", "Hi", "<|inner_prefix|>Hm%s", "Hm", ""),
        ("hunyuan", "apriel", "Hi", "<think>Hm</think>\n<answer>\nSo.\n%s\n</answer>", "Hm", "So."),
        ("hunyuan", "apriel", "Hi</think>\n", "<answer>\n%s\n</answer>", "", ""),
        ("minimax-m3", "hermes", "Hi", "</mm:think>%s", "", ""),
    ],
)
def test_a_call_inside_or_after_other_marks(name, format, prompt, text, reasoning, content):
    marks = REASONING_FORMATS[name]
    text %= write(format, [("tide", {"port": "Brest"})])
    got = read_however_cut(text, format, reasoning=marks, thinking=marks.thinking_after(prompt))
    assert got == {"reasoning": reasoning, "content": content, "calls": BREST, "cut": False}


@pytest.mark.parametrize("format", ["pythonic", "xlam"])
@pytest.mark.parametrize("text", ["[]", "[1] tide(port='a')", "[tide] is a tool", '[{"name": "tide"}]', "[a](b)"])
def test_a_list_that_is_no_call_is_content(format, text):
    assert read_however_cut(text, format) == {"reasoning": "", "content": text, "calls": [], "cut": False}


def test_a_quoted_literal_takes_the_type_of_its_schema():
    [(_, arguments)] = read_however_cut('[tide(days="2", port="7")]', "pythonic")["calls"]
    assert json.loads(arguments) == {"days": 2, "port": "7"}


def test_a_plain_text_that_parts_blocks_may_stand_in_an_answer():
    got = read_however_cut('all\n>>> 1 + 1\n>>>tide\n{"port": "Brest"}', "functionary-v3.2")
    assert (got["content"], got["calls"]) == (">>> 1 + 1\n", BREST)


def test_marks_between_blocks_that_a_limit_cuts_are_not_content():
    marks = "<|end|><|begin|>assistant<|content|>"
    for end in range(len("<|end|>"), len(marks) + 1):
        got = read_however_cut(f"<|think|>Hm{marks[:end]}", "solar", natural=False)
        assert (got["reasoning"], got["content"]) == ("Hm", "")
