"""The options of `mainstay local`, and its life from listening to a signal."""

import argparse
import asyncio
import os
import signal
import socket
import sys
import tempfile
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from urllib.parse import urlsplit

from aiohttp import web

from mainstay.infra.commands import options
from mainstay.infra.errors import CommandError
from mainstay.infra.local.adapters import Adapters
from mainstay.infra.local.app import Runtime
from mainstay.infra.local.async_queue import AsyncQueue
from mainstay.infra.local.objects import Objects
from mainstay.infra.local.rules import NAME, Limits
from mainstay.infra.local.target import Target
from mainstay.infra.planning.asynchronous import DEFAULT_CONCURRENCY

# It checks no signature, so it is never offered to another machine.
HOST = "127.0.0.1"
CLOSING_SECONDS = 1.0


def add_arguments(parser: argparse.ArgumentParser) -> None:
    def option(flag: str, metavar: str, read: Callable[[str], object], default: object, help: str) -> None:
        shown = "" if default is None else " (default: %(default)s)"
        parser.add_argument(flag, metavar=metavar, type=read, default=default, help=help + shown)

    size = options.whole(1, 1 << 30)
    seconds = options.number(0.001, 86400)
    option("--target", "URL", _url, "http://127.0.0.1:8080", "the running server")
    option("--port", "N", options.whole(0, 65535), 8081, f"the port on {HOST} to listen on; 0 takes a free one")
    option("--endpoint-name", "NAME", _name, None, "answer to this endpoint name alone (default: to any)")
    option("--part-bytes", "N", size, None, "re-cut streams into parts of this size (default: as they arrive)")
    option("--payload-bytes", "N", size, Limits.payload_bytes, "the largest request, and the largest plain reply")
    option("--invocation-seconds", "S", seconds, Limits.invocation_seconds, "the limit of a plain call")
    option("--stream-seconds", "S", seconds, Limits.stream_seconds, "the limit of a stream")
    option("--async-concurrency", "N", options.whole(1, 1000), DEFAULT_CONCURRENCY, "queued calls that run at once")
    option(
        "--adapter-folder", "DIR", Path, None, "where to unpack adapters for the server (default: the temporary one)"
    )


def run(arguments: argparse.Namespace) -> int:
    try:
        listener = socket.create_server((HOST, arguments.port))
    except OSError as error:
        cause = os.strerror(error.errno or 0)
        raise CommandError(f"cannot listen on {HOST} port {arguments.port}: {cause}; pass another --port") from error
    if arguments.adapter_folder:
        arguments.adapter_folder.mkdir(parents=True, exist_ok=True)
    with listener, tempfile.TemporaryDirectory(prefix="mainstay-", dir=arguments.adapter_folder) as folder:
        asyncio.run(_serve(arguments, listener, Path(folder).absolute()))
    return 0


async def _serve(arguments: argparse.Namespace, listener: socket.socket, folder: Path) -> None:
    stop = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, partial(_on_signal, asyncio.get_running_loop(), stop))
    target = Target(arguments.target)
    limits = Limits(arguments.payload_bytes, arguments.invocation_seconds, arguments.stream_seconds)
    objects = Objects(folder)
    adapters = Adapters(target, objects, folder)
    watching = asyncio.create_task(adapters.watch())
    queue = AsyncQueue(target, objects, arguments.async_concurrency)
    app = Runtime(target, limits, arguments.endpoint_name, arguments.part_bytes, adapters, objects, queue).app()
    # A caller who leaves ends its call to the server, and a compressed body is passed on as it is.
    runner = web.AppRunner(app, handler_cancellation=True, auto_decompress=False, shutdown_timeout=CLOSING_SECONDS)
    await runner.setup()
    try:
        await web.SockSite(runner, listener, backlog=2048).start()
        print(f"Listening on http://{HOST}:{listener.getsockname()[1]} in front of {target.url}", flush=True)
        if not await target.is_ready():
            print(f"{target.url}/ping does not answer 200 yet; calls get a ModelError until it does", file=sys.stderr)
        await stop.wait()
    finally:
        await runner.cleanup()
        watching.cancel()
        await queue.close()
        await adapters.close()
        await target.close()


def _on_signal(loop: asyncio.AbstractEventLoop, stop: asyncio.Event, *_: object) -> None:
    """Set `stop` from a signal handler. `add_signal_handler` would do this, but Windows lacks it."""
    if not stop.is_set():
        loop.call_soon_threadsafe(stop.set)


def _name(text: str) -> str:
    if not NAME.fits(text):
        raise argparse.ArgumentTypeError(f"must be {NAME.in_words}. Given: {text!r}")
    return text


def _url(text: str) -> str:
    """Read a URL as it is copied from a curl command: the scheme may be missing, and the route may be there."""
    with suppress(ValueError):
        url = urlsplit(text.strip() if "://" in text else f"http://{text.strip()}")
        plain = not (url.query or url.fragment or url.username or " " in url.netloc or url.netloc.isdigit())
        if url.scheme in ("http", "https") and url.hostname and url.port != 0 and plain:
            return f"{url.scheme}://{url.netloc}{url.path.rstrip('/').removesuffix('/invocations')}"
    raise argparse.ArgumentTypeError("must be a URL such as http://127.0.0.1:8080, with no password or query")
