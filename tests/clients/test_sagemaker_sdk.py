import json

import boto3
import pytest
import sagemaker
from botocore.exceptions import ClientError
from sagemaker.huggingface import HuggingFacePredictor
from sagemaker.iterators import LineIterator
from sagemaker.predictor import Predictor

from bench.loopback import MAINSTAY
from tests.clients.conftest import MESSAGES, PROMPT, TOKENS, event_of
from tests.infra.local.running import local, parts, runtime

BODY = {"inputs": PROMPT, "parameters": {"max_new_tokens": TOKENS}}


@pytest.fixture
def session(url, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", url)
    return sagemaker.Session(boto3.Session())


@pytest.fixture
def predictor(session):
    return HuggingFacePredictor("llm", session)


def test_predict(predictor, completion, chat):
    assert predictor.predict(BODY) == [{"generated_text": PROMPT + completion}]
    reply = predictor.predict({"messages": MESSAGES, "max_tokens": TOKENS, "temperature": 0})
    assert reply["choices"][0]["message"]["content"] == chat


def test_a_bare_predictor_which_calls_its_json_an_octet_stream(session, completion):
    reply = Predictor("llm", session).predict(json.dumps(BODY).encode())
    assert json.loads(reply) == [{"generated_text": PROMPT + completion}]


def test_the_line_iterator(predictor, completion):
    events = list(filter(None, map(event_of, predictor.predict_stream(BODY | {"stream": True}, iterator=LineIterator))))
    assert "".join(event["token"]["text"] for event in events) == completion
    assert events[-1]["timings"]["generated_tokens"] == TOKENS


def test_the_line_iterator_on_a_chat(predictor, chat):
    body = {"messages": MESSAGES, "max_tokens": TOKENS, "temperature": 0, "stream": True}
    lines = list(filter(None, predictor.predict_stream(body, iterator=LineIterator)))
    assert "".join(event_of(line)["choices"][0]["delta"]["content"] for line in lines[:-1]) == chat
    assert lines[-1] == b"data: [DONE]"


def test_the_line_iterator_ends_where_the_body_did_not_ask_for_a_stream(predictor, completion):
    """It spins for ever on a last line with no line break, so that is checked first."""
    assert b"".join(predictor.predict_stream(BODY)).endswith(b"\n")
    [line] = predictor.predict_stream(BODY, iterator=LineIterator)
    assert json.loads(line) == [{"generated_text": PROMPT + completion}]


def test_a_refusal(predictor):
    with pytest.raises(ClientError, match=r"ModelError.*client error \(422\).*`inputs` cannot be empty"):
        predictor.predict({"inputs": ""})


def test_boto3_gets_one_event_in_each_part(server):
    body = {"messages": MESSAGES, "max_tokens": TOKENS, "n": 2, "stream": True}
    with local(server.url, command=MAINSTAY) as url:
        received = list(
            parts(runtime(url).invoke_endpoint_with_response_stream(EndpointName="llm", Body=json.dumps(body)))
        )
    assert len(received) > 4
    assert all(part.startswith(b"data: ") and part.index(b"\n\n") == len(part) - 2 for part in received)
