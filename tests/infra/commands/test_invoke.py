"""`mainstay invoke`, through `mainstay local`, to the real server."""

import io
import json
import os
import re
import subprocess

import pytest
from botocore.response import StreamingBody
from botocore.stub import ANY, Stubber

from bench.server import MAINSTAY, Server
from mainstay.infra import cli
from tests.infra.cloud import CPU_IMAGE, ROLE
from tests.infra.local.running import local

pytestmark = pytest.mark.slow

PROMPT = 'Grüße, "世界"\n$HOME'


@pytest.fixture(scope="module")
def served(tiny):
    with Server("--model-id", str(tiny), "--dtype", "float32") as running:
        yield running


@pytest.fixture(scope="module")
def url(served):
    with local(served.url, "--part-bytes", "7") as address:
        yield address


@pytest.fixture
def invoke(url, capsys):
    def run(*options, at=url):
        status = cli.main(["invoke", "chat", *options, "--endpoint-url", at])
        return status, *capsys.readouterr()

    return run


def test_the_command_streams_the_servers_answer_and_needs_no_account(served, url):
    direct = served.call("/generate", {"inputs": PROMPT, "parameters": {"max_new_tokens": 12}}).json["generated_text"]
    environment = {name: value for name, value in os.environ.items() if "KEY" not in name and "REGION" not in name}
    command = [*MAINSTAY, "invoke", "chat", "--max-new-tokens", "12", "--endpoint-url", url]
    result = subprocess.run(command, input=PROMPT.encode(), env=environment, capture_output=True, check=True)
    assert result.stdout.decode() == direct + "\n"
    assert re.fullmatch(
        r"\d+ tokens in \(\d+ cached\), 12 out, ended by length\nfirst token \d+ ms .* there and back\n",
        result.stderr.decode(),
    )


@pytest.mark.parametrize("dialect", [(), ("--chat",)])
def test_streamed_equals_unstreamed(invoke, dialect):
    asked = (*dialect, "--max-new-tokens", "9", "--json", PROMPT)
    streamed, whole = (json.loads(invoke(*asked, *more)[1]) for more in ((), ("--no-stream",)))
    assert streamed["text"] == whole["text"] != ""
    for reply in (streamed, whole):
        assert (reply["finish_reason"], reply["timings"]["generated_tokens"]) == ("length", 9)
        assert reply["timings"]["first_token_ms"] > 0
        assert reply["request_id"]


def test_a_body_of_ones_own_as_windows_saves_it(invoke, served, tmp_path):
    body = {"prompt": "Once", "max_tokens": 5, "temperature": 0}
    (tmp_path / "body.json").write_text(json.dumps(body) + "\r\n", encoding="utf-8-sig")
    direct = served.call("/v1/completions", body).json["choices"][0]["text"]
    assert invoke("--body", str(tmp_path / "body.json"))[:2] == (0, direct + "\n")
    assert "No such file" in invoke("--body", str(tmp_path / "typo.json"))[2]


@pytest.mark.parametrize("options", [(), ("--no-stream",), ("--chat",), ("--chat", "--no-stream")])
def test_a_refusal_is_the_servers_own_line(invoke, options):
    status, out, err = invoke("Hello", "--max-new-tokens", "999999", *options)
    assert (status, out, len(err.splitlines())) == (1, "", 1)
    assert "32768" in err
    assert "{" not in err


def test_a_stream_that_sagemaker_cuts_is_a_failure(invoke, served, tmp_path):
    body = {"inputs": "Hello", "parameters": {"max_new_tokens": 32000, "ignore_eos": True}}
    (tmp_path / "body.json").write_text(json.dumps(body))
    with local(served.url, "--stream-seconds", "1") as strict:
        status, _, err = invoke("--body", str(tmp_path / "body.json"), at=strict)
    assert status == 1
    assert "SageMaker ended the stream" in err


def test_it_finds_the_component_and_does_not_stream_from_serverless(cloud):
    cloud.ok(*cloud.new("idle"), "--scale-to-zero", "--no-monitoring")
    cloud.ok("deploy", "small", "--image", CPU_IMAGE, "--model", cloud.folder, "--role", ROLE, "--serverless")
    reply = b'[{"generated_text": "Hi"}]'
    common = {"ContentType": "application/json", "Body": ANY}
    with Stubber(getattr(cloud, "sagemaker-runtime")) as runtime:
        runtime.add_client_error(
            "invoke_endpoint_with_response_stream",
            "ValidationError",
            "Inference Component has no capacity to process this request.",
            expected_params=common | {"EndpointName": "idle", "InferenceComponentName": "idle"},
        )
        body = StreamingBody(io.BytesIO(reply), len(reply))
        runtime.add_response("invoke_endpoint", {"Body": body}, common | {"EndpointName": "small"})
        assert "this call wakes it" in cloud.refused("invoke", "idle", "Hello")
        result = cloud.ok("invoke", "small", "Hello")
    assert (result.out, "the endpoint sent no timings" in result.err) == ("Hi\n", True)


def test_a_stream_that_just_stops_is_not_taken_for_a_whole_answer(cloud, monkeypatch):
    part = {"PayloadPart": {"Bytes": b'data: {"token": {"text": "Half", "special": false}}\n\ndata: {"tok'}}
    client = getattr(cloud, "sagemaker-runtime")
    monkeypatch.setattr(client, "invoke_endpoint_with_response_stream", lambda **_: {"Body": [part]})
    result = cloud.run("invoke", "chat", "Hello")
    assert (result.status, result.out) == (1, "Half\n")
    assert "the stream ended before the answer did" in result.err
