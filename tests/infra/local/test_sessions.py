"""Sticky sessions, with boto3 through `mainstay local` to the real model."""

import json
import re
from datetime import UTC, datetime

import pytest
from botocore.exceptions import ClientError

from tests.infra.local.running import local, runtime


@pytest.fixture(scope="module")
def invoke(server):
    with local(server.url) as url:
        client = runtime(url)
        yield lambda session, body: client.invoke_endpoint(EndpointName="llm", SessionId=session, Body=json.dumps(body))


def ask(invoke, session, first_id):
    reply = invoke(session, {"inputs": list(range(first_id, first_id + 40)), "parameters": {"max_new_tokens": 1}})
    return int(re.search(r"cached_tokens=(\d+)", reply["CustomAttributes"])[1]), reply


def opened(reply):
    session, expires = re.fullmatch(r"([a-f0-9-]{36}); Expires=(.{19}Z)", reply["NewSessionId"]).groups()
    assert 600 < (datetime.fromisoformat(expires) - datetime.now(UTC)).total_seconds() <= 1200
    return session


def test_a_session_finds_its_own_prefix_and_no_other(invoke):
    first, second = (opened(invoke("NEW_SESSION", {"requestType": "NEW_SESSION"})) for _ in range(2))
    assert [ask(invoke, session, 9100)[0] for session in (first, first, second)] == [0, 32, 0]
    assert "NewSessionId" not in ask(invoke, "from-before-a-restart", 9100)[1]
    assert invoke(first, {"requestType": "CLOSE"})["ClosedSessionId"] == first


def test_a_prompt_may_open_the_session(invoke):
    _, reply = ask(invoke, "NEW_SESSION", 9200)
    assert "generated_text" in json.load(reply["Body"])[0]
    assert [ask(invoke, session, 9200)[0] for session in (opened(reply), "NEW_SESSION")] == [32, 0]


def test_a_bad_body_in_a_session_gets_its_usual_error(invoke):
    with pytest.raises(ClientError, match="must be a JSON object"):
        invoke("mine", [])
