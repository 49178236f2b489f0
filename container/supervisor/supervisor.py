"""The supervisor's life, from binding the port to its exit status.

`Supervisor.run` acquires the sockets and shared files, and `_serve` then goes through these stages:

1. The `fetch` process downloads the model and writes down its config and tokenizer. A standby imports torch.
2. `Watchdog` takes over that standby, which loads the weights and forks the first engine.
3. Once the HTTP workers are ready too, "Connected" is logged.
4. The watchdogs heal whatever fails, until a stop signal comes or they give up.
5. Open requests drain, and the workers exit.

Every stage waits in `_tick_until`, which runs the watchdogs. So `HttpWatchdog` starts the arbiter and the workers
during the first stage, and `/ping` answers while the model downloads.
"""

import os
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from pathlib import Path

import msgspec
import structlog

from mainstay.container import linux
from mainstay.container.config.settings import Settings
from mainstay.container.logs import cloudwatch
from mainstay.container.logs.relay import Relay
from mainstay.container.processes.launch import EXIT_REFUSED, Launch
from mainstay.container.supervisor import resources
from mainstay.container.supervisor.host import RealEngineHost, RealHttpHost
from mainstay.container.supervisor.kernel_cache import KernelCache
from mainstay.container.supervisor.process import Children, describe_exit
from mainstay.container.supervisor.publisher import StatusPublisher
from mainstay.container.supervisor.signals import Signals
from mainstay.container.supervisor.standbys import Standbys
from mainstay.container.watchdog.http_workers import HttpWatchdog
from mainstay.container.watchdog.incidents import Incidents
from mainstay.container.watchdog.policy import Watchdog
from mainstay.engine.protocol.config import EngineConfig
from mainstay.engine.protocol.errors import StartError
from mainstay.engine.protocol.messages import Capacity
from mainstay.handler.protocol.concurrency import ConcurrencyLimiter
from mainstay.handler.protocol.shared_files import FINISH_SIGNAL, read

log = structlog.get_logger(target="supervisor")

TICK_SECONDS = 0.1
HEALING_TICK_SECONDS = 0.02
CLOSING_SECONDS = 1.0  # long enough for open requests to be told why they end
WORKER_EXIT_SECONDS = 3.0
# An alarm sees only metrics that keep coming, and ours looks back five minutes.
DEGRADED_EVERY_SECONDS = 120.0

# Defaults for the children, which the user's own environment overrides.
_CHILD_ENVIRONMENT = {
    "TOKENIZERS_PARALLELISM": "false",
    "THP_MEM_ALLOC_ENABLE": "1",  # huge pages for large tensors: attention reads all over the KV cache
    # By default an OpenMP thread spins for milliseconds at each barrier, on the core that its late partner needs.
    "GOMP_SPINCOUNT": "10000",
    "TRANSFORMERS_VERBOSITY": "error",
    "TRANSFORMERS_NO_ADVISORY_WARNINGS": "1",  # one says that torch is missing, which the fetch process hides
    "HF_HUB_VERBOSITY": "error",
    "HF_HUB_DISABLE_TELEMETRY": "1",
}


def _child_environment(kernel_cache: KernelCache) -> dict[str, str]:
    triton_cache = Path(os.environ.get("TRITON_CACHE_DIR") or kernel_cache.path).absolute()
    return _CHILD_ENVIRONMENT | dict(os.environ) | {"TRITON_CACHE_DIR": str(triton_cache)}


class Supervisor:
    """Starts every other process, runs the watchdogs over them, and stops them in order."""

    # `run` sets these.
    _launch: Launch
    _port: int
    _limiter: ConcurrencyLimiter
    _kernel_cache: KernelCache
    _children: Children
    _http_host: RealHttpHost
    _http_watchdog: HttpWatchdog
    _publisher: StatusPublisher

    def __init__(
        self, settings: Settings, without_effect: list[str], child_command: Sequence[str], relay: Relay
    ) -> None:
        self._settings = settings
        self._without_effect = without_effect
        self._child_command = child_command
        self._relay = relay
        self._signals = Signals()
        self._incidents = Incidents()
        self._engine_host: RealEngineHost | None = None  # these two are set once the model has been fetched
        self._watchdog: Watchdog | None = None
        self._next_degraded_line_at = 0.0

    def run(self) -> int:
        """Serve until the end, and return the exit status. Call it on the main thread."""
        self._signals.install()
        linux.adopt_orphans()
        with ExitStack() as owner:
            self._acquire(owner)
            with ThreadPoolExecutor(1, "watchdog") as thread:
                supervising = thread.submit(self._supervise)
                # Signal handlers run only on this thread, and a signal that lands on another does not wake it.
                while not supervising.done():
                    time.sleep(TICK_SECONDS)
                return supervising.result()

    def _acquire(self, owner: ExitStack) -> None:
        settings = self._settings
        self._launch, self._port = resources.acquire(settings, self._relay, owner)
        shared_files = self._launch.shared_files
        self._limiter = ConcurrencyLimiter(shared_files.slots, settings.max_concurrent_requests)
        self._kernel_cache = owner.enter_context(closing(KernelCache()))
        self._children = Children(self._child_command, _child_environment(self._kernel_cache))
        self._http_host = RealHttpHost(self._launch, self._children, self._relay)
        self._http_watchdog = HttpWatchdog(
            settings, self._launch.workers, self._http_host, self._incidents, time.monotonic()
        )
        self._publisher = StatusPublisher(shared_files, self._http_watchdog, self._incidents)

    def _supervise(self) -> int:
        # Children are started and stopped on this one thread, since they die with the thread that started them.
        try:
            return self._serve()
        except StartError as error:
            self._publisher.failure = str(error)  # whoever is still being served is told why it ends
            self._publisher.closing = True
            self._wait_until(lambda: not self._open_requests(), CLOSING_SECONDS)
            self._stop_workers(drain_deadline=time.monotonic())
            raise
        finally:
            self._kill_children()
            self._incidents.close_all()  # a start that is stopped still tells what went wrong in it
            if self._engine_host:
                self._engine_host.clean_shm()

    def _serve(self) -> int:
        started_at = time.monotonic()
        standbys = Standbys(self._launch, self._children)
        if (status := self._fetch_model()) is not None:
            return status
        self._publisher.fetch_seconds = time.monotonic() - started_at

        watchdog = self._start_watchdog(standbys)
        self._tick_until(lambda: watchdog.state != "starting" or self._signals.stop_requested)
        if watchdog.capacity is None:  # no engine was ever ready
            return 1 if watchdog.gave_up else 0
        self._kernel_cache.save()

        self._tick_until(lambda: self._http_watchdog.ready or self._signals.stop_requested)
        if self._http_watchdog.ready:
            self._log_connected(watchdog.capacity, time.monotonic() - started_at)

        self._tick_until(lambda: watchdog.gave_up or self._signals.stop_requested)

        drain_seconds = 0 if watchdog.gave_up else self._settings.drain_seconds
        drain_deadline = time.monotonic() + drain_seconds
        self._drain(watchdog)
        self._stop_workers(drain_deadline)
        return 1 if watchdog.gave_up else 0

    # Starting

    def _fetch_model(self) -> int | None:
        """Run the `fetch` process. Returns an exit status if the server is to end here, and otherwise None."""
        fetch = self._children.spawn(["fetch", str(self._launch.path)], inherit=[self._launch.log_pipe])
        self._tick_until(lambda: fetch.exit_code is not None or self._signals.stop_requested)
        if self._signals.stop_requested:
            return 0
        if fetch.exit_code == EXIT_REFUSED:
            return 1
        if fetch.exit_code:
            raise StartError(f"the model could not be fetched: that process {describe_exit(fetch.exit_code)}")
        return None

    def _start_watchdog(self, standbys: Standbys) -> Watchdog:
        engine_config = read(self._launch.shared_files.engine_config, EngineConfig)
        self._engine_host = RealEngineHost(self._launch, standbys, engine_config, self._kernel_cache)
        self._watchdog = Watchdog(self._settings, self._engine_host, time.monotonic(), self._incidents)
        return self._watchdog

    def _log_connected(self, capacity: Capacity, start_seconds: float) -> None:
        if self._without_effect:
            log.warning("These settings have no effect", settings=self._without_effect)
        log.info(
            "Connected",  # deployment scripts written for TGI wait for this word
            model_id=self._settings.model_id,
            hostname=self._settings.hostname,
            port=self._port,
            start_seconds=round(start_seconds, 1),
            **msgspec.structs.asdict(capacity),
        )

    # The loop

    def _tick_until(self, done: Callable[[], bool], seconds: float = float("inf")) -> None:
        """Reap children, run the watchdogs and publish the status, until `done` or for `seconds`."""
        deadline = time.monotonic() + seconds
        while True:
            self._children.reap()
            self._http_watchdog.tick(time.monotonic())
            if self._watchdog:
                self._watchdog.tick(time.monotonic())
                self._log_degraded(self._watchdog.degraded)
            self._publisher.publish(self._watchdog)
            if done() or time.monotonic() >= deadline:
                return
            lacks_engine = self._watchdog is not None and self._watchdog.state in ("starting", "healing")
            self._signals.sleep(HEALING_TICK_SECONDS if lacks_engine else TICK_SECONDS)

    def _wait_until(self, done: Callable[[], bool], seconds: float) -> None:
        """Wait as `_tick_until` does, but without the watchdogs: nothing is restarted any more."""
        deadline = time.monotonic() + seconds
        while not done() and time.monotonic() < deadline:
            self._signals.sleep(HEALING_TICK_SECONDS)
            self._children.reap()
            self._publisher.publish(self._watchdog)

    def _log_degraded(self, degraded: tuple[str, ...]) -> None:
        if degraded and time.monotonic() >= self._next_degraded_line_at:
            self._next_degraded_line_at = time.monotonic() + DEGRADED_EVERY_SECONDS
            log.warning(cloudwatch.DEGRADED, degraded=degraded)

    # Stopping

    def _open_requests(self) -> int:
        return self._limiter.taken()

    def _drain(self, watchdog: Watchdog) -> None:
        """Let the open requests finish, and end with an error those that take too long."""
        if not watchdog.gave_up:
            self._publisher.draining = True
            log.info("Draining", requests=self._open_requests())
            self._tick_until(
                lambda: not self._open_requests() or watchdog.gave_up or self._signals.stop_repeated,
                self._settings.drain_seconds,
            )
        self._publisher.closing = True
        # After giving up, all of the time is waited, so that callers can still learn the cause.
        self._tick_until(lambda: not self._open_requests() and not watchdog.gave_up, CLOSING_SECONDS)

    def _stop_workers(self, drain_deadline: float) -> None:
        """Have the HTTP workers exit, and kill all else. Each first waits until its callers have read their replies."""
        workers = [slot.process for slot in self._http_watchdog.workers if slot.process and slot.ready]
        worker_pids = {worker.pid for worker in workers}
        for process in self._children.alive:
            if process.pid in worker_pids:
                process.send_signal(FINISH_SIGNAL)
            else:
                process.kill()

        def still_sending() -> list[int]:
            return [worker.pid for worker in workers if not worker.ended and worker.heartbeat.read().ready]

        self._wait_until(lambda: not still_sending() or self._signals.stop_repeated, drain_deadline - time.monotonic())
        self._wait_until(lambda: all(worker.ended for worker in workers), WORKER_EXIT_SECONDS)
        if pids := still_sending():
            log.warning("Cutting replies that were not read before the drain ended", worker_pids=pids)

    def _kill_children(self) -> None:
        for process in self._children.alive:
            process.kill()
        self._wait_until(lambda: not any(process.pid for process in self._children.alive), CLOSING_SECONDS)
        for slot in self._http_watchdog.workers:
            if slot.process:
                self._http_host.log_lost_requests(slot.process.pid)
