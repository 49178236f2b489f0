"""Asynchronous calls through `mainstay local` to a real server: from unmodified boto3, and from `mainstay invoke`."""

import json
import shlex
import threading

import boto3
import pytest
from botocore.exceptions import ClientError

from mainstay.infra import cli
from mainstay.infra.aws import async_calls
from tests.infra.local.running import local, runtime
from tests.infra.local.test_wire import Container, Exchange

pytestmark = pytest.mark.slow

BODY = {"inputs": "Grüße, 世界", "parameters": {"max_new_tokens": 5, "return_full_text": False}}


@pytest.fixture(scope="module")
def url(server):
    with local(server.url, "--async-concurrency", "4") as url:
        yield url


@pytest.fixture(scope="module")
def s3(url):
    return boto3.Session().client("s3", endpoint_url=url)


@pytest.fixture(scope="module")
def queue(url):
    client = runtime(url)
    return lambda **given: client.invoke_endpoint_async(EndpointName="llm", ContentType="application/json", **given)


def result(s3, location):
    bucket, _, key = location.removeprefix("s3://").partition("/")
    s3.get_waiter("object_exists").wait(Bucket=bucket, Key=key, WaiterConfig={"Delay": 0.05, "MaxAttempts": 2400})
    return s3.get_object(Bucket=bucket, Key=key)["Body"].read().decode()


def test_a_body_in_s3_or_in_the_call_gets_the_servers_answer(queue, s3, server):
    s3.create_bucket(Bucket="mine")
    s3.put_object(Bucket="mine", Key="in/my call+1.json", Body=json.dumps(BODY))
    uploaded = queue(InputLocation="s3://mine/in/my call+1.json", InferenceId="order-17")
    inline = queue(Body=json.dumps(BODY), S3OutputPathExtension="a/b", Filename="answer.json")
    direct = server.call("/invocations", BODY).json
    assert [json.loads(result(s3, call["OutputLocation"])) for call in (uploaded, inline)] == [direct, direct]
    assert (uploaded["InferenceId"], uploaded["ResponseMetadata"]["HTTPStatusCode"]) == ("order-17", 202)
    assert server.line_of("order-17")
    assert inline["OutputLocation"].endswith("/outputs/a/b/answer.json")
    with pytest.raises(s3.exceptions.NoSuchKey):
        s3.get_object(Bucket="mine", Key="another")


def test_a_failure_goes_to_its_own_location(queue, s3):
    for given, words in [
        ({"Body": b'{"inputs": ""}'}, '"error_type":"validation"'),
        ({"Body": json.dumps(BODY | {"stream": True})}, "no Content-Length"),
        ({"InputLocation": "s3://mine/typo.json"}, "has not been uploaded"),
    ]:
        assert words in result(s3, queue(**given)["FailureLocation"])


def test_what_sagemaker_would_not_queue_is_refused(queue):
    for given, words in [
        ({}, "exactly one of"),
        ({"Body": b"{}", "InputLocation": "s3://mine/a"}, "exactly one of"),
        ({"Body": b" " * 128_001}, "at most 128000 bytes"),
        ({"Body": b"{}", "InvocationTimeoutSeconds": 3601}, "from 1 to 3600"),
        ({"InputLocation": "/etc/hosts"}, "must be an s3:// address"),
    ]:
        with pytest.raises(ClientError, match=words):
            queue(**given)


def test_calls_wait_for_the_server_and_for_a_place():
    class Starting(Exchange):
        def do_GET(self):
            self.reply(status=200 if is_up.is_set() else 503)

    def behave(exchange):
        if exchange.body == b"stuck":
            exchange.wait_until_dropped()
        else:
            exchange.reply(b"up" if is_up.is_set() else b"too early")

    is_up = threading.Event()
    with Container(("127.0.0.1", 0), Starting) as container:
        container.seen, container.dropped, container.behave = [], threading.Event(), behave
        threading.Thread(target=container.serve_forever, daemon=True).start()
        with local(container.url, "--async-concurrency", "1") as url:
            call = runtime(url).invoke_endpoint_async
            own_s3 = boto3.Session().client("s3", endpoint_url=url)
            first, stuck, last = (
                call(EndpointName="llm", Body=body, InvocationTimeoutSeconds=1 if body == b"stuck" else 900)
                for body in (b"first", b"stuck", b"last")
            )
            is_up.set()
            assert result(own_s3, last["OutputLocation"]) == result(own_s3, first["OutputLocation"]) == "up"
            assert "timed out after 1 s" in result(own_s3, stuck["FailureLocation"])
        container.shutdown()
    assert [exchange.body for exchange in container.seen] == [b"first", b"stuck", b"last"]


@pytest.fixture
def invoke(url, capsys):
    def run(*options):
        return cli.main(["invoke", "llm", *options, "--endpoint-url", url]), *capsys.readouterr()

    return run


@pytest.mark.parametrize("padding", [0, 200_000], ids=["inline", "uploaded"])
def test_the_command_shows_the_answer(invoke, server, tmp_path, padding):
    (tmp_path / "body.json").write_text(json.dumps(BODY | {"padding": " " * padding}))
    status, out, err = invoke("--async", "--body", str(tmp_path / "body.json"), "--json")
    assert (status, "Uploading" in err) == (0, bool(padding)), err
    assert json.loads(out)["text"] == server.call("/invocations", BODY).json[0]["generated_text"]


def test_the_command_shows_the_failure(invoke):
    status, out, err = invoke("--async", "Hello", "--max-new-tokens", "99999999")
    assert (status, out) == (1, "")
    assert err.splitlines()[-1].startswith("mainstay invoke: the call failed: Input validation error")


def test_an_interrupted_command_says_how_to_get_the_answer(invoke, capsys, monkeypatch):
    def press_ctrl_c(*_):
        raise KeyboardInterrupt

    asked = ("Hello", "--max-new-tokens", "5")
    with monkeypatch.context() as patch:
        patch.setattr(async_calls, "_read", press_ctrl_c)
        status, _, err = invoke("--async", *asked)
    assert (status, "its answer will be in s3://" in err) == (130, True)
    [again] = [line for line in err.splitlines() if line.startswith("  mainstay invoke")]
    assert cli.main(shlex.split(again)[1:]) == 0
    answer = capsys.readouterr().out
    assert answer == invoke(*asked)[1]
    assert invoke("--result", invoke("--no-wait", *asked)[1].strip())[1] == answer
