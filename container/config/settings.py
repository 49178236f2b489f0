"""Every setting of `mainstay serve`. The flags, the variables, `--help` and docs/settings.md all come from here."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from mainstay.container.config import adapter_values, values
from mainstay.container.config.values import integer, number, switch
from mainstay.handler.protocol.config import DEFAULT_LMI_VERSION, LMI_FORMATS, LMI_FORMATTERS, NamedAdapter

# The names of the handler's formats, which the supervisor does not import.
TOOL_FORMATS = (
    "apertus",
    "apriel",
    "cohere-moe",
    "command-a",
    "deepseek-v3",
    "deepseek-v3.1",
    "deepseek-v3.2",
    "deepseek-v4",
    "functionary-v3.1",
    "functionary-v3.2",
    "functiongemma",
    "functools",
    "gemma4",
    "gigachat",
    "glm",
    "granite",
    "granite-20b",
    "harmony",
    "hermes",
    "hy3",
    "inkling",
    "internlm2",
    "k2-horizon",
    "kimi-k2",
    "kimi-k3",
    "lfm2",
    "llama3",
    "minicpm5",
    "minimax-m1",
    "minimax-m2",
    "mistral",
    "mistral-array",
    "muse",
    "nemotron",
    "pythonic",
    "qwen3-coder",
    "seed-oss",
    "smollm2",
    "solar",
    "xlam",
)
REASONING_FORMATS = (
    "apertus",
    "apriel",
    "gemma4",
    "granite-3.2",
    "granite-3.3",
    "hunyuan",
    "hy3",
    "k2-horizon",
    "minimax-m3",
    "mistral",
    "seed-oss",
    "think",
)


class Spec(NamedTuple):
    """How one setting is named, parsed and described."""

    read: Callable[[str], Any]
    help: str
    ours: bool  # its variable starts with MAINSTAY_
    overriding: Sequence[str]  # SageMaker's names, which win over the plain variable
    older: Sequence[str]  # earlier spellings, of both the flag and the variable


def _tgi(
    default: Any, read: Callable[[str], Any], help: str, overriding: Sequence[str] = (), older: Sequence[str] = ()
) -> Any:
    """Declare a setting that TGI has too, under the same name."""
    return field(default=default, metadata={"spec": Spec(read, help, ours=False, overriding=overriding, older=older)})


def _sagemaker(default: Any, read: Callable[[str], Any], help: str) -> Any:
    """Declare a setting that SageMaker makes, under its name."""
    return _tgi(default, read, help)


def _ours(default: Any, read: Callable[[str], Any], help: str, older: Sequence[str] = ()) -> Any:
    """Declare a setting that only Mainstay has."""
    return field(default=default, metadata={"spec": Spec(read, help, ours=True, overriding=(), older=older)})


@dataclass(frozen=True)
class Settings:
    """The parsed settings. `None` means unset: the model and the hardware then decide, as each help text says."""

    model_id: str = _tgi(
        "",
        str,
        "A Hub id, a folder, a GGUF file or a tar archive, or the same in s3://. It may hold a LoRA adapter."
        " Unset: /opt/ml/model",
        overriding=["HF_MODEL_ID"],
    )
    revision: str | None = _tgi(None, str, "The Hub branch, tag or commit", overriding=["HF_MODEL_REVISION"])
    served_model_name: tuple[str, ...] = _ours(
        (), values.names, "Names that requests may call the model by, with commas between them. Replies have the first"
    )
    base_model: str | None = _ours(
        None, str, "The base of a model that is an adapter. A Hub id may end in @REVISION. Unset: the adapter's own"
    )
    base_pin: str | None = _ours(
        None, str, "OWNER/NAME@COMMIT: the commit to load if that is the base. `deploy` sets it"
    )
    merge_adapter: bool | None = _ours(
        None,
        switch,
        "Whether an adapter that lies beside the weights is to be merged into them. Unset: if they do not have it yet",
    )
    huggingface_hub_cache: str | None = _tgi(None, str, "Where downloads are kept. Unset: the Hub library's cache")
    weights_cache_override: str | None = _tgi(None, str, "A folder that holds the Hub model's safetensors files")
    dtype: str | None = _tgi(None, values.dtype, "float16, bfloat16 or float32. Unset: the fastest on this hardware")
    kv_cache_dtype: str | None = _tgi(
        None,
        values.kv_cache_dtype,
        "fp8_e4m3fn (or fp8) or fp8_e5m2 doubles the tokens in a GPU's KV cache, at a cost in quality: see gpu.md."
        " Unset: the model's dtype",
    )
    quantize: str | None = _tgi(
        None,
        values.quantization,
        "eetq, bitsandbytes, bitsandbytes-nf4, bitsandbytes-fp4 or fp8 quantizes a plain model as it loads."
        " awq, gptq, marlin or compressed-tensors confirms a checkpoint's own format, which is found without it",
        overriding=["HF_MODEL_QUANTIZE"],
    )
    model_impl: str = _ours(
        "auto",
        values.one_of("auto", "native", "transformers"),
        "Whose model code runs: native, transformers, or auto (native where the model's type has it)",
    )
    language_model_only: bool = _ours(False, switch, "Serve a model that sees for text alone, without its vision tower")
    mm_processor_kwargs: str = _ours(
        "{}",
        values.json_object,
        'Settings of the image processor to change, such as {"max_pixels": 1048576}: see vision.md',
    )
    chat_template: str | None = _ours(None, str, "A Jinja file, or its text, to use in place of the model's templates")
    chat_template_kwargs: str = _ours(
        "{}", values.json_object, 'The template\'s variables where a request is silent, as {"enable_thinking": false}'
    )
    continue_final_message: bool = _ours(
        True, switch, "Go on with a last message that is the assistant's, where a request is silent"
    )
    tokenizer_config_path: str | None = _tgi(
        None, str, "A tokenizer_config.json whose `chat_template`, `bos_token` and `eos_token` chats are rendered with"
    )
    rope_scaling: str | None = _tgi(
        None, values.one_of("linear", "dynamic"), "linear or dynamic, in place of the model's own RoPE scaling"
    )
    rope_factor: float | None = _tgi(
        None, number(1, 1024), "The factor of that scaling, and of the context. Given alone, the scaling is linear"
    )
    rope_parameters: str = _ours(
        "{}",
        values.json_object,
        'RoPE settings in place of those in config.json, as {"rope_type": "yarn", "factor": 4}',
    )
    hostname: str = _tgi("0.0.0.0", values.address, "The IP address to listen on")
    port: int = _tgi(
        8080, integer(0, 65535), "The port to listen on; 0 takes a free one", overriding=["SAGEMAKER_BIND_TO_PORT"]
    )

    max_input_tokens: int | None = _tgi(
        None, integer(1), "The longest prompt. Unset: one less than the total", older=["MAX_INPUT_LENGTH"]
    )
    max_total_tokens: int | None = _tgi(
        None,
        integer(2),
        "The longest prompt plus answer. Unset: the model's context, or the KV cache if that is smaller",
    )
    max_batch_total_tokens: int | None = _tgi(
        None, integer(2), "The size of the KV cache. Unset: what the GPU holds; on a CPU, 2 GiB or one whole context"
    )
    max_batch_prefill_tokens: int | None = _tgi(
        None, integer(1), "The token budget of one step. Unset: 4096 on a GPU; on a CPU 256, or 512 for a lone prompt"
    )
    max_batch_size: int | None = _tgi(None, integer(1), "The most requests that run at once. Unset: all that fit")
    cuda_memory_fraction: float = _tgi(1.0, number(0.01, 1), "The share of the GPU's memory to use")
    num_shard: int | None = _tgi(
        None,
        values.shards,
        "How many GPUs to split the model over. Unset: all that are visible",
        overriding=["SM_NUM_GPUS"],
    )
    sharded: bool | None = _tgi(None, switch, "false keeps the model on one GPU")
    attention_backend: str = _ours(
        "auto",
        values.one_of("auto", "triton-cudnn", "triton-flash", "flash-attn", "torch-flash", "triton", "gather"),
        "triton-cudnn, triton-flash, flash-attn, torch-flash, triton, gather, or auto (the first that fits)",
    )
    disable_custom_kernels: bool = _tgi(False, switch, "Use only torch's own operators")
    cuda_graphs: tuple[int, ...] | None = _tgi(
        None, values.batch_sizes, "The batch sizes that get a CUDA graph; 0 is none. Unset: sizes up to 256"
    )
    fp8_activations: bool = _ours(
        True, switch, "Round activations to FP8 where the checkpoint was made for it and the GPU has FP8 tensor cores"
    )
    overlap: bool | None = _ours(None, switch, "Prepare the next step while this one runs. Unset: on a GPU")
    speculate: int = _tgi(
        0, integer(0, 255), "The most draft tokens a step for n-gram speculative decoding; output stays the same"
    )
    lora_adapters: tuple[NamedAdapter, ...] = _tgi(
        (),
        adapter_values.adapters,
        "LoRA adapters that requests may name, with commas between them: a Hub id, or NAME=SOURCE for a Hub id, a"
        " folder, an archive or an s3:// address. A Hub id may end in @REVISION",
    )
    adapter_routes: bool | None = _ours(
        None, switch, "Serve /adapters, which registers adapters at run time. Unset: if there is an API key"
    )
    adapter_folders: tuple[str, ...] = _ours(
        ("/opt/ml",), adapter_values.folders, "The folders under which /adapters may read, with commas between them"
    )
    adapter_store_mib: int | None = _ours(
        None, integer(1), "The host memory for the files of all adapters. Unset: a quarter of what is free at the start"
    )
    max_loras: int = _ours(16, integer(1, 256), "The most LoRA adapters that are on the device, and in a batch")
    max_lora_rank: int = _ours(256, integer(1, 1024), "The largest rank of a LoRA adapter")
    lora_memory_mib: int | None = _ours(
        None,
        integer(1),
        "The memory of each device for LoRA adapters. Unset: on a GPU, about 5% of the KV cache's; on a CPU, any",
    )
    prefix_caching: bool = _tgi(
        True, switch, "Reuse the KV pages of prefixes that were seen before", older=["USE_PREFIX_CACHING"]
    )
    single_tenant: bool = _ours(False, switch, "Callers may see each other's prompts, so all share the cache")
    behind_sagemaker: bool = _ours(
        False, switch, "No route shows a caller's own address or key. The image sets it when SageMaker starts it"
    )
    threads: int | None = _ours(None, integer(1, 1024), "The engine's CPU threads. Unset: the cores that it may use")

    max_concurrent_requests: int = _tgi(128, integer(1, 16384), "Running plus queued requests; the next one gets 429")
    max_stop_sequences: int = _tgi(128, integer(0), "The most stop strings in a request")
    max_top_n_tokens: int = _tgi(5, integer(0), "The largest `top_n_tokens`")
    max_best_of: int = _tgi(2, integer(1), "The largest `best_of`")
    max_client_batch_size: int = _tgi(1024, integer(1), "The most prompts in one completions request")
    disable_grammar_support: bool = _tgi(False, switch, "Refuse constraints, and tools that are forced or strict")
    tool_format: str = _ours(
        "auto",
        values.one_of("auto", *TOOL_FORMATS),
        f"{', '.join(TOOL_FORMATS)}, or auto (told from the chat template)",
    )
    reasoning_format: str = _ours(
        "auto",
        values.one_of("auto", *REASONING_FORMATS),
        f"{', '.join(REASONING_FORMATS)}, or auto (told from the chat template)",
    )
    separate_reasoning: bool = _ours(True, switch, "Return reasoning apart from the content. gpt-oss's always is")
    api_key: str | None = _tgi(None, str, "All routes but health and metrics then need `Authorization: Bearer KEY`")
    cors_allow_origin: tuple[str, ...] | None = _tgi(
        None,
        values.origins,
        "The origins that a browser may call from, with commas between them; * is any. Unset: none",
    )
    payload_limit: int = _tgi(6 << 20, integer(1), "The largest body, in bytes. The default is SageMaker's own limit")
    image_sources: tuple[str, ...] | None = _ours(
        None,
        values.image_sources,
        "The hosts and s3:// buckets that images may be fetched from, with commas between them. Unset: none",
    )
    validation_workers: int | None = _tgi(
        None, integer(1, 256), "HTTP worker processes. Unset: half the cores, at least 2 and at most 8"
    )
    default_max_new_tokens: int | None = _ours(
        None,
        integer(1),
        "The limit for TGI and chat requests that set none; TGI 2.4 had 100. Unset: the rest of the context",
    )
    checkpoint_sampling: bool = _ours(
        True, switch, "On OpenAI's routes, sample as generation_config.json says wherever a request is silent"
    )
    compute_type: str | None = _tgi(None, values.label, "The `x-compute-type` header. Unset: from the device's name")

    lmi_format: str | None = _ours(
        None,
        values.one_of(*LMI_FORMATS, "off"),
        "async or rolling makes /invocations answer as LMI does; off does not. Unset: as LMI would, given an OPTION_"
        " variable or --lmi-version",
    )
    lmi_version: int = _ours(DEFAULT_LMI_VERSION, integer(10, 999), "The version of LMI whose behaviour callers expect")
    lmi_tgi_compat: bool = _ours(False, switch, "In LMI's rolling format: a list as the reply, and SSE as the stream")
    lmi_output_formatter: str | None = _ours(
        None, values.one_of(*LMI_FORMATTERS), "In LMI's rolling format: json, jsonlines or sse, whatever `stream` says"
    )
    ignored_options: tuple[str, ...] = _ours(
        (), values.names, "Variables, keys and files of LMI or vLLM to start without, with commas between them"
    )

    json_output: bool = _tgi(False, switch, "Log JSON on a terminal too; anywhere else logs are always JSON")
    log_level: str = _tgi("info", values.level, "debug, info, warning or error")
    otlp_endpoint: str | None = _tgi(None, str, "An OpenTelemetry collector to send traces to, over gRPC")
    otlp_service_name: str = _tgi("text-generation-inference.router", str, "The service's name in traces")
    log_text: bool = _ours(False, switch, "Put each prompt and answer in its request's log line")
    cloudwatch_endpoint: str | None = _ours(
        None, values.endpoint_name, "Also log CloudWatch metrics (EMF), under this SageMaker endpoint's name"
    )
    cloudwatch_release: str | None = _ours(
        None, values.endpoint_name, "Also report errors and restarts under this release name, for rollback alarms"
    )

    standby: bool = _ours(True, switch, "Keep a process ready to make a replacement engine at once")
    keep_memory: bool = _ours(True, switch, "Keep the weights and the KV cache in memory through an engine's failure")
    spare_engine: bool | None = _ours(
        None,
        switch,
        "Keep a second engine fully started. Unset: on a GPU, if that costs under 5% of the KV cache",
    )
    hang_seconds: float = _ours(2.5, number(0.5), "The least time without progress that counts as a hang")
    probe_seconds: float = _ours(30.0, number(0.5), "How often an idle engine is proved with a one-token request")
    load_seconds: float = _ours(600.0, number(1), "The longest that the first load may go without progress")
    max_failures: int = _ours(5, integer(1), "Engine failures in a row, with none served between, that end the server")
    max_resumes: int = _ours(200, integer(0), "How often one request may be resumed")
    end_loops: str = _ours(
        "auto",
        values.one_of("auto", "always", "never"),
        "End output that repeats one cycle: always, never, or auto (where the caller set no token limit)",
    )
    invocation_seconds: float = _ours(58.0, number(0), "The limit of an unstreamed call on /invocations; 0 is none")
    stream_seconds: float = _ours(475.0, number(0), "The limit of a stream on /invocations; 0 is none")
    silence_seconds: float = _ours(
        55.0, number(0), "The longest wait for a token in a stream on /invocations; 0 is none"
    )
    session_seconds: int = _ours(
        1200, integer(1), "How long a SageMaker session lasts", older=["SAGEMAKER_SESSIONS_EXPIRATION"]
    )
    drain_seconds: float = _ours(
        25.0, number(0), "How long open requests may go on after SIGTERM", older=["GRACEFUL_TERMINATION_TIMEOUT"]
    )

    sagemaker_batch: bool = _sagemaker(
        False, switch, "Serve a batch transform job: /invocations takes JSON Lines. See batch.md"
    )
    sagemaker_batch_strategy: str | None = _sagemaker(
        None, values.batch_strategy, "SINGLE_RECORD or MULTI_RECORD, if the job names one"
    )
    sagemaker_max_concurrent_transforms: int | None = _sagemaker(
        None, integer(0), "How many calls the job makes at once, if it names that"
    )
    sagemaker_max_payload_in_mb: int | None = _sagemaker(
        None,
        integer(0),
        "The job's largest body, if it names that. The payload limit is raised to it, and for 0 to 100 MB",
    )

    @property
    def asked_shards(self) -> int | None:
        """The tensor-parallel size that was asked for, or None for all the visible GPUs."""
        return 1 if self.sharded is False else self.num_shard

    @property
    def has_adapter_routes(self) -> bool:
        return self.api_key is not None if self.adapter_routes is None else self.adapter_routes

    @property
    def serves_adapters(self) -> bool:
        return bool(self.lora_adapters) or self.has_adapter_routes


# TGI's other settings. These are accepted, and named once in the log.
WITHOUT_EFFECT = (
    "ATTENTION",
    "ENABLE_PREFILL_LOGPROBS",
    "FLASH_DECODING",
    "HF_HUB_ENABLE_HF_TRANSFER",
    "HF_MODEL_TRUST_REMOTE_CODE",
    "MASTER_ADDR",
    "MASTER_PORT",
    "MAX_WAITING_TOKENS",
    "MESSAGES_API_ENABLED",
    "NGROK",
    "NGROK_AUTHTOKEN",
    "NGROK_EDGE",
    "PREFILL_CHUNKING",
    "PROMETHEUS_PORT",
    "REQUEST_LOGPROBS",
    "SHARD_UDS_PATH",
    "TGI_WIGGLE_ROOM",
    "TRUST_REMOTE_CODE",
    "USAGE_STATS",
    "USE_FLASH_ATTENTION",
    "WAITING_SERVED_RATIO",
    "WATERMARK_DELTA",
    "WATERMARK_GAMMA",
)
