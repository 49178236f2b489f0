"""LORA_ADAPTERS, from its text to the store."""

import json
import os
import socket
from contextlib import ExitStack
from hashlib import sha256
from http.server import BaseHTTPRequestHandler
from urllib.parse import urlsplit

import pytest
from huggingface_hub import constants, hf_api

from bench.adapters import write_adapter
from bench.server import Server
from mainstay.container.config.arguments import parse
from mainstay.container.processes import start_adapters
from mainstay.container.supervisor import resources
from mainstay.engine.protocol.adapter import digest_of
from mainstay.engine.protocol.errors import StartError
from mainstay.handler.protocol import adapter_store
from tests.engine.checkpoint.test_sources import serving

COMMITS = {"main": "1" * 40, "v2": "2" * 40}


def adapter(folder, seed=0, width=64, rank=2):
    return write_adapter(folder, {"model.layers.0.self_attn.q_proj": [width, width]}, rank, seed)


def digest(folder):
    return digest_of({file.name: [file.read_bytes()] for file in folder.iterdir()})


@pytest.fixture
def register(tmp_path):
    """Gives the digest of each adapter, by name."""

    def run(text):
        environment = {"MODEL_ID": "base", "REVISION": "the-base's", "HUGGINGFACE_HUB_CACHE": str(tmp_path / "cache")}
        settings, _ = parse(["--lora-adapters", text], environment)
        return {name: adapter.digest for name, adapter in start_adapters.register(files, settings).items()}

    with socket.socket(socket.AF_UNIX) as listener, ExitStack() as owner:
        files = resources.make_shared_files(1, listener, owner)
        adapter_store.set_limit(files, 1 << 20)
        yield run


def test_a_hub_id_with_and_without_a_name_and_a_revision(register, tmp_path, monkeypatch):
    folders = {commit: adapter(tmp_path / commit, seed) for seed, commit in enumerate(COMMITS.values())}

    class Hub(BaseHTTPRequestHandler):
        def do_GET(self):
            kind, revision, *name = urlsplit(self.path).path.partition("a/b")[2].split("/")[1:] or ["revision", "main"]
            commit = COMMITS.get(revision, revision)
            files = {file.name: file.read_bytes() for file in folders[commit].iterdir()}
            tree = [{"type": "file", "path": path, "size": len(data), "oid": commit} for path, data in files.items()]
            info = {"id": "a/b", "sha": commit, "siblings": [{"rfilename": path} for path in files]}
            body = files[name[0]] if kind == "resolve" else json.dumps(tree if kind == "tree" else info).encode()
            self.send_response_only(200)
            headers = {"Content-Length": len(body), "ETag": sha256(body).hexdigest(), "X-Repo-Commit": commit}
            for header, value in headers.items():
                self.send_header(header, value)
            self.end_headers()
            self.wfile.write(body * (self.command == "GET"))

        do_HEAD = do_GET

    with serving(Hub) as url:
        monkeypatch.setattr(hf_api.api, "endpoint", url)
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}")
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        registered = register("a/b@v2,latest=a/b")
    assert registered == {"a/b": digest(folders[COMMITS["v2"]]), "latest": digest(folders[COMMITS["main"]])}


def test_a_trainers_folder_gives_its_last_adapter_and_not_a_checkpoints(register, tmp_path):
    wanted = digest(adapter(tmp_path / "run"))
    adapter(tmp_path / "run/checkpoint-5", seed=1)
    assert register(f"a={tmp_path}/run") == {"a": wanted}


def test_a_bad_one_is_named_with_its_cause(register, tmp_path):
    os.truncate(adapter(tmp_path / "cut") / "adapter_model.safetensors", 500)
    (adapter(tmp_path / "bare") / "adapter_model.safetensors").unlink()
    (adapter(tmp_path / "ia3") / "adapter_config.json").write_text('{"peft_type": "IA3"}')
    adapter(tmp_path / "large", width=2048, rank=128)
    (tmp_path / "empty").mkdir()
    for name, words in {
        "cut": "is not a whole safetensors file",
        "bare": "but no adapter_model.safetensors",
        "ia3": "only LORA is supported",
        "large": "MAINSTAY_ADAPTER_STORE_MIB",
        "empty": "has no adapter_config.json",
        "missing": "neither a folder nor a Hub id",
    }.items():
        with pytest.raises(StartError, match=f"^the adapter '{name}' in LORA_ADAPTERS cannot be served: .*{words}"):
            register(f"{name}={tmp_path / name}")


@pytest.mark.slow
def test_one_for_another_base_stops_the_start(tiny, tmp_path):
    server = Server("--model-id", str(tiny), "--lora-adapters", f"wide={adapter(tmp_path, width=96)}")
    try:
        assert server.wait(300) == 1
    finally:
        server.stop()
    assert not server.logged("Connected")
    errors = [line["message"] for line in server.logged(level="ERROR")]
    assert any("'wide' in LORA_ADAPTERS" in error and "is it for another base?" in error for error in errors), errors
