"""A model on the Hub: it is checked at one commit, and the release gets that commit."""

import json
from hashlib import sha256
from http.server import BaseHTTPRequestHandler
from urllib.parse import unquote, urlsplit

import pytest
from huggingface_hub import constants, hf_api

from mainstay.container.config import arguments
from tests.engine.checkpoint.test_sources import serving
from tests.infra.cloud import ROLE, SMALL
from tests.infra.commands.test_agreement import (
    ADAPTER,
    REFUSED,
    make,
    sound,  # noqa: F401
)

pytestmark = pytest.mark.slow

FIRST, SECOND, THIRD, OTHER = (digit * 40 for digit in "1234")


@pytest.fixture
def hub(cloud, tmp_path, monkeypatch):
    """Its `refs` are by repository and name, and its `files` by commit."""
    files = {path.name: path.read_bytes() for path in cloud.folder.iterdir()}

    class Hub(BaseHTTPRequestHandler):
        def do_GET(self):
            parts = unquote(urlsplit(self.path).path).removeprefix("/api/models").strip("/").split("/")
            repository, (kind, revision, *name) = "/".join(parts[:2]), parts[2:] or ["revision", "main"]
            commit = Hub.refs[repository].get(revision, revision)
            listed = [{"rfilename": name, "size": len(content)} for name, content in Hub.files[commit].items()]
            info = {"id": repository, "sha": commit, "siblings": listed}
            if kind == "tree":
                info = [
                    {"type": "file", "path": each["rfilename"], "size": each["size"], "oid": commit} for each in listed
                ]
            body = Hub.files[commit]["/".join(name)] if kind == "resolve" else json.dumps(info).encode()
            self.send_response_only(200)
            headers = {"Content-Length": len(body), "ETag": sha256(body).hexdigest(), "X-Repo-Commit": commit}
            for header, value in headers.items():
                self.send_header(header, value)
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(body)

        do_HEAD = do_GET

    Hub.refs = {"a/b": {"main": FIRST, "v2": SECOND}, "a/other": {"main": OTHER}}
    Hub.files = dict.fromkeys((FIRST, SECOND, THIRD, OTHER), files)
    with serving(Hub) as url:
        monkeypatch.setattr(hf_api.api, "endpoint", url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}")
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        yield Hub


def loads(cloud, *options):
    """Deploy, and return the revision that the server would then load."""
    cloud.ok(*options)
    return arguments.parse([], cloud.environment())[0].revision


def test_the_commit_stays_until_the_model_is_named_again(cloud, hub):
    again = ("deploy", "chat")
    assert loads(cloud, *cloud.new(), "--model", "a/b") == FIRST
    assert cloud.ok(*again, "--model", "a/b").calls == []
    hub.refs["a/b"]["main"] = THIRD
    assert loads(cloud, *again, "--env", "A=1") == FIRST
    assert loads(cloud, *again, "--model", "a/b", "--skip-checks") == FIRST
    assert loads(cloud, *again, "--model", "a/b") == THIRD
    assert loads(cloud, *again, "--env", "HF_MODEL_ID=a/other") == OTHER
    assert loads(cloud, *again, "--model", "a/b") == THIRD
    assert loads(cloud, *again, "--model", cloud.folder) is None


def test_lmi_s_names_are_pinned_too_and_its_format_outlasts_them(cloud, hub):
    assert loads(cloud, *cloud.new(), "--model", "a/b", "--env", "OPTION_REVISION=v2") == SECOND
    assert loads(cloud, "deploy", "chat", "--env", "OPTION_REVISION=main") == FIRST
    assert arguments.parse([], cloud.environment())[0].lmi_format == "async"


def test_a_branch_is_followed_and_a_commit_that_was_asked_for_is_kept(cloud, hub):
    again = ("deploy", "chat")
    assert loads(cloud, *cloud.new(), "--model", "a/b", "--env", "HF_MODEL_REVISION=v2") == SECOND
    hub.refs["a/b"]["v2"] = THIRD
    assert loads(cloud, *again, "--model", "a/b") == THIRD
    assert loads(cloud, *again, "--unset", "HF_MODEL_REVISION") == FIRST
    assert loads(cloud, *again, "--env", "REVISION=v2") == THIRD
    assert loads(cloud, *again, "--env", f"HF_MODEL_REVISION={SECOND}") == SECOND
    assert loads(cloud, *again, "--model", "a/b") == SECOND


def test_an_endpoint_without_a_pin_gets_one_with_its_next_release(cloud, hub):
    settled = ("--image", cloud.push("pinned", "13.0", note="pinned"), "--role", ROLE)  # as a check would leave them
    assert loads(cloud, *cloud.new(), *settled, "--model", "a/b", "--skip-checks") is None
    assert loads(cloud, "deploy", "chat", "--instances", "2") is None
    assert loads(cloud, "deploy", "chat", "--env", "A=1") == FIRST


def test_what_the_server_would_refuse_on_the_hub_is_refused(cloud, hub, sound, tmp_path):  # noqa: F811
    command, files = (*cloud.new(), "--model", "a/b"), hub.files[FIRST]
    hub.files[FIRST] = files | {name: text.encode() for name, text in ADAPTER.items()}
    assert "'a/b' holds a LoRA adapter" in cloud.refused(*command)
    hub.files[SECOND] = files | {"config.json": json.dumps(SMALL | {"hidden_act": "relu"}).encode()}
    assert "'relu' is not supported" in cloud.refused(*command, "--env", "REVISION=v2")
    cases = {"m-Q4_0.gguf": REFUSED["mixture of experts"], "m-F32.gguf": {"gguf": {}}}
    hub.files[OTHER] = {
        name: (make(sound, tmp_path / name, **case)[0] / "m.gguf").read_bytes() for name, case in cases.items()
    }
    assert "mixture of experts" in cloud.refused(*command, "--model", "a/other:Q4_0")
    assert loads(cloud, *command, "--model", "a/other:F32") == OTHER
