"""What the threads of one HTTP worker share."""

import json
import re
import threading
import time
from functools import cached_property
from typing import TYPE_CHECKING

import structlog
import tokenizers
from msgspec import structs

from mainstay.engine.protocol.messages import Capacity
from mainstay.engine.protocol.model_info import ModelInfo
from mainstay.handler.errors import STILL_LOADING, Unavailable
from mainstay.handler.generation.dispatcher import Dispatcher
from mainstay.handler.generation.engine_client import EngineClient
from mainstay.handler.generation.request_tracker import RequestTracker
from mainstay.handler.input.chat_template import ChatDefaults, ChatTemplate
from mainstay.handler.input.images.loader import ImageLoader
from mainstay.handler.input.tokenizer import Tokenizer
from mainstay.handler.observability.metrics import RequestMetrics
from mainstay.handler.protocol.adapter_store import AdapterStore
from mainstay.handler.protocol.concurrency import ConcurrencyLimiter
from mainstay.handler.protocol.config import HandlerConfig
from mainstay.handler.protocol.shared_files import SharedFiles, Status, read
from mainstay.handler.protocol.supervision import Supervision, SupervisorHeartbeat
from mainstay.installation import install_hint

if TYPE_CHECKING:
    from mainstay.handler.observability.traces import Traces

log = structlog.get_logger(target="handler")

STATUS_CACHE_SECONDS = 0.05


def _start_traces(settings: HandlerConfig) -> "Traces | None":
    if not settings.otlp_endpoint:
        return None
    try:
        from mainstay.handler.observability.traces import Traces
    except ImportError:
        log.warning("OTLP_ENDPOINT has no effect without the `otlp` extra", remedy=install_hint("otlp"))
        return None
    return Traces(settings.otlp_endpoint, settings.otlp_service_name)


class WorkerState:
    """One worker's settings, tokenizer, engine client, dispatcher and metrics, and its view of the server's status."""

    def __init__(self, shared_files: SharedFiles, settings: HandlerConfig, supervision: Supervision) -> None:
        self.shared_files = shared_files
        self.supervision = supervision
        self.settings = settings
        self.metrics = RequestMetrics()
        self.traces = _start_traces(settings)
        self.limiter = ConcurrencyLimiter(shared_files.slots, settings.max_concurrent_requests)
        self.adapters = AdapterStore(shared_files)
        self.engine = EngineClient(
            shared_files.engine_socket, RequestTracker(settings.max_resumes, self.metrics.incomplete)
        )
        self.dispatcher = Dispatcher()
        self.images = ImageLoader(settings.image_sources)
        self._supervisor_heartbeat = SupervisorHeartbeat(
            shared_files.supervisor_heartbeat, supervision.log_directly, supervision.log_through_supervisor
        )
        self.dispatcher.periodic.add(self._supervisor_heartbeat.check)
        self._cached_status = Status()
        self._cached_status_expiry = 0.0
        self._tokenizer: Tokenizer | None = None
        self._tokenizer_lock = threading.Lock()
        threading.Thread(target=self._preload, name="tokenizer-loader", daemon=True).start()

    def status(self) -> Status:
        """Return the status that the supervisor last wrote, marked unhealthy if the supervisor has frozen since."""
        status = read(self.shared_files.status, Status)
        if not self._supervisor_heartbeat.stopped:
            return status
        takes_requests = status.state in ("ready", "healing")
        return structs.replace(status, state="unsupervised" if takes_requests else status.state, healthy=False)

    def recent_status(self) -> Status:
        """Return a briefly cached status, so that the periodic checks of all requests read the file only once."""
        if time.monotonic() >= self._cached_status_expiry:
            self._cached_status = self.status()
            self._cached_status_expiry = time.monotonic() + STATUS_CACHE_SECONDS
        return self._cached_status

    def require_loaded(self) -> Capacity:
        """Return the engine's capacity, or raise `Unavailable` while the model is loading."""
        if capacity := self.status().capacity:
            return capacity
        raise Unavailable(STILL_LOADING)

    def abandoned(self) -> bool:
        """Tell whether the engine has failed, with no supervisor to replace it."""
        return self._supervisor_heartbeat.stopped and self.engine.silent

    @property
    def tokenizer(self) -> Tokenizer:
        """The tokenizer, once the status has a capacity. Workers start before the model is fetched, for `/ping`."""
        return self._tokenizer or self._load_tokenizer()

    @cached_property
    def chat_template(self) -> ChatTemplate:
        settings = self.settings
        variables = json.loads(settings.chat_template_kwargs)
        defaults = ChatDefaults(variables, settings.continue_final_message, settings.separate_reasoning)
        return ChatTemplate(self.tokenizer.model_info, settings.tool_format, settings.reasoning_format, defaults)

    def compute_type(self, capacity: Capacity) -> str:
        """Return the value of TGI's `x-compute-type` header, such as `1-nvidia-a10g`."""
        device = re.sub(r"[^a-z0-9]+", "-", capacity.device_name.lower())
        return self.settings.compute_type or f"{capacity.shards}-{device}"

    def _load_tokenizer(self) -> Tokenizer:
        with self._tokenizer_lock:
            if self._tokenizer is None:
                backend = tokenizers.Tokenizer.from_file(str(self.shared_files.tokenizer))
                self._tokenizer = Tokenizer(backend, read(self.shared_files.model_info, ModelInfo))
            return self._tokenizer

    def _preload(self) -> None:
        """Fill the lazy attributes once the model is fetched, or the first caller to need them would hold up all."""
        while not self.shared_files.model_info.stat().st_size:
            time.sleep(0.1)
        _ = self.tokenizer.grammar_end_ids
        _ = self.chat_template
