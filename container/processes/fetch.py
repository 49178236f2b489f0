"""The fetch process, where a load begins: it downloads and describes the model, and writes that to the shared files.

It runs once, so that no engine imports transformers. The standby then reads the weights, with `engine.loader`.
"""

import json
import sys
from contextlib import suppress

from msgspec import structs

from mainstay.container import linux
from mainstay.container.config.arguments import config_overrides, model_source
from mainstay.container.processes import start_adapters
from mainstay.container.processes.launch import Launch, importing
from mainstay.engine.checkpoint import identity, resolve
from mainstay.engine.checkpoint.source import ModelLocation
from mainstay.engine.device import gpus
from mainstay.engine.distributed import tensor_parallel
from mainstay.engine.kv_cache import capacity
from mainstay.engine.models.families import FAMILIES
from mainstay.engine.protocol.config import EngineConfig
from mainstay.engine.protocol.errors import StartError
from mainstay.engine.protocol.model_config import TRANSFORMERS
from mainstay.handler.protocol.shared_files import SharedFiles, write


def run(shared_files: SharedFiles, launch: Launch) -> None:
    settings = launch.settings

    # Whatever can be refused is refused here, before the weights are downloaded.
    if settings.spare_engine and not (settings.standby and settings.keep_memory):
        raise StartError("--spare-engine true needs --standby and --keep-memory to be true as well")
    gpu_count = gpus.count()
    location = resolve.locate(model_source(settings))
    if _is_native(location, settings.model_impl):
        _hide_torch()
    with importing():
        from mainstay.engine.checkpoint import description  # only now, since it imports transformers

    model = description.read(location, settings.quantize, settings.model_impl, config_overrides(settings))
    shards = tensor_parallel.count_ranks(model.model_config, settings.asked_shards, gpu_count)
    capacity.check_context(settings.max_total_tokens, model.model_config.context_tokens)
    model_config = model.model_config
    if not model_config.is_native:
        with importing():
            from mainstay.engine.models.transformers.fit import fit  # a native model need not wait for this import

        model_config = fit(model_config, shards)

    adapters = start_adapters.register(shared_files, settings)
    model = description.fetch_weights(location, model._replace(model_config=model_config))
    model_config = model.model_config
    quantization = model.quantization
    if quantization and not settings.fp8_activations:
        quantization = structs.replace(quantization, fp8_activations=False)

    engine_config = EngineConfig(
        model_config=model_config,
        weight_files=list(model.weight_files),
        merged_adapter=model.adapter,
        vocab_size=model.info.vocab_size,
        max_batch_size=settings.max_batch_size or settings.max_concurrent_requests,
        memory_bytes=linux.usable_memory_bytes(),
        threads=settings.threads or linux.usable_cores(),
        saved_dtype=model.saved_dtype,
        dtype=settings.dtype,
        kv_cache_dtype=settings.kv_cache_dtype,
        quantization=quantization,
        max_input_tokens=settings.max_input_tokens,
        max_total_tokens=settings.max_total_tokens,
        pool_tokens=settings.max_batch_total_tokens,
        step_tokens=settings.max_batch_prefill_tokens,
        cuda_memory_fraction=settings.cuda_memory_fraction,
        prefix_caching=settings.prefix_caching,
        gpus=gpu_count,
        tokenizer_file=str(shared_files.tokenizer),
        eos_ids=model.info.eos_ids,
        shards=shards,
        attention=None if settings.attention_backend == "auto" else settings.attention_backend,
        custom_kernels=not settings.disable_custom_kernels,
        graph_rows=settings.cuda_graphs,
        overlap=settings.overlap,
        speculate=settings.speculate,
        max_loras=settings.max_loras if settings.serves_adapters else 0,
        max_lora_rank=settings.max_lora_rank,
        lora_bytes=settings.lora_memory_mib and settings.lora_memory_mib << 20,
        start_adapters=adapters,
        keep_memory=settings.keep_memory,
        spare_engine=settings.spare_engine if settings.standby else False,
        gguf=model.gguf,
        identities={file: identity.record(file) for file in model.files},
    )
    model.tokenizer.save(str(shared_files.tokenizer))
    info = structs.replace(
        model.info,
        quantization=quantization.method if quantization else None,
        model_impl="native" if model_config.is_native else "transformers",
    )
    write(shared_files.model_info, info)
    write(shared_files.engine_config, engine_config)


def _is_native(location: ModelLocation, model_impl: str) -> bool:
    """Return whether the model is sure to be served natively. `description.read` refuses a config that is broken."""
    if location.gguf:
        return True
    with suppress(OSError, ValueError, LookupError, TypeError):
        model_type = json.loads((location.folder / "config.json").read_bytes())["model_type"]
        return model_type in FAMILIES and model_impl != TRANSFORMERS
    return False


def _hide_torch() -> None:
    """Make transformers read the model as it does for `deploy`, where torch is not installed.

    It imports torch if it finds it, which takes most of this process's time. It looks only once.
    """
    if "transformers" not in sys.modules:
        sys.modules.setdefault("torch", None)  # type: ignore[arg-type]
