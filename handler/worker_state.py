"""What the threads of one worker share."""

import re
import threading
import time
from functools import cached_property
from typing import TYPE_CHECKING

import structlog
from msgspec import structs
from tokenizers import Tokenizer

from mainstay.engine.protocol.messages import Capacity
from mainstay.engine.protocol.model_info import ModelInfo
from mainstay.handler.generation.dispatcher import Dispatcher
from mainstay.handler.generation.engine_client import EngineClient
from mainstay.handler.generation.request_tracker import RequestTracker
from mainstay.handler.input.chat_template import Template
from mainstay.handler.input.tokenizer import Vocabulary
from mainstay.handler.observability.metrics import RequestMetrics
from mainstay.handler.protocol.concurrency import ConcurrencyLimiter
from mainstay.handler.protocol.config import HandlerConfig
from mainstay.handler.protocol.run_dir import RunDir, Status, read
from mainstay.handler.protocol.supervision import Pulse, Supervision

if TYPE_CHECKING:
    from mainstay.handler.observability.traces import Traces

log = structlog.get_logger(target="handler")

RECENT_SECONDS = 0.05


def _traces(settings: HandlerConfig) -> "Traces | None":
    if not settings.otlp_endpoint:
        return None
    try:
        from mainstay.handler.observability.traces import Traces
    except ImportError:
        log.warning("OTLP_ENDPOINT has no effect without the `otlp` extra")
        return None
    return Traces(settings.otlp_endpoint, settings.otlp_service_name)


class WorkerState:
    def __init__(self, folder: RunDir, settings: HandlerConfig, supervision: Supervision) -> None:
        self.folder = folder
        self.supervision = supervision
        self.settings = settings
        self.metrics = RequestMetrics()
        self.traces = _traces(settings)
        self.places = ConcurrencyLimiter(folder.places, settings.max_concurrent_requests)
        self.link = EngineClient(folder.engine_socket, RequestTracker(settings.max_resumes, self.metrics.incomplete))
        self.courier = Dispatcher()
        self._pulse = Pulse(folder.pulse, supervision.log_directly, supervision.log_through_supervisor)
        self.courier.rounds.add(self._pulse.take)
        self._recent = (Status(), 0.0)
        self._vocabulary: Vocabulary | None = None
        self._lock = threading.Lock()
        threading.Thread(target=self._load_early, name="tokenizer-loader", daemon=True).start()

    def status(self) -> Status:
        status = read(self.folder.status, Status)
        if not self._pulse.stopped:
            return status
        takes_requests = status.state in ("ready", "healing")
        return structs.replace(status, state="unsupervised" if takes_requests else status.state, healthy=False)

    def abandoned(self) -> bool:
        """Whether the engine has failed, with no supervisor to replace it."""
        return self._pulse.stopped and self.link.silent

    def recent_status(self) -> Status:
        """So that the courier's round reads the file once, and not for each request."""
        if time.monotonic() >= self._recent[1]:
            self._recent = (self.status(), time.monotonic() + RECENT_SECONDS)
        return self._recent[0]

    @property
    def vocabulary(self) -> Vocabulary:
        """Workers start before the model is fetched, to answer `/ping`. This exists once the status has a capacity."""
        return self._vocabulary or self._load_vocabulary()

    def _load_vocabulary(self) -> Vocabulary:
        with self._lock:
            if self._vocabulary is None:
                tokenizer = Tokenizer.from_file(str(self.folder.tokenizer))
                self._vocabulary = Vocabulary(tokenizer, read(self.folder.model_info, ModelInfo))
            return self._vocabulary

    @cached_property
    def template(self) -> Template:
        return Template(self.vocabulary.card, self.settings.tool_format)

    def compute_type(self, capacity: Capacity) -> str:
        device = re.sub(r"[^a-z0-9]+", "-", capacity.device_name.lower())
        return self.settings.compute_type or f"{capacity.shards}-{device}"

    def _load_early(self) -> None:
        while not self.folder.model_info.stat().st_size:
            time.sleep(0.1)
        _ = self.vocabulary.grammar_end_ids, self.template  # or the first caller to need them would hold up the rest
