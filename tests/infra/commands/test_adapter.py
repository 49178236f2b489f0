"""`mainstay adapter`, and the other commands on an endpoint that has adapters."""

import io
import shutil
import tarfile

import pytest

from bench.adapters import write_adapter
from tests.infra.cloud import BUCKET, weights

pytestmark = pytest.mark.slow

ROUTES = "MAINSTAY_ADAPTER_ROUTES"


def adapter(cloud, seed=0, layer=0, width=576, rank=2):
    folder = cloud.folder.parent / f"adapter-{seed}"
    return write_adapter(folder, {f"model.layers.{layer}.self_attn.q_proj": [width, width]}, rank, seed)


@pytest.fixture
def chat(cloud):
    cloud.ok(*cloud.new(), "--scale-to-zero", "--no-monitoring", "--tag", "team=search")
    return cloud


def artifact(cloud, name="legal"):
    return cloud.gaps.components[name]["Specification"]["Container"]["ArtifactUrl"]


def test_add_update_list_and_remove(chat):
    before = chat.inventory()
    add = ("adapter", "add", "chat", "legal")
    (adapter(chat) / "optimizer.pt").write_text("a trainer's")
    dry = chat.ok(*add, adapter(chat), "--dry-run", "--json")
    assert (dry.calls, len(dry.json["steps"])) == ([], 3)

    created = chat.ok(*add, adapter(chat)).sent("CreateInferenceComponent")
    assert created == dry.json["steps"][1]["parameters"]
    assert created["Specification"]["BaseInferenceComponentName"] == "chat"
    assert {"Key": "team", "Value": "search"} in created["Tags"]
    first = artifact(chat)
    packed = chat.s3.get_object(Bucket=BUCKET, Key=first.removeprefix(f"s3://{BUCKET}/"))["Body"].read()
    with tarfile.open(fileobj=io.BytesIO(packed)) as archive:
        assert archive.getnames() == ["adapter_config.json", "adapter_model.safetensors"]

    assert chat.ok(*add, adapter(chat, seed=1)).operations == ["PutObject", "UpdateInferenceComponent"]
    [listed] = chat.ok("adapter", "list", "chat", "--json").json["adapters"]
    assert (listed["name"], listed["status"], listed["artifact_url"] == first) == ("legal", "InService", False)
    assert chat.ok("status", "chat", "--json").json["adapters"] == {"legal": "InService"}

    assert "pass --yes" in chat.refused("adapter", "remove", "chat", "legal")
    chat.ok("adapter", "remove", "chat", "legal", "--yes")
    assert chat.inventory() == before
    assert "has no adapters" in chat.ok("adapter", "list", "chat").out


def test_the_same_files_from_any_source_are_the_same_adapter(chat):
    folder = adapter(chat)
    chat.ok("adapter", "add", "chat", "legal", folder)
    archive = shutil.make_archive(folder, "gztar", folder.parent, folder.name)
    chat.s3.upload_file(archive, BUCKET, "job/model.tar.gz")
    for file in folder.iterdir():
        chat.s3.upload_file(file, BUCKET, f"loose/{file.name}")
    for source in (archive, f"s3://{BUCKET}/job/model.tar.gz", f"s3://{BUCKET}/loose"):
        assert chat.ok("adapter", "add", "chat", "legal", source, "--json").json["changed"] is False


def test_what_the_server_would_refuse_is_refused_before_anything_is_made(chat):
    for words, arguments in {
        "has 30 layers: is it for another base?": ("chat", "legal", adapter(chat, 1, layer=30)),
        "takes 64 inputs, but the model's takes 576": ("chat", "legal", adapter(chat, 2, width=64)),
        "--max-lora-rank is 256": ("chat", "legal", adapter(chat, 3, rank=300)),
        "has no adapter_config.json": ("chat", "legal", chat.folder),
        "there is no endpoint typo": ("typo", "legal", adapter(chat)),
        "the endpoint's base component": ("chat", "chat", adapter(chat)),
        "`mainstay adapter add NAME ADAPTER SOURCE`": ("chat", "legal"),
    }.items():
        assert words in chat.refused("adapter", "add", *arguments)
    chat.ok(*chat.new("plain"), "--no-monitoring")
    assert "--scale-to-zero" in chat.refused("adapter", "add", "plain", "legal", adapter(chat))
    assert ROUTES not in chat.environment("plain")
    assert "is a component of the endpoint chat" in chat.refused("adapter", "remove", "plain", "chat", "--yes")


def test_a_failure_shows_the_servers_cause_and_the_next_add_mends_it(chat):
    chat.gaps.failures = ["Failed to load the adapter."]
    chat.gaps.container_log = ['{"message": "Adapter call refused", "cause": "no room"}', '{"message": "Success"}']
    failed = chat.run("adapter", "add", "chat", "legal", adapter(chat))
    assert (failed.status, "legal is Failed" in failed.err, "no room" in failed.err) == (1, True, True)
    again = chat.ok("adapter", "add", "chat", "legal", adapter(chat))
    assert again.operations == ["DeleteInferenceComponent", "CreateInferenceComponent"]

    chat.gaps.failures = ["Failed to load the adapter."]
    assert "was rolled back" in chat.run("adapter", "add", "chat", "legal", adapter(chat, seed=1)).err


def test_an_interrupted_command_is_finished_by_the_next(chat):
    before = chat.inventory()
    add = ("adapter", "add", "chat", "legal", adapter(chat))
    assert chat.run(*add, stop_after=1).status == 130
    assert chat.ok(*add).calls == []
    assert chat.run("adapter", "remove", "chat", "legal", "--yes", stop_after=1).status == 130
    assert chat.ok("adapter", "remove", "chat", "legal", "--yes").operations == ["DeleteObject"]
    assert chat.inventory() == before

    assert chat.run(*add, stop_after=1).status == 130
    chat.ok("delete", "chat", "--yes")
    assert chat.inventory() == set()


def test_the_other_commands_keep_adapters_and_leave_those_of_others_alone(chat):
    chat.ok("adapter", "add", "chat", "legal", adapter(chat))
    chat.gaps.components["theirs"] = chat.gaps.components["legal"] | {"InferenceComponentName": "theirs", "Tags": []}
    chat.gaps.components["theirs"]["InferenceComponentArn"] = (
        "arn:aws:sagemaker:us-east-1:123456789012:inference-component/theirs"
    )
    assert "leaves it alone" in chat.refused("adapter", "remove", "chat", "theirs", "--yes")
    assert "also serves theirs," in chat.refused("delete", "chat", "--yes")
    assert chat.run("invoke", "chat", "Hi", "--no-stream").sent("InvokeEndpoint")["InferenceComponentName"] == "chat"

    (chat.folder / "model.safetensors").write_bytes(weights(1))
    assert "added to the old one: legal, theirs." in chat.ok("deploy", "chat", "--model", chat.folder).err
    assert "cannot register these adapters" in chat.ok("deploy", "chat", "--env", f"{ROUTES}=false").err
    assert f"--env {ROUTES}=true" in chat.refused("adapter", "add", "chat", "sql", adapter(chat))
    chat.ok("rollback", "chat")
    assert (chat.environment()[ROUTES], "legal" in chat.gaps.components) == ("true", True)


def test_deploy_uploads_the_adapters_that_are_named_in_the_models_folder(cloud):
    shutil.copytree(adapter(cloud), cloud.folder / "tuned/legal")
    deploy = (*cloud.new(), "--no-monitoring", "--env")
    assert "which is on this machine" in cloud.refused(*deploy, f"LORA_ADAPTERS=legal={adapter(cloud)}")
    assert "but there is no" in cloud.refused(*deploy, "LORA_ADAPTERS=legal=/opt/ml/model/typo")
    cloud.ok(*deploy, "LORA_ADAPTERS=legal=/opt/ml/model/tuned/legal")
    uploaded = [uri.partition("/tuned/legal/")[2] for uri in cloud.objects() if "adapter_" in uri]
    assert uploaded == ["adapter_config.json", "adapter_model.safetensors"]
