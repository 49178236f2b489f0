"""The settings that an HTTP worker is started with."""

from typing import NamedTuple

from msgspec import Struct

BASE_ALIAS = "tgi"  # what TGI's callers send as `model` for the base model
LMI_FORMATS = ("async", "rolling")
LMI_FORMATTERS = ("json", "jsonlines", "sse")
DEFAULT_LMI_VERSION = 20  # the one that LMI's guide describes


class NamedAdapter(NamedTuple):
    """An entry of LORA_ADAPTERS."""

    name: str
    source: str  # a folder, an archive, an s3:// address or a Hub id
    revision: str | None = None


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
    image_sources: tuple[str, ...] | None
    default_max_new_tokens: int | None
    compute_type: str | None
    log_text: bool
    max_resumes: int
    end_loops: str
    invocation_seconds: float
    stream_seconds: float
    silence_seconds: float
    session_seconds: int
    lora_adapters: tuple[NamedAdapter, ...] = ()
    adapter_routes: bool | None = None
    adapter_folders: tuple[str, ...] = ()
    served_model_name: tuple[str, ...] = ()
    chat_template_kwargs: str = "{}"
    continue_final_message: bool = True
    separate_reasoning: bool = True
    lmi_format: str | None = None
    lmi_version: int = DEFAULT_LMI_VERSION
    lmi_tgi_compat: bool = False
    lmi_output_formatter: str | None = None
    sagemaker_batch: bool = False
    sagemaker_batch_strategy: str | None = None
    sagemaker_max_concurrent_transforms: int | None = None
    sagemaker_max_payload_in_mb: int | None = None

    @property
    def model_names(self) -> tuple[str, ...]:
        """The names that the base model is listed under. Replies have the first."""
        return self.served_model_name or (self.model_id,)

    @property
    def speaks_lmi(self) -> bool:
        return self.lmi_format in LMI_FORMATS

    @property
    def adapter_names(self) -> list[str]:
        """The names from LORA_ADAPTERS. Those of registered adapters are not for every caller to know."""
        return [adapter.name for adapter in self.lora_adapters]
