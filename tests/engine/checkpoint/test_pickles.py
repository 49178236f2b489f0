"""Weights that `torch.save` wrote, and a trainer's wrappers around a model."""

import json
import os
import pickle
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from mainstay.engine.checkpoint import identity, tensor_headers
from mainstay.engine.loader.safetensors import _DTYPES, SafetensorsReader
from mainstay.engine.protocol.errors import StartError
from tests.engine.checkpoint.test_identity import CHANGED, overwrite_and_keep_the_time
from tests.engine.checkpoint.test_sources import bucket, moto_url, no_aws  # noqa: F401
from tests.engine.checkpoints import Oracle, read
from tests.engine.starting import save_model, start

FORMATS = pytest.mark.parametrize("is_zip", [True, False], ids=["zip", "before torch 1.6"])


class Touch:
    """Makes a file if it is unpickled."""

    def __init__(self, file):
        self.file = file

    def __reduce__(self):
        return Path.touch, (self.file,)


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("original"), tie_word_embeddings=True)


@pytest.fixture(scope="module")
def oracle(original):
    return Oracle(original)


def save_pickles(original, folder, tensors, shards=1, is_zip=True):
    """Save a checkpoint as transformers 4 did, with a trainer's own pickles beside it."""
    shutil.copytree(original, folder, ignore=shutil.ignore_patterns("*.safetensors"), dirs_exist_ok=True)
    names = [f"pytorch_model-{shard:05}-of-{shards:05}.bin" for shard in range(1, shards + 1)]
    names = names if shards > 1 else ["pytorch_model.bin"]
    files = {key: names[index * shards // len(tensors)] for index, key in enumerate(tensors)}
    for name in names:
        shard = tensors if shards == 1 else {key: each for key, each in tensors.items() if files[key] == name}
        torch.save(shard, folder / name, _use_new_zipfile_serialization=is_zip)
    if shards > 1:
        (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": files}))
    for name in ("training_args.bin", "optimizer.bin", "pytorch_model_fsdp.bin", "rng_state.pth"):
        torch.save(Touch(folder / "ran"), folder / name)
    return folder


@FORMATS
@pytest.mark.parametrize("shards", [1, 3])
def test_pickled_weights_answer_as_transformers(original, oracle, tmp_path, shards, is_zip):
    started = start(save_pickles(original, tmp_path, oracle.net.state_dict(), shards, is_zip), NUM_SHARD=2)
    started.assert_answers_as(oracle)
    assert (len(started.config.weight_files), (tmp_path / "ran").exists()) == (shards, False)


def test_from_an_archive_and_from_s3(original, oracle, tmp_path, bucket):  # noqa: F811
    folder = save_pickles(original, tmp_path / "model", oracle.net.state_dict(), shards=2)
    (tmp_path / "mounted").mkdir()
    archive = shutil.make_archive(tmp_path / "mounted/model", "gztar", folder)
    bucket.put({file.name: file.read_bytes() for file in folder.iterdir()})
    for model_id in (archive, tmp_path / "mounted", f"s3://{bucket.name}"):
        start(model_id, HUGGINGFACE_HUB_CACHE=bucket.cache).assert_answers_as(oracle)
    assert [file.name[:15] for file in bucket.cache.rglob("*.bin")] == ["pytorch_model-0"] * 4


def test_a_table_that_is_tied_is_held_once(original, oracle, tmp_path):
    tensors = oracle.net.state_dict()
    config = start(original).config.model_config
    for head, copies in ((tensors["lm_head.weight"], 0), (-tensors["lm_head.weight"], 1)):
        torch.save(tensors | {"lm_head.weight": head}, tmp_path / "pytorch_model.bin")
        assert len(read(config, SafetensorsReader([str(tmp_path / "pytorch_model.bin")])).lm_head.weights) == copies


def test_tensors_are_listed_and_read_as_torch_has_them(tmp_path):
    flat = torch.arange(24.0)
    tensors = {name: flat.to(dtype).view(4, 6) for name, dtype in _DTYPES.items()}
    tensors |= {"view": flat[3:15].view(3, 4).T, "scalar": flat[5], "parameter": torch.nn.Parameter(flat)}
    torch.save(tensors, tmp_path / "pytorch_model.bin")
    reader = SafetensorsReader([str(tmp_path / "pytorch_model.bin")])
    for name, tensor in tensors.items():
        got = reader.take(name, *tensor.shape, dtypes=[tensor.dtype])
        assert (got.float().equal(tensor.float()), got.is_contiguous(), got.requires_grad) == (True, True, False)


@pytest.mark.parametrize("how", ["zip", "before torch 1.6", "plain"])
def test_a_pickle_s_code_is_refused_and_does_not_run(original, oracle, tmp_path, how):
    tensors = oracle.net.state_dict() | {"extra": Touch(tmp_path / "ran")}
    file = save_pickles(original, tmp_path, tensors, is_zip=how == "zip") / "pytorch_model.bin"
    if how == "plain":
        file.write_bytes(pickle.dumps(tensors["extra"]))
    with pytest.raises(StartError, match=r"pytorch_model\.bin is a pickle that names '.*'\. .* never run") as raised:
        start(tmp_path)
    assert ("\n" in str(raised.value), (tmp_path / "ran").exists()) == (False, False)
    pickle.loads(pickle.dumps(tensors["extra"]))
    assert (tmp_path / "ran").exists()  # so it would have shown


def test_code_that_is_put_in_after_the_listing_does_not_run_either(tmp_path):
    file = tmp_path / "pytorch_model.bin"
    torch.save({"a": torch.ones(1)}, file)
    reader = SafetensorsReader([str(file)])
    torch.save({"a": Touch(tmp_path / "ran")}, file)
    with pytest.raises(StartError, match="cannot be read as plain tensors"):
        reader.take("a", 1)
    assert not (tmp_path / "ran").exists()


@FORMATS
def test_what_is_no_whole_state_dict_is_refused(tmp_path, is_zip):
    file, tensors = tmp_path / "pytorch_model.bin", {"a": torch.ones(9000)}
    cases = [({"model": tensors}, None, "holds 'model', which is no tensor"), ([1], None, "holds no tensors by name")]
    cases += [(tensors, 30000, "ends before its tensors do"), (tensors, 100, "not a whole file of torch.save")]
    for saved, length, message in cases:
        torch.save(saved, file, _use_new_zipfile_serialization=is_zip)
        file.write_bytes(file.read_bytes()[:length])
        with pytest.raises(StartError, match=message):
            tensor_headers.read([str(file)])


@FORMATS
def test_a_later_load_gets_the_same_pickles_or_none(original, oracle, tmp_path, is_zip):
    tensors = oracle.net.state_dict()
    first, kept, other = (
        save_pickles(original, tmp_path / name, saved, is_zip=is_zip) / "pytorch_model.bin"
        for name, saved in (("a", tensors), ("b", tensors), ("c", {name: -each for name, each in tensors.items()}))
    )
    started = start(first.parent)
    shutil.copy(first, kept)
    overwrite_and_keep_the_time(first, other)
    with pytest.raises(StartError, match=CHANGED):
        started.load()
    overwrite_and_keep_the_time(first, kept)
    [held] = identity.hold(started.config.identities)
    first.unlink()
    started.assert_answers_as(oracle)
    os.close(held)
    assert str(first) not in Path("/proc/self/maps").read_text()


@pytest.mark.parametrize(
    ("prefix", "name", "model_impl"),
    [
        ("", "model.safetensors", "native"),
        ("_orig_mod.", "model.safetensors", "native"),
        ("pretrained_model.", "pytorch_model.bin", "native"),
        ("pretrained_model.", "pytorch_model.bin", "transformers"),
    ],
)
def test_a_value_head_and_a_wrapper_s_prefix_are_passed_over(original, oracle, tmp_path, prefix, name, model_impl):
    tensors = {prefix + key: each.clone() for key, each in oracle.net.state_dict().items()}
    tensors |= {"v_head.summary.weight": torch.ones(1, 64), "v_head.summary.bias": torch.ones(1)}
    save_pickles(original, tmp_path, tensors)
    if name == "model.safetensors":
        save_file(tensors, tmp_path / name)
    started = start(tmp_path, MAINSTAY_MODEL_IMPL=model_impl)
    assert started.config.weight_files == [str(tmp_path / name)]
    started.assert_answers_as(oracle)
