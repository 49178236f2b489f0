"""Models as people keep them: in folders, in TGI's caches and on S3."""

import http.client
import io
import json
import os
import socket
import ssl
import subprocess
import sys
import tarfile
import threading
import uuid
from contextlib import closing, contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import boto3
import pytest
import urllib3
from botocore.response import StreamingBody

from bench.server import Server
from mainstay.container.config.arguments import model_source
from mainstay.container.config.settings import Settings
from mainstay.engine.checkpoint import resolve, weight_files
from mainstay.engine.protocol.errors import StartError
from tests.infra.conftest import moto_url, no_aws  # noqa: F401

SHARDS = ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"]
INDEXED = {"model.safetensors.index.json": json.dumps({"weight_map": dict(zip("ab", SHARDS, strict=True))})}
MODEL = {"config.json": "{}", "tokenizer.json": "t", **INDEXED, **dict.fromkeys(SHARDS, "w")}
LITTER = {"pytorch_model.bin": "x", "optimizer.pt": "x", "checkpoint-500/config.json": "x", "._config.json": "x"}
COMMIT = "0" * 40


def under(folder, files):
    return {f"{folder}{name}": text for name, text in files.items()}


def lay(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


IMPORTS = """
from mainstay.container.config.arguments import model_source
from mainstay.container.config.settings import Settings
from mainstay.engine.checkpoint import resolve, weight_files
"""


def contents(folder):
    return {path.name: path.read_text() for path in folder.iterdir() if path.is_file()}


def fetch(model_id, **settings):
    settings = Settings(model_id=str(model_id), **settings)
    location = resolve.locate(model_source(settings))
    return location.folder, [os.path.basename(file) for file in weight_files.fetch(location)]  # noqa: PTH119


@pytest.mark.parametrize("inner", ["", "my model/", "a/b/", f"models--a--b/snapshots/{COMMIT}/"])
def test_a_model_is_found_inside_the_folders_around_it(tmp_path, inner):
    assert fetch(lay(tmp_path, under(inner, MODEL | LITTER))) == (tmp_path / inner, SHARDS)


def test_an_index_whose_shards_were_merged(tmp_path):
    assert fetch(lay(tmp_path, {"config.json": "", "model.safetensors": "", **INDEXED}))[1] == ["model.safetensors"]


def test_shards_with_no_index(tmp_path):
    others = ["adapter_model.safetensors", "training_args.safetensors", f"._{SHARDS[0]}", "old/model.safetensors"]
    others.append("consolidated.safetensors")
    assert fetch(lay(tmp_path, dict.fromkeys(["config.json", *SHARDS, *others], "")))[1] == SHARDS


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({}, "has no config.json$"),
        ({"model.tar.gz": "", "older.tgz": ""}, "only the archive 'model.tar.gz': name the file"),
        (under("a/", MODEL) | under("b/", MODEL), "holds 2 models, such as 'a', 'b'"),
        ({"config.json": "", "optimizer.bin": "", "training_args.bin": ""}, "has no model.safetensors and no pytorch_"),
        ({"config.json": "", SHARDS[0]: "", **INDEXED}, f"has no {SHARDS[1]}"),
    ],
)
def test_a_folder_that_is_not_one_whole_model(tmp_path, files, message):
    with pytest.raises(StartError, match=message):
        fetch(lay(tmp_path, files))


def tgi_cache(cache):
    files = {"config.json": "{}", **dict.fromkeys(SHARDS, "w")}
    return lay(cache / "models--a--b", {"refs/main": COMMIT, **under(f"snapshots/{COMMIT}/", files)})


def fetched_offline(home, model_id="a/b", **settings):
    return fetched_with({"HF_HOME": str(home), "HF_HUB_OFFLINE": "1"}, model_id, **settings)


def fetched_with(env, model_id="a/b", **settings):
    """In a process of its own, since the Hub's library reads its variables once."""
    script = (
        IMPORTS + f"settings = Settings({model_id!r}, **{settings})\n"
        "print(*weight_files.fetch(resolve.locate(model_source(settings))))"
    )
    return subprocess.check_output([sys.executable, "-c", script], env=env, text=True, timeout=300)


@pytest.mark.slow
def test_the_cache_serves_when_the_hub_never_answers(tmp_path):
    snapshot = tgi_cache(tmp_path) / "snapshots" / COMMIT
    with socket.create_server(("127.0.0.1", 0)) as silent:
        env = {"HF_HOME": str(tmp_path), "HF_ENDPOINT": f"http://127.0.0.1:{silent.getsockname()[1]}"}
        *_, warning, files = fetched_with(env | {"HF_HUB_ETAG_TIMEOUT": "1"}).splitlines()
        assert ("The Hub is silent" in warning, files.split()) == (True, [str(snapshot / name) for name in SHARDS])
        silent.setblocking(False)
        asked = b""
        with suppress(BlockingIOError):
            while True:
                with silent.accept()[0] as caller:
                    asked += caller.recv(4096)
    assert b"/api/models/a/b" in asked
    assert b"/tree/" not in asked  # the library would try that for minutes


@contextmanager
def serving(handler):
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


@contextmanager
def troubled_hub(home, statuses, names=("config.json", "model.safetensors")):
    """Its API answers with `statuses` in turn, and then well. None is silence. Gives the variables and the calls."""
    asked, statuses = [], iter(statuses)
    files = [{"type": "file", "path": name, "size": 2, "oid": COMMIT} for name in names]

    class Hub(BaseHTTPRequestHandler):
        def do_GET(self):
            status, body = 200, b"{}"
            if self.path.startswith("/api/models/"):
                asked.append(self.headers["Authorization"])
                status = next(statuses, 200)
                if status == 200:
                    body = json.dumps(files if "/tree/" in self.path else {"id": "a/b", "sha": COMMIT}).encode()
            if status is None:
                self.rfile.read()
                return
            self.send_response(status)
            headers = {"Content-Length": len(body), "ETag": COMMIT, "X-Repo-Commit": COMMIT}
            for name, value in headers.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body * (self.command == "GET"))

        do_HEAD = do_GET

    with serving(Hub) as url:
        yield {"HF_HOME": str(home), "HF_ENDPOINT": url, "HF_TOKEN": "hf_mine"}, asked


def located(env, before="", **settings):
    """The last line that it says. The library's pauses between retries are skipped."""
    script = (
        f"import time; time.sleep = lambda _: None\n"
        f"{IMPORTS}{before}\n"
        f"print(resolve.locate(model_source(Settings('a/b', **{settings}))).folder)"
    )
    done = subprocess.run([sys.executable, "-c", script], env=env, capture_output=True, text=True, timeout=120)
    return (done.stderr if done.returncode else done.stdout).splitlines()[-1]


def test_the_additional_chat_templates_come_from_the_hub(tmp_path):
    template = "additional_chat_templates/tool_use.jinja"
    with troubled_hub(tmp_path, [], ["config.json", template]) as (env, _):
        assert Path(located(env), template).is_file()


def test_a_busy_hub_is_asked_again_and_the_next_start_needs_no_hub(tmp_path):
    with troubled_hub(tmp_path, [429, 503, 500]) as (env, asked):
        folder = located(env)
    assert folder == located(env | {"HF_HUB_OFFLINE": "1"}) == str(tmp_path / "hub/models--a--b/snapshots" / COMMIT)
    assert set(asked) == {"Bearer hf_mine"}


@pytest.mark.parametrize(("statuses", "calls"), [([429] * 20, 7), ([200] + [503] * 20, 7), ([403] * 20, 1)])
def test_a_hub_that_keeps_refusing_is_given_up(tmp_path, statuses, calls):
    with troubled_hub(tmp_path, statuses) as (env, asked):
        said = located(env)
    assert str(statuses[-1]) in said.partition("could not be fetched from the Hub: ")[2].partition("http")[0]
    assert len(asked) == calls


@pytest.mark.slow
@pytest.mark.parametrize("cached", [False, True])
def test_a_silent_hub_is_waited_for_once(tmp_path, cached):
    expected = str(tgi_cache(tmp_path) / "snapshots" / COMMIT) if cached else "it did not answer within 3 s"
    with troubled_hub(tmp_path, [None] * 20) as (env, asked):
        assert located(env | {"HF_HUB_ETAG_TIMEOUT": "1"}, revision=COMMIT).endswith(expected)
    assert len(asked) == 1


@pytest.mark.slow
def test_the_limit_outlasts_a_refused_connection(tmp_path):
    # The port begins to listen in the library's pause before its retry, which it makes with a new client.
    before = (
        "import socket, huggingface_hub; port = socket.socket(); port.bind(('127.0.0.1', 0));"
        "huggingface_hub.constants.ENDPOINT = 'http://127.0.0.1:%d' % port.getsockname()[1];"
        "time.sleep = lambda _: port.listen()"
    )
    env = {"HF_HOME": str(tmp_path), "HF_HUB_ETAG_TIMEOUT": "1", "HF_ENDPOINT": "http://127.0.0.1:0"}
    assert located(env, before, revision=COMMIT).endswith("it did not answer within 3 s")


@pytest.mark.parametrize("name", ["config.json", "m.gguf"])
def test_a_gated_model_gets_one_line_that_says_what_to_do(tmp_path, name):
    class Gate(BaseHTTPRequestHandler):
        """As the Hub does, it lists a gated model's files for anyone, and refuses their contents."""

        def do_GET(self):
            # The library keeps no listing with such a hash, so the cache cannot tell that there is a GGUF file.
            listed = [{"type": "file", "path": name, "size": 2, "oid": COMMIT, "xetHash": "*" * 64}]
            info = {"id": "a/b", "sha": COMMIT, "gated": "manual", "siblings": [{"rfilename": name}]}
            body = json.dumps(listed if "/tree/" in self.path else info).encode()
            self.send_response(401 if "/resolve/" in self.path else 200)
            if "/resolve/" in self.path:
                self.send_header("X-Error-Code", "GatedRepo")
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body * (self.command == "GET"))

        do_HEAD = do_GET

    script = IMPORTS + "weight_files.fetch(resolve.locate(model_source(Settings('a/b'))))"
    with ThreadingHTTPServer(("127.0.0.1", 0), Gate) as gate:
        threading.Thread(target=gate.serve_forever, daemon=True).start()
        env = {"HF_HOME": str(tmp_path), "HF_ENDPOINT": f"http://127.0.0.1:{gate.server_port}"}
        done = subprocess.run([sys.executable, "-c", script], env=env, capture_output=True, text=True)
        gate.shutdown()
    assert done.stderr.endswith("StartError: the model 'a/b' is gated: accept its terms on the Hub and set HF_TOKEN\n")


@pytest.mark.parametrize("model_id", ["a/b", "a/b:Q8_0"])
def test_a_gguf_is_still_found_when_the_hub_begins_to_limit_its_api(tmp_path, model_id):
    replies = [{"id": "a/b", "sha": COMMIT}, [{"type": "file", "path": "m-Q8_0.gguf", "size": 2, "oid": COMMIT}]]

    class Limited(BaseHTTPRequestHandler):
        def do_GET(self):
            api = self.path.startswith("/api/models/")
            self.send_response(429 if api and not replies else 200)
            body = json.dumps(replies.pop(0) if api and replies else {}).encode()
            for name, value in {"Content-Length": len(body), "ETag": COMMIT, "X-Repo-Commit": COMMIT}.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body * (self.command == "GET"))

        do_HEAD = do_GET

    with ThreadingHTTPServer(("127.0.0.1", 0), Limited) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        env = {"HF_HOME": str(tmp_path), "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}"}
        fetched = fetched_with(env, model_id)
        server.shutdown()
    assert fetched.split()[-1] == str(tmp_path / "hub/models--a--b/snapshots" / COMMIT / "m-Q8_0.gguf")


@pytest.mark.parametrize("layout", ["", "hub"])
def test_either_of_tgi_s_cache_layouts_is_reused(tmp_path, layout):
    snapshot = tgi_cache(tmp_path / layout) / "snapshots" / COMMIT
    assert fetched_offline(tmp_path).split() == [str(snapshot / name) for name in SHARDS]


def test_the_weights_come_from_the_override(tmp_path):
    tgi_cache(tmp_path)
    other = lay(tmp_path / "other", {"model.safetensors": ""})
    assert fetched_offline(tmp_path, weights_cache_override=str(other)).split() == [str(other / "model.safetensors")]


class Bucket:
    def __init__(self, cache):
        self.name, self.cache, self.client = uuid.uuid4().hex, cache, boto3.client("s3")
        self.client.create_bucket(Bucket=self.name)

    def put(self, files):
        for key, content in files.items():
            self.client.put_object(Bucket=self.name, Key=key, Body=content)

    def fetch(self, key):
        return fetch(f"s3://{self.name}{key}", huggingface_hub_cache=str(self.cache))


@pytest.fixture
def bucket(moto_url, tmp_path, monkeypatch):  # noqa: F811
    monkeypatch.setenv("AWS_ENDPOINT_URL", moto_url)
    monkeypatch.setattr(boto3, "DEFAULT_SESSION", None)
    return Bucket(tmp_path / "cache")


def archive(files):
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w:gz") as tar:
        for name, text in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(text)
            tar.addfile(member, io.BytesIO(text.encode()))
    return packed.getvalue()


@pytest.mark.parametrize(
    ("stored", "named"), [("llama/", "/llama"), ("llama/", "/llama/"), ("", ""), ("é 1+1#?/final/", "/é 1+1#?")]
)
def test_a_prefix_gives_only_the_files_that_are_needed(bucket, stored, named):
    bucket.put(under(stored, MODEL | LITTER | {"tokenizer/": "", "../tokenizer.model": "x"}))
    bucket.put(under("llama-old/", {"config.json": "old"}))
    folder, weights = bucket.fetch(named)
    assert (contents(folder), weights) == (MODEL, SHARDS)


@pytest.mark.parametrize("inner", ["", "llama/"])
@pytest.mark.parametrize("packed", [False, True])
def test_the_additional_chat_templates_come_along(bucket, packed, inner):
    template = "additional_chat_templates/tool_use.jinja"
    files = under(inner, MODEL | {template: "tools", f"checkpoint-5/{template}": "older"})
    bucket.put({"model.tar.gz": archive(files)} if packed else files)
    folder, _ = bucket.fetch("/model.tar.gz" if packed else "/")
    assert (folder / template).read_text() == "tools"


def test_a_copy_is_reused_until_an_object_changes(bucket):
    bucket.put(MODEL)
    first, _ = bucket.fetch("/")
    (first / SHARDS[0]).write_text("kept")
    (first / SHARDS[1]).unlink()  # as if the download had been killed
    lay(first.with_name("partial"), {"half": "x"})
    assert contents(bucket.fetch("/")[0]) == MODEL | {SHARDS[0]: "kept"}
    assert not first.with_name("partial").exists()
    bucket.put({SHARDS[1]: "new"})
    assert contents(bucket.fetch("/")[0]) == MODEL | {SHARDS[1]: "new"}


@pytest.mark.parametrize("moment", ["after-call.s3.ListObjectsV2", "after-call.s3.HeadObject"])
def test_an_object_that_is_replaced_meanwhile_is_not_kept(bucket, moment):
    def replace(parsed, **_):
        if parsed.get("ContentLength", 9 << 20) == 9 << 20:  # the listing, or the head of the weights
            bucket.put({"model.safetensors": b"n" * (9 << 20)})

    bucket.put({"config.json": "{}", "model.safetensors": b"o" * (9 << 20)})
    boto3.DEFAULT_SESSION.events.register(moment, replace)
    with pytest.raises(StartError, match="changed while it was being fetched"):
        bucket.fetch("/")
    assert not list(bucket.cache.rglob("model.safetensors"))


@contextmanager
def breaking(upstream, monkeypatch, limit):
    """A proxy to S3 that hangs up after `limit()` bytes of each body."""

    class Proxy(BaseHTTPRequestHandler):
        def do_GET(self):
            with closing(http.client.HTTPConnection(upstream.removeprefix("http://"))) as connection:
                connection.request(self.command, self.path, headers=dict(self.headers))
                reply = connection.getresponse()
                body = reply.read()
            self.send_response_only(reply.status)
            for name, value in reply.getheaders():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body[: limit()] if body and reply.status < 300 else body)

        do_HEAD = do_GET

    with serving(Proxy) as url:
        monkeypatch.setenv("AWS_ENDPOINT_URL", url)
        yield


def test_an_archive_goes_on_from_where_it_broke(bucket, moto_url, monkeypatch):  # noqa: F811
    model = MODEL | {SHARDS[1]: os.urandom(600_000).hex()}  # more breaks than one place is allowed
    bucket.put({"model.tar.gz": archive(model)})
    with breaking(moto_url, monkeypatch, lambda: 70_000):
        assert contents(bucket.fetch("/model.tar.gz")[0]) == model


@pytest.mark.parametrize(("replaced", "message"), [(False, "broke off 5 times at byte 0: "), (True, "changed while")])
def test_an_archive_that_cannot_be_resumed(bucket, moto_url, monkeypatch, replaced, message):  # noqa: F811
    def limit():
        bucket.put({"model.tar.gz": archive(LITTER)} if replaced else {})
        return 0

    bucket.put({"model.tar.gz": archive(MODEL)})
    with breaking(moto_url, monkeypatch, limit), pytest.raises(StartError, match=message):
        bucket.fetch("/model.tar.gz")
    assert [path.name for path in bucket.cache.glob("*/*")] == ["lock"]


def test_a_tls_failure_in_the_middle_of_an_archive(bucket):
    class Broken(io.RawIOBase):
        def readinto(self, buffer):
            raise ssl.SSLError("bad record mac")

    def damage(parsed, **_):
        parsed["Body"] = StreamingBody(urllib3.HTTPResponse(Broken(), preload_content=False), None)

    bucket.put({"model.tar.gz": archive(MODEL)})
    boto3.DEFAULT_SESSION.events.register("after-call.s3.GetObject", damage)
    with pytest.raises(StartError, match=r"could not be fetched from S3: .*bad record mac"):
        bucket.fetch("/model.tar.gz")


@pytest.mark.parametrize("inner", ["", "./", "/opt/ml/model/"])
def test_an_archive_is_unpacked_and_nothing_lands_outside_it(bucket, inner):
    bucket.put({"model.tar.gz": archive(under(inner, MODEL | LITTER) | {"../../tokenizer.model": "x"})})
    folder, weights = bucket.fetch("/model.tar.gz")
    assert (contents(folder), weights) == (MODEL, SHARDS)
    assert not list(bucket.cache.parent.rglob("tokenizer.model"))


@pytest.mark.parametrize(
    ("stored", "named", "message"),
    [
        (MODEL, "/llama", "nothing is under 's3://.*/llama'"),
        (MODEL, "-not/llama", "NoSuchBucket"),
        (MODEL, " /llama", "Invalid bucket name"),
        (MODEL, "/model.tar.gz", "Not Found"),
        ({"a/model.tar.gz": ""}, "/a", "only the archive 'model.tar.gz': name that object"),
        ({"model.tar.gz": "text"}, "/model.tar.gz", "is not a whole tar archive"),
        ({"model.tar.gz": archive(MODEL | {SHARDS[1]: os.urandom(9000).hex()})[:5000]}, "/model.tar.gz", "not a whole"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_wrong_on_s3_is_named_each_time(bucket, stored, named, message):
    bucket.put(stored)
    for _ in range(2):
        with pytest.raises(StartError, match=message) as raised:
            bucket.fetch(named)
        assert "\n" not in str(raised.value)


def test_missing_credentials_and_a_cache_that_cannot_be_made(bucket, monkeypatch):
    bucket.put(MODEL)
    bucket.cache.touch()
    with pytest.raises(StartError, match=r"could not be saved: .* set HUGGINGFACE_HUB_CACHE"):
        bucket.fetch("/")
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.setattr(boto3, "DEFAULT_SESSION", None)
    with pytest.raises(StartError, match="needs AWS credentials"):
        bucket.fetch("/")


@pytest.mark.slow
def test_it_serves_from_s3(bucket, tiny):
    bucket.put({f"tiny/{path.name}": path.read_bytes() for path in tiny.iterdir()})
    env = {"HF_MODEL_ID": f"s3://{bucket.name}/tiny", "HUGGINGFACE_HUB_CACHE": str(bucket.cache)}
    with Server(env=env) as server:
        reply = server.call("/invocations", {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 3})
    assert (reply.json["model"], reply.json["usage"]["completion_tokens"]) == (env["HF_MODEL_ID"], 3)
