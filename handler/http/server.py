"""The handler's entry point: one gunicorn worker, on a socket that the supervisor has already bound."""

import logging
import resource
import signal
import socket
from typing import Any

from gunicorn import glogging
from gunicorn.config import Config

from mainstay.handler.app import create_app
from mainstay.handler.http.request_buffer import MAX_HEAD_BYTES
from mainstay.handler.http.worker import Worker
from mainstay.handler.observability.metric_files import count_in
from mainstay.handler.protocol.config import HandlerConfig
from mainstay.handler.protocol.shared_files import FINISH_SIGNAL, SharedFiles
from mainstay.handler.protocol.supervision import Supervision
from mainstay.handler.worker_state import WorkerState

# Each concurrency slot can hold a thread for minutes. These are for `/ping`, refusals and routes that take no slot.
SPARE_THREADS = 64
SPARE_CONNECTIONS = 4096
SPARE_FILES = 64


class Logger(glogging.Logger):  # type: ignore[misc]
    """Hands gunicorn's warnings to the process's own logging."""

    def setup(self, cfg: Any) -> None:
        super().setup(cfg)
        self.error_log.handlers.clear()
        self.error_log.setLevel(logging.WARNING)
        self.error_log.propagate = True


def _raise_file_limit(wanted: int) -> int:
    """Raise the limit on open files, and return it. The usual 1,024 would end a worker in a flood."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    allowed = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, allowed), hard))
    return allowed


def _config(settings: HandlerConfig) -> Config:
    threads = settings.max_concurrent_requests + SPARE_THREADS
    config = Config()
    for name, value in {
        "workers": settings.validation_workers,
        "threads": threads,
        "worker_connections": _raise_file_limit(threads + SPARE_CONNECTIONS + SPARE_FILES) - SPARE_FILES,
        # `RequestBuffer` limits the head as a whole, and these are to refuse nothing that it lets by.
        "limit_request_line": 0,
        "limit_request_fields": MAX_HEAD_BYTES,
        "limit_request_field_size": MAX_HEAD_BYTES,
    }.items():
        config.set(name, value)
    return config


def serve(
    shared_files: SharedFiles, settings: HandlerConfig, listener: int, worker_index: int, supervision: Supervision
) -> None:
    """Serve until `FINISH_SIGNAL`, and then until every reply has been read."""
    count_in(shared_files.metrics[worker_index])
    state = WorkerState(shared_files, settings, supervision)
    state.metrics.count_lost(shared_files.metrics[worker_index])
    config = _config(settings)
    worker = Worker(create_app(state), socket.socket(fileno=listener), config, Logger(config), settings.payload_limit)
    signal.signal(FINISH_SIGNAL, worker.handle_exit)
    # The heartbeat goes by way of the dispatcher and then the worker's loop, so that it stops if either is stuck.
    state.dispatcher.periodic.add(lambda: worker.method_queue.defer(supervision.beat))
    supervision.show_serving(True)
    worker.run()
    supervision.show_serving(False)
