"""What a body says of whose it is, and how much of its prompt other end users may share."""

import pytest

from tests.handler.input_pipeline import InputPipeline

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
def pipeline(tokenizer):
    return InputPipeline(tokenizer)


@pytest.mark.parametrize("body", PLACES)
def test_each_name_sets_a_request_apart(pipeline, body):
    keys = ("user", "user_id", "safety_identifier", "prompt_cache_key", "session_id", "conversation_id")
    named = [{key: name} for key in keys for name in ("a", "b", {"id": 1}, ["a"], 1.5)]
    named += [{"metadata": {"user_id": "a"}}, {"user": 0}, {"user": "a", "prompt_cache_key": "b"}]
    users = [pipeline.first(body(names)).params.user for names in named]
    assert all(users)
    assert len(set(users)) == len(named)
    assert len({pipeline.first(body({"cache_salt": salt})).params.cache_salt for salt in ("a", "b", None)}) == 3
    nobody = pipeline.first(
        body({"user": "", "user_id": {}, "session_id": [], "cache_salt": "", "metadata": {"colour": "red"}})
    ).params
    assert (nobody.user, nobody.cache_salt) == ("", "")


@pytest.mark.parametrize("start", [{"inputs": "Hi"}, {"messages": [USER]}])
def test_names_in_both_places_all_count(pipeline, start):
    def user(key, outer, inner):
        return pipeline.first(start | {key: outer, "parameters": {key: inner}}).params.user

    assert user("metadata", {"a": 1}, {"a": 2, "b": 1}) == ""
    assert user("metadata", "trace", {"user": "a"}) == user("metadata", {"user": "a"}, {"b": 1}) != ""
    assert user("metadata", {"user": "a"}, {"user": "b"}) != user("metadata", {"user": "a"}, {"user": "c"})
    assert len({user("user", *pair) for pair in ("aa", "ab", "bb", "cb")}) == 4


def shared(pipeline, **body):
    valid = pipeline.first(body)
    return pipeline.tokenizer.decode(valid.prompt_ids[: valid.shared_tokens])


def test_only_the_leading_system_messages_and_the_tools_are_shared(pipeline):
    start = "<|im_start|>system\nYou know the tides.<|im_end|>\n<|im_start|>"
    later = {"role": "system", "content": "Their address"}
    assert shared(pipeline, messages=[SYSTEM, USER, later]) == start + "user\n"
    assert shared(pipeline, messages=[SYSTEM, USER | {"content": "mainstay_probe"}]) == start + "user\n"
    assert shared(pipeline, messages=[SYSTEM, USER | {"role": "assistant"}, USER]) == start
    with_tools = shared(pipeline, messages=[SYSTEM, USER], tools=TOOLS)
    assert ("The next high tide" in with_tools, with_tools.endswith("user\n")) == (True, True)
    assert "Their" not in shared(pipeline, messages=[SYSTEM, USER, later], tools=TOOLS)


def test_raw_and_truncated_prompts_share_nothing(pipeline):
    assert shared(pipeline, prompt="<|im_start|>system\nYou know the tides.") == ""
    assert shared(pipeline, messages=[SYSTEM, USER], truncate_prompt_tokens=5) == ""
