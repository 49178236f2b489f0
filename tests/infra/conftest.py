import logging
import os
import socket

import pytest
from moto.moto_api._internal import moto_api_backend
from moto.server import ThreadedMotoServer

from mainstay.infra import console
from mainstay.infra.aws import waiting
from tests.infra.cloud import Cloud, clients, documented_actions

# Where IAM's name for a call is not the API's.
IAM_NAMES = {
    "s3:HeadObject": "s3:GetObject",
    "s3:ListObjectsV2": "s3:ListBucket",
    "s3:CreateMultipartUpload": "s3:PutObject",
    "s3:UploadPart": "s3:PutObject",
    "s3:CompleteMultipartUpload": "s3:PutObject",
    "sagemaker-runtime:InvokeEndpoint": "sagemaker:InvokeEndpoint",
    "sagemaker-runtime:InvokeEndpointWithResponseStream": "sagemaker:InvokeEndpoint",
    "sagemaker-runtime:InvokeEndpointAsync": "sagemaker:InvokeEndpointAsync",
    "sts:GetCallerIdentity": None,
}


@pytest.fixture(scope="package", autouse=True)
def no_aws():
    """No client made here, or in a child process, finds real credentials or any address but loopback."""
    # The port is bound and never listened on, so a call that names no endpoint of its own is refused at once.
    with socket.socket() as nobody, pytest.MonkeyPatch.context() as patch:
        nobody.bind(("127.0.0.1", 0))
        for name in list(os.environ):
            if name.startswith(("AWS_", "BOTO_")):
                patch.delenv(name)
        for name, value in {
            "AWS_ACCESS_KEY_ID": "testing",
            "AWS_SECRET_ACCESS_KEY": "testing",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "BOTO_CONFIG": os.devnull,
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{nobody.getsockname()[1]}",
        }.items():
            patch.setenv(name, value)
        for name in ("NO_PROXY", "no_proxy"):
            patch.setenv(name, ",".join(filter(None, [os.environ.get(name), "127.0.0.1"])))
        yield


@pytest.fixture(scope="package")
def moto_url(no_aws):
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = ThreadedMotoServer(ip_address="127.0.0.1", port=0, verbose=False)
    server.start()
    yield "http://{}:{}".format(*server.get_host_and_port())
    server.stop()
    clients.clear()  # they have this server's port, and pytest may come back to this package


@pytest.fixture
def cloud(moto_url, monkeypatch, capsys, tmp_path):
    monkeypatch.setenv("AWS_ENDPOINT_URL", moto_url)
    monkeypatch.setattr(waiting, "POLL_SECONDS", 0)
    monkeypatch.setattr(console, "_secrets", set())
    moto_api_backend.reset()
    account = Cloud(monkeypatch, capsys, tmp_path / "my model")
    yield account
    # So the documented policy is known to allow all that any test made a command do.
    assert {IAM_NAMES.get(action, action) for action in account.actions} - {None} <= documented_actions()
