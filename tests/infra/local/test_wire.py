"""`mainstay local` between boto3 and a container that does whatever each test tells it to."""

import gzip
import json
import signal
import socket
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import openai
import pytest
from botocore.exceptions import ClientError, EventStreamError

from bench.server import MAINSTAY, Client
from mainstay.infra.local import frames, rules
from tests.infra.local.running import local, parts, runtime

ATTRIBUTES = "X-Amzn-SageMaker-Custom-Attributes"
OPERATIONS = ["invoke_endpoint", "invoke_endpoint_with_response_stream"]


class Exchange(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_GET(self):
        self.reply()

    def do_POST(self):
        self.body = self.rfile.read(int(self.headers["Content-Length"]))
        self.server.seen.append(self)
        self.server.behave(self)

    def reply(self, body=b"", status=200, headers=()):
        self.begin(status, dict(headers) | {"Content-Length": str(len(body))})
        self.wfile.write(body)

    def begin(self, status=200, headers=None):
        self.send_response(status)
        for header in (headers or {"Transfer-Encoding": "chunked", "Content-Type": "text/event-stream"}).items():
            self.send_header(*header)
        self.end_headers()

    def chunks(self, *chunks):
        for chunk in chunks:
            self.wfile.write(b"%x\r\n%s\r\n" % (len(chunk), chunk))

    def wait_until_dropped(self):
        self.rfile.read(1)
        self.server.dropped.set()

    def log_message(self, *_):
        pass


class Container(ThreadingHTTPServer):
    request_queue_size = 256

    @property
    def url(self):
        return f"http://127.0.0.1:{self.server_port}"


@pytest.fixture(scope="module")
def listening():
    with Container(("127.0.0.1", 0), Exchange) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture(autouse=True)
def container(listening):
    listening.seen, listening.dropped, listening.behave = [], threading.Event(), lambda it: it.reply(it.body)
    return listening


@pytest.fixture(scope="module")
def url(listening):
    with local(listening.url) as url:
        yield url


@pytest.fixture(scope="module")
def client(url):
    return runtime(url)


@pytest.fixture(scope="module")
def strict(listening):
    flags = "--endpoint-name Mine --part-bytes 4 --payload-bytes 100 --invocation-seconds 1 --stream-seconds 2"
    with local(listening.url, *flags.split()) as url:
        yield runtime(url)


def refusal(client, operation="invoke_endpoint", **given):
    with pytest.raises(ClientError) as raised:
        getattr(client, operation)(**{"EndpointName": "mine", "Body": b"{}"} | given)
    return raised.value.response


def stream(client):
    return client.invoke_endpoint_with_response_stream(EndpointName="mine", Body=b"{}")


def test_a_frame_is_the_same_as_one_worked_out_from_the_format():
    frame = frames.part(b"hi\n")
    assert (len(frame), frame[:12].hex(), frame[-4:].hex()) == (108, "0000006c000000592b57ac75", "1afd11e3")


@pytest.mark.parametrize(
    ("operation", "allowed"), [("InvokeEndpoint", rules.PLAIN), ("InvokeEndpointWithResponseStream", rules.STREAMED)]
)
def test_the_headers_and_the_size_limit_are_those_of_botocore_s_model(client, operation, allowed):
    members = client.meta.service_model.operation_model(operation).input_shape.members
    headers = [each for each in members.values() if each.serialization.get("location") == "header"]
    assert {each.serialization["name"] for each in headers} == set(allowed)
    assert members["Body"].metadata["max"] == rules.Limits.payload_bytes


@pytest.mark.parametrize("operation", OPERATIONS)
def test_only_sagemaker_s_headers_reach_the_container(url, container, operation):
    client, body = runtime(url), gzip.compress(bytes(range(256)))

    def add(request, **_):
        request.headers.update({"x-request-id": "mine", "Cookie": "a=b", "Content-Encoding": "gzip"})

    client.meta.events.register("before-send", add)
    getattr(client, operation)(
        EndpointName="any", Body=body, ContentType="a/b", Accept="c/d, e/f", CustomAttributes="k=v w", InferenceId="7"
    )
    [seen] = container.seen
    assert (seen.path, seen.body) == ("/invocations", body)
    transport = ("Host", "Content-Length", "Connection", "User-Agent")
    assert {name: value for name, value in seen.headers.items() if name not in transport} == {
        "Content-Type": "a/b",
        "Accept": "c/d, e/f",
        ATTRIBUTES: "k=v w",
        "X-Amzn-SageMaker-Inference-Id": "7",
    }


def test_no_content_type_is_made_up(client, container):
    client.invoke_endpoint(EndpointName="any", Body=b"{}")
    assert not {"Content-Type", "Accept"} & set(container.seen[0].headers)


@pytest.mark.parametrize("operation", OPERATIONS)
def test_only_the_type_and_the_attributes_reach_the_caller(client, container, operation):
    headers = {"Content-Type": "a/b; charset=x", ATTRIBUTES: "ms=1", "x-total-time": "1", "Set-Cookie": "a=b"}
    container.behave = lambda it: it.reply(b"\xff\x00", headers=headers)
    response = getattr(client, operation)(EndpointName="any", Body=b"{}")
    assert (response["ContentType"], response["CustomAttributes"]) == ("a/b; charset=x", "ms=1")
    assert (response["InvokedProductionVariant"], len(response["ResponseMetadata"]["RequestId"])) == ("AllTraffic", 36)
    assert not {"x-total-time", "set-cookie"} & set(response["ResponseMetadata"]["HTTPHeaders"])
    assert (response["Body"].read() if operation == "invoke_endpoint" else b"".join(parts(response))) == b"\xff\x00"


@pytest.mark.parametrize("operation", OPERATIONS)
@pytest.mark.parametrize(("status", "side"), [(307, "server"), (422, "client"), (429, "client"), (503, "server")])
def test_a_container_s_error_is_a_model_error(client, container, operation, status, side):
    container.behave = lambda it: it.reply('{"error": "é"}'.encode(), status, {"Location": "/", "Retry-After": "1"})
    with pytest.raises(client.exceptions.ModelError) as raised:
        getattr(client, operation)(EndpointName="any", Body=b"{}")
    error = raised.value.response
    assert (error["OriginalStatusCode"], error["OriginalMessage"]) == (status, '{"error": "é"}')
    assert error["Message"].startswith(f'Received {side} error ({status}) from primary with message "{{"error"')
    assert (error["ResponseMetadata"]["HTTPStatusCode"], len(container.seen)) == (424, 1)
    assert "retry-after" not in error["ResponseMetadata"]["HTTPHeaders"]


def test_a_long_error_that_is_not_text_is_cut(client, container):
    container.behave = lambda it: it.reply(b"\xff" * 50_000, 500)
    error = refusal(client)
    assert (error["OriginalMessage"], len(error["Message"])) == ("\ufffd" * 2048, 2048)


@pytest.mark.parametrize("operation", OPERATIONS)
@pytest.mark.parametrize(
    ("given", "named"),
    [
        ({"EndpointName": "my_model"}, "endpoint's name"),
        ({"EndpointName": "a/b"}, "endpoint's name"),
        ({"EndpointName": "a" * 64}, "endpoint's name"),
        ({"CustomAttributes": "a" * 1025}, ATTRIBUTES),
        ({"CustomAttributes": "café"}, ATTRIBUTES),
        ({"InferenceId": "a" * 65}, "Inference-Id"),
        ({"TargetVariant": "-a"}, "Target-Variant"),
        ({"Body": bytes(6 * 2**20 + 1)}, "at most 6291456 bytes. Given: 6291457"),
        ({"Body": bytes(30 * 2**20)}, "at most 6291456 bytes"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_sagemaker_refuses_never_reaches_the_container(client, container, operation, given, named):
    error = refusal(client, operation, **given)
    assert (error["Error"]["Code"], error["ResponseMetadata"]["HTTPStatusCode"]) == ("ValidationError", 400)
    assert named in error["Error"]["Message"]
    assert not container.seen


def test_a_body_at_the_limit_passes_both_ways(client):
    body = b"x" * 6 * 2**20
    assert client.invoke_endpoint(EndpointName="any", Body=body, CustomAttributes="a" * 1024)["Body"].read() == body


def test_a_reply_over_a_limit_is_an_error_though_a_stream_may_be_longer(strict, container):
    container.behave = lambda it: it.reply(bytes(101))
    assert "over the limit of 100 bytes" in refusal(strict)["Message"]
    assert b"".join(parts(stream(strict))) == bytes(101)
    container.behave = lambda it: it.reply(headers={ATTRIBUTES: "a" * 1025})
    assert f"The reply's {ATTRIBUTES} must be up to 1024" in refusal(strict)["Message"]


def test_another_endpoint_s_name_is_not_found(strict):
    assert "Endpoint yours not found" in refusal(strict, EndpointName="yours")["Error"]["Message"]


def test_an_operation_that_it_lacks_is_named(url):
    reply = Client(urlsplit(url).port).call("/endpoints/any/invocations-bidirectional-stream", {})
    assert reply.status == 404
    assert "has no POST /endpoints/any/invocations-bidirectional-stream" in reply.json["Message"]


@pytest.mark.parametrize("begun", [False, True])
def test_a_call_past_its_time_is_ended(strict, container, begun):
    container.behave = lambda it: (begun and it.begin(), it.wait_until_dropped())
    error = refusal(strict)
    assert (error["OriginalStatusCode"], "timed out after 1 s" in error["Message"]) == (0, True)
    assert container.dropped.wait(60)


def test_a_reply_that_is_cut_off_is_an_error(client, container):
    container.behave = lambda it: (it.begin(), it.chunks(b"half"), it.connection.shutdown(socket.SHUT_RDWR))
    assert "Could not get a response" in refusal(client)["Message"]


def test_parts_arrive_as_they_are_sent_and_a_caller_who_leaves_frees_the_container(client, container):
    container.behave = lambda it: (it.begin(), it.chunks(b"first\n"), it.wait_until_dropped())
    response = stream(client)
    assert next(parts(response)) == b"first\n"
    assert not container.dropped.is_set()
    response["Body"].close()
    assert container.dropped.wait(60)


def test_parts_are_re_cut_across_lines_and_characters(strict, container):
    container.behave = lambda it: (it.begin(), it.chunks(b"a\n", "bé\n".encode(), b"c\n", b"d\n", b"e", b""))
    assert list(parts(stream(strict))) == [b"a\nb\xc3", b"\xa9\nc\n", b"d\ne"]


@pytest.mark.parametrize("message", ["did not finish its response within 2 s", "was reset or closed"])
def test_a_stream_that_is_late_or_broken_ends_in_an_error_after_all_that_came(strict, container, message):
    def behave(it):
        it.begin()
        it.chunks(b"123456")
        it.wait_until_dropped()

    container.behave = behave
    received = parts(stream(strict))
    assert next(received) == b"1234"
    if "reset" in message:
        container.seen[0].connection.shutdown(socket.SHUT_RDWR)
    assert next(received) == b"56"
    with pytest.raises(EventStreamError, match=message) as raised:
        next(received)
    assert raised.value.response["Error"]["Code"] == "ModelStreamError"


def test_calls_do_not_wait_for_one_another(url, container):
    calls = 150
    all_here = threading.Barrier(calls, timeout=60)
    container.behave = lambda it: (all_here.wait(), it.reply(it.body))
    caller = Client(urlsplit(url).port)
    with ThreadPoolExecutor(calls) as pool:
        replies = pool.map(lambda number: caller.call("/endpoints/any/invocations", number).json, range(calls))
        assert list(replies) == list(range(calls))


def test_on_the_openai_route_an_error_keeps_its_status_and_a_broken_stream_raises(url, container):
    base = f"{url}/endpoints/any/inference-components/one/openai/v1"
    chat = openai.OpenAI(base_url=base, api_key="token", max_retries=0).chat.completions
    container.behave = lambda it: it.reply(b"busy", 429)
    with pytest.raises(openai.RateLimitError, match=r'client error \(429\) from primary with message "busy"') as raised:
        chat.create(model="", messages=[])
    assert (raised.value.code, container.seen[0].path) == ("model_error", "/v1/chat/completions")
    assert "Authorization" not in container.seen[0].headers
    event = b"data: " + json.dumps({"id": "a"}).encode() + b"\n\n"
    container.behave = lambda it: (it.begin(), it.chunks(event), it.connection.shutdown(socket.SHUT_RDWR))
    with pytest.raises(Exception, match=r"peer closed connection|Connection error"):
        list(chat.create(model="", messages=[], stream=True))


def test_a_server_that_is_not_running_is_named(capfd):
    with socket.socket() as nobody:
        nobody.bind(("127.0.0.1", 0))
        target = f"127.0.0.1:{nobody.getsockname()[1]}"
        with local(f" {target}/invocations/") as url:
            error = refusal(runtime(url))
    assert (error["Error"]["Code"], error["OriginalStatusCode"]) == ("ModelError", 0)
    assert f"Could not get a response from http://{target}: " in error["Message"]
    assert "/ping does not answer 200 yet" in capfd.readouterr().err


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_stops_it_quietly_with_a_stream_open(container, number):
    container.behave = lambda it: (it.begin(), it.chunks(b"a"), it.wait_until_dropped())
    command = [*MAINSTAY, "local", "--target", container.url, "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            received = parts(stream(runtime(process.stdout.readline().split()[2])))
            assert next(received) == b"a"
        finally:
            process.send_signal(number)
        assert (process.stderr.read(), process.wait()) == ("", 0)
    with pytest.raises(Exception, match=r"ended prematurely|Connection broken"):
        next(received)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--target", "ftp://127.0.0.1"], "--target: must be a URL"),
        (["--target", "8080"], "--target: must be a URL"),
        (["--target", "http://me:hunter2@127.0.0.1"], "--target: must be a URL"),
        (["--part-bytes", "0"], "--part-bytes: must be a whole number from 1"),
        (["--stream-seconds", "nan"], "--stream-seconds: must be a number"),
        (["--endpoint-name", "my_model"], "--endpoint-name: must be up to 63 letters"),
        ([], "Address already in use"),
    ],
    ids=str,
)
def test_a_wrong_option_is_named(container, flags, message):
    command = [*MAINSTAY, "local", "--target", container.url, "--port", str(container.server_port), *flags]
    ended = subprocess.run(command, capture_output=True, text=True, timeout=60)
    [line] = ended.stderr.splitlines()
    assert (message in line, "hunter2" in line, ended.returncode > 0) == (True, False, True)
