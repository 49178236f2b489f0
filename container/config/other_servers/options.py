"""What becomes of each option of LMI and vLLM. The start, `deploy`'s checks and docs/settings.md all come from here.

A name such as `max_model_len` stands for `option.max_model_len`, OPTION_MAX_MODEL_LEN and SM_VLLM_MAX_MODEL_LEN.
"""

from fnmatch import fnmatchcase
from typing import NamedTuple

from mainstay.container.config.other_servers import conversions
from mainstay.container.config.other_servers.conversions import Conversion, by_table, if_true


class Honoured(NamedTuple):
    """Options that give one of Mainstay's settings."""

    names: str  # with spaces between them, here and below
    setting: str
    convert: Conversion = str
    note: str = ""


class Refused(NamedTuple):
    """Options that stop the start, unless they have a value that asks for nothing."""

    names: str
    reason: str
    harmless: tuple[str, ...] = ()


HONOURED = (
    Honoured("model_id model s3url", "model_id"),
    Honoured("revision", "revision"),
    Honoured("download_dir", "huggingface_hub_cache"),
    Honoured("served_model_name", "served_model_name", conversions.several),
    Honoured("dtype", "dtype", conversions.dtype),
    Honoured("kv_cache_dtype", "kv_cache_dtype", note="FP8 is stored with no scales"),
    Honoured("quantize quantization", "quantize", by_table(conversions.QUANTIZATIONS), "`bitsandbytes` is NF4"),
    Honoured("load_in_4bit", "quantize", if_true("bitsandbytes-nf4")),
    Honoured("load_in_8bit", "quantize", if_true("bitsandbytes")),
    Honoured("model_impl", "model_impl", by_table({"auto": None, "vllm": None, "transformers": "transformers"})),
    Honoured("tensor_parallel_degree tensor_parallel_size", "num_shard", conversions.gpus, "`max` is all the GPUs"),
    Honoured("max_model_len", "max_total_tokens", conversions.tokens, "`32k` is 32,000 and `32K` is 32,768"),
    Honoured("max_input_len", "max_input_tokens"),
    Honoured("max_rolling_batch_size max_num_seqs", "max_batch_size"),
    Honoured("max_rolling_batch_prefill_tokens max_num_batched_tokens", "max_batch_prefill_tokens", conversions.tokens),
    Honoured("job_queue_size", "max_concurrent_requests", note="Here it counts running requests too"),
    Honoured("max_request_size", "payload_limit"),
    Honoured("gpu_memory_utilization", "cuda_memory_fraction"),
    Honoured("enforce_eager", "cuda_graphs", if_true("0")),
    Honoured("enable_prefix_caching", "prefix_caching"),
    Honoured("no_enable_prefix_caching", "prefix_caching", conversions.opposite),
    Honoured("speculative_config", "speculate", conversions.ngram_speculation, "Only `ngram`; others have no effect"),
    Honoured("rope_scaling", "rope_parameters"),
    Honoured("rope_theta", "rope_parameters", conversions.rope_theta),
    Honoured("hf_overrides", "rope_parameters", conversions.rope_overrides, "Any key but RoPE's stops the start"),
    Honoured("generation_config", "checkpoint_sampling", by_table({"auto": "true", "vllm": "false"})),
    Honoured("chat_template", "chat_template", note="A relative path is looked for in the model's folder"),
    Honoured("default_chat_template_kwargs", "chat_template_kwargs"),
    Honoured("tool_call_parser", "tool_format", by_table(conversions.TOOL_PARSERS)),
    Honoured("reasoning_parser", "reasoning_format", by_table(conversions.REASONING_PARSERS)),
    Honoured("language_model_only", "language_model_only"),
    Honoured("mm_processor_kwargs", "mm_processor_kwargs"),
    Honoured("allowed_media_domains", "image_sources", conversions.several),
    Honoured("enable_lora", "adapter_routes", note="Opens `/adapters` only on SageMaker. Also serves `adapters/`"),
    Honoured("lora_modules", "lora_adapters", conversions.lora_modules),
    Honoured("max_loras", "max_loras"),
    Honoured("max_lora_rank", "max_lora_rank"),
    Honoured("sessions_expiration", "session_seconds"),
    Honoured("model_loading_timeout", "load_seconds", note="Here it limits the time without progress"),
    Honoured("host", "hostname"),
    Honoured("port", "port"),
    Honoured("api_key", "api_key", conversions.one_key, "Stops the start on SageMaker, which passes no key on"),
    Honoured("allowed_origins", "cors_allow_origin", conversions.several),
    Honoured("otlp_traces_endpoint", "otlp_endpoint"),
    Honoured("tgi_compat", "lmi_tgi_compat"),
    Honoured("output_formatter", "lmi_output_formatter"),
)

# These choose LMI's wire format, in `defaults.py`.
OF_WIRE_FORMAT = ("rolling_batch", "async_mode")

ASYNC_HANDLERS = ("djl_python.lmi_vllm.vllm_async_service", "djl_python.lmi_trtllm.trtllm_async_service")
NO_CODE = "no code of yours is run"

REFUSED = (
    Refused("entrypoint", NO_CODE, ("djl_python.huggingface", "djl_python.tensorrt_llm", *ASYNC_HANDLERS)),
    Refused("handler", NO_CODE, ("handle",)),
    Refused(
        "custom_* input_formatter io_processor_plugin logits_processors middleware reasoning_parser_plugin"
        " scheduler_cls tool_parser_plugin tool_server worker_cls worker_extension_cls",
        NO_CODE,
    ),
    Refused("task runner convert", "only text is generated", ("auto", "generate", "none", "text-generation")),
    Refused("batch_size max_dynamic_batch_size", "the replies of dynamic batching are not served", ("1",)),
    Refused("enable_streaming", "the streams of dynamic batching are not served", ("false",)),
    Refused("bedrock_compat", "Bedrock's format is not served", ("false",)),
    Refused("pipeline_parallel_degree pipeline_parallel_size", "a model is split only by tensor parallelism", ("1",)),
    Refused("cluster_size nnodes", "a model is served by one machine", ("1",)),
    Refused("cpu_offload_gb cpu_offload_gb_per_gpu", "all weights stay on the GPUs", ("0", "0.0")),
    Refused("tokenizer tokenizer_revision hf_config_path", "the tokenizer and the config are the model's own"),
    Refused("skip_tokenizer_init disable_sliding_window", "the model runs as its checkpoint says", ("false",)),
    Refused("override_generation_config", "put the defaults into the model's generation_config.json", ("{}",)),
    Refused("logprobs_mode", "logprobs are those of the model's own distribution", ("raw_logprobs",)),
    Refused("response_role", "the model answers as the assistant", ("assistant",)),
    Refused(
        "load_format",
        "weights are read from safetensors, .bin or GGUF files",
        ("auto", "bitsandbytes", "fastsafetensors", "gguf", "hf", "mistral", "pt", "runai_streamer", "safetensors"),
    ),
    Refused("hf_token", "give the token as HF_TOKEN", ("true",)),
    Refused("ssl_*", "there is no TLS, so put a proxy in front"),
    Refused("allowed_local_media_path", "requests cannot name local files"),
    Refused("config env", "give each of its settings as a variable"),
)

# These tune speed, memory or logs, or turn on what is always on here.
_WITHOUT_EFFECT = """
    allow_credentials allowed_headers allowed_methods api_server_count async_scheduling attention_backend
    attention_config block_size calculate_kv_scales chat_template_content_format compilation_config config_format
    cuda_graph_sizes cudagraph_capture_sizes data_parallel_size device device_map disable_cascade_attn
    disable_custom_all_reduce disable_fastapi_docs disable_frontend_multiprocessing disable_hybrid_kv_cache_manager
    disable_log_* disable_mm_preprocessor_cache disable_uvicorn_access_log distributed_executor_backend draft_model_*
    enable_auto_tool_choice enable_chunked_prefill enable_expert_parallel enable_kv_cache_reuse enable_log_*
    enable_prompt_tokens_details enable_reasoning enable_request_id_headers enable_stateful_sessions enable_venv engine
    fully_sharded_loras guided_decoding_backend kv_cache_free_gpu_mem_fraction kv_cache_memory_bytes
    kv_transfer_config limit_mm_per_prompt lmcache_* long_lora_scaling_factors lora_dtype lora_extra_vocab_size
    low_cpu_mem_usage max_cpu_loras max_log_len max_logprobs max_num_tokens max_seq_len_to_capture mm_encoder_tp_mode
    mm_processor_cache_* model_loader_extra_config mpi_mode no_async_scheduling no_enable_chunked_prefill
    no_enable_log_requests num_gpu_blocks_override num_scheduler_steps num_speculative_tokens parallel_loading
    predict_timeout record_acceptance_rate scheduling_policy seed sessions_path speculative_draft_model
    speculative_length speculative_model structured_outputs_config swap_space tokenizer_mode trust_remote_code
    use_custom_all_reduce use_v2_block_manager uvicorn_log_level
"""
WITHOUT_EFFECT = tuple(_WITHOUT_EFFECT.split())


def is_among(name: str, patterns: tuple[str, ...] | list[str]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)


def honoured(name: str) -> Honoured | None:
    return next((row for row in HONOURED if name in row.names.split()), None)


def refused(name: str) -> Refused | None:
    return next((row for row in REFUSED if is_among(name, row.names.split())), None)
