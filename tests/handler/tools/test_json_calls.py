"""A finished call's arguments always parse, where no grammar held them."""

import json

import pytest

from tests.handler.tools.test_parser import read_however_cut


def call_with(arguments, **config):
    return read_however_cut(f'<tool_call>{{"name": "tide", "arguments": {arguments}}}</tool_call>', "hermes", **config)


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ('{"a": "one\ntwo\t\x1b"}', {"a": "one\ntwo\t\x1b"}),
        (r'{"a": "\d+ C:\users \u00e9 \" \\ it\'s"}', {"a": "\\d+ C:\\users é \" \\ it's"}),
        ('{"a": "\\\n"}', {"a": "\\\n"}),
        ('{"a": [1, 2, ], "b": ", }",\n}', {"a": [1, 2], "b": ", }"}),
        ("{'a': 'say \"True\"', 'b': [True, None]}", {"a": 'say "True"', "b": [True, None]}),
    ],
)
def test_a_slip_with_one_meaning_is_mended(written, meant):
    name_last = read_however_cut(f'<tool_call>{{"arguments": {written}, "name": "tide"}}</tool_call>', "hermes")
    for got in (call_with(written), name_last):
        [(_, arguments)] = got["calls"]
        assert (json.loads(arguments), got["cut"], got["content"]) == (meant, False, "")


@pytest.mark.parametrize("written", ['{"a": 1 "b": 2}', '{"a": 2 * 3}', "{a: 1}", '{"a": NaN}', '{"a": [1}]'])
def test_arguments_that_still_do_not_parse_make_no_finished_call(written):
    assert call_with(written)["cut"]


def test_a_broken_call_is_still_the_only_one_where_parallel_calls_are_off():
    twice = 2 * '<tool_call>{"name": "tide", "arguments": {a: 1}}</tool_call>'
    assert len(read_however_cut(twice, "hermes", one_call=True)["calls"]) == 1
