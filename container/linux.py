"""The server's Linux system calls: process lifetimes, in-memory files, abstract sockets and cgroup limits."""

import ctypes
import math
import os
import signal
import socket
import struct
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil

from mainstay.engine.protocol.fd_store import create_memfd

_PR_SET_PDEATHSIG = 1
_PR_SET_DUMPABLE = 4
_PR_SET_CHILD_SUBREAPER = 36
_PEER_CREDENTIALS = struct.Struct("iII")  # pid, uid and gid
_CGROUP = Path("/sys/fs/cgroup")


def _prctl(option: int, value: int) -> None:
    ctypes.CDLL(None).prctl(option, ctypes.c_ulong(value), 0, 0, 0)


def adopt_orphans() -> None:
    """Become a subreaper: the parent of descendants that lose theirs, as PID 1 is."""
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)


def die_with(parent_pid: int) -> None:
    """End this process when its parent ends, however that happens."""
    _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent_pid:  # it has ended already
        os._exit(1)


def wake_when_parent_ends() -> None:
    """Undo `die_with`, for a process that will notice the end and exit by itself. If it is stopped, it is continued."""
    _prctl(_PR_SET_PDEATHSIG, signal.SIGCONT)


def descriptor_path(descriptor: int) -> Path:
    """Return the path by which our children, and no other user, can open what this descriptor has open."""
    return Path("/proc/self/fd").resolve() / str(descriptor)


def show_descriptors() -> None:
    """Let this user's processes open what we have open. A Python that was given capabilities starts with it hidden."""
    _prctl(_PR_SET_DUMPABLE, 1)


def memory_file(name: str, owner: ExitStack) -> Path:
    """Make an empty memfd that lasts until `owner` closes. It is in no folder, so no full disk or cleaner harms it."""
    show_descriptors()
    descriptor = create_memfd(name)
    owner.callback(os.close, descriptor)
    return descriptor_path(descriptor)


def bind_abstract(sock: socket.socket) -> str:
    """Bind a Unix socket to an abstract address, and return that. Any user can connect to it: see `is_own_user`."""
    address = f"\0mainstay-{os.urandom(8).hex()}"
    sock.bind(address)
    return address


def is_own_user(connection: socket.socket) -> bool:
    """Return whether the peer of a Unix socket runs as the same user as this process."""
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _PEER_CREDENTIALS.size)
    _, uid, _ = _PEER_CREDENTIALS.unpack(credentials)
    return bool(uid == os.geteuid())


def return_freed_memory() -> None:
    """Give freed heap back to the kernel. glibc keeps what lies between live blocks: after a load, hundreds of MB."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):  # musl has none
        trim(0)


def usable_cores() -> int:
    """Count the physical cores, within the container's quota: threads past it are throttled in the middle of a step."""
    cores = min(psutil.cpu_count(logical=False) or 1, len(os.sched_getaffinity(0)))
    match _cgroup_numbers("cpu.max") or _cgroup_numbers("cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"):
        case [quota, period] if quota > 0:
            cores = min(cores, math.ceil(quota / period))
    return cores


def usable_memory_bytes() -> int:
    """Return the memory that is available, within the container's limit."""
    available = psutil.virtual_memory().available
    if limits := _cgroup_numbers("memory.max") or _cgroup_numbers("memory/memory.limit_in_bytes"):
        # Not the cgroup's own usage, which counts file pages that it would give up.
        return min(available, limits[0] - _largest_sibling_bytes())
    return available


def oom_kills() -> int:
    """Return how many of this container's processes the kernel has killed for lack of memory, or 0 if it is silent."""
    for name in ("memory.events", "memory/memory.oom_control"):
        with suppress(OSError, KeyError, ValueError):
            counters = dict(line.split() for line in (_CGROUP / name).read_text().splitlines())
            return int(counters["oom_kill"])
    return 0


def _cgroup_numbers(*names: str) -> list[int]:
    """Return the numbers in these files, or none if a file is missing or says that there is no limit."""
    with suppress(OSError, ValueError):
        return [int(word) for name in names for word in (_CGROUP / name).read_text().split()]
    return []


def _largest_sibling_bytes() -> int:
    """Return the resident size of the supervisor's largest child, which is the engine when there is one."""
    with suppress(psutil.Error):
        return max((child.memory_info().rss for child in psutil.Process(os.getppid()).children()), default=0)
    return 0
