"""The arbiter imports the handler, and forks a gunicorn worker whenever it is told to.

Workers share that memory, and a new one starts at once. gunicorn's own arbiter is not used: its workers end with it, it
needs a temporary folder, and it takes a paused machine for a hang.
"""

import gc
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict

import msgspec
import structlog

from mainstay.container.logs import cloudwatch, json_logs
from mainstay.container.processes import forking
from mainstay.container.processes.forking import ProcessFiles
from mainstay.container.processes.launch import Launch
from mainstay.container.processes.witness import Witness
from mainstay.engine.protocol.heartbeat import Heartbeat, Phase
from mainstay.handler.http import gunicorn_app
from mainstay.handler.protocol.config import HandlerConfig
from mainstay.handler.protocol.run_dir import RunDir

MAX_WAITING_LINES = 10_000
UNSUPERVISED = "The supervisor is not running: nothing heals, and /ping answers 503"


class _Supervision:
    """What `handler.supervision.Supervision` describes."""

    def __init__(self, heartbeat: Heartbeat, log: json_logs.Log, output: int) -> None:
        self.beat = heartbeat.beat
        self.open_request = log.open_request
        self.ending_request = log.ending_request
        self._heartbeat = heartbeat
        self._log = log
        self._output = output
        self._writer = ThreadPoolExecutor(1, "log-writer")  # a thread, since nobody may be reading
        self._room = threading.Semaphore(MAX_WAITING_LINES)

    def show_serving(self, serving: bool) -> None:
        self._heartbeat.set(phase=Phase.IDLE, ready=serving)

    def log_directly(self) -> None:
        self._log.divert(self._write_later)
        structlog.get_logger(target="handler").error(UNSUPERVISED)

    def log_through_supervisor(self) -> None:
        self._log.divert(None)

    def _write_later(self, line: bytes) -> None:
        if self._room.acquire(blocking=False):
            self._writer.submit(json_logs.write_all, self._output, line).add_done_callback(
                lambda _: self._room.release()
            )


def run(folder: RunDir, launch: Launch, own: str) -> None:
    given = launch.settings
    heartbeat, _ = forking.report_to(ProcessFiles.decode(own))
    log = json_logs.configure(launch.log, given.log_level)
    cloudwatch.configure(given.cloudwatch_endpoint, given.cloudwatch_release, given.log_level)
    settings = msgspec.convert(asdict(given) | {"validation_workers": launch.workers}, HandlerConfig)
    gc.freeze()  # or each full collection would walk all that was imported, and unshare its pages
    witness = Witness(launch, log)
    for [worker] in forking.orders(heartbeat, witness.look):
        if forking.fork(1, heartbeat) is not None:
            heartbeat, _ = forking.settle(worker, launch.supervisor)
            supervision = _Supervision(heartbeat, log, launch.output)
            try:
                gunicorn_app.serve(folder, settings, launch.http_listener, worker.number, supervision)
            except Exception:
                structlog.get_logger(target="handler").exception("The worker failed")
                os._exit(1)  # or it would wait for its threads, and accept nobody meanwhile
            return
    witness.report_death()
