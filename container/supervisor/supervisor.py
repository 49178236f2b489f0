"""`mainstay serve`: holds the sockets, starts the other processes, and runs the watchdog's thread until the end."""

import os
import signal
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from pathlib import Path
from queue import Empty, SimpleQueue

import msgspec
import structlog

from mainstay.container import linux
from mainstay.container.config.settings import Settings
from mainstay.container.logs import cloudwatch
from mainstay.container.logs.relay import Relay
from mainstay.container.processes.launch import REFUSED, Launch
from mainstay.container.supervisor import resources
from mainstay.container.supervisor.host import RealHost, RealWebHost
from mainstay.container.supervisor.kernel_cache import KernelCache
from mainstay.container.supervisor.process import STOP_SIGNALS, Children, describe_exit
from mainstay.container.supervisor.publisher import Publisher
from mainstay.container.watchdog.http_workers import HttpWatchdog
from mainstay.container.watchdog.incidents import Incidents
from mainstay.container.watchdog.policy import Watchdog
from mainstay.engine.protocol.config import EngineConfig
from mainstay.engine.protocol.errors import StartError
from mainstay.handler.protocol.concurrency import ConcurrencyLimiter
from mainstay.handler.protocol.run_dir import FINISH_SIGNAL, read

log = structlog.get_logger(target="supervisor")

TICK_SECONDS = 0.1
HEALING_TICK_SECONDS = 0.02
# Long enough for open requests to be told why they end.
CLOSING_SECONDS = 1.0
STOP_SECONDS = 3.0
# A signal to every process comes twice where a wrapper passes its own on, and that is still one request to stop.
ECHO_SECONDS = 0.25
# An alarm sees only metrics that keep coming, and ours looks back five minutes.
DEGRADED_EVERY_SECONDS = 120.0

# Defaults for the children, which the user's own environment overrides.
_ENVIRONMENT = {
    "TOKENIZERS_PARALLELISM": "false",
    "THP_MEM_ALLOC_ENABLE": "1",  # huge pages for large tensors: attention reads all over the KV pool
    # By default an OpenMP thread spins for milliseconds at each barrier, on the core that its late partner needs.
    "GOMP_SPINCOUNT": "10000",
    "TRANSFORMERS_VERBOSITY": "error",
    "HF_HUB_VERBOSITY": "error",
    "HF_HUB_DISABLE_TELEMETRY": "1",
}


class Supervisor:
    _launch: Launch
    _places: ConcurrencyLimiter
    _kernels: KernelCache
    _children: Children
    _web_host: RealWebHost
    _front: HttpWatchdog
    _publisher: Publisher

    def __init__(self, settings: Settings, without_effect: list[str], command: Sequence[str], relay: Relay) -> None:
        self._settings = settings
        self._without_effect = without_effect
        self._command = command
        self._relay = relay
        self._signals: SimpleQueue[int] = SimpleQueue()  # its `put` is safe in a signal handler
        self._stop_requests = 0
        self._last_stop_request = float("-inf")
        self._incidents = Incidents()
        self._host: RealHost | None = None
        self._watchdog: Watchdog | None = None
        self._next_degraded_line = 0.0

    def run(self) -> int:
        for number in (*STOP_SIGNALS, signal.SIGCHLD):
            under_nohup = number == signal.SIGHUP and signal.getsignal(number) == signal.SIG_IGN
            if not under_nohup:
                signal.signal(number, lambda number, frame: self._signals.put(number))
        linux.adopt_orphans()
        with ExitStack() as owner:
            launch, port = resources.acquire(self._settings, self._relay, owner)
            self._launch = launch
            self._places = ConcurrencyLimiter(launch.folder.places, self._settings.max_concurrent_requests)
            self._kernels = owner.enter_context(closing(KernelCache()))
            kernels = Path(os.environ.get("TRITON_CACHE_DIR") or self._kernels.path).absolute()
            environment = _ENVIRONMENT | dict(os.environ) | {"TRITON_CACHE_DIR": str(kernels)}
            self._children = Children(self._command, environment)
            self._web_host = RealWebHost(launch, self._children, self._relay)
            self._front = HttpWatchdog(
                self._settings, launch.workers, self._web_host, self._incidents, time.monotonic()
            )
            self._publisher = Publisher(launch.folder, self._front, self._incidents)
            with ThreadPoolExecutor(1, "watchdog") as thread:
                watching = thread.submit(self._supervise, port)
                # Handlers run only on this thread, and a signal that lands on another does not wake it.
                while not watching.done():
                    time.sleep(TICK_SECONDS)
                return watching.result()

    def _supervise(self, port: int) -> int:
        # Children are started and stopped on this one thread, since they die with the thread that started them.
        try:
            return self._serve(port)
        except StartError:
            self._publisher.closing = True  # whoever is still being served is told why it ends
            self._wait_until(lambda: not self._places.taken(), CLOSING_SECONDS)
            self._finish_workers(time.monotonic())
            raise
        finally:
            self._kill_children()
            self._incidents.close_all()  # a start that is stopped still tells what went wrong in it
            if self._host:
                self._host.clean_shm()

    def _serve(self, port: int) -> int:
        began, launch = time.monotonic(), self._launch
        fetch = self._children.spawn(["fetch", str(launch.path)], [launch.log])
        self._run_until(lambda: fetch.exit_code is not None or self._stop_requests > 0)
        if self._stop_requests:
            return 0
        if fetch.exit_code == REFUSED:
            return 1
        if fetch.exit_code:
            raise StartError(f"the model could not be fetched: that process {describe_exit(fetch.exit_code)}")

        engine_settings = read(launch.folder.engine_settings, EngineConfig)
        host = self._host = RealHost(launch, self._children, engine_settings, self._kernels)
        watchdog = self._watchdog = Watchdog(self._settings, host, time.monotonic(), self._incidents)
        self._publisher.fetch_seconds = time.monotonic() - began
        self._run_until(lambda: watchdog.state != "starting" or self._stop_requests > 0)
        if watchdog.capacity is None:
            return int(watchdog.gave_up)
        self._kernels.keep()
        self._run_until(lambda: self._front.ready or self._stop_requests > 0)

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
        drain_ends = time.monotonic() + (0 if watchdog.gave_up else self._settings.drain_seconds)
        self._end_requests(watchdog)
        self._finish_workers(drain_ends)
        return int(watchdog.gave_up)

    def _end_requests(self, watchdog: Watchdog) -> None:
        """Let the open requests finish, and end with an error those that take too long."""
        places = self._places
        if not watchdog.gave_up:
            self._publisher.draining = True
            log.info("Draining", requests=places.taken())
            self._run_until(
                lambda: not places.taken() or watchdog.gave_up or self._stop_requests > 1, self._settings.drain_seconds
            )
        self._publisher.closing = True
        self._run_until(lambda: not places.taken() and not watchdog.gave_up, CLOSING_SECONDS)

    def _finish_workers(self, drain_ends: float) -> None:
        """Have the workers exit. Each first waits until its callers have read their replies."""
        workers = [post.vigil.process for post in self._front.workers if post.vigil and post.ready]
        for process in self._children.alive:
            if process.pid in [worker.pid for worker in workers]:
                process.send(FINISH_SIGNAL)
            else:
                process.kill()

        def sending() -> list[int]:
            return [worker.pid for worker in workers if not worker.ended and worker.heartbeat.read().ready]

        self._wait_until(lambda: not sending() or self._stop_requests > 1, drain_ends - time.monotonic())
        self._wait_until(lambda: all(worker.ended for worker in workers), STOP_SECONDS)
        if pids := sending():
            log.warning("Cutting replies that were not read before the drain ended", worker_pids=pids)

    def _kill_children(self) -> None:
        for process in self._children.alive:
            process.kill()
        self._wait_until(lambda: not any(process.pid for process in self._children.alive), CLOSING_SECONDS)
        for post in self._front.workers:
            if post.vigil:
                self._web_host.log_lost_requests(post.vigil.process.pid)

    def _run_until(self, done: Callable[[], bool], seconds: float = float("inf")) -> None:
        deadline = time.monotonic() + seconds
        while True:
            self._children.reap()
            self._front.tick(time.monotonic())
            if self._watchdog:
                self._watchdog.tick(time.monotonic())
                self._report_degraded(self._watchdog.degraded)
            self._publisher.publish(self._watchdog)
            if done() or time.monotonic() >= deadline:
                return
            healing = self._watchdog is not None and self._watchdog.state == "healing"
            self._sleep(HEALING_TICK_SECONDS if healing else TICK_SECONDS)

    def _wait_until(self, done: Callable[[], bool], seconds: float) -> None:
        """As `_run_until`, but nothing is replaced any more."""
        deadline = time.monotonic() + seconds
        while not done() and time.monotonic() < deadline:
            self._sleep(HEALING_TICK_SECONDS)
            self._children.reap()
            self._publisher.publish(self._watchdog)

    def _sleep(self, seconds: float) -> None:
        """A signal ends it early."""
        try:
            number = self._signals.get(timeout=seconds)
        except Empty:
            return
        if number != signal.SIGCHLD and time.monotonic() > self._last_stop_request + ECHO_SECONDS:
            self._stop_requests += 1
            self._last_stop_request = time.monotonic()

    def _report_degraded(self, degraded: tuple[str, ...]) -> None:
        if degraded and time.monotonic() >= self._next_degraded_line:
            self._next_degraded_line = time.monotonic() + DEGRADED_EVERY_SECONDS
            log.warning(cloudwatch.DEGRADED, degraded=degraded)
