"""Adapters that peft wrote, through a real server, against peft's own tokens."""

import json
import os
import shutil
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import boto3
import pytest
import requests
import torch
from botocore.exceptions import ClientError
from openapi_spec_validator import validate
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

from bench.server import Server, wait_for
from mainstay.infra import cli
from mainstay.infra.aws.session import LOCAL_IDENTITY
from tests.infra.local.running import local

pytestmark = pytest.mark.slow

HEADER = "X-Amzn-SageMaker-Adapter-Identifier"
NAMES = [f"a{number}" for number in range(8)]
PROMPT = list(range(1000, 1070))  # over two pages, so that the prefix cache has a part
USER = [{"role": "user", "content": "Hi"}]
ROUTES = {
    "/v1/completions": {"prompt": "Hi", "max_tokens": 4},
    "/v1/chat/completions": {"messages": USER, "max_tokens": 4},
    "/v1/responses": {"input": "Hi", "max_output_tokens": 16},
    "/v1/messages": {"messages": USER, "max_tokens": 4},
    "/invocations": {"messages": USER, "max_tokens": 4},
}


class Reference:
    """One peft model with all the adapters, each saved in the folder of its name."""

    def __init__(self, base, folder):
        self.folder = folder
        torch.manual_seed(0)
        configs = {name: LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False) for name in NAMES}
        self.net = get_peft_model(AutoModelForCausalLM.from_pretrained(base), configs["a0"], "a0")
        for name in NAMES[1:]:
            self.net.add_adapter(name, configs[name])
        self.net.eval().save_pretrained(folder)

    @torch.inference_mode()
    def agrees(self, name, tokens, last=12):
        """Tell whether peft would choose each of the last tokens, after `PROMPT` and those before it."""
        ids = torch.tensor([PROMPT + tokens[:-1]])
        logits = self.net(ids, adapter_names=[name or "__base__"], logits_to_keep=last).logits[0]
        return bool((logits[range(last), tokens[-last:]] > logits.max(-1).values - 1e-4).all())


@pytest.fixture(scope="module")
def peft(tiny, tmp_path_factory):
    return Reference(tiny, tmp_path_factory.mktemp("adapters"))


@pytest.fixture(scope="module")
def served(tiny, peft):
    """`a0` and `a1` come from LORA_ADAPTERS, the second from an archive. Fewer fit on the device than are used."""
    archive = shutil.make_archive(peft.folder / "a1", "gztar", peft.folder, "a1")
    flags = ["--model-id", str(tiny), "--dtype", "float32", "--single-tenant", "--max-loras", "6"]
    flags += ["--adapter-routes", "--adapter-folders", str(peft.folder), "--adapter-store-mib", "1"]
    with Server(*flags, env={"LORA_ADAPTERS": f"a0={peft.folder}/a0,a1={archive}"}) as server:
        yield server


@pytest.fixture(autouse=True)
def only_the_first_adapters(served):
    yield
    for adapter in served.call("/adapters").json["adapters"][2:]:
        assert delete(served, adapter["name"]).status_code == 200


def register(server, name, folder, query=""):
    return server.call(f"/adapters?name={name}&src={folder}{query}", b"")


def delete(server, name):
    return requests.delete(f"{server.url}/adapters/{name}", proxies={"http": ""})


def body(tokens=12, **parameters):
    return {
        "inputs": PROMPT,
        "parameters": {"max_new_tokens": tokens, "ignore_eos": True, "details": True} | parameters,
    }


def generate(server, name=None, **parameters):
    reply = server.call("/generate", body(**parameters), {HEADER: name} if name else {})
    assert reply.status == 200, reply.body
    return [token["id"] for token in reply.json["details"]["tokens"]]


@contextmanager
def endless_stream(server, name):
    """Yields the list of its tokens so far."""
    tokens, stop = [], threading.Event()

    def read():
        for event in server.stream("/generate_stream", body(30000), {HEADER: name} if name else {}):
            tokens.append(event["token"]["id"])
            if stop.is_set():
                return

    with ThreadPoolExecutor(1) as thread:
        reading = thread.submit(read)
        try:
            wait_for(lambda: tokens or reading.done())
            yield tokens
        finally:
            stop.set()
            reading.result()


def more_of(*streams):
    for tokens in streams:
        wanted = len(tokens) + 12
        wait_for(lambda: len(tokens) >= wanted)  # noqa: B023


def store_blocks(server):
    return server.launch().shared_files.adapter_copies.stat().st_blocks


def test_each_gives_pefts_tokens_alone_and_mixed_with_the_base(served, peft):
    for name in NAMES[2:]:
        assert register(served, name, peft.folder / name).json == {"status": f"Adapter {name} registered"}
    names = [None, *NAMES]
    alone = [generate(served, name) for name in names]
    assert all(map(peft.agrees, names, alone))
    assert len(set(map(tuple, alone))) == len(names)
    with ThreadPoolExecutor(len(names)) as threads, endless_stream(served, "a2"):
        assert list(threads.map(lambda name: generate(served, name), names)) == alone
    assert generate(served, adapter_id="a1") == alone[2]


@pytest.mark.parametrize("route", ROUTES)
def test_every_dialect_chooses_alike(served, peft, tiny, route):
    def call(headers={}, **fields):  # noqa: B006
        return served.call(route, ROUTES[route] | {"temperature": 0, "model": "tgi"} | fields, headers)

    def answer(reply):
        [item] = reply.json.get("choices") or reply.json.get("output") or reply.json["content"]
        return item.get("text") or item.get("message") or item["content"]

    register(served, "private", peft.folder / "a0")
    replies = [call(model="a0"), call(adapter_id="a0"), call({HEADER: "private"}, model="a1"), call()]
    assert [reply.json["model"] for reply in replies] == ["a0", "a0", "private", str(tiny)]
    first, *same, base = map(answer, replies)
    assert same == [first, first]
    assert base != first
    assert served.line_of(replies[2].headers["x-request-id"])["adapter"] == "private"
    refused = [call(model="private"), call(adapter_id="private"), call({HEADER: "unknown"})]
    assert [reply.status for reply in refused] == [404, 400, 404]


def test_only_the_routes_show_a_registered_adapter(served, peft, tiny):
    register(served, "private", peft.folder / "a2")
    assert [model["id"] for model in served.call("/v1/models").json["data"]] == [str(tiny), "a0", "a1"]
    assert [served.call(f"/v1/models/{name}").status for name in ("a0", "private")] == [200, 404]
    assert served.call("/info").json["lora_adapters"] == ["a0", "a1"]
    for path in ("/status", "/metrics", "/openapi.json"):
        assert b"private" not in served.call(path).body
    assert b"private" not in served.call("/generate", body(adapter_id="unknown")).body


def test_a_registration_from_start_to_end(served, peft):
    src = str(peft.folder / "a2")
    counted = served.metrics()["tgi_request_count"]
    alias = {"X-Amzn-SageMaker-Adapter-Alias": "Legal"}
    assert served.call("/adapters", {"name": "x/y", "src": src}, alias).json["status"] == "Adapter Legal registered"
    assert served.call("/adapters/x/y/update?pin=True", b"").status == 200
    assert served.call("/adapters/x/y").json == {"name": "x/y", "src": src, "preload": True, "pin": True}
    assert served.metrics()["tgi_request_count"] == counted
    assert served.call("/adapters/x/y/update", {"src": "/other"}).status == 400
    assert register(served, "x/y", peft.folder / "a3").status == 409
    assert [delete(served, name).status_code for name in ("x/y", "x/y", "a0")] == [200, 404, 409]
    assert register(served, "x/y", peft.folder / "a3", "&preload=false").status == 200
    assert peft.agrees("a3", generate(served, "x/y"))
    described = served.call("/openapi.json").json
    validate(described)
    assert list(described["paths"]["/adapters/{name}"]) == ["get", "delete"]


def test_a_refusal_names_its_cause_and_leaves_nothing(served, peft, tiny):
    good = peft.folder / "a2"
    cut, large, nan = (shutil.copytree(good, peft.folder / name) for name in ("cut", "large", "nan"))
    os.truncate(cut / "adapter_model.safetensors", 3000)
    os.truncate(large / "adapter_model.safetensors", 2 << 20)
    weights = nan / "adapter_model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-4] + b"\xff" * 4)
    before = store_blocks(served), served.status()["restarts"]
    for query, status, words in [
        (f"src={good}", 400, "`name` must be up to 256 visible ASCII characters. Given: nothing"),
        (f"name=a%0A&src={good}", 400, "`name` must be"),
        ("name=n&src=a2", 400, "`src` must be the absolute path"),
        (f"name=n&src={good}%00", 400, "`src` must be the absolute path"),
        (f"name=n&name=m&src={good}", 400, "`name` is given twice"),
        (f"name=n&src={good}&pin=maybe", 400, "`pin` must be true or false"),
        (f"name=n&src={good}&pin=true&preload=false", 400, "`pin` needs `preload`"),
        (f"name=n&src={tiny}", 403, "MAINSTAY_ADAPTER_FOLDERS"),
        (f"name=a0&src={good}", 409, "is registered already"),
        (f"name=n&src={peft.folder}", 424, "has no adapter_config.json"),
        (f"name=n&src={cut}", 424, "adapter_model.safetensors"),
        (f"name=n&src={nan}", 424, "could not be loaded"),
        (f"name=n&src={large}", 507, "MAINSTAY_ADAPTER_STORE_MIB"),
    ]:
        reply = served.call(f"/adapters?{query}", b"")
        assert (reply.status, words in reply.json["error"]) == (status, True), reply.body
    assert (store_blocks(served), served.status()["restarts"]) == before
    assert served.line("Adapter call refused", status=507)

    assert register(served, "unproved", nan, "&preload=false").status == 200
    reply = served.call("/generate", body(), {HEADER: "unproved"})
    assert (reply.status, "not all finite" in reply.json["error"]) == (424, True), reply.body
    assert served.status()["restarts"] == before[1]


def test_streams_go_on_through_a_registration_a_removal_and_a_killed_engine(served, peft):
    gone = shutil.copytree(peft.folder / "a2", peft.folder / "gone")
    register(served, "removed", gone)
    shutil.rmtree(gone)
    restarts = served.settled()["restarts"]
    with endless_stream(served, "removed") as removed, endless_stream(served, "a0") as kept:
        assert register(served, "new", peft.folder / "a3").status == 200
        blocks = store_blocks(served)
        assert delete(served, "removed").status_code == 200
        served.signal_engine(signal.SIGKILL)
        served.status_when(state="ready", restarts=restarts + 1)
        more_of(removed, kept)
        assert store_blocks(served) == blocks
    assert peft.agrees("a2", removed)
    assert peft.agrees("a0", kept)
    assert peft.agrees("a3", generate(served, "new"))
    wait_for(lambda: store_blocks(served) < blocks)


def test_they_outlive_all_workers_and_the_arbiter(served, peft):
    register(served, "kept", peft.folder / "a4")
    status = served.settled()
    old = {status["arbiter_pid"], *status["worker_pids"]}
    for pid in old:
        os.kill(pid, signal.SIGKILL)
    wait_for(lambda: len({*served.status()["worker_pids"]} - old) == len(status["worker_pids"]))
    assert peft.agrees("a4", generate(served, "kept"))
    assert peft.agrees("a1", generate(served, adapter_id="a1"))


def test_the_command_and_boto3_through_mainstay_local(served, peft, capsys):
    def command(*words):
        status = cli.main(["adapter", *map(str, words), "--endpoint-url", url])
        return status, "".join(capsys.readouterr())

    def invoke(component):
        reply = runtime.invoke_endpoint(EndpointName="llm", InferenceComponentName=component, Body=json.dumps(body()))
        return [token["id"] for token in json.load(reply["Body"])[0]["details"]["tokens"]]

    with local(served.url, "--adapter-folder", str(peft.folder)) as url:
        runtime = boto3.Session(**LOCAL_IDENTITY).client("sagemaker-runtime", endpoint_url=url)
        for name in ("a5", "a6"):  # the second is an update
            assert command("add", "llm", "legal", peft.folder / name)[0] == 0
            assert peft.agrees(name, invoke("legal"))
        assert "Nothing to do" in command("add", "llm", "legal", peft.folder / "a6")[1]
        assert peft.agrees(None, invoke("llm"))

        delete(served, "legal")  # which leaves the server as a new start would
        assert peft.agrees("a6", invoke("legal"))

        other = shutil.copytree(peft.folder / "a7", peft.folder / "other")
        weights = other / "adapter_model.safetensors"
        weights.write_bytes(weights.read_bytes().replace(b"layers.1.", b"layers.7."))
        status, said = command("add", "llm", "deep", other)
        assert (status, "layers.7" in said) == (1, True), said
        listed = json.loads(command("list", "llm", "--json")[1])["adapters"]
        assert {each["name"]: each["status"] for each in listed} == {"deep": "Failed", "legal": "InService"}

        assert command("remove", "llm", "legal")[0] == 0
        assert served.call("/adapters/legal").status == 404
        with pytest.raises(ClientError, match="legal not found"):
            invoke("legal")
        assert command("add", "llm", "deep", peft.folder / "a7")[0] == 0
    assert served.call("/adapters/deep").status == 404
