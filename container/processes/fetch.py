"""Fetches the model and writes down all that transformers knows of it, so that no engine or worker waits for it."""

from msgspec import structs

from mainstay.container import linux
from mainstay.container.config.arguments import model_source
from mainstay.container.processes.launch import Launch
from mainstay.engine.checkpoint import description, hub, identity
from mainstay.engine.device import gpus
from mainstay.engine.distributed import tensor_parallel
from mainstay.engine.loader import readers
from mainstay.engine.protocol.config import EngineConfig
from mainstay.handler.protocol.run_dir import RunDir, write


def run(folder: RunDir, launch: Launch) -> None:
    settings = launch.settings
    gpu_count = gpus.count()  # before any download
    source = hub.locate(model_source(settings))
    model = description.read(
        source, settings.quantize
    )  # whatever can be refused is refused before the weights are downloaded
    model_config, form, card = model.model_config, model.quantization, model.card
    shards = tensor_parallel.count_ranks(model_config, settings.asked_shards, gpu_count)
    files = description.whole_weights(source)
    engine = EngineConfig(
        model_config=model_config,
        weight_files=files,
        token_ids=card.token_ids,
        max_rows=settings.max_batch_size or settings.max_concurrent_requests,
        memory_bytes=linux.usable_memory_bytes(),
        threads=settings.threads or linux.usable_cores(),
        saved_dtype=model.saved_dtype,
        dtype=settings.dtype,
        quantization=form if model.gguf else readers.measured(files, form, model_config),
        max_input_tokens=settings.max_input_tokens,
        max_total_tokens=settings.max_total_tokens,
        pool_tokens=settings.max_batch_total_tokens,
        step_tokens=settings.max_batch_prefill_tokens,
        cuda_memory_fraction=settings.cuda_memory_fraction,
        prefix_caching=settings.prefix_caching,
        gpus=gpu_count,
        tokenizer_file=str(folder.tokenizer),
        eos_ids=card.eos_ids,
        shards=shards,
        attention=None if settings.attention_backend == "auto" else settings.attention_backend,
        custom_kernels=not settings.disable_custom_kernels,
        graph_rows=settings.cuda_graphs,
        overlap=settings.overlap,
        speculate=settings.speculate,
        gguf=model.gguf,
        identities={file: identity.record(file) for file in files},
    )
    model.tokenizer.save(str(folder.tokenizer))
    write(folder.model_info, structs.replace(card, quantization=form.method if form else None))
    write(folder.engine_settings, engine)
