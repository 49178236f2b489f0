"""`deploy` takes a fine-tune as the server does, and the server takes what `deploy` has uploaded and pinned."""

import shutil

import pytest

from mainstay.engine.protocol.errors import StartError
from mainstay.infra.aws import models, stand_ins
from mainstay.infra.planning import variables
from tests.engine.checkpoint.test_fine_tune import arrange, name_base, train, trained  # noqa: F401
from tests.engine.checkpoint.test_pickles import Touch, save_pickles
from tests.engine.checkpoint.test_sentencepiece import save_sentencepiece
from tests.engine.checkpoint.test_sources import lay
from tests.engine.checkpoints import Oracle
from tests.engine.lora.peft_adapters import write_adapter
from tests.engine.quantization.writers import save_pair
from tests.engine.starting import save_tokenizer, start
from tests.infra.commands.test_agreement import deploy
from tests.infra.commands.test_hub_revision import FIRST, OTHER, SECOND, THIRD, hub  # noqa: F401

pytestmark = pytest.mark.slow


def files_of(folder):
    return {str(file.relative_to(folder)): file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def put(cloud, folder, prefix):
    cloud.s3.create_bucket(Bucket="models")
    for name, content in files_of(folder).items():
        cloud.s3.put_object(Bucket="models", Key=f"{prefix}/{name}", Body=content)
    return f"s3://models/{prefix}"


def container(cloud, mount):
    """Start the endpoint's server, with its model's data in `mount` as SageMaker would put it in /opt/ml/model."""
    if data := cloud.model()["PrimaryContainer"].get("ModelDataSource"):
        uri = data["S3DataSource"]["S3Uri"]
        for each in filter(lambda each: each.startswith(uri), cloud.objects()):
            (mount / each.removeprefix(uri)).parent.mkdir(parents=True, exist_ok=True)
            cloud.s3.download_file(*stand_ins.split_uri(each), mount / each.removeprefix(uri))
    return start(
        "", **{name: value.replace(variables.MOUNT, str(mount)) for name, value in cloud.environment().items()}
    )


def test_an_upload_holds_the_adapter_once_and_the_base_that_is_on_this_machine(cloud, trained, tmp_path):  # noqa: F811
    beside = arrange(tmp_path / "beside", trained, base="", adapter="")
    cases = [
        (shutil.make_archive(tmp_path / "model", "gztar", beside), {}, True),
        (arrange(tmp_path / "merged", trained, merged="", adapter=""), {}, False),
        (name_base(arrange(tmp_path / "alone", trained, adapter=""), str(trained.base)), {}, True),
        (trained.adapter, {"MAINSTAY_BASE_MODEL": trained.base}, True),
    ]
    for number, (model, env, has_adapter) in enumerate(cases):
        assert "The model fits" in cloud.ok(*deploy(cloud, model, env)).err
        mount = tmp_path / str(number)
        container(cloud, mount).assert_answers_as(trained.oracle)
        weights = ["adapter_model.safetensors", "base/model.safetensors"] if has_adapter else ["model.safetensors"]
        assert sorted(name for name in files_of(mount) if name.endswith(".safetensors")) == weights
        assert variables.BASE_MODEL not in cloud.environment()


def test_in_s3_it_decides_and_refuses_as_the_server_does(cloud, trained, tmp_path):  # noqa: F811
    for weights in ("base", "merged"):
        folder = arrange(tmp_path / weights, trained, **{weights: "", "adapter": "lora"})
        assert "The model fits" in cloud.ok(*deploy(cloud, put(cloud, folder, weights)), "--dry-run").err
    halved = name_base(arrange(tmp_path / "halved", trained, merged="", adapter=""), "/nowhere", lora_alpha=12)
    tensors = Oracle(trained.base).net.state_dict()
    unsafe = save_pickles(trained.base, tmp_path / "unsafe", tensors | {"a": Touch(tmp_path / "ran")})
    for number, folder in enumerate([halved, trained.adapter, unsafe]):
        with pytest.raises(StartError) as refusal:
            start(folder)
        uri = put(cloud, folder, str(number))
        assert str(refusal.value).replace(str(folder), variables.MOUNT) in cloud.refused(*deploy(cloud, uri))
    assert not (tmp_path / "ran").exists()
    base_in_s3 = {"MAINSTAY_BASE_MODEL": put(cloud, trained.base, "llama")}
    cloud.ok(*deploy(cloud, "s3://models/1", base_in_s3))
    container_env = {"HUGGINGFACE_HUB_CACHE": tmp_path / "cache", **base_in_s3}
    start("s3://models/1", **container_env).assert_answers_as(trained.oracle)
    here = {"MAINSTAY_BASE_MODEL": trained.base}
    assert "is on this machine" in cloud.refused(*deploy(cloud, "s3://models/1", here))


def test_a_base_on_the_hub_is_pinned_until_the_adapter_is_named_again(cloud, hub, trained, tmp_path):  # noqa: F811
    adapter = name_base(arrange(tmp_path / "adapter", trained, adapter=""), "a/b")
    hub.files |= dict.fromkeys((FIRST, SECOND), files_of(trained.base)) | {THIRD: files_of(trained.merged)}
    hub.files[OTHER] = files_of(adapter)

    def pin(*options):
        cloud.ok(*options)
        return cloud.environment().get(variables.BASE_PIN)

    assert pin(*deploy(cloud, "a/other")) == f"a/b@{FIRST}"
    hub.refs["a/b"]["main"] = THIRD
    assert pin("deploy", "chat", "--env", "A=1") == f"a/b@{FIRST}"
    started = container(cloud, tmp_path / "unused")
    started.assert_answers_as(trained.oracle)
    assert started.info.sha == OTHER
    assert pin("deploy", "chat", "--model", adapter) == f"a/b@{THIRD}"
    assert pin("deploy", "chat", "--env", "MAINSTAY_BASE_MODEL=a/b@v2") == f"a/b@{SECOND}"
    container(cloud, tmp_path / "mount").assert_answers_as(trained.oracle)
    assert pin("deploy", "chat", "--model", trained.base, "--unset", "MAINSTAY_BASE_MODEL") is None


def test_a_repository_with_weights_beside_its_adapter(cloud, hub, trained, tmp_path):  # noqa: F811
    for commit, weights in ((FIRST, "base"), (SECOND, "merged")):
        hub.files[commit] = files_of(arrange(tmp_path / weights, trained, **{weights: "", "adapter": "lora"}))
        assert "The model fits" in cloud.ok(*deploy(cloud, "a/b", {"REVISION": commit}), "--dry-run").err
        start("a/b", REVISION=commit).assert_answers_as(trained.oracle)


def test_a_faint_adapter_is_settled_by_its_base_on_the_hub(cloud, hub, tmp_path):  # noqa: F811
    faint = train(tmp_path, spread=0.002)
    hub.files[FIRST] = files_of(faint.base)
    for weights, merges in (("base", True), ("merged", False)):
        folder = name_base(arrange(tmp_path / f"with {weights}", faint, **{weights: "", "adapter": ""}), "a/b")
        assert (start(folder).config.merged_adapter is not None) == merges
        uploaded = models.in_folder(folder, variables.server_settings({})[0], checked=True).files
        assert ("adapter_model.safetensors" in uploaded) == merges


def test_pickles_a_sentencepiece_model_and_a_template_file(cloud, hub, trained, tmp_path):  # noqa: F811
    oracle = Oracle(trained.base)
    folder = save_pickles(trained.base, tmp_path / "model", oracle.net.state_dict(), shards=2)
    (folder / "tokenizer.json").unlink()
    save_sentencepiece(lay(folder, {"templates/mine.txt": "{{ messages }}"}))
    hub.files[FIRST] = files_of(folder)
    assert "The model fits" in cloud.ok(*deploy(cloud, "a/b"), "--dry-run").err
    start("a/b").assert_answers_as(oracle)

    env = {"MAINSTAY_CHAT_TEMPLATE": "/opt/ml/model/templates/mine.txt"}
    assert "The model fits" in cloud.ok(*deploy(cloud, put(cloud, folder, "old"), env), "--dry-run").err
    assert "cannot be read" in cloud.refused(*deploy(cloud, folder, {"TOKENIZER_CONFIG_PATH": "/opt/ml/model/none"}))
    here = {"MAINSTAY_CHAT_TEMPLATE": folder / "templates/mine.txt"}
    assert "the container will not have" in cloud.refused(*deploy(cloud, folder, here))
    cloud.ok(*deploy(cloud, folder, env))
    started = container(cloud, tmp_path / "mount")
    started.assert_answers_as(oracle)
    assert started.info.chat_template == "{{ messages }}"
    assert [name for name in files_of(tmp_path / "mount") if name.endswith(".bin") and "-of-" not in name] == []


def test_an_adapter_on_a_quantized_base_is_sized_as_the_server_holds_it(cloud, tmp_path):
    quantized, plain = save_pair(tmp_path, "nf4")
    save_tokenizer(quantized)
    adapter = name_base(write_adapter(plain, tmp_path / "adapter", modules_to_save=["lm_head"]), str(quantized))
    started = start(adapter)
    weights = models.in_folder(adapter, variables.server_settings({})[0], checked=True).weights
    assert (weights.config, weights.quantization) == (started.config.model_config, started.config.quantization)
    assert weights.quantization.layer_share == 0
    refusal = cloud.run(*deploy(cloud, adapter, {"MAX_BATCH_TOTAL_TOKENS": 10**9})).err
    assert "does not fit" in refusal
    assert "list the adapter in LORA_ADAPTERS" in refusal
