"""`mainstay serve`: holds the sockets, starts the other processes, and runs the watchdog's thread until the end."""

import os
import signal
import socket
import tempfile
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from queue import Empty, SimpleQueue

import msgspec
import structlog

from container import cloudwatch, linux
from container.children.launch import REFUSED, Launch
from container.host import RealHost
from container.process import Children, Process, describe_exit
from container.publisher import Publisher
from container.settings import Settings
from container.watchdog.policy import Watchdog
from engine.settings import EngineSettings, StartError
from handler.places import Places
from handler.status import RunFolder, read, write

log = structlog.get_logger(target="supervisor")

TICK_SECONDS = 0.1
HEALING_TICK_SECONDS = 0.02
# Long enough for open requests to be told why they end.
CLOSING_SECONDS = 1.0
STOP_SECONDS = 3.0
# An alarm sees only metrics that keep coming, and ours looks back five minutes.
DEGRADED_EVERY_SECONDS = 120.0
WEB_FAILURES, WEB_WINDOW_SECONDS = 3, 60.0

# Defaults for the children, which the user's own environment overrides.
_ENVIRONMENT = {
    "TOKENIZERS_PARALLELISM": "false",
    "THP_MEM_ALLOC_ENABLE": "1",  # huge pages for large tensors: attention reads all over the KV pool
    # By default an OpenMP thread spins for milliseconds at each barrier, on the core that its late partner needs.
    "GOMP_SPINCOUNT": "10000",
    "TRANSFORMERS_VERBOSITY": "error",
    "HF_HUB_VERBOSITY": "error",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "OBJC_DISABLE_INITIALIZE_FORK_SAFETY": "YES",  # macOS would end a child that was forked without exec
}


def _listen(settings: Settings) -> socket.socket:
    family = socket.AF_INET6 if ":" in settings.hostname else socket.AF_INET
    try:
        return socket.create_server(
            (settings.hostname, settings.port), family=family, backlog=2048, dualstack_ipv6=settings.hostname == "::"
        )
    except OSError as error:
        cause = os.strerror(error.errno or 0)
        raise StartError(f"cannot listen on {settings.hostname} port {settings.port}: {cause}") from error


class Supervisor:
    _folder: RunFolder
    _launch: Launch
    _children: Children
    _publisher: Publisher
    _web: Process

    def __init__(self, settings: Settings, without_effect: list[str], command: Sequence[str], log_to: int) -> None:
        self._settings = settings
        self._without_effect = without_effect
        self._command = command
        self._log_to = log_to
        self._signals: SimpleQueue[int] = SimpleQueue()  # its `put` is safe in a signal handler
        self._stop_requests = 0
        self._web_failures: deque[float] = deque(maxlen=WEB_FAILURES)
        self._host: RealHost | None = None
        self._watchdog: Watchdog | None = None
        self._next_degraded_line = 0.0

    def run(self) -> int:
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGCHLD):
            signal.signal(number, lambda number, frame: self._signals.put(number))
        linux.adopt_orphans()
        with (
            _listen(self._settings) as http,
            tempfile.TemporaryDirectory(prefix="mainstay-", ignore_cleanup_errors=True) as path,
            socket.socket(socket.AF_UNIX) as engines,
        ):
            folder = self._folder = RunFolder(Path(path))
            try:
                engines.bind(str(folder.engine_socket))
            except OSError as error:
                raise StartError(f"cannot make a socket in {path}: {error}; set TMPDIR to a shorter path") from error
            engines.listen(512)
            self._launch = Launch(self._settings, os.getpid(), self._log_to, http.fileno(), engines.fileno())
            write(folder.settings, self._launch)
            folder.metrics.mkdir()
            # Compiled kernels outlast an engine there, and need no home folder.
            defaults = _ENVIRONMENT | {"TRITON_CACHE_DIR": str(folder.path / "kernels")}
            environment = defaults | dict(os.environ) | {"PROMETHEUS_MULTIPROC_DIR": str(folder.metrics)}
            self._children = Children(self._command, environment)
            self._publisher = Publisher(folder)
            with ThreadPoolExecutor(1, "watchdog") as thread:
                watching = thread.submit(self._supervise, http.getsockname()[1])
                # Handlers run only on this thread, and a signal that lands on another does not wake it.
                while not watching.done():
                    time.sleep(TICK_SECONDS)
                return watching.result()

    def _supervise(self, port: int) -> int:
        # Children are started and stopped on this one thread, since they die with the thread that started them.
        try:
            self._web = self._start_web()
            return self._serve(port)
        finally:
            self._stop_children()
            if self._host:
                self._host.clean_shm()

    def _serve(self, port: int) -> int:
        began = time.monotonic()
        fetch = self._children.spawn(["fetch", str(self._folder.path)], [self._log_to])
        self._run_until(lambda: fetch.exit_code is not None or self._stop_requests > 0)
        if self._stop_requests:
            return 0
        if fetch.exit_code == REFUSED:
            return 1
        if fetch.exit_code:
            raise StartError(f"the model could not be fetched: that process {describe_exit(fetch.exit_code)}")

        engine_settings = read(self._folder.engine_settings, EngineSettings)
        host = self._host = RealHost(self._folder, self._launch, self._children, engine_settings)
        watchdog = self._watchdog = Watchdog(self._settings, host, time.monotonic())
        self._publisher.fetch_seconds = time.monotonic() - began
        self._run_until(lambda: watchdog.state != "starting" or self._stop_requests > 0)
        if watchdog.capacity is None:
            watchdog.incidents.close(None)  # a start that is stopped still tells what went wrong in it
            return int(watchdog.gave_up)

        if self._without_effect:
            log.warning("These settings have no effect", settings=self._without_effect)
        log.info(
            "Connected",  # deployment scripts written for TGI wait for this word
            model_id=self._settings.model_id,
            hostname=self._settings.hostname,
            port=port,
            start_seconds=round(time.monotonic() - began, 1),
            **msgspec.structs.asdict(watchdog.capacity),
        )
        self._run_until(lambda: watchdog.gave_up or self._stop_requests > 0)
        self._drain(watchdog)
        return int(watchdog.gave_up)

    def _drain(self, watchdog: Watchdog) -> None:
        """gunicorn would close its listener at SIGTERM, so it hears nothing until the requests have ended."""
        places = Places(self._folder.places, self._settings.max_concurrent_requests)
        if not watchdog.gave_up:
            self._publisher.draining = True
            log.info("Draining", requests=places.taken())
            self._run_until(
                lambda: not places.taken() or watchdog.gave_up or self._stop_requests > 1, self._settings.drain_seconds
            )
        self._publisher.closing = True
        self._run_until(lambda: not places.taken() and not watchdog.gave_up, CLOSING_SECONDS)
        watchdog.incidents.close(None)

    def _run_until(self, done: Callable[[], bool], seconds: float = float("inf")) -> None:
        deadline = time.monotonic() + seconds
        while True:
            self._children.reap()
            self._keep_web_alive()
            if self._watchdog:
                self._watchdog.tick(time.monotonic())
                self._report_degraded(self._watchdog.degraded)
            self._publisher.publish(self._watchdog)
            if done() or time.monotonic() >= deadline:
                return
            healing = self._watchdog is not None and self._watchdog.state == "healing"
            try:
                number = self._signals.get(timeout=HEALING_TICK_SECONDS if healing else TICK_SECONDS)
            except Empty:
                continue
            self._stop_requests += number != signal.SIGCHLD

    def _report_degraded(self, degraded: tuple[str, ...]) -> None:
        if degraded and time.monotonic() >= self._next_degraded_line:
            self._next_degraded_line = time.monotonic() + DEGRADED_EVERY_SECONDS
            log.warning(cloudwatch.DEGRADED, degraded=degraded)

    def _start_web(self) -> Process:
        return self._children.spawn(["web", str(self._folder.path)], [self._log_to, self._launch.http_listener])

    def _keep_web_alive(self) -> None:
        if self._web.exit_code is None:
            return
        how, now = describe_exit(self._web.exit_code), time.monotonic()
        self._web_failures.append(now)
        if len(self._web_failures) == WEB_FAILURES and now - self._web_failures[0] < WEB_WINDOW_SECONDS:
            raise StartError(f"Giving up: gunicorn ended {WEB_FAILURES} times within a minute; the last time, {how}")
        log.error("Replacing gunicorn", reason=how)
        self._web = self._start_web()

    def _stop_children(self) -> None:
        served = self._watchdog is not None and self._watchdog.capacity is not None
        for process in self._children.alive:
            if served and process is self._web:
                process.send(signal.SIGTERM)  # it may still be writing last replies
            else:
                process.kill()
        deadline = time.monotonic() + STOP_SECONDS
        while any(process.pid for process in self._children.alive) and time.monotonic() < deadline:
            time.sleep(HEALING_TICK_SECONDS)
            self._children.reap()
        for process in self._children.alive:
            process.kill()
