"""Kept memory on a GPU, against a stand-in for the driver."""

import ctypes
import gc
import os
import shutil
from functools import partial
from pathlib import Path

import pytest
from msgspec import structs
from structlog.testing import capture_logs

from mainstay.engine.kept_memory import keeper
from tests.engine.kept_memory.stand_in import GRANULARITY, Died, Machine, needs_no_gpu, new_request, serve

cuda = pytest.importorskip("cuda.bindings.driver")
CudaMemory = pytest.importorskip("mainstay.engine.kept_memory.cuda").CudaMemory

pytestmark = needs_no_gpu

SIZE = GRANULARITY
AS_DESCRIPTOR = cuda.CUmemAllocationHandleType.CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR
ON_A_DEVICE = cuda.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
LENGTH_AT_KILL = 85


@pytest.fixture
def machine(tmp_path):
    with Machine(tmp_path) as machine:
        yield machine


# The stand-in itself


def properties(gpu=0, exportable=True, pinned=True):
    made = cuda.CUmemAllocationProp()
    made.location.type = ON_A_DEVICE
    made.location.id = gpu
    if pinned:
        made.type = cuda.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
    if exportable:
        made.requestedHandleTypes = AS_DESCRIPTOR
    return made


def read_access(gpu):
    access = cuda.CUmemAccessDesc()
    access.location.type = ON_A_DEVICE
    access.location.id = gpu
    access.flags = cuda.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READ
    return [access]


def half_mapped():
    """Return an allocation of two units, and a reservation of four whose first two map it."""
    _, handle = cuda.cuMemCreate(2 * SIZE, properties(), 0)
    _, address = cuda.cuMemAddressReserve(4 * SIZE, SIZE, 0, 0)
    cuda.cuMemMap(address, 2 * SIZE, 0, handle, 0)
    return handle, int(address)


def test_the_stand_in_refuses_and_records_each_broken_rule(machine):
    def break_rules():
        handle, mapped = half_mapped()
        unmapped = mapped + 2 * SIZE
        _, private = cuda.cuMemCreate(SIZE, properties(exportable=False), 0)
        _, released = cuda.cuMemCreate(SIZE, properties(), 0)
        _, unaligned = cuda.cuMemAddressReserve(SIZE, 0, 0, 0)
        cuda.cuMemRelease(released)
        assert machine.take_violations() == []
        for rule, function, *arguments in [
            ("not a multiple of the granularity", cuda.cuMemCreate, SIZE + 4096, properties(), 0),
            ("flags must be 0", cuda.cuMemCreate, SIZE, properties(), 1),
            ("no such device", cuda.cuMemCreate, SIZE, properties(gpu=2), 0),
            ("the type must be pinned", cuda.cuMemCreate, SIZE, properties(pinned=False), 0),
            ("the handle is not open", cuda.cuMemRelease, released),
            ("the handle is not open", cuda.cuMemExportToShareableHandle, released, AS_DESCRIPTOR, 0),
            ("this handle type was not requested", cuda.cuMemExportToShareableHandle, private, AS_DESCRIPTOR, 0),
            ("flags must be 0", cuda.cuMemExportToShareableHandle, handle, AS_DESCRIPTOR, 1),
            ("not an exported descriptor", cuda.cuMemImportFromShareableHandle, 1, AS_DESCRIPTOR),
            ("not a multiple of the host's page", cuda.cuMemAddressReserve, 100, 0, 0, 0),
            ("the alignment is no power of two", cuda.cuMemAddressReserve, SIZE, 3 * SIZE, 0, 0),
            ("flags must be 0", cuda.cuMemAddressReserve, SIZE, 0, 0, 1),
            ("not a multiple of the granularity", cuda.cuMemMap, unaligned, SIZE, 0, handle, 0),
            ("not a multiple of the granularity", cuda.cuMemMap, unmapped, SIZE // 2, 0, handle, 0),
            ("the offset must be 0", cuda.cuMemMap, unmapped, SIZE, SIZE, handle, 0),
            ("flags must be 0", cuda.cuMemMap, unmapped, SIZE, 0, handle, 1),
            ("the handle is not open", cuda.cuMemMap, unmapped, SIZE, 0, released, 0),
            ("larger than the allocation", cuda.cuMemMap, unmapped, 2 * SIZE, 0, private, 0),
            ("not reserved", cuda.cuMemMap, unmapped + SIZE, 2 * SIZE, 0, handle, 0),
            ("the range is mapped", cuda.cuMemMap, mapped + SIZE, 2 * SIZE, 0, handle, 0),
            ("not a whole mapping", cuda.cuMemSetAccess, unmapped, SIZE, read_access(0), 1),
            ("no such device", cuda.cuMemSetAccess, mapped, 2 * SIZE, read_access(2), 1),
            ("these GPUs are not peers", cuda.cuMemSetAccess, mapped, 2 * SIZE, read_access(1), 1),
            ("not a whole mapping", cuda.cuMemUnmap, mapped, SIZE),
            ("not a whole reservation", cuda.cuMemAddressFree, unmapped, 2 * SIZE),
            ("the range is mapped", cuda.cuMemAddressFree, mapped, 4 * SIZE),
        ]:
            status, *_ = function(*arguments)
            assert status == cuda.CUresult.CUDA_ERROR_INVALID_VALUE, rule
            assert machine.take_violations() == [f"{function.__name__}: {rule}"]
        return machine.open_records()

    assert machine.run(break_rules) == 5  # two handles, two reservations and a mapping


def test_the_stand_in_gives_no_access_until_it_is_set(machine):
    def read(sets_access):
        _, address = half_mapped()
        if sets_access:
            cuda.cuMemSetAccess(address, 2 * SIZE, read_access(0), 1)
        return ctypes.string_at(address, 2)

    assert machine.run(partial(read, sets_access=True)) == bytes(2)
    with pytest.raises(Died, match="SIGSEGV"):
        machine.run(partial(read, sets_access=False))


# Segments


@pytest.mark.parametrize("gpu", [0, 1])
def test_a_segment_lasts_until_its_descriptor_and_its_last_view_are_gone(machine, gpu):
    def use():
        memory = CudaMemory(gpu)
        segment = memory.create(SIZE + 1)
        assert segment.size == 2 * SIZE
        memory.map(segment, writable=True)[-1] = 42
        view = memory.map(segment, writable=False)[-1:]
        os.close(segment.descriptor)
        gc.collect()
        [name] = machine.allocations()
        assert name.startswith(f"gpu{gpu}")
        assert view.tolist() == [42]
        del view
        return machine.allocations(), machine.open_records()

    assert machine.run(use) == (set(), 0)


def test_a_full_gpu_raises_memory_error_until_something_is_freed(machine):
    def fill():
        memory = CudaMemory(0)
        segment = memory.create(2 * SIZE)
        with pytest.raises(MemoryError, match="cuMemCreate"):
            memory.create(2 * SIZE)
        os.close(segment.descriptor)
        memory.create(2 * SIZE)

    machine.run(fill, bytes=3 * SIZE)


# The proof


def test_the_proof_passes_and_leaves_nothing(machine):
    def prove():
        return keeper.passes_proof(machine.card, machine.folder / "note"), machine.allocations(), machine.open_records()

    assert machine.run(prove) == (True, set(), 0)


@pytest.mark.parametrize(
    ("switches", "reason"),
    [
        ({"no_vmm": True}, "the GPU has no virtual memory API"),
        ({"no_descriptors": True}, "the GPU cannot export memory as a file descriptor"),
        ({"export_fails": True}, "cuMemExportToShareableHandle gave CUDA_ERROR_NOT_PERMITTED"),
        ({"import_fails": True}, "cuMemImportFromShareableHandle gave CUDA_ERROR_NOT_SUPPORTED"),
        ({"no_read_only": True}, "cuMemSetAccess gave CUDA_ERROR_NOT_SUPPORTED"),
        ({"forgets": True}, "what was written to it was not there when it was mapped again"),
        ({"bytes": 0}, "cuMemCreate found the GPU out of memory"),
    ],
    ids=lambda value: next(iter(value)) if isinstance(value, dict) else "",
)
def test_a_failed_proof_is_logged_and_the_cold_path_serves(machine, switches, reason):
    settings = machine.settings()
    request = new_request(new_tokens=3)

    def start_and_serve():
        with capture_logs() as lines:
            engine, capacity = machine.start(settings)
        assert [line["reason"] for line in lines if line["event"] == keeper.CANNOT_KEEP] == [reason]
        assert not capacity.keeps_memory
        assert not capacity.has_spare
        gc.collect()
        assert (machine.allocations(), machine.open_records()) == (set(), 0)
        return serve(engine, request).tokens

    assert len(machine.run(start_and_serve, **switches)) == request.max_length


# Heals


def answer_without_keeping(machine, settings):
    def answer():
        engine, _ = machine.start(structs.replace(settings, keep_memory=False))
        return serve(engine, new_request()).tokens

    return machine.run(answer)


def kill_while_decoding(machine, settings):
    """Return the first engine's capacity, and the request that its death interrupted."""

    def begin():
        engine, capacity = machine.start(settings)
        return capacity, serve(engine, new_request(), LENGTH_AT_KILL)

    return machine.run(begin)


def resume(machine, settings, capacity, request, **options):
    """Return the whole answer from a replacement engine, and that engine's last heartbeat."""

    def finish():
        engine, _ = machine.start(settings, capacity, **options)
        return serve(engine, request).tokens, engine.heartbeat.read()

    return machine.run(finish)


@pytest.mark.parametrize("quantize", [None, "fp8", "bitsandbytes-nf4"])
def test_a_replacement_reads_no_checkpoint_and_recomputes_nothing(machine, quantize):
    settings = machine.settings(quantize)
    expected = answer_without_keeping(machine, settings)
    capacity, request = kill_while_decoding(machine, settings)
    shutil.rmtree(machine.checkpoint)
    machine.take_used_bytes()

    tokens, progress = resume(machine, settings, capacity, request)
    assert tokens == expected
    assert (progress.kept_weights, progress.kept_cache) == (True, True)
    assert (progress.kept_tokens, progress.recomputed_tokens) == (LENGTH_AT_KILL - 1, 0)
    assert machine.take_used_bytes() == []  # it allocated nothing


def test_the_cold_path_frees_everything_before_it_allocates(machine):
    settings = machine.settings()
    expected = answer_without_keeping(machine, settings)
    capacity, request = kill_while_decoding(machine, settings)
    old = machine.allocations()
    machine.take_used_bytes()

    tokens, progress = resume(machine, settings, capacity, request, trusts_memory=False)
    assert tokens == expected
    assert (progress.kept_weights, progress.kept_cache) == (False, False)
    assert (progress.kept_tokens, progress.recomputed_tokens) == (0, LENGTH_AT_KILL - 1)
    assert machine.take_used_bytes() == [0, SIZE]  # before the weights, and before the KV cache
    new = machine.allocations()
    assert len(new) == len(old) == 2
    assert new.isdisjoint(old)


def test_a_cache_that_lost_its_contents_is_recomputed(machine):
    settings = machine.settings()
    expected = answer_without_keeping(machine, settings)
    capacity, request = kill_while_decoding(machine, settings)
    with machine.context.stores.kv_cache.peek() as stored:
        os.pwrite(stored.descriptors[0], bytes(SIZE), 0)

    tokens, progress = resume(machine, settings, capacity, request)
    assert tokens == expected
    assert (progress.kept_cache, progress.recomputed_tokens) == (True, LENGTH_AT_KILL - 1)


@pytest.mark.parametrize("quantize", [None, "bitsandbytes-nf4"])
@pytest.mark.parametrize("is_first", [True, False])
def test_every_weight_is_read_only(machine, is_first, quantize):
    settings = machine.settings(quantize)
    capacity = None if is_first else kill_while_decoding(machine, settings)[0]

    def write_to_weights():
        engine, _ = machine.start(settings, capacity)
        worker = engine.runner.worker
        assert is_writable(worker.attention.cache.tensors()[0])
        weights = worker.model.named_tensors()
        assert [name for name, weight in weights.items() if is_writable(weight)] == []
        weights["final_norm.weight"].zero_()

    with pytest.raises(Died, match="SIGSEGV"):
        machine.run(write_to_weights)


def is_writable(tensor):
    """Return whether the kernel can write the tensor's first byte. Where it cannot, it gives an error and no signal."""
    with Path("/dev/zero").open("rb") as zeros:
        return ctypes.CDLL(None).read(zeros.fileno(), ctypes.c_void_p(tensor.data_ptr()), 1) == 1
