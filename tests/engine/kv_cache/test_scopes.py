"""Which cached pages a request may find. A page has four tokens here."""

from itertools import count

import pytest

from mainstay.engine.protocol.messages import Scope, Started
from tests.engine.fakes import expected, fake_engine, ids, run, submit

SYSTEM, SECRET = [1] * 10, [2] * 15
_calls = count()


def anonymous(tenant=b"t"):
    return Scope(tenant, len(SYSTEM), str(next(_calls)).encode(), anonymous=True)


@pytest.fixture
def send():
    engine = fake_engine(pages=200)
    engine.connect(0)

    def cached_and_answer(prompt, scope, new_tokens=6, **options):
        request = submit(prompt, new_tokens, scope=scope, **options)
        [events] = run(engine, request)
        assert ids(events) == expected(request)
        return next(each.cached_tokens for each in events if isinstance(each, Started)), ids(events)

    return cached_and_answer


@pytest.mark.parametrize(
    ("scope", "cached"),
    [
        (Scope(b"t", 10, b"a"), 24),
        (Scope(b"t", 10, b"b"), 8),
        (Scope(b"t", 25, b"b"), 8),  # a guess that is sent as a system message
        (Scope(b"t", 0, b"b"), 0),
        (Scope(b"u", 10, b"a"), 0),
        (Scope(), 0),
    ],
)
def test_a_right_guess_at_another_s_prompt_finds_no_more_than_the_shared_part(send, scope, cached):
    send(SYSTEM + SECRET, Scope(b"t", 10, b"a"))
    assert send(SYSTEM + SECRET, scope)[0] == cached


def test_an_anonymous_request_finds_only_a_conversation_that_it_continues_whole(send):
    _, answer = send(SYSTEM + SECRET, anonymous(), new_tokens=10)
    first = SYSTEM + SECRET + answer
    assert send([*first[:-1], answer[-1] ^ 1, 3], anonymous())[0] == 8
    assert send([*first, 3], anonymous(b"another"))[0] == 0
    assert send([*first, 3], Scope(b"t", 10, b"named"))[0] == 8
    cached, answer = send(first + [4] * 20, anonymous())
    assert cached == 32
    assert send(first + [4] * 20 + answer + [5], anonymous())[0] == 60
    assert send(first + [4] * 20, anonymous())[0] == 32  # who knows the first turn learns nothing of the second
    assert send(SYSTEM + SECRET, anonymous())[0] == 8


def test_the_stop_token_need_not_be_sent_back_and_an_empty_answer_opens_nothing(send):
    answer = expected(submit(SYSTEM + SECRET, 5))
    send(SYSTEM + SECRET, anonymous(), stop_ids={answer[0]})
    assert send([*SYSTEM, *SECRET, 49], anonymous())[0] == 8
    send(SYSTEM + SECRET, anonymous(), stop_ids={answer[4]})
    assert send([*SYSTEM, *SECRET, *answer[:4], answer[4] ^ 1], anonymous())[0] == 28
