"""Whatever happens to a model's files after the first start, no engine gets other weights."""

import os
import shutil
import signal
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from bench.server import Server
from mainstay.engine.checkpoint import identity
from mainstay.engine.checkpoint.gguf import config, header
from mainstay.engine.device.hardware import Hardware
from mainstay.engine.distributed.collectives import TensorParallelGroup
from mainstay.engine.distributed.tensor_parallel import TensorParallelRank
from mainstay.engine.layers.embedding import ParallelLMHead
from mainstay.engine.layers.linear import Linear
from mainstay.engine.loader import load
from mainstay.engine.protocol.config import EngineConfig
from mainstay.engine.protocol.errors import StartError
from mainstay.engine.protocol.heartbeat import Heartbeat
from tests.engine.checkpoints import config_of, save_tiny
from tests.engine.gguf_files import save_gguf
from tests.healing.streams import Stream

CHANGED = "the model's files (have )?changed"


def negated(folder, into):
    """Another model of the same shapes."""
    shutil.copytree(folder, into)
    tensors = load_file(folder / "model.safetensors")
    tensors |= {name: -each for name, each in tensors.items() if "proj" in name}
    save_file(tensors, into / "model.safetensors", {"format": "pt"})
    return into


@pytest.fixture(scope="module")
def two_models(tmp_path_factory):
    first = save_tiny(tmp_path_factory.mktemp("first"))
    folders = first, negated(first, tmp_path_factory.mktemp("second") / "model")
    for folder in folders:
        save_gguf(folder, folder / "model.gguf")
    return folders


class Started:
    """A model as the first start records it, and another file of the same size."""

    def __init__(self, two_models, name, folder):
        self.original, self.other = (each / name for each in two_models)
        assert self.original.stat().st_size == self.other.stat().st_size
        self.file = Path(shutil.copy(self.original, folder))
        files, shape = [str(self.file)], config_of(two_models[0])
        layout = config.layout(header.read(files), shape) if name.endswith(".gguf") else None
        identities = {file: identity.record(file) for file in files}
        self.settings = EngineConfig(shape, files, 300, 1, 1 << 30, 1, gguf=layout, identities=identities)
        self.first = self.load()

    def load(self, heartbeat=None):
        """Return the weights that an engine would get."""
        cpu, heartbeat = Hardware(torch.device("cpu"), torch.float32), heartbeat or Heartbeat(Heartbeat.blank(1))
        with pytest.MonkeyPatch.context() as patch:
            for layer in (Linear, ParallelLMHead):
                patch.setattr(layer, "to_device", lambda *_: None)  # so that they stay as they were read
            model = load.load(self.settings, None, TensorParallelRank(), cpu, TensorParallelGroup(), heartbeat)
        return torch.stack([layer.mlp.down_proj.weights[0] for layer in model.layers])


@pytest.fixture(params=["model.safetensors", "model.gguf"])
def started(request, two_models, tmp_path):
    return Started(two_models, request.param, tmp_path)


@pytest.fixture
def held(started):
    descriptors = identity.hold(started.settings.weight_files)
    yield started
    for descriptor in descriptors:
        os.close(descriptor)


def rename_over(file, source):
    Path(shutil.copy(source, file.with_name("new"))).replace(file)


def overwrite_and_keep_the_time(file, source):
    before = file.stat()
    shutil.copyfile(source, file)
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))


def delete(file, _):
    file.unlink()


@pytest.mark.parametrize("change", [rename_over, overwrite_and_keep_the_time, delete])
def test_other_weights_are_refused_until_the_first_are_put_back(started, change):
    change(started.file, started.other)
    with pytest.raises(StartError, match=CHANGED):
        started.load()
    rename_over(started.file, started.original)
    assert started.load().equal(started.first)


def test_a_touch_changes_nothing(started):
    os.utime(started.file, (1, 1))
    assert started.load().equal(started.first)


@pytest.mark.parametrize("change", [rename_over, delete])
def test_a_file_that_is_held_outlives_its_name(held, change):
    change(held.file, held.other)
    assert held.load().equal(held.first)


def test_holding_does_not_hide_a_write_in_place(held):
    overwrite_and_keep_the_time(held.file, held.other)
    with pytest.raises(StartError, match=CHANGED):
        held.load()


@pytest.mark.parametrize("change", [rename_over, overwrite_and_keep_the_time])
def test_a_change_between_two_layers_is_refused(started, change):
    class Changing(Heartbeat):
        def beat(self):
            change(started.file, started.other)

    with pytest.raises(StartError, match=CHANGED):
        started.load(Changing(Heartbeat.blank(1)))


def test_a_change_in_any_chunk_is_seen(tmp_path, monkeypatch):
    monkeypatch.setattr(identity, "_CHUNK_BYTES", 8)
    monkeypatch.setattr(identity, "_READ_BYTES", 4)
    file = tmp_path / "weights"
    file.write_bytes(bytes(21))
    identities = {str(file): identity.record(str(file))}
    for place in range(21):
        file.write_bytes(bytes(place) + b"x" + bytes(20 - place))
        os.utime(file, (place, place))
        with pytest.raises(StartError, match=CHANGED):
            identity.Originals(identities, lambda: None)


@pytest.mark.slow
def test_a_heal_serves_the_weights_of_the_first_start_or_says_why_not(tiny, tmp_path):
    file = shutil.copytree(tiny, tmp_path / "model") / "model.safetensors"
    other, original = negated(tiny, tmp_path / "other") / file.name, tmp_path / "a second name"
    original.hardlink_to(file)
    body = {"inputs": "Hello", "parameters": {"max_new_tokens": 8}}

    def kill_standby_and_engine():
        os.kill(server.settled()["standby_pid"], signal.SIGKILL)
        return server.signal_engine(signal.SIGKILL)

    with Server("--model-id", str(file.parent), "--max-failures", "2", "--keep-memory", "false") as server:
        before = server.call("/generate", body).json["generated_text"]
        rename_over(file, other)
        server.line("Incident", engine_pid=kill_standby_and_engine())
        assert server.call("/generate", body).json["generated_text"] == before

        shutil.copyfile(other, original)
        stream = Stream(server, "Hello", 30000).reach(1)
        kill_standby_and_engine()
        assert "the model's files have changed" in stream.last["error"]
        assert server.wait() == 1
