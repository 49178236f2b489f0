"""What a body says of whose it is, and how much of its prompt other end users may share."""

import pytest

from tests.handler.asking import Desk

SYSTEM = {"role": "system", "content": "You know the tides."}
USER = {"role": "user", "content": "My secret"}
TOOLS = [{"type": "function", "function": {"name": "tide", "description": "The next high tide"}}]
PLACES = [
    lambda names: {"messages": [USER], **names},
    lambda names: {"prompt": "Hi", **names},
    lambda names: {"inputs": "Hi", **names},
    lambda names: {"inputs": "Hi", "parameters": names},
]


@pytest.fixture(scope="module")
def desk(tokenizer):
    return Desk(tokenizer)


@pytest.mark.parametrize("body", PLACES)
def test_each_name_sets_a_request_apart(desk, body):
    keys = ("user", "user_id", "safety_identifier", "prompt_cache_key", "session_id", "conversation_id")
    named = [{key: name} for key in keys for name in ("a", "b", {"id": 1}, ["a"], 1.5)]
    named += [{"metadata": {"user_id": "a"}}, {"user": 0}, {"user": "a", "prompt_cache_key": "b"}]
    users = [desk.job(body(names)).ask.user for names in named]
    assert all(users)
    assert len(set(users)) == len(named)
    assert len({desk.job(body({"cache_salt": salt})).ask.cache_salt for salt in ("a", "b", None)}) == 3
    nobody = desk.job(
        body({"user": "", "user_id": {}, "session_id": [], "cache_salt": "", "metadata": {"colour": "red"}})
    ).ask
    assert (nobody.user, nobody.cache_salt) == ("", "")


@pytest.mark.parametrize("start", [{"inputs": "Hi"}, {"messages": [USER]}])
def test_names_in_both_places_all_count(desk, start):
    def user(key, outer, inner):
        return desk.job(start | {key: outer, "parameters": {key: inner}}).ask.user

    assert user("metadata", {"a": 1}, {"a": 2, "b": 1}) == ""
    assert user("metadata", "trace", {"user": "a"}) == user("metadata", {"user": "a"}, {"b": 1}) != ""
    assert user("metadata", {"user": "a"}, {"user": "b"}) != user("metadata", {"user": "a"}, {"user": "c"})
    assert len({user("user", *pair) for pair in ("aa", "ab", "bb", "cb")}) == 4


def shared(desk, **body):
    job = desk.job(body)
    return desk.vocabulary.decode(job.prompt_ids[: job.shared_tokens])


def test_only_the_leading_system_messages_and_the_tools_are_shared(desk):
    start = "<|im_start|>system\nYou know the tides.<|im_end|>\n<|im_start|>"
    later = {"role": "system", "content": "Their address"}
    assert shared(desk, messages=[SYSTEM, USER, later]) == start + "user\n"
    assert shared(desk, messages=[SYSTEM, USER | {"content": "mainstay_probe"}]) == start + "user\n"
    assert shared(desk, messages=[SYSTEM, USER | {"role": "assistant"}, USER]) == start
    with_tools = shared(desk, messages=[SYSTEM, USER], tools=TOOLS)
    assert ("The next high tide" in with_tools, with_tools.endswith("user\n")) == (True, True)
    assert "Their" not in shared(desk, messages=[SYSTEM, USER, later], tools=TOOLS)


def test_raw_and_truncated_prompts_share_nothing(desk):
    assert shared(desk, prompt="<|im_start|>system\nYou know the tides.") == ""
    assert shared(desk, messages=[SYSTEM, USER], truncate_prompt_tokens=5) == ""
