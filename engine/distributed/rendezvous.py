"""Brings an engine's ranks together: the first chooses a transport, all start it, and they prove it on known sums."""

import faulthandler
import os
import socket
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from functools import partial
from uuid import UUID

import msgspec
import structlog
import torch
from torch import distributed
from torch.distributed import FileStore, Store  # type: ignore[attr-defined]

from mainstay.engine.device import driver
from mainstay.engine.device.hardware import Hardware
from mainstay.engine.distributed import symmetric, transport
from mainstay.engine.distributed.collectives import DistributedGroup, TensorParallelGroup, as_peer_lost
from mainstay.engine.distributed.rpc import RankContext
from mainstay.engine.distributed.tensor_parallel import TensorParallelRank
from mainstay.engine.distributed.transport import GLOO, NCCL, Transport
from mainstay.engine.protocol.crash_notes import CrashNotes

log = structlog.get_logger(target="engine")

# Where peer-to-peer copies do not work NCCL waits for ever, and the watchdog gives a first start ten minutes.
TRIAL_SECONDS = 120.0
# NCCL makes a connection when a collective first needs it, and chooses its algorithm by the size.
_PROOF_SIZES = (1, 1 << 14, 1 << 22)
_DEFAULTS = {
    "NCCL_RAS_ENABLE": "0",  # it would listen on a fixed port, which two servers cannot share
    "NCCL_GRAPH_REGISTER": "0",  # to register a graph's buffers faults where they lie in expandable segments
    # torch would abort a rank from a thread of its own, and leave no word of the fault or of whose it was.
    "TORCH_NCCL_RETHROW_CUDA_ERRORS": "0",
    "TORCH_NCCL_ASYNC_ERROR_HANDLING": "0",
}


def environment(given: Mapping[str, str], loopback: str) -> dict[str, str]:
    """Return the variables for any transport. A network interface that the host names is overruled."""
    fixed = {"GLOO_SOCKET_IFNAME": loopback, "NCCL_SOCKET_IFNAME": f"={loopback}", "NCCL_NET": "Socket"}
    return {name: value for name, value in _DEFAULTS.items() if name not in given} | fixed


def join(
    rank: TensorParallelRank,
    hardware: Hardware,
    context: RankContext,
    inherited: str | None,
    on_collective: Callable[[], None],
) -> TensorParallelGroup:
    """Return this rank's group. A replacement's first rank is given the first engine's transport, as `inherited`."""
    if rank.world_size == 1:
        return TensorParallelGroup()
    on_collective()
    with as_peer_lost():
        store = FileStore(str(context.rendezvous_file), rank.world_size)
        store.set(f"gpu-{rank.rank}", msgspec.json.encode(hardware.uuid).decode())
        if rank.rank == 0:
            gpus = [store.get(f"gpu-{other}") for other in range(rank.world_size)]  # so all have got this far
    if rank.rank == 0:
        chosen = _choose(hardware, gpus, inherited or _best_untried(context.crash_notes))
        store.set("transport", msgspec.json.encode(chosen).decode())
    with as_peer_lost():
        chosen = msgspec.json.decode(store.get("transport"), type=Transport)
    os.environ.update(environment(os.environ, socket.if_indextoname(1)) | chosen.variables)
    on_trial = rank.rank == 0 and inherited is None and chosen.name != GLOO
    with _trial(context.crash_notes, chosen.name) if on_trial else nullcontext():
        group = _start(chosen.name, store, rank, hardware, on_collective)
        if hardware.is_gpu:
            _prove(group, rank, hardware)
    if chosen.over_nvlink and group.all_reduce_min(symmetric.suits(hardware, rank.world_size)):
        _try_symmetric_memory(group, rank, hardware, context.crash_notes, is_first=inherited is None)
    return group


def _choose(hardware: Hardware, gpus: list[bytes], best: str) -> Transport:
    if not hardware.is_gpu:
        return Transport(GLOO, {})
    links = driver.links([msgspec.json.decode(gpu, type=UUID) for gpu in gpus])
    chosen = transport.choose(len(gpus), links, os.environ, best)
    facts = {"transport": chosen.name, "variables": chosen.variables, "shm_bytes": chosen.shm_bytes, **links._asdict()}
    if chosen.name == NCCL:
        log.info("Joining the GPUs", **facts)
    elif chosen.name == best:
        log.warning("Joining the GPUs by a slower way", reason="an earlier engine could not use a faster one", **facts)
    else:
        given = {name: value for name, value in os.environ.items() if name.startswith("NCCL_")}
        reason = (
            "NCCL needs more of /dev/shm than is free: enlarge it (--shm-size 1g), or unset any variables in `given`"
        )
        log.warning("Joining the GPUs by a slower way", reason=reason, given=given, **facts)
    return chosen


def _best_untried(notes: CrashNotes) -> str:
    """Return the best transport that no earlier engine has died of."""
    failed = [index for index, name in enumerate(transport.ORDER) if (notes / f"trying-{name}").exists()]
    return transport.ORDER[max(failed, default=-1) + 1]


@contextmanager
def _trial(notes: CrashNotes, name: str) -> Iterator[None]:
    """Try a transport. If this engine fails or hangs here, its note stays, and the next engine takes another."""
    note = notes / f"trying-{name}"
    note.touch()
    faulthandler.dump_traceback_later(TRIAL_SECONDS, exit=True)
    yield
    faulthandler.cancel_dump_traceback_later()
    note.unlink()


def _start(
    name: str, store: Store, rank: TensorParallelRank, hardware: Hardware, on_collective: Callable[[], None]
) -> TensorParallelGroup:
    on_device = name != GLOO
    with as_peer_lost():
        distributed.init_process_group(
            "nccl" if on_device else "gloo",
            store=store,
            rank=rank.rank,
            world_size=rank.world_size,
            device_id=hardware.device if on_device else None,
        )
    carrier = hardware.device if on_device else torch.device("cpu")
    return DistributedGroup(rank.world_size, name, hardware, carrier, on_collective)


def _prove(group: TensorParallelGroup, rank: TensorParallelRank, hardware: Hardware) -> None:
    """Run each collective and check its result. A host whose peer-to-peer copies are broken may give no error."""
    ranks = torch.arange(rank.world_size, dtype=hardware.activations, device=hardware.device)
    is_right = True
    for size in _PROOF_SIZES:
        own = ranks[rank.rank].repeat(size)
        is_right &= bool((group.all_gather(own).view(rank.world_size, size) == ranks[:, None]).all())
        is_right &= bool((group.all_reduce(own.clone()) == ranks.sum()).all())
        group.broadcast(own)
        is_right &= not own.any()
    if not group.all_reduce_min(is_right):
        raise RuntimeError(f"the GPUs' collectives gave wrong results over {group.transport}")


def _try_symmetric_memory(
    group: TensorParallelGroup, rank: TensorParallelRank, hardware: Hardware, notes: CrashNotes, is_first: bool
) -> None:
    """Give the group the all-reduce for small messages, if that works on every rank.

    Its trial leaves a strike if the engine ends there, and after two strikes no engine tries it. The first engine's
    failure counts for both. A replacement's counts once, since that may just have been killed.
    """
    strikes = [notes / f"trying-{symmetric.NAME}-{number}" for number in (1, 2)]
    left = [strike for strike in strikes if not strike.exists()]
    reason: str | None = "an earlier engine could not use it"
    if group.all_reduce_min(bool(left)):
        if rank.rank == 0:
            for strike in left if is_first else left[:1]:
                strike.touch()
            faulthandler.dump_traceback_later(TRIAL_SECONDS, exit=True)
        reason = _add_symmetric_memory(group, rank, hardware)
        if rank.rank == 0:
            faulthandler.cancel_dump_traceback_later()
            for strike in strikes:
                if strike.exists() and not (reason and is_first):
                    strike.unlink()
    if reason:
        group.symmetric_failed = True
        log.error("A kernel failed its self-check", kernel=symmetric.NAME, reason=reason, rank=rank.rank)
    elif rank.rank == 0:
        log.info("Summing small messages in symmetric memory", max_bytes=symmetric.MAX_BYTES)


def _add_symmetric_memory(group: TensorParallelGroup, rank: TensorParallelRank, hardware: Hardware) -> str | None:
    """Set it up and prove it, or return why not. No rank starts a stage before all have passed the last."""

    def failure_of(stage: Callable[[], bool | None]) -> str | None:
        try:
            failure = "its sums were wrong" if stage() is False else None
        except (RuntimeError, OSError, AttributeError, TypeError) as error:  # the last two, as torch's API is private
            failure = f"{type(error).__name__}: {error}"
        return None if group.all_reduce_min(failure is None) else failure or "it failed on another rank"

    assert distributed.group.WORLD
    all_reduce = symmetric.SymmetricAllReduce(hardware, distributed.group.WORLD.group_name)
    check = partial(symmetric.sums_rightly, all_reduce, rank.rank, rank.world_size, hardware)
    reason = failure_of(all_reduce.allocate) or failure_of(all_reduce.connect) or failure_of(check)
    if not reason:
        group.symmetric = all_reduce
    return reason
