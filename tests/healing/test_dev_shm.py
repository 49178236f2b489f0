"""Several ranks on a small /dev/shm of their own, as in a container."""

import os
import signal
import subprocess
from contextlib import contextmanager

import pytest

from bench.server import Server
from mainstay.container.supervisor import shm
from tests import ROOT
from tests.healing import nccl
from tests.healing.streams import Stream

UNSHARE = ("unshare", "--user", "--map-root-user", "--mount")


@pytest.fixture
def serve(tiny):
    if subprocess.run([*UNSHARE, "mount", "-t", "tmpfs", "shm", "/dev/shm"], capture_output=True).returncode:
        pytest.skip("this user may not mount a /dev/shm of its own")

    @contextmanager
    def run(size, ranks, **env):
        script = f'mount -t tmpfs -o size={size} shm /dev/shm && exec "$@"'
        command = [*UNSHARE, "sh", "-c", script, "sh", *nccl.COMMAND]
        flags = ["--model-id", str(tiny), "--num-shard", str(ranks), "--dtype", "float32"]
        with Server(*flags, command=command, env=env, cwd=ROOT) as server:
            folder = os.open(f"/proc/{server.process.pid}/root/dev/shm", os.O_RDONLY)
            server.files = lambda: set(os.listdir(folder))  # noqa: PTH208
            yield server
        assert server.files() == set()
        os.close(folder)

    return run


@pytest.mark.slow
def test_ranks_heal_ten_times_in_64_mb_and_leave_nothing(serve):
    with serve("64m", 4) as server:
        wanted = Stream(server, [5], 20).tokens
        for turn in range(10):
            before, files = server.settled(), server.files()
            os.kill(before["engine_pids"][turn % 4], signal.SIGKILL)
            assert Stream(server, [5], 20).tokens == wanted
            assert (len(server.files()), server.files() & files) == (len(files), set())
        assert server.status()["restarts"] == 10
        assert server.line("Incident", pid=before["engine_pids"][turn % 4])["kept"] == ["weights", "kv_cache"]
    assert [line["shm_bytes"] for line in server.logged("Joining the GPUs")] == [43_253_760] * 11
    assert (server.line("Connected")["transport"], server.line("Connected")["degraded"]) == ("nccl", [])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("size", "broken", "transport", "reason"),
    [
        ("1m", "", "gloo", "NCCL needs more of /dev/shm than is free"),
        ("64m", "wrong", "nccl-without-p2p", "an earlier engine could not use a faster one"),
        ("64m", "hang", "nccl-without-p2p", "an earlier engine could not use a faster one"),
    ],
)
def test_a_transport_that_cannot_work_gives_way_to_the_next_and_the_log_says_so(serve, size, broken, transport, reason):
    with serve(size, 2, BROKEN_P2P=broken) as server:
        assert server.line("Connected")["transport"] == transport
        assert server.line("Joining the GPUs by a slower way")["reason"].startswith(reason)
        wanted, restarts = Stream(server, [5], 20).tokens, server.status()["restarts"]
        server.signal_engine(signal.SIGKILL)
        assert Stream(server, [5], 20).tokens == wanted
        assert server.status_when(state="ready", restarts=restarts + 1)["degraded"] == ["nccl"]


@pytest.mark.slow
def test_symmetric_memory_serves_through_a_heal_and_gives_way_to_nccl_when_it_breaks(serve, tmp_path):
    with serve("1m", 2, NVLINK="1", TMPDIR=str(tmp_path)) as server:
        wanted = Stream(server, [5], 20).tokens
        for restarts, degraded in ((1, []), (2, ["symmetric-memory"])):
            if degraded:
                (tmp_path / "wrong-on-1").touch()
            os.kill(server.settled()["engine_pids"][1], signal.SIGKILL)
            assert server.status_when(state="ready", restarts=restarts)["degraded"] == degraded
            (tmp_path / "summed").unlink()
            assert Stream(server, [5], 20).tokens == wanted
            assert (tmp_path / "summed").exists() == (not degraded)
        assert (server.line("Connected")["transport"], server.line("Connected")["degraded"]) == ("nccl", [])


def test_only_files_of_engines_that_have_ended_are_removed(tmp_path, monkeypatch):
    monkeypatch.setattr(shm, "FOLDER", tmp_path)
    (tmp_path / "nccl-before").touch()
    earlier = shm.nccl_files()
    for name in ("nccl-orphan", "nccl-in_use", "nccl-cuda-others", "torch_123"):
        (tmp_path / name).touch()
    (tmp_path / "nccl-linked").symlink_to("torch_123")
    with (tmp_path / "nccl-in_use").open("rb"):
        shm.remove_orphans(earlier)
    kept = {"nccl-before", "nccl-in_use", "nccl-cuda-others", "torch_123", "nccl-linked"}
    assert {path.name for path in tmp_path.iterdir()} == kept
