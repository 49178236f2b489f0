"""The sockets and files that the supervisor holds for all its processes. None of them is in a folder."""

import os
import resource
import socket
from contextlib import ExitStack

from mainstay.container import linux
from mainstay.container.config.settings import Settings
from mainstay.container.logs.relay import Relay
from mainstay.container.processes.launch import Launch
from mainstay.engine.protocol.errors import StartError
from mainstay.handler.protocol.run_dir import RunDir, write

# The supervisor holds a few descriptors for each process, and a worker needs some that are not connections.
LEAST_FILES, FILES_A_WORKER = 96, 4
WANTED_FILES = 1024


def count_workers(cores: int) -> int:
    """Two, so that one answers while the other is replaced. Each holds a tokenizer, and eight outrun any engine."""
    return min(max(cores // 2, 2), 8)


def acquire(settings: Settings, relay: Relay, owner: ExitStack) -> tuple[Launch, int]:
    """Return what the children are told, and the port. All of it lasts until `owner` closes."""
    workers = settings.validation_workers or count_workers(linux.usable_cores())
    _allow_files(LEAST_FILES + FILES_A_WORKER * workers)
    http = owner.enter_context(_listen(settings))
    engines = owner.enter_context(socket.socket(socket.AF_UNIX))
    launch = Launch(
        path=linux.memory_file("launch", owner),
        folder=run_folder(workers, engines, owner),
        settings=settings,
        workers=workers,
        supervisor=os.getpid(),
        log=relay.descriptor,
        output=relay.output,
        http_listener=http.fileno(),
        engine_listener=engines.fileno(),
    )
    write(launch.path, launch)
    return launch, http.getsockname()[1]


def run_folder(workers: int, engines: socket.socket, owner: ExitStack) -> RunDir:
    """Make the shared files, and have the engines' socket listen."""
    address = linux.bind_abstract(engines)
    engines.listen(512)
    names = [name for name in RunDir.__struct_fields__ if name not in ("metrics", "engine_socket")]
    metrics = [linux.memory_file("metrics", owner) for _ in range(workers + 1)]
    return RunDir(**{name: linux.memory_file(name, owner) for name in names}, metrics=metrics, engine_socket=address)


def _allow_files(least: int) -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    allowed = max(least, WANTED_FILES)
    if hard != resource.RLIM_INFINITY:
        allowed = min(allowed, hard)
    if allowed < least:
        raise StartError(f"only {hard} files may be open, and the server needs {least}: raise `ulimit -n`")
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
