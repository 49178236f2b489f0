"""The handler's entry point: gunicorn, on a socket that the supervisor has already bound."""

import gc
import logging
import re
import resource
from collections.abc import Callable
from typing import Any

from flask import Flask
from gunicorn import glogging
from gunicorn.app.base import BaseApplication

from handler import metrics
from handler.app import create_app
from handler.http.worker import Worker
from handler.service import Service
from handler.settings import HandlerSettings
from handler.status import RunFolder

# Each place can hold a thread for minutes. These are left for `/ping`, refusals and the routes that take no place.
SPARE_THREADS = 64
SPARE_CONNECTIONS = 4096
SPARE_FILES = 128
# gunicorn cannot tell a frozen worker from a paused machine, so it is given patience.
FROZEN_WORKER_SECONDS = 120


class Logger(glogging.Logger):  # type: ignore[misc]
    def setup(self, cfg: Any) -> None:
        """Hand gunicorn's warnings to the process's own logging."""
        super().setup(cfg)
        self.error_log.handlers.clear()
        self.error_log.setLevel(logging.WARNING)
        self.error_log.propagate = True

    def warning(self, msg: str, *args: Any, **kwargs: Any) -> None:
        # gunicorn quotes the bytes that it could not parse, which may be a prompt or a key.
        if msg.startswith("Invalid request from"):
            msg = re.split("['\"]", msg)[0].rstrip("b: ")
        super().warning(msg, *args, **kwargs)


class _Application(BaseApplication):  # type: ignore[misc]
    def __init__(self, options: dict[str, Any], load: Callable[[], Flask]) -> None:
        self._options = options
        self.load = load
        super().__init__()

    def load_config(self) -> None:
        for name, value in self._options.items():
            self.cfg.set(name, value)


def _allow_files(wanted: int) -> int:
    """The usual limit of 1,024 would end a worker in a flood. Gives how many of them may be open."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    allowed = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, allowed), hard))
    return allowed


def serve(folder: RunFolder, settings: HandlerSettings, listener: int, in_new_worker: Callable[[int], None]) -> None:
    """`in_new_worker` is called in each worker as it starts, with its parent's process id."""
    threads = settings.max_concurrent_requests + SPARE_THREADS
    Worker.payload_limit = settings.payload_limit
    options = {
        "bind": f"fd://{listener}",
        "workers": settings.validation_workers,
        "worker_class": Worker,
        "threads": threads,
        "worker_connections": _allow_files(threads + SPARE_CONNECTIONS + SPARE_FILES) - SPARE_FILES,
        "timeout": FROZEN_WORKER_SECONDS,
        "graceful_timeout": 2,
        "worker_tmp_dir": str(folder.path),
        "logger_class": Logger,
        "control_socket_disable": True,
        "post_fork": lambda arbiter, worker: in_new_worker(worker.ppid),
    }

    def load() -> Flask:  # in each worker
        metrics.claim_files(folder.metrics)
        return create_app(Service(folder, settings))

    gc.freeze()  # or each full collection would walk all that was imported, and unshare its pages
    _Application(options, load).run()
