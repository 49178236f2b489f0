"""Unmodified boto3 and the OpenAI SDK, through `mainstay local`, to the real model."""

import json
import signal
from itertools import islice

import openai
import pytest
from botocore.exceptions import ClientError

from bench.server import MODEL, Server
from tests.handler.api.sdk_types import joined_message, joined_response
from tests.infra.local.running import local, parts, runtime

pytestmark = pytest.mark.slow

BODY = {"inputs": "The capital of France is", "parameters": {"max_new_tokens": 6, "return_full_text": False}}
CHAT = {"messages": [{"role": "user", "content": "Name a colour."}], "max_tokens": 6, "temperature": 0}


@pytest.fixture(scope="module")
def url(server):
    with local(server.url, "--part-bytes", "7") as url:
        yield url


@pytest.fixture(scope="module")
def client(url):
    return runtime(url)


def call(operation, body, **more):
    return operation(EndpointName="llm", ContentType="application/json", Body=json.dumps(body), **more)


def attributes(response):
    return dict(pair.split("=") for pair in response["CustomAttributes"].split(";"))


def events(received):
    return [json.loads(line[5:]) for line in b"".join(received).splitlines() if line.startswith(b"data: {")]


def test_a_plain_call_has_its_timings_in_the_custom_attributes(client, server):
    response = call(client.invoke_endpoint, BODY, InferenceId="order-17")
    assert json.load(response["Body"]) == server.call("/invocations", BODY).json
    given = attributes(response)
    assert (given["prompt_tokens"], given["generated_tokens"], given["request_id"]) == ("5", "6", "order-17")
    spans = [float(given[f"{span}_ms"]) for span in ("validation", "queue", "inference")]
    assert float(given["total_ms"]) == pytest.approx(sum(spans), abs=0.01)
    assert float(given["total_ms"]) == server.line_of("order-17")["total_ms"]


def test_a_stream_has_them_in_its_last_event(client, server):
    response = call(client.invoke_endpoint_with_response_stream, BODY | {"stream": True})
    received = events(parts(response))
    [whole] = server.call("/invocations", BODY).json
    assert "".join(event["token"]["text"] for event in received) == whole["generated_text"]
    assert response["ContentType"] == "text/event-stream"
    assert received[-1]["timings"]["total_ms"] == server.line_of(attributes(response)["request_id"])["total_ms"]


def test_a_refusal_keeps_its_status_and_its_words(client):
    with pytest.raises(ClientError) as raised:
        call(client.invoke_endpoint, {"inputs": ""})
    error = raised.value.response
    assert (error["OriginalStatusCode"], json.loads(error["OriginalMessage"])["error_type"]) == (422, "validation")


def test_the_openai_route(url, server):
    chat = openai.OpenAI(base_url=f"{url}/endpoints/llm/openai/v1", api_key="token").chat.completions
    wanted = server.call("/v1/chat/completions", CHAT).json["choices"][0]["message"]["content"]
    assert chat.create(model="", **CHAT).choices[0].message.content == wanted
    assert "".join(chunk.choices[0].delta.content for chunk in chat.create(model="", stream=True, **CHAT)) == wanted


def test_a_stream_survives_a_killed_engine():
    parameters = {"max_new_tokens": 64, "ignore_eos": True, "do_sample": True, "top_k": 4, "seed": 1}
    body = {"inputs": "Once upon a time", "parameters": parameters, "stream": True}
    with Server("--model-id", MODEL, "--dtype", "float32", "--threads", "1") as victim, local(victim.url) as url:
        operation = runtime(url).invoke_endpoint_with_response_stream
        victim.settled()
        arriving = parts(call(operation, body))
        first = list(islice(arriving, 1))
        victim.signal_engine(signal.SIGKILL)
        healed, undisturbed = events([*first, *arriving]), events(parts(call(operation, body)))
    assert [event["index"] for event in healed] == list(range(1, 65))
    assert healed[-1]["generated_text"] == undisturbed[-1]["generated_text"]
    assert (healed[-1]["timings"]["resumes"], undisturbed[-1]["timings"]["resumes"]) == (1, 0)


@pytest.mark.parametrize("path", ["/v1/messages", "/v1/responses"])
def test_the_custom_attributes_choose_a_route(client, server, path):
    is_messages = path == "/v1/messages"
    body = CHAT if is_messages else {"input": CHAT["messages"], "max_output_tokens": 6, "temperature": 0}
    routed = {"CustomAttributes": f"accept_eula=true,route={path}"}
    response = call(client.invoke_endpoint, body, **routed)
    whole = json.load(response["Body"])
    received = events(parts(call(client.invoke_endpoint_with_response_stream, body | {"stream": True}, **routed)))
    streamed = joined_message(received) if is_messages else joined_response(received)
    texts = [(reply if is_messages else reply["output"][0])["content"][0]["text"] for reply in (whole, streamed)]
    assert texts == [server.call("/invocations", CHAT).json["choices"][0]["message"]["content"]] * 2
    count_path = f"{path}/count_tokens" if is_messages else f"{path}/input_tokens"
    counted = json.load(call(client.invoke_endpoint, body, CustomAttributes=f"route={count_path}")["Body"])
    assert counted["input_tokens"] == int(attributes(response)["prompt_tokens"])


def test_but_not_one_that_reports_on_the_server(client):
    with pytest.raises(ClientError) as raised:
        call(client.invoke_endpoint, {}, CustomAttributes="route=/status")
    assert raised.value.response["OriginalStatusCode"] == 404
