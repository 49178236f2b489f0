"""LMI's two wire formats, in the real app before an engine that costs nothing."""

import json
import socket

import pytest

from mainstay.container.logs import cloudwatch
from mainstay.handler.errors import GenerationFailed
from mainstay.handler.generation import context
from mainstay.handler.observability import request_log
from mainstay.handler.output.processor import OutputProcessor

ASYNC = {"lmi_format": "async"}
ROLLING = {"lmi_format": "rolling"}
TGI_COMPAT = ROLLING | {"lmi_tgi_compat": True}
STREAM = {"stream": True}
PROMPT = "The tide rose"
CHAT = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 3}
FAILED = "Request failed during generation: no third token"


def inputs(**parameters):
    return {"inputs": PROMPT, "parameters": {"max_new_tokens": 3} | parameters}


@pytest.fixture
def call(app_client):
    return lambda settings, body, path="/invocations": app_client(**settings).post(path, json=body)


@pytest.fixture
def submitted(monkeypatch):
    """The choices that the engine has been given."""
    choices = []
    validate_requests = context.validate

    def recording(*arguments):
        choices[:] = validate_requests(*arguments)
        return choices[:]

    monkeypatch.setattr(context, "validate", recording)
    return choices


@pytest.fixture
def third_token_fails(monkeypatch):
    add = OutputProcessor.add

    def failing(processor, token):
        if len(processor.outputs) == 2:
            raise GenerationFailed("no third token")
        return add(processor, token)

    monkeypatch.setattr(OutputProcessor, "add", failing)


def lines(reply, end=""):
    assert (reply.status_code, reply.content_type) == (200, "application/jsonlines")
    assert reply.text.endswith("}\n" + end)
    return [json.loads(line) for line in reply.text.removesuffix(end).splitlines()]


def events(reply, end=""):
    assert (reply.status_code, reply.content_type) == (200, "text/event-stream")
    assert reply.text.endswith("}\n\n" + end)
    return [json.loads(event.removeprefix("data: ")) for event in reply.text.removesuffix(end).split("\n\n")[:-1]]


def server_errors(logs):
    return [
        cloudwatch._metrics_of(line | {"target": request_log.TARGET})["ServerErrors"] for line in logs if "span" in line
    ]


@pytest.mark.parametrize("settings", [ASYNC, ROLLING], ids=str)
def test_a_bare_body_gets_an_object_with_30_tokens_and_no_prompt(call, submitted, settings):
    for path in ("/invocations", "/predictions/model"):
        reply = call(settings, {"inputs": "Zebra", "max_new_tokens": 2}, path).json
        assert (list(reply), submitted[0].max_new_tokens) == (["generated_text"], 30)
        assert "Zebra" not in reply["generated_text"]
    assert call(settings, inputs(return_full_text=True)).json["generated_text"].startswith(PROMPT)


def test_other_servers_and_routes_are_as_they_were(call):
    assert call({}, inputs(), "/predictions/model").status_code == 404
    assert isinstance(call({"lmi_format": "off"}, inputs()).json, list)
    assert isinstance(call(ASYNC, inputs(), "/").json, list)
    assert events(call(ASYNC, CHAT | STREAM, "/v1/chat/completions"), end="data: [DONE]\n\n")


@pytest.mark.parametrize(
    ("settings", "parameters", "temperature"),
    [
        (ASYNC, {}, 1.0),
        (ASYNC, {"temperature": "0.5"}, 0.5),
        (ASYNC, {"temperature": 0.5, "do_sample": False}, 0.0),
        (ROLLING, {"top_p": 0.9}, 0.0),
        (ROLLING, {"do_sample": True}, 1.0),
        (ROLLING, {"temperature": 0.5}, 0.5),
        (ROLLING, {"temperature": 0.5, "do_sample": False}, 0.0),
        (ROLLING | {"lmi_version": 13}, {"temperature": 0.5}, 0.0),
    ],
    ids=str,
)
def test_when_it_samples(call, submitted, settings, parameters, temperature):
    assert call(settings, inputs(**parameters)).status_code == 200
    assert submitted[0].sampling.temperature == temperature


@pytest.mark.parametrize("settings", [ASYNC, ROLLING], ids=str)
def test_parameters_mean_what_they_do_in_vllm_and_those_that_lmi_drops_are_dropped(call, submitted, settings):
    dropped = {"watermark": True, "max_length": 9, "no_repeat_ngram_size": 2, "length_penalty": 2.0}
    given = inputs(top_k=-1, frequency_penalty=0.5, stop_sequences=["§"], ignore_eos_token=True, **dropped)
    assert call(settings, given | {"user": "ann"}).status_code == 200
    [choice] = submitted
    assert (choice.sampling.top_k, choice.sampling.frequency_penalty, choice.params.stop) == (0, 0.5, ("§",))
    assert (choice.params.ignore_eos, choice.params.user) == (True, '{"user":"ann"}')
    assert call(settings, CHAT | dropped | {"details": True, "parameters": {"max_new_tokens": 9}}).status_code == 200
    assert submitted[0].max_new_tokens == 3


def test_async_details(call):
    reply = call(ASYNC, inputs(details=True, seed=7)).json
    tokens = reply["details"].pop("tokens")
    assert reply["details"] == {"finish_reason": None, "generated_tokens": 3, "seed": 7, "prefill": []}
    assert [list(token) for token in tokens] == [["id", "text", "logprob"]] * 3


def test_async_stream(call):
    *first, last = lines(call(ASYNC, inputs(details=True) | STREAM), end="\n")
    assert [line | {"token": list(line["token"])} for line in first] == [
        {"index": 0, "token": ["id", "text", "logprob"], "generated_text": None, "details": None}
    ] * 2
    assert last["generated_text"] == "".join(line["token"]["text"] for line in [*first, last])
    assert last["details"] == {"finish_reason": "length", "seed": None, "generated_tokens": 3, "input_length": 3}
    assert lines(call(ASYNC, inputs() | STREAM), end="\n")[-1]["details"] is None


def test_async_takes_the_first_of_prompt_inputs_and_messages(call):
    named = ASYNC | {"served_model_name": ("lmi",)}
    completion = {"prompt": PROMPT, "inputs": PROMPT} | CHAT
    assert {key: call(named, completion).json[key] for key in ("object", "model")} == {
        "object": "text_completion",
        "model": "lmi",
    }
    assert list(call(named, inputs() | CHAT).json) == ["generated_text"]
    assert call(named, CHAT).json["object"] == "chat.completion"
    for body, kind in ((completion, "text_completion"), (CHAT, "chat.completion.chunk")):
        chunks = lines(call(named, body | STREAM), end="\n")
        assert ({chunk["object"] for chunk in chunks}, chunks[-1]["choices"][0]["finish_reason"]) == ({kind}, "length")


def test_rolling_details_and_samples(call):
    details = call(ROLLING, inputs(details=True)).json["details"]
    assert [list(token) for token in details.pop("tokens")] == [["id", "text", "log_prob"]] * 3
    assert details == {"finish_reason": "length", "generated_tokens": 3, "inputs": PROMPT}
    for count in ({"n": 3}, {"best_of": 3}):
        reply = call(ROLLING | {"max_concurrent_requests": 3}, inputs(do_sample=True, **count)).json
        others = [sorted(other) for other in reply["details"]["best_of_sequences"]]
        assert others == [["finish_reason", "generated_text", "generated_tokens", "tokens"]] * 2


def test_rolling_stream(call):
    *first, last = lines(call(ROLLING, inputs(details=True) | STREAM))
    assert [{key: list(value) for key, value in line.items()} for line in first] == [
        {"token": ["id", "text", "log_prob"]}
    ] * 2
    assert last["generated_text"] == "".join(line["token"]["text"] for line in [*first, last])
    assert last["details"] == {"finish_reason": "length", "generated_tokens": 3, "inputs": PROMPT}


def test_tgi_compat(call):
    [reply] = call(TGI_COMPAT, inputs()).json
    assert list(reply["details"]["tokens"][0]) == ["id", "text", "logprob"]
    assert list(call(TGI_COMPAT, inputs(details=False)).json[0]) == ["generated_text"]
    last = events(call(TGI_COMPAT, inputs() | STREAM))[-1]
    assert (list(last["token"]), last["details"]["generated_tokens"]) == (["id", "text", "logprob"], 3)


def test_a_formatter_decides_whatever_stream_says(call):
    assert len(lines(call(ROLLING | {"lmi_output_formatter": "jsonlines"}, inputs()))) == 3
    assert len(events(call(ROLLING | {"lmi_output_formatter": "sse"}, inputs()))) == 3
    assert list(call(ROLLING | {"lmi_output_formatter": "json"}, inputs() | STREAM).json) == ["generated_text"]
    assert len(events(call(ROLLING | {"lmi_output_formatter": "json"}, inputs(output_formatter="sse")))) == 3
    assert call(ROLLING | {"lmi_output_formatter": "sse"}, CHAT).json["object"] == "chat.completion"


def test_rolling_chat(call):
    chunks = lines(call(ROLLING, inputs() | CHAT | STREAM | {"logprobs": True}))
    assert chunks[0]["choices"][0]["delta"]["role"] == "assistant"
    assert list(chunks[-1]["choices"][0]["logprobs"][0]) == ["content"]
    assert events(call(ROLLING | {"lmi_version": 26}, CHAT | STREAM), end="data: [DONE]\n\n")
    stopped = call(ROLLING, CHAT | {"max_tokens": 999, "stop": " "}).json
    assert stopped["choices"][0]["finish_reason"] == "stop_sequence"


@pytest.mark.parametrize("settings", [ASYNC, ROLLING], ids=str)
def test_chat_passes_over_the_keys_of_other_apis_as_lmi_does(call, submitted, settings):
    assert call(settings, CHAT).status_code == 200
    plain_prompt = submitted[0].params.prompt
    others = {"system": "Be brief.", "thinking": {"type": "enabled"}, "anthropic_version": "bedrock-2023-05-31"}
    assert call(settings, CHAT | others).status_code == 200
    assert submitted[0].params.prompt == plain_prompt


@pytest.mark.parametrize("settings", [ASYNC, ROLLING], ids=str)
def test_a_bad_body_gets_424_and_is_no_server_error(app_client, settings, logs):
    client = app_client(**settings)
    bodies = [
        {"text": "Hi"},
        {"inputs": ""},
        {"inputs": ["a", "b"]},
        {"inputs": PROMPT, "parameters": []},
        {"inputs": PROMPT, "adapters": ["unknown"]},
        {"inputs": PROMPT, "stream": "maybe"},
        inputs(temperature=-1) | STREAM,
        inputs(bad_words=["a"]),
        {"messages": []},
    ]
    for data in ["{", "[]", *map(json.dumps, bodies)]:
        reply = client.post("/invocations", data=data)
        assert (reply.status_code, list(reply.json), reply.json["code"]) == (424, ["error", "code"], 424), data
    assert server_errors(logs) == [0] * (len(bodies) + 2)


def test_a_limit_past_the_context(call):
    reply = call(ASYNC, inputs(max_new_tokens=1 << 20))
    assert (reply.status_code, reply.json["code"]) == (400, 400)
    assert call(ROLLING, inputs(max_new_tokens=1 << 20, stop_sequences=[" "])).json["generated_text"].endswith(" ")


def test_a_failure_during_generation(call, third_token_fails, logs):
    error = {"error": FAILED, "code": 424}
    for settings in (ASYNC, ROLLING):
        reply = call(settings, inputs())
        assert (reply.status_code, reply.json) == (424, error)
    assert lines(call(ASYNC, inputs() | STREAM), end="\n")[2:] == [error]
    assert lines(call(ASYNC, CHAT | STREAM), end="\n")[-1] == lines(call(ROLLING, CHAT | STREAM))[-1] == error
    assert lines(call(ROLLING, inputs() | STREAM))[2:] == [
        {
            "token": {"id": -1, "text": "", "log_prob": -1, "special_token": True},
            "generated_text": "",
            "details": {"finish_reason": "error", "generated_tokens": None, "inputs": None},
            **error,
        }
    ]
    assert server_errors(logs) == [1] * 6


@pytest.mark.parametrize("settings", [ASYNC, ROLLING | {"lmi_output_formatter": "sse"}], ids=str)
def test_a_batch_transform_job_gets_a_line_in_the_format_for_each_record(app_client, settings):
    client = app_client(**settings, sagemaker_batch=True)
    records = [json.dumps(inputs() | STREAM), "{", json.dumps({"text": "Hi"}), json.dumps(CHAT)]
    with socket.socket() as unconnected:
        vars(client.environ_base["gunicorn.socket"]).update(socket=unconnected, unsent=b"")
        generated, *errors, chat = lines(client.post("/invocations", data="\n".join(records)))
    assert (list(generated), chat["object"]) == (["generated_text"], "chat.completion")
    assert [(list(error), error["code"]) for error in errors] == [(["error", "code"], 424)] * 2


@pytest.mark.parametrize("settings", [ASYNC, ROLLING], ids=str)
def test_the_description_has_the_format(app_client, settings):
    description = app_client(**settings).get("/openapi.json").json
    assert "application/jsonlines" in description["paths"]["/predictions/{name}"]["post"]["responses"]["200"]["content"]


def test_the_model_s_names(app_client):
    client = app_client(served_model_name=("first", "second"))
    assert [model["id"] for model in client.get("/v1/models").json["data"]] == ["first", "second"]
    assert client.post("/invocations", json=CHAT | {"model": "second"}).json["model"] == "first"
