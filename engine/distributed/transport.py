"""Chooses how the ranks' collectives travel, so that NCCL never asks for more of /dev/shm than is free.

A container has 64 MB there. NCCL needs next to none of it over NVLink, or where the driver can share host memory.
Otherwise each connection between two GPUs is a file in it, and its sockets are no way out: they need a larger file for
each rank. The sizes are those of NCCL 2.27 to 2.29.
"""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

NCCL = "nccl"
# This avoids what a host may offer and then fail at: peer-to-peer copies and shared host memory.
PLAIN_NCCL = "nccl-without-p2p"
GLOO = "gloo"
ORDER = (NCCL, PLAIN_NCCL, GLOO)  # best first

_KIB = 1 << 10
_MIB = 1 << 20
_PAGE_BYTES = 4 * _KIB
_HEADER_BYTES = 4 * _KIB  # of each end of a connection
_REFERENCE_COUNT_BYTES = 4  # at the end of each file
_PROXY_POOL_BYTES = 34_210_176
_NVSWITCH_BYTES = 64 * _KIB  # more than its one file takes for 8 ranks
_MAX_CHANNELS = 64
_BUFFER_BYTES = {"NCCL_BUFFSIZE": 4 * _MIB, "NCCL_LL_BUFFSIZE": 512 * _KIB, "NCCL_LL128_BUFFSIZE": 4800 * _KIB}
# Channels, and bytes of a connection's main buffer. NCCL itself takes 4 MiB, and 2 to 4 channels on PCIe.
_CHANNELS_AND_BUFFERS = ((4, 4 * _MIB), (4, 2 * _MIB), (2, 2 * _MIB), (2, _MIB), (1, _MIB), (1, 256 * _KIB))

Variables = Mapping[str, str]  # of the environment


class Links(NamedTuple):
    """What the machine offers NCCL, on all of the ranks' GPUs."""

    shm_free_bytes: int
    nvlink: bool = False  # between every two
    cumem: bool = True  # CUDA's virtual memory API, without which NCCL makes every connection at its start
    cumem_host: bool = False  # host memory that processes share through that API


class Transport(NamedTuple):
    """A back end for the collectives, and how it is set up."""

    name: str
    variables: dict[str, str]  # to set before NCCL starts
    shm_bytes: int = 0  # the most that it takes
    over_nvlink: bool = False


def choose(ranks: int, links: Links, user_env: Variables, best: str = NCCL) -> Transport:
    """Return the first transport from `best` on that fits /dev/shm. The variables in `user_env` win over ours."""
    for name in ORDER[ORDER.index(best) : ORDER.index(GLOO)]:
        for candidate in _candidates(name, links, user_env):
            ours = {variable: value for variable, value in candidate.items() if variable not in user_env}
            variables = ours | dict(user_env)
            needed = shm_bytes(ranks, links, variables)
            if needed <= links.shm_free_bytes:
                return Transport(name, ours, needed, name == NCCL and _uses_nvlink(links, variables))
    return Transport(GLOO, {})


def shm_bytes(ranks: int, links: Links, variables: Variables) -> int:
    """Return the most of /dev/shm that one communicator takes under these variables."""
    connects_lazily = _has_cumem(links, variables) and _number(variables, "NCCL_RUNTIME_CONNECT", 1) != 0
    uses_sockets = not _uses_nvlink(links, variables) and _number(variables, "NCCL_SHM_DISABLE", 0) == 1
    total = _NVSWITCH_BYTES if links.nvlink else 0
    if uses_sockets or not connects_lazily:
        total += ranks * _file_bytes(_PROXY_POOL_BYTES)
    if not _buffers_are_files(links, variables):
        return total
    connections = ranks  # around the ring
    if not connects_lazily or variables.get("NCCL_ALGO", "").lower() != "ring":
        connections += 2 * (ranks - 1)  # up and down the tree
    channels = max(_number(variables, "NCCL_MAX_NCHANNELS", _MAX_CHANNELS), _number(variables, "NCCL_MIN_NCHANNELS", 1))
    buffer_bytes = sum(_number(variables, name, default) for name, default in _BUFFER_BYTES.items())
    connection_bytes = _file_bytes(_HEADER_BYTES) + _file_bytes(_HEADER_BYTES + buffer_bytes)  # a file for each end
    return total + connections * channels * connection_bytes


def _candidates(name: str, links: Links, user_env: Variables) -> Iterator[dict[str, str]]:
    """Yield the variables that a transport can run with, from the fastest to the smallest."""
    base = {}
    if name == PLAIN_NCCL:
        base = {"NCCL_P2P_DISABLE": "1", "NCCL_NVLS_ENABLE": "0", "NCCL_CUMEM_HOST_ENABLE": "0"}
    if not _buffers_are_files(links, base | dict(user_env)):
        yield base
        return
    base["NCCL_ALGO"] = "Ring"
    if "NCCL_PROTO" not in user_env:  # LL128 runs only over NVLink, yet its buffer is half of each file
        base |= {"NCCL_PROTO": "LL,Simple", "NCCL_LL128_BUFFSIZE": str(64 * _KIB)}
    for channels, buffer_bytes in _CHANNELS_AND_BUFFERS:
        yield base | {"NCCL_MAX_NCHANNELS": str(channels), "NCCL_BUFFSIZE": str(buffer_bytes)}


def _buffers_are_files(links: Links, variables: Variables) -> bool:
    """Return whether the connections' buffers are files in /dev/shm."""
    if _uses_nvlink(links, variables) or _number(variables, "NCCL_SHM_DISABLE", 0) == 1:
        return False
    cumem_host_enabled = _number(variables, "NCCL_CUMEM_HOST_ENABLE", 1) != 0
    return not (links.cumem_host and cumem_host_enabled and _has_cumem(links, variables))


def _uses_nvlink(links: Links, variables: Variables) -> bool:
    only_within_a_gpu = variables.get("NCCL_P2P_LEVEL", "").upper() in ("LOC", "0")
    return links.nvlink and not only_within_a_gpu and _number(variables, "NCCL_P2P_DISABLE", 0) != 1


def _has_cumem(links: Links, variables: Variables) -> bool:
    return links.cumem and _number(variables, "NCCL_CUMEM_ENABLE", 1) != 0


def _file_bytes(size: int) -> int:
    return -(-(size + _REFERENCE_COUNT_BYTES) // _PAGE_BYTES) * _PAGE_BYTES


def _number(variables: Variables, name: str, default: int) -> int:
    """Return a variable as an integer. As in NCCL, a value that is negative or no number gives the default."""
    try:
        number = int(variables[name], 0)
    except (KeyError, ValueError):
        return default
    return number if number >= 0 else default
