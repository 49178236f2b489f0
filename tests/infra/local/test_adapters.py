"""boto3's own calls for an adapter component, through `mainstay local`, to a container that records what it gets."""

import io
import os
import tarfile
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qsl, urlsplit

import boto3
import pytest
from boto3.s3.transfer import TransferConfig
from botocore.exceptions import ClientError

from bench.server import wait_for
from tests.infra.local.running import local, runtime

IDENTIFIER = "X-Amzn-SageMaker-Adapter-Identifier"


class Exchange(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.pings.append(self.server.is_ready)
        self.reply(200 if self.server.pings[-1] else 503)

    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        if query := dict(parse_qsl(urlsplit(self.path).query)):
            self.server.adapters[query["name"]] = {
                file.name: file.read_bytes() for file in Path(query["src"]).iterdir()
            }
        self.reply(200, self.headers.get(IDENTIFIER, "base").encode())

    def do_DELETE(self):
        del self.server.adapters[self.path.removeprefix("/adapters/")]
        self.reply(200)

    def reply(self, status, body=b""):
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def container():
    with ThreadingHTTPServer(("127.0.0.1", 0), Exchange) as server:
        server.adapters, server.pings, server.is_ready = {}, [], True
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture(scope="module")
def url(container):
    with local(f"http://127.0.0.1:{container.server_port}") as url:
        yield url


@pytest.fixture(scope="module")
def sagemaker(url):
    return boto3.Session().client("sagemaker", endpoint_url=url)


def archive(files):
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w:gz", compresslevel=0) as members:
        for name, data in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(data)
            members.addfile(member, io.BytesIO(data))
    packed.seek(0)
    return packed


def create(sagemaker, name, key):
    specification = {"BaseInferenceComponentName": "base", "Container": {"ArtifactUrl": f"s3://bucket/{key}"}}
    sagemaker.create_inference_component(InferenceComponentName=name, EndpointName="llm", Specification=specification)
    return sagemaker.describe_inference_component(InferenceComponentName=name)


def test_an_adapter_is_unpacked_registered_called_and_registered_again(container, url, sagemaker):
    def called(endpoint, component):
        reply = client.invoke_endpoint(EndpointName=endpoint, InferenceComponentName=component, Body=b"{}")
        return reply["Body"].read()

    weights = os.urandom(6 << 20)  # two parts
    packed = archive({"./weights": weights, "../outside": b"", "inner/file": b"", "..": b""})
    in_parts = TransferConfig(multipart_threshold=1, multipart_chunksize=5 << 20)
    boto3.Session().client("s3", endpoint_url=url).upload_fileobj(packed, "bucket", "a b/é.tar.gz", Config=in_parts)
    assert create(sagemaker, "legal", "a b/é.tar.gz")["InferenceComponentStatus"] == "InService"
    assert container.adapters == {"legal": {"weights": weights}}

    client = runtime(url)
    assert [called("llm", "legal"), called("llm", "base"), called("other", "any")] == [b"legal", b"base", b"base"]
    for endpoint, component in (("llm", "typo"), ("other", "legal")):
        with pytest.raises(ClientError, match=f"{component} not found"):
            called(endpoint, component)

    container.is_ready = False
    wait_for(lambda: False in container.pings)
    container.adapters.clear()
    container.is_ready = True
    assert wait_for(lambda: container.adapters) == {"legal": {"weights": weights}}

    sagemaker.delete_inference_component(InferenceComponentName="legal")
    assert container.adapters == {}


def test_what_cannot_be_done_says_why(url, sagemaker):
    boto3.Session().client("s3", endpoint_url=url).put_object(Bucket="bucket", Key="text", Body=b"no archive")
    assert "cannot be unpacked" in create(sagemaker, "text", "text")["FailureReason"]
    assert "has not been uploaded" in create(sagemaker, "absent", "absent")["FailureReason"]
    with pytest.raises(ClientError, match=r"ValidationException.*already existing"):
        create(sagemaker, "text", "text")
    with pytest.raises(ClientError, match="has only CreateInferenceComponent"):
        sagemaker.list_endpoints()
