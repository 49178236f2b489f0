"""The sockets and files that the supervisor holds for all its processes. None of them is on a disk."""

import os
import resource
import socket
from contextlib import ExitStack

from mainstay.container import linux
from mainstay.container.config.settings import Settings
from mainstay.container.logs.relay import Relay
from mainstay.container.processes.launch import Launch
from mainstay.engine.protocol.errors import StartError
from mainstay.handler.protocol import adapter_store
from mainstay.handler.protocol.shared_files import SharedFiles, write

# The supervisor holds a few descriptors for each process, and a worker needs some that are not connections.
BASE_FILES = 96
FILES_PER_WORKER = 4
WANTED_FILES = 1024


def count_workers(cores: int) -> int:
    """Return the default number of HTTP workers.

    With two, one answers while the other is replaced. Each holds a tokenizer, and eight outrun any engine.
    """
    return min(max(cores // 2, 2), 8)


def acquire(settings: Settings, relay: Relay, owner: ExitStack) -> tuple[Launch, int]:
    """Bind the sockets and make the shared files. Returns what the children are told, and the port.

    All of it lasts until `owner` closes.
    """
    workers = settings.validation_workers or count_workers(linux.usable_cores())
    _raise_file_limit(BASE_FILES + FILES_PER_WORKER * workers)
    http_listener = owner.enter_context(_listen(settings))
    engine_listener = owner.enter_context(socket.socket(socket.AF_UNIX))
    launch = Launch(
        path=linux.memory_file("launch", owner),
        shared_files=make_shared_files(workers, engine_listener, owner),
        last_freeze=linux.memory_file("last_freeze", owner),
        settings=settings,
        workers=workers,
        supervisor_pid=os.getpid(),
        log_pipe=relay.log_pipe,
        stdout=relay.stdout,
        http_listener=http_listener.fileno(),
        engine_listener=engine_listener.fileno(),
    )
    write(launch.path, launch)
    store_mib = settings.adapter_store_mib or linux.usable_memory_bytes() // 4 >> 20
    adapter_store.set_limit(launch.shared_files, store_mib << 20)
    return launch, http_listener.getsockname()[1]


def make_shared_files(workers: int, engine_listener: socket.socket, owner: ExitStack) -> SharedFiles:
    """Make the shared files, and have the engine's socket listen."""
    address = linux.bind_abstract(engine_listener)
    engine_listener.listen(512)
    names = [name for name in SharedFiles.__struct_fields__ if name not in ("metrics", "engine_socket")]
    files = {name: linux.memory_file(name, owner) for name in names}
    metrics = [linux.memory_file("metrics", owner) for _ in range(workers + 1)]
    return SharedFiles(**files, metrics=metrics, engine_socket=address)


def _raise_file_limit(needed: int) -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    allowed = max(needed, WANTED_FILES)
    if hard != resource.RLIM_INFINITY:
        allowed = min(allowed, hard)
    if allowed < needed:
        raise StartError(f"only {hard} files may be open, and the server needs {needed}: raise `ulimit -n`")
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, allowed), hard))


def _listen(settings: Settings) -> socket.socket:
    family = socket.AF_INET6 if ":" in settings.hostname else socket.AF_INET
    try:
        listener = socket.create_server(
            (settings.hostname, settings.port), family=family, backlog=2048, dualstack_ipv6=settings.hostname == "::"
        )
    except OSError as error:
        cause = os.strerror(error.errno or 0)
        raise StartError(f"cannot listen on {settings.hostname} port {settings.port}: {cause}") from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # connections inherit it
    return listener
