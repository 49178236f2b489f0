"""The settings that an HTTP worker is started with."""

from msgspec import Struct


class HandlerConfig(Struct, frozen=True):
    """The handler's share of the server's settings, under the same names."""

    model_id: str
    validation_workers: int
    max_concurrent_requests: int
    max_stop_sequences: int
    max_top_n_tokens: int
    max_best_of: int
    max_client_batch_size: int
    disable_grammar_support: bool
    tool_format: str
    reasoning_format: str
    checkpoint_sampling: bool
    single_tenant: bool
    behind_sagemaker: bool
    api_key: str | None
    cors_allow_origin: tuple[str, ...] | None
    otlp_endpoint: str | None
    otlp_service_name: str
    payload_limit: int
    default_max_new_tokens: int | None
    compute_type: str | None
    log_text: bool
    max_resumes: int
    end_loops: str
    invocation_seconds: float
    stream_seconds: float
    silence_seconds: float
