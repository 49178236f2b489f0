"""The rehearsal that the docs offer: moto as it comes, with none of its gaps filled."""

import pytest
from moto.moto_api._internal import moto_api_backend

from mainstay.infra import cli
from tests.infra.cloud import GPU_IMAGE, checkpoint

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("options", [("--instance-type", "ml.g4dn.xlarge", "--max-instances", "2"), ("--serverless",)])
def test_deploy_status_and_delete(moto_url, monkeypatch, capsys, tmp_path, options):
    monkeypatch.setenv("AWS_ENDPOINT_URL", moto_url)
    moto_api_backend.reset()
    model = str(checkpoint(tmp_path))
    deploy = ["deploy", "chat", "--image", GPU_IMAGE, "--model", model, "--role", "any", "--skip-checks", *options]
    for command, words in [
        (deploy, "chat serves"),
        (deploy, "Nothing to do"),
        (["status", "chat"], "InService"),
        (["delete", "chat", "--yes"], "chat is deleted"),
        (["delete", "chat"], "Nothing to do"),
    ]:
        status, (out, err) = cli.main(command), capsys.readouterr()
        assert (status, words in out) == (0, True), err
