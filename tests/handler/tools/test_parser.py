"""However a model's text is cut into tokens, the parts join to the same calls, and to the ones that were written."""

import json
import sys
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mainstay.handler.tools.formats import FORMATS
from mainstay.handler.tools.parser import OutputParser, ParserConfig, thinking_after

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
]
_JSON_TYPES = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}


def read(pieces, format=None, schemas=TIDE, natural=True, **config):
    parser = OutputParser(ParserConfig(format=FORMATS.get(format), schemas=schemas, **config))
    parts = [part for piece in pieces for part in parser.add(piece)] + parser.close(natural)

    def joined(kind, call=0):
        return "".join(part.text for part in parts if (part.kind, part.call_index) == (kind, call))

    calls = [(joined("name", call), joined("arguments", call)) for call in range(parser.output.calls_begun)]
    assert sum(part.kind == "name" for part in parts) == len(calls)
    cut = parser.output.calls_completed < parser.output.calls_begun
    return {"reasoning": joined("reasoning"), "content": joined("content"), "calls": calls, "cut": cut}


def read_however_cut(text, *given, **more):
    """Whole, a character at a time, and cut once at every place."""
    whole = read([text], *given, **more)
    for pieces in [list(text), *([text[:at], text[at:]] for at in range(len(text)))]:
        assert read(pieces, *given, **more) == whole
    return whole


def write(format, calls, **dumping):
    """As the models do, written apart from the layouts that the product has."""
    key = "parameters" if format == "llama3" else "arguments"
    objects = [json.dumps({"name": name, key: arguments}, **dumping) for name, arguments in calls]
    match format:
        case "hermes":
            return "\n".join(f"<tool_call>\n{each}\n</tool_call>" for each in objects)
        case "smollm2":
            return f"<tool_call>[{', '.join(objects)}]</tool_call>"
        case "mistral-array":
            return f"[TOOL_CALLS] [{', '.join(objects)}]"
        case "mistral":
            return "".join(f"[TOOL_CALLS]{name}[ARGS]{json.dumps(given, **dumping)}" for name, given in calls)
        case "llama3":
            return "; ".join(objects)
    blocks = []
    for name, arguments in calls:
        texts = {key: value if isinstance(value, str) else json.dumps(value) for key, value in arguments.items()}
        parameters = "".join(f"<parameter={key}>\n{text}\n</parameter>\n" for key, text in texts.items())
        blocks.append(f"<tool_call>\n<function={name}>\n{parameters}</function>\n</tool_call>")
    return "\n".join(blocks)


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
@settings(max_examples=40, deadline=None, derandomize=True)
@given(calls_by_name, st.booleans(), st.sampled_from([None, 1]), st.sampled_from(["", "One moment <now>."]), st.data())
def test_calls_survive_every_cut(format, calls, ascii_only, indent, prose, data):
    schemas = {
        name: {"properties": {key: {"type": _JSON_TYPES[type(value)]} for key, value in arguments.items()}}
        for name, arguments in calls.items()
    }
    prose = "" if format == "llama3" else prose
    text = f"<think>\nHm <tool_call>\n</think>\n\n{prose}\n" + write(
        format, calls.items(), ensure_ascii=ascii_only, indent=indent
    )
    whole = read_however_cut(text, format, schemas, thinking="maybe")
    assert [(name, json.loads(arguments)) for name, arguments in whole["calls"]] == list(calls.items())
    assert (whole["reasoning"], whole["content"], whole["cut"]) == ("Hm <tool_call>", prose, False)
    cuts = [0, *sorted(data.draw(st.lists(st.integers(0, len(text))))), len(text)]
    assert read([text[a:b] for a, b in pairwise(cuts)], format, schemas, thinking="maybe") == whole


_FRAGMENTS = [
    *MARKERS,
    *'{}[]",:;\\\n >',
    '"name"',
    '"tide"',
    "tide",
    '"arguments"',
    "<parameter=",
    "</function>",
    "<think>",
]
_BEGINNINGS = [
    '{"name": "tide", "arguments": ',
    "<tool_call>",
    "<function=tide>",
    "<parameter=port>",
    "[TOOL_CALLS]tide",
]


@pytest.mark.parametrize("format", FORMATS)
@settings(max_examples=150, deadline=None, derandomize=True)
@given(st.lists(st.sampled_from(_FRAGMENTS + 3 * _BEGINNINGS + 5 * ["§"]), max_size=12).map("".join))
def test_nonsense_reads_alike_however_cut_and_none_of_it_is_dropped(format, text):
    whole = read_however_cut(text, format)
    assert (whole["content"] + "".join(arguments for _, arguments in whole["calls"])).count("§") == text.count("§")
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
            if natural and format == "qwen3-coder" and text[:end].rstrip().endswith("</parameter>"):
                continue  # its closing tags may be missing
            assert (len(got["calls"]), got["cut"]) == (1, True), text[:end]
            with pytest.raises(json.JSONDecodeError):
                json.loads(got["calls"][0][1])


@pytest.mark.parametrize("format", FORMATS)
def test_a_long_argument_streams_as_it_comes_in_linear_time(format):
    def work(repeats):
        text, steps = write(format, [("tide", {"port": 'a "<b>"\n' * repeats})]), 0
        parser, early = OutputParser(ParserConfig(format=FORMATS[format], schemas=TIDE)), []

        def count(*_):
            nonlocal steps
            steps += 1

        sys.setprofile(count)
        for at in range(0, len(text) - 60, 3):
            early += parser.add(text[at : at + 3])
            assert len(parser._cursor._text) < 100
        sys.setprofile(None)
        assert "".join(part.text for part in early).count("<b>") >= repeats - 12
        return steps

    assert work(1000) < 11 * work(100)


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
        ({"$ref": "#/$defs/Port"}, '{"a": 1}', {"a": 1}),
        ({"type": "string"}, "\n  indented\n", "\n  indented\n"),
    ],
)
def test_qwen_coder_s_values_take_their_schema_s_type(schema, text, wanted):
    got = read_however_cut(
        write("qwen3-coder", [("f", {"x": text})]), "qwen3-coder", {"f": {"properties": {"x": schema}}}
    )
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
    ],
)
def test_reasoning(prompt, text, reasoning, content):
    got = read_however_cut(text, thinking=thinking_after(prompt))
    assert (got["reasoning"], got["content"]) == (reasoning, content)


@pytest.mark.parametrize(
    ("format", "answer"), [("llama3", CALL), ("smollm2", '{"a": "use <tool_call>[]</tool_call> so"}')]
)
def test_nothing_inside_a_constrained_answer_is_a_call(format, answer):
    assert read_however_cut(answer, format, constrained=True)["content"] == answer
    assert read_however_cut(FORMATS[format].marker + CALL, format, constrained=True)["calls"] == BREST


def test_a_thought_that_the_caller_began():
    prefills = ["<think>\nLet me", "<think>a</think>So", "Write <think>"]
    assert [thinking_after("", each) for each in prefills] == ["begun", "no", "no"]
