"""The arbiter: imports the handler, and forks a gunicorn worker whenever the supervisor asks for one.

Workers share that memory, and a new one starts at once. gunicorn's own arbiter is not used: its workers end with it, it
needs a temporary folder, and it takes a paused machine for a hang.
"""

import gc
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict

import msgspec
import structlog

from mainstay.container import linux
from mainstay.container.logs import cloudwatch, json_logs
from mainstay.container.processes import forking
from mainstay.container.processes.forking import ProcessFiles
from mainstay.container.processes.launch import Launch
from mainstay.container.processes.supervisor_monitor import SupervisorMonitor
from mainstay.engine.protocol.heartbeat import Heartbeat, Phase
from mainstay.handler.http import server
from mainstay.handler.protocol import batch_calls
from mainstay.handler.protocol.config import HandlerConfig
from mainstay.handler.protocol.shared_files import SharedFiles

MAX_WAITING_LINES = 10_000
TRIM_SECONDS = 5.0
UNSUPERVISED = "The supervisor is not running: nothing heals, and /ping answers 503"


class _Supervision:
    """An HTTP worker's heartbeat and log, as the handler's `Supervision` protocol describes them."""

    def __init__(self, heartbeat: Heartbeat, log_writer: json_logs.LogWriter, stdout: int) -> None:
        self.beat = heartbeat.beat
        self.open_request = log_writer.open_request
        self.ending_request = log_writer.ending_request
        self._heartbeat = heartbeat
        self._log_writer = log_writer
        self._stdout = stdout
        self._stdout_thread = ThreadPoolExecutor(1, "log-writer")  # a write may block, since nobody may be reading
        self._room = threading.Semaphore(MAX_WAITING_LINES)

    def show_serving(self, serving: bool) -> None:
        self._heartbeat.set(phase=Phase.IDLE, ready=serving)

    def log_directly(self) -> None:
        self._log_writer.divert(self._write_later)
        structlog.get_logger(target="handler").error(UNSUPERVISED)

    def log_through_supervisor(self) -> None:
        self._log_writer.divert(None)

    def _write_later(self, line: bytes) -> None:
        if self._room.acquire(blocking=False):
            writing = self._stdout_thread.submit(json_logs.write_all, self._stdout, line)
            writing.add_done_callback(lambda _: self._room.release())


def run(shared_files: SharedFiles, launch: Launch, encoded_files: str) -> None:
    """Be the arbiter until the supervisor ends. In a forked worker, this returns when that has finished serving."""
    settings = launch.settings
    heartbeat, _ = forking.open_files(ProcessFiles.decode(encoded_files))
    log_writer = json_logs.configure(launch.log_pipe, settings.log_level)
    cloudwatch.configure(settings.cloudwatch_endpoint, settings.cloudwatch_release, settings.log_level)
    resolved = {"validation_workers": launch.workers, "adapter_routes": settings.has_adapter_routes}
    if settings.sagemaker_batch:  # a job has one owner, who reads all of its output
        body_limit = batch_calls.body_limit(settings.sagemaker_max_payload_in_mb)
        resolved |= {"single_tenant": True, "payload_limit": max(settings.payload_limit, body_limit)}
    config = msgspec.convert(asdict(settings) | resolved, HandlerConfig)
    linux.show_descriptors()  # engines read a request's images from its worker
    gc.freeze()  # or each full collection would walk all that was imported, and unshare its pages
    supervisor_monitor = SupervisorMonitor(launch, log_writer)
    for [worker_files] in forking.fork_requests(heartbeat, each_turn=supervisor_monitor.check):
        if forking.fork(1, heartbeat) is not None:
            _run_worker(shared_files, launch, config, worker_files, log_writer)
            return
    supervisor_monitor.on_death()


def _run_worker(
    shared_files: SharedFiles,
    launch: Launch,
    config: HandlerConfig,
    files: ProcessFiles,
    log_writer: json_logs.LogWriter,
) -> None:
    heartbeat, _ = forking.register(files, launch.supervisor_pid)
    supervision = _Supervision(heartbeat, log_writer, launch.stdout)
    threading.Thread(target=_keep_trimming, name="heap-trimmer", daemon=True).start()
    try:
        server.serve(shared_files, config, launch.http_listener, files.index, supervision)
    except Exception:
        structlog.get_logger(target="handler").exception("The worker failed")
        os._exit(1)  # or it would wait for its threads, and accept nobody meanwhile


def _keep_trimming() -> None:
    """Return freed heap now and then. Or each thread would keep the most that any of its requests has ever needed."""
    while True:
        time.sleep(TRIM_SECONDS)
        linux.return_freed_memory()
