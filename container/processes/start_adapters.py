"""Puts the adapters of LORA_ADAPTERS into the store. The fetch process does it, before the base's weights come."""

from contextlib import ExitStack

import structlog

from mainstay.container.config.arguments import model_source
from mainstay.container.config.settings import Settings
from mainstay.engine.checkpoint import adapter_files
from mainstay.engine.protocol.adapter import Adapter
from mainstay.engine.protocol.errors import StartError
from mainstay.handler.protocol.adapter_registry import Register
from mainstay.handler.protocol.adapter_store import AdapterStore, StoreFull
from mainstay.handler.protocol.config import NamedAdapter
from mainstay.handler.protocol.shared_files import SharedFiles

log = structlog.get_logger(target="fetch")


def register(shared_files: SharedFiles, settings: Settings) -> dict[str, Adapter]:
    """Fetch, check and register each adapter. Return them by name, for the first engine to try."""
    store = AdapterStore(shared_files)
    adapters = {}
    for entry in settings.lora_adapters:
        try:
            adapters[entry.name] = _register(store, entry, settings)
        except (StartError, StoreFull, OSError) as error:
            raise StartError(f"the adapter {entry.name!r} in LORA_ADAPTERS cannot be served: {error}") from error
    return adapters


def _register(store: AdapterStore, entry: NamedAdapter, settings: Settings) -> Adapter:
    source = model_source(settings)._replace(model_id=entry.source, revision=entry.revision, weights_dir=None)
    saved = adapter_files.fetch(source, settings.max_lora_rank)
    with ExitStack() as owner:
        files = {name: owner.enter_context(path.open("rb")) for name, path in saved.files.items()}
        copy = owner.enter_context(store.copy(files))
        store.register(Register(entry.name, copy.id, copy.adapter, entry.source))
    log.info("Adapter registered", adapter=entry.name, src=entry.source)
    return copy.adapter
