"""A model that is kept on a CPU, and found again."""

import ctypes
import gc
import mmap
import os
import resource
from pathlib import Path

import pytest
import torch

from mainstay.engine.device.hardware import Hardware
from mainstay.engine.kept_memory import weights as kept_weights
from mainstay.engine.kept_memory.host import HostMemory, HugePages
from mainstay.engine.kept_memory.keeper import CANNOT_KEEP, Keeper, passes_proof
from mainstay.engine.kernels import matmul
from mainstay.engine.kernels.cpu import library
from mainstay.engine.kv_cache.spec import FullAttentionSpec, KVCacheConfig
from mainstay.engine.loader import weights
from mainstay.engine.protocol.fd_store import FdStore, RankStores, create_memfd
from tests.engine.checkpoints import CPU, ONLY_RANK, config_of, load, real_engine, save_tiny, source
from tests.engine.fakes import ids, run, submit
from tests.engine.models.test_families import TINY

needs_compiled = pytest.mark.skipif(not library.best(), reason="torch's own CPU matmuls hold their weights themselves")


def keep(folder, stores, hardware=CPU, quantize=None, pack=matmul.packed):
    weight_keeper = Keeper(hardware, stores).weight_keeper(weight_bytes=0)
    model = weights.build(config_of(folder), ONLY_RANK)
    weights.to_device(model, weight_keeper.moving(weights.read(model, source(folder, quantize))), hardware, pack=pack)
    return weight_keeper.store(model)


def answer(model):
    return ids(run(real_engine(model), submit(range(40), 12))[0])


def permissions_at(address):
    for line in Path("/proc/self/maps").read_text().splitlines():
        extent, permissions, *_ = line.split()
        start, end = (int(each, 16) for each in extent.split("-"))
        if start <= address < end:
            return permissions
    return None


@pytest.mark.parametrize("pack", [pytest.param(matmul.packed, marks=needs_compiled), matmul.plain])
@pytest.mark.parametrize(
    ("family", "quantize"), [("llama", "bitsandbytes-nf4"), ("llama", "fp8"), ("qwen3", None), ("gemma3_text", None)]
)
def test_a_model_is_found_whole_in_read_only_memory_without_its_files(tmp_path, monkeypatch, family, quantize, pack):
    monkeypatch.setattr(kept_weights, "_LEAST_SEGMENT_BYTES", 50_000)  # so that it has several
    folder, stores = save_tiny(tmp_path, family=family, **TINY[family]), RankStores.create()
    wanted = answer(load(folder, pack=pack, quantize=quantize))
    assert answer(keep(folder, stores, quantize=quantize, pack=pack)) == wanted
    (folder / "model.safetensors").unlink()
    gc.collect()
    found = Keeper(CPU, stores).find_model()
    assert answer(found) == wanted
    assert {permissions_at(tensor.data_ptr()) for tensor in found.named_tensors().values()} == {"r--s"}


def test_tied_weights_are_kept_once(tmp_path):
    model = keep(save_tiny(tmp_path, tie_word_embeddings=True), RankStores.create(), pack=matmul.plain)
    assert model.lm_head.matmul.weight is model.embedding.weight


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_weights_that_torch_holds_itself_are_served_and_not_stored(tmp_path, logs, dtype):
    hardware, stores = Hardware(torch.device("cpu"), dtype, custom_kernels=False), RankStores.create()
    model = keep(save_tiny(tmp_path), stores, hardware)
    if not matmul.are_opaque(model.matmuls()):
        pytest.skip("this build of torch has no such operator")
    assert (len(answer(model)), Keeper(hardware, stores).find_model()) == (12, None)


@pytest.fixture
def small_files():
    """`ulimit -f` holds for a memfd too."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    yield lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, before[1]))
    resource.setrlimit(resource.RLIMIT_FSIZE, before)


def test_where_memory_cannot_be_kept_the_log_says_why_and_the_model_still_serves(tmp_path, logs, small_files):
    folder, stores = save_tiny(tmp_path), RankStores.create()
    assert passes_proof(CPU, tmp_path / "note")
    small_files()
    assert not passes_proof(CPU, tmp_path / "note")
    assert answer(keep(folder, stores, pack=matmul.plain)) == answer(load(folder))
    config = KVCacheConfig([FullAttentionSpec("float32", 1, 8)], pages=3, page_tokens=4)
    assert len(Keeper(CPU, stores).cache_buffer(config, CPU.device).fill_(1)) == 1024
    assert [line["event"] for line in logs] == [CANNOT_KEEP, "The weights cannot be kept", CANNOT_KEEP]
    assert all("File too large" in line["reason"] for line in logs)


def test_asking_for_huge_pages_reads_nothing_outside_the_range():
    """A KV cache that could not be kept is not aligned to them."""
    mapped = HostMemory().map(HostMemory().create(1), writable=True)
    assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(mapped.data_ptr()), mmap.PAGESIZE, 0) == 0
    mapped[mmap.PAGESIZE] = 7
    HugePages().cover(mapped.data_ptr() + mmap.PAGESIZE, 1)
    assert mapped[mmap.PAGESIZE] == 7


def test_a_mapping_lasts_as_long_as_its_last_view():
    config = KVCacheConfig([FullAttentionSpec("float32", 1, 8)], pages=3, page_tokens=4)
    view = Keeper(CPU, RankStores.create()).cache_buffer(config, CPU.device)[8:]
    address = view.data_ptr()
    gc.collect()
    assert permissions_at(address) == "rw-s"
    del view
    assert permissions_at(address) != "rw-s"


def test_a_store_gives_copies_to_any_number_of_readers_and_leaks_none():
    store, descriptor = FdStore.create(), create_memfd("test")
    os.write(descriptor, b"held")
    store.put(b"old", [descriptor])
    store.put(b"new", [descriptor])
    os.close(descriptor)
    gc.collect()
    open_before = len(list(Path("/proc/self/fd").iterdir()))
    for _ in range(3):
        with store.peek() as stored:
            assert (stored.data, os.pread(*stored.descriptors, 9, 0)) == (b"new", b"held")
    store.clear()
    with store.peek() as stored:
        assert stored is None
    assert len(list(Path("/proc/self/fd").iterdir())) == open_before
