"""Everything that only Linux has. Elsewhere each of these does the nearest portable thing, or nothing."""

import ctypes
import math
import os
import signal
import socket
import struct
import sys
import tempfile
import threading
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil

_PR_SET_PDEATHSIG = 1
_PR_SET_DUMPABLE = 4
_PR_SET_CHILD_SUBREAPER = 36
_MFD_CLOEXEC = 1
_PEER = struct.Struct("iII")  # its process, user and group
_CGROUP = Path("/sys/fs/cgroup")

ADOPTS_ORPHANS = sys.platform == "linux"


def _prctl(option: int, value: int) -> None:
    ctypes.CDLL(None).prctl(option, ctypes.c_ulong(value), 0, 0, 0)


def adopt_orphans() -> None:
    """Become the parent of descendants that lose theirs, as PID 1 does."""
    if ADOPTS_ORPHANS:
        _prctl(_PR_SET_CHILD_SUBREAPER, 1)


def die_with(parent: int) -> None:
    """End this process when its parent ends, however that happens."""
    if sys.platform == "linux":
        _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        if os.getppid() != parent:
            os._exit(1)
        return

    def watch() -> None:
        while psutil.pid_exists(parent):
            time.sleep(0.5)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def wake_when_parent_ends() -> None:
    """Undo `die_with`, for a process that will notice the end and exit by itself. If it is stopped, it is continued."""
    if sys.platform == "linux":
        _prctl(_PR_SET_PDEATHSIG, signal.SIGCONT)


def descriptor_path(descriptor: int) -> Path:
    """Return the path by which our children, and no other user, can open what this descriptor has open."""
    return Path("/proc/self/fd").resolve() / str(descriptor)


def memory_file(name: str, owner: ExitStack) -> Path:
    """Make an empty file that lasts until `owner` closes. It is in no folder, so no full disk or cleaner harms it."""
    if sys.platform != "linux":
        return Path(owner.enter_context(tempfile.NamedTemporaryFile(prefix=f"mainstay-{name}-")).name)
    _prctl(_PR_SET_DUMPABLE, 1)  # a Python that was given capabilities starts with its descriptors hidden
    # Not `os.memfd_create`, which a Python built for an old glibc lacks.
    descriptor = ctypes.CDLL(None, use_errno=True).memfd_create(name.encode(), _MFD_CLOEXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    owner.callback(os.close, descriptor)
    return descriptor_path(descriptor)


def bind_without_file(sock: socket.socket, owner: ExitStack) -> str:
    """Give a Unix socket an abstract address, and return that. Any user can connect to it: see `is_own_user`."""
    if sys.platform != "linux":
        address = str(Path(owner.enter_context(tempfile.TemporaryDirectory(prefix="mainstay-")), "socket"))
    else:
        address = f"\0mainstay-{os.urandom(8).hex()}"
    sock.bind(address)
    return address


def is_own_user(connection: socket.socket) -> bool:
    if sys.platform != "linux":  # there the socket's folder keeps others out
        return True
    _, user, _ = _PEER.unpack(connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _PEER.size))
    return bool(user == os.geteuid())


def return_freed_memory() -> None:
    """glibc keeps what was freed between blocks that are still in use, which after a load is hundreds of megabytes."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def _cgroup_numbers(*names: str) -> list[int]:
    """The numbers in these files; none where a file is missing or says that there is no limit."""
    with suppress(OSError, ValueError):
        return [int(word) for name in names for word in (_CGROUP / name).read_text().split()]
    return []


def usable_cores() -> int:
    """Physical cores, within the container's quota: threads past it are throttled in the middle of a step."""
    cores = psutil.cpu_count(logical=False) or 1
    if sys.platform == "linux":
        cores = min(cores, len(os.sched_getaffinity(0)))
    match _cgroup_numbers("cpu.max") or _cgroup_numbers("cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"):
        case [quota, period] if quota > 0:
            cores = min(cores, math.ceil(quota / period))
    return cores


def usable_memory_bytes() -> int:
    limit = _cgroup_numbers("memory.max") or _cgroup_numbers("memory/memory.limit_in_bytes")
    # Not the cgroup's own usage, which counts file pages that it would give up.
    return min([psutil.virtual_memory().available, *(each - _resident_bytes() for each in limit)])


def _resident_bytes() -> int:
    """Of the largest process beside this one, which is the engine when there is one."""
    with suppress(psutil.Error):
        return max((each.memory_info().rss for each in psutil.Process(os.getppid()).children()), default=0)
    return 0
