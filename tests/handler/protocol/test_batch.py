import itertools

import pytest

from mainstay.handler.protocol import batch_calls, batch_lines
from mainstay.handler.protocol.batch_calls import MULTI_RECORD, SINGLE_RECORD


@pytest.mark.parametrize(
    ("body", "records"),
    [
        (b'{"a": 1}\n{"a": 2}', [b'{"a": 1}', b'{"a": 2}']),
        (b'\xef\xbb\xbf{"a": 1}\r\n\r\n\t\n\xef\xbb\xbf{"a": 2}\r\n', [b'{"a": 1}', b'{"a": 2}']),
        ('"a\u2028b\x85"\n2\n'.encode(), ['"a\u2028b\x85"'.encode(), b"2"]),
        (b'{\n  "a": [\n    {}\n  ]\n}\n', [b'{\n  "a": [\n    {}\n  ]\n}\n']),
        (b'{"a":\n\xff\n{}', [b'{"a":', b"\xff", b"{}"]),
        (b"[" * 100_000 + b"\n{}", [b"[" * 100_000, b"{}"]),
        (b" \n", []),
    ],
    ids=["plain", "windows", "separators", "indented", "broken", "deep", "blank"],
)
def test_a_body_is_split_into_records(body, records):
    assert batch_lines.split(body) == records


def test_a_body_with_a_prompt_is_no_wrapper_whatever_its_other_keys():
    scraped = {"inputs": "Summarize", "url": "https://example.com/", "body": {"text": "a"}, "custom_id": "1"}
    assert batch_lines.read(scraped) == batch_lines.Record(scraped)


@pytest.mark.parametrize(
    ("on_gpu", "named", "expected"),
    [
        (True, {}, (SINGLE_RECORD, 100, 1)),
        (False, {}, (SINGLE_RECORD, 32, 3)),
        (True, {"payload_mb": 6}, (SINGLE_RECORD, 16, 6)),
        (True, {"payload_mb": 0}, (SINGLE_RECORD, 100, 0)),
        (True, {"concurrency": 4}, (SINGLE_RECORD, 4, 6)),
        (True, {"strategy": MULTI_RECORD}, (MULTI_RECORD, 2, 1)),
        (True, {"strategy": MULTI_RECORD, "payload_mb": 100}, (MULTI_RECORD, 1, 100)),
    ],
)
def test_what_a_job_does_not_name_suits_what_it_does(on_gpu, named, expected):
    assert batch_calls.choose(128, on_gpu, **named) == expected


def test_the_choice_keeps_sagemakers_limit_and_the_servers():
    for slots, size in itertools.product((1, 7, 16384), range(1, 101)):
        for named in ({"concurrency": size}, {"payload_mb": size}):
            calls = batch_calls.choose(slots, on_gpu=True, **named)
            assert 1 <= calls.concurrency * calls.payload_mb <= 100
            assert calls.payload_mb << 20 <= batch_calls.body_limit(named.get("payload_mb"))
