"""The all-reduce for small messages, on a group of one rank. `tests/healing/test_dev_shm.py` has two, and heals."""

import os
from dataclasses import replace

import pytest
import torch
from structlog.testing import capture_logs
from torch import distributed
from torch._C import _distributed_c10d as c10d

from mainstay.engine.device.hardware import Hardware
from mainstay.engine.distributed import rendezvous, symmetric, transport
from mainstay.engine.distributed.collectives import DistributedGroup
from mainstay.engine.distributed.tensor_parallel import TensorParallelRank
from mainstay.engine.distributed.transport import Links
from mainstay.engine.protocol.crash_notes import FileNotes
from tests.engine.distributed.symmetric_memory import Memory

CPU = Hardware(torch.device("cpu"), torch.float32)
H100 = Hardware(torch.device("cuda"), torch.bfloat16, capability=90)
SKIPPED = "an earlier engine could not use it"


@pytest.fixture
def memory(monkeypatch, tmp_path):
    monkeypatch.setattr(c10d, "_SymmetricMemory", memory := Memory())
    monkeypatch.setenv("TORCH_SYMM_MEM_DISABLE_MULTICAST", "1")
    monkeypatch.setenv("TMPDIR", ".")  # a socket's path must be short
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.chdir(tmp_path)
    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    with torch.library._scoped_library("symm_mem", "IMPL") as library:
        memory.implement(library)
        yield memory
    distributed.destroy_process_group()


@pytest.fixture
def start(memory, tmp_path, monkeypatch):
    """Start an engine's group, and return it with the reasons that were logged."""
    monkeypatch.setattr(rendezvous.faulthandler, "dump_traceback_later", lambda *given, **options: None)
    (tmp_path / "notes").touch()

    def run(is_first):
        group = DistributedGroup(1, transport.NCCL, CPU, CPU.device, lambda: None)
        with capture_logs() as lines:
            rendezvous._try_symmetric_memory(group, TensorParallelRank(), CPU, FileNotes(tmp_path / "notes"), is_first)
        reasons = [line["reason"] for line in lines if line["log_level"] == "error"]
        assert group.symmetric_failed == (group.symmetric is None) == bool(reasons)
        return group, reasons

    return run


def test_it_needs_nvlink_that_nccl_may_use_and_ranks_that_torch_has_kernels_for():
    nvlink = Links(64 << 20, nvlink=True)
    assert transport.choose(8, nvlink, {}).over_nvlink
    assert not transport.choose(8, Links(64 << 20), {}).over_nvlink
    assert not transport.choose(8, nvlink, {"NCCL_P2P_DISABLE": "1"}).over_nvlink
    assert not transport.choose(8, nvlink, {}, best=transport.PLAIN_NCCL).over_nvlink
    assert [size for size in range(2, 9) if symmetric.suits(H100, size)] == [2, 4, 8]
    for change in ({"dtype": torch.float16}, {"capability": 70}, {"custom_kernels": False}):
        assert not symmetric.suits(replace(H100, **change), 8)


def test_it_takes_small_messages_of_any_layout_and_leaves_the_rest_to_nccl(start, tmp_path):
    (tmp_path / f"symm_mem-{os.getpid()}").touch()  # as a killed engine with this process id left it
    group, _ = start(is_first=True)
    most = symmetric.MAX_BYTES // 4
    taken = [torch.rand(3, 8), torch.rand(8, 4).T, torch.rand(9)[1:], torch.rand(most), torch.rand(600, 128).T]
    left = [torch.rand(most + 4), torch.rand(3), torch.rand(0, 8), torch.arange(8)]
    for tensors, is_taken in ((taken, True), (left, False)):
        for tensor in tensors:
            (tmp_path / "summed").unlink(missing_ok=True)
            assert torch.equal(group.all_reduce(tensor), tensor)
            assert (tmp_path / "summed").exists() == is_taken


@pytest.mark.parametrize("lost_from", [0, symmetric.ONE_SHOT_BYTES + 1])
def test_its_check_sees_a_rank_that_either_kernel_leaves_out(lost_from, monkeypatch):
    monkeypatch.setattr(symmetric, "MAX_BYTES", 2 * symmetric.ONE_SHOT_BYTES)
    sent = [[] for _ in range(8)]
    for rank, own in enumerate(sent):
        symmetric.sums_rightly(lambda tensor, own=own: own.append(tensor) or tensor, rank, 8, CPU)

    def passes(lost):
        calls = zip(*sent, strict=True)

        def all_reduce(tensor):  # in bfloat16, where the sums must be exact too
            is_hit = lost and (tensor.nbytes > symmetric.ONE_SHOT_BYTES) == bool(lost_from)
            return sum(each.bfloat16() for each in next(calls)[: -1 if is_hit else None]).float()

        return symmetric.sums_rightly(all_reduce, 0, 8, CPU)

    assert (passes(lost=False), passes(lost=True)) == (True, False)


def test_no_engine_tries_what_failed_on_the_first(start, tmp_path):
    (tmp_path / "wrong-on-0").touch()
    assert start(is_first=True)[1] == ["its sums were wrong"]
    (tmp_path / "wrong-on-0").unlink()
    assert start(is_first=False)[1] == [SKIPPED]


def test_a_replacement_with_no_temporary_folder_does_without_and_the_next_tries_again(start):
    os.environ["TMPDIR"] = "deleted"
    assert start(is_first=False)[1][0].startswith("FileNotFoundError")
    os.environ["TMPDIR"] = "."
    assert start(is_first=False)[1] == []


@pytest.mark.parametrize(("deaths", "reasons"), [([True], [SKIPPED]), ([False], []), ([False, False], [SKIPPED])])
def test_it_is_given_up_once_the_first_engine_or_two_others_have_died_in_its_trial(start, memory, deaths, reasons):
    def die(*given):
        raise SystemExit

    memory.rendezvous = die
    for is_first in deaths:
        with pytest.raises(SystemExit):
            start(is_first)
    del memory.rendezvous
    assert start(is_first=False)[1] == reasons
