"""A temporary folder that is full, cleaned or gone changes nothing."""

import os
import shutil
import signal
from contextlib import closing
from pathlib import Path

import pytest
from triton.runtime.cache import FileCacheManager

from bench.server import MAINSTAY, Server, wait_for
from bench.soak_faults import clean, fill, on_small_disk
from mainstay.container.supervisor.kernel_cache import KernelCache
from mainstay.engine.protocol.crash_notes import FileNotes
from tests import ROOT
from tests.healing.faulty import COMMAND, SLOW
from tests.healing.streams import Stream


@pytest.mark.slow
def test_every_process_is_replaced_while_the_folder_is_full_and_after_it_was_cleaned(tiny, tmp_path, tmp_path_factory):
    if not (prefix := on_small_disk(tmp_path)):
        pytest.skip("this user may not mount a folder of its own")
    model = shutil.copytree(tiny, tmp_path_factory.mktemp("downloads") / "model")
    env = {"TMPDIR": str(tmp_path), "FAULTS": str(tmp_path_factory.mktemp("faults"))}
    flags = ("--model-id", str(model), "--num-shard", "2")
    with Server(*flags, command=[*prefix, *COMMAND], env=env, cwd=ROOT) as server:
        folder = Path(f"/proc/{server.process.pid}/root{tmp_path}")
        fill(folder)
        undisturbed = Stream(server, [SLOW], 40).tokens
        clean(folder)
        shutil.rmtree(model)  # on SageMaker, downloads are under /tmp too
        fill(folder)
        before = server.settled()
        for pid in (before["arbiter_pid"], *before["worker_pids"]):
            os.kill(pid, signal.SIGKILL)
        wait_for(lambda: len(server.logged("Incident")) == 1 + len(before["worker_pids"]))
        stream = Stream(server, [SLOW], 40).reach(1)
        for pid in (before["standby_pid"], before["engine_pids"][0]):
            os.kill(pid, signal.SIGKILL)
        assert (stream.tokens, stream.resumes) == (undisturbed, 1)
        assert server.metrics()["tgi_request_success"] == 2
        assert (server.call("/ping").status, server.status()["restarts"]) == (200, 1)


@pytest.mark.slow
def test_a_new_standby_starts_when_no_folder_at_all_can_be_written(tiny, tmp_path):
    if not (prefix := on_small_disk(tmp_path)):
        pytest.skip("this user may not mount a folder of its own")
    read_only = (
        "for each in /tmp /var/tmp; do mount --rbind $each $each && mount -o remount,bind,ro $each || exit; done"
    )
    command = [*prefix, "sh", "-c", f'{read_only}; exec "$@"', "sh", *MAINSTAY]  # in its own mount namespace
    with Server("--model-id", str(tiny), command=command, env={"TMPDIR": str(tmp_path)}, cwd="/proc") as server:
        undisturbed, before = Stream(server, "Hi", 8).tokens, server.settled()
        fill(Path(f"/proc/{server.process.pid}/root{tmp_path}"))
        for pid in (before["standby_pid"], *before["engine_pids"]):
            os.kill(pid, signal.SIGKILL)
        assert Stream(server, "Hi", 8).tokens == undisturbed


@pytest.mark.slow
def test_a_cleaner_may_remove_the_whole_folder_though_it_is_the_working_directory(tiny, tmp_path):
    (folder := tmp_path / "work").mkdir()
    model = os.path.relpath(tiny, folder)
    with Server("--model-id", model, env={"TMPDIR": str(folder)}, cwd=folder) as server:
        undisturbed, before = Stream(server, "Hi", 8).tokens, server.settled()
        shutil.rmtree(folder)
        for pid in (before["arbiter_pid"], before["standby_pid"], *before["engine_pids"]):
            os.kill(pid, signal.SIGKILL)
        assert Stream(server, "Hi", 8).tokens == undisturbed
        assert server.line("Incident", pid=before["arbiter_pid"])["recover_ms"] is not None


@pytest.mark.parametrize("removed", ["*/*/*.cubin", "*", ""], ids=["a file", "all files", "the folder"])
def test_triton_finds_its_kernels_again_after_a_cleaner(tmp_path, monkeypatch, removed):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    with closing(KernelCache()) as kernels:
        monkeypatch.setenv("TRITON_CACHE_DIR", str(kernels.path))
        kernels.restore()
        cache = FileCacheManager("KEY")
        cache.put_group("decode.json", {"decode.cubin": cache.put(b"compiled", "decode.cubin")})
        kernels.save()
        [path] = tmp_path.glob(removed) if removed else [tmp_path]
        shutil.rmtree(path) if path.is_dir() else path.unlink()
        kernels.restore()
        assert Path(FileCacheManager("KEY").get_group("decode.json")["decode.cubin"]).read_bytes() == b"compiled"


def test_a_note_stays_until_it_is_removed(tmp_path):
    (path := tmp_path / "notes").touch()
    (FileNotes(path) / "kept").touch()
    passing = FileNotes(path) / "passing"
    for _ in range(2):
        passing.touch()
        assert passing.exists()
        passing.unlink()
    assert [(FileNotes(path) / name).exists() for name in ("kept", "passing", "other")] == [True, False, False]
