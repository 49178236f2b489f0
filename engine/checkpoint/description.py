"""Describes a model from its config, tokenizer and weight headers. `serve` and `deploy` share it."""

from typing import Any, NamedTuple

import structlog
from msgspec import structs
from tokenizers import Tokenizer

from mainstay.engine.checkpoint import (
    footprint,
    hf_config,
    merge_plan,
    quantization_config,
    template_overrides,
    tensor_headers,
    vision,
    weight_blocks,
    weight_files,
)
from mainstay.engine.checkpoint.saved_matrices import Headers
from mainstay.engine.checkpoint.source import ConfigOverrides, ModelLocation
from mainstay.engine.models import families
from mainstay.engine.protocol.adapter import CONFIG_FILE, SERVE_UNMERGED, MergedAdapter
from mainstay.engine.protocol.errors import StartError
from mainstay.engine.protocol.model_config import TRANSFORMERS, GgufLayout, ModelConfig, Quantization
from mainstay.engine.protocol.model_info import ModelInfo
from mainstay.engine.protocol.vision.base import NotServed

log = structlog.get_logger(target="fetch")


class ModelDescription(NamedTuple):
    """All that is known of a model before its weights are loaded."""

    model_config: ModelConfig  # for the engine
    info: ModelInfo  # for the handler
    tokenizer: Tokenizer
    saved_dtype: str | None
    quantization: Quantization | None  # as it will be served
    gguf: GgufLayout | None = None
    adapter: MergedAdapter | None = None
    weight_files: tuple[str, ...] = ()  # the model's own, once they are fetched
    config: Any = None  # transformers'; a GGUF model has none
    overrides: ConfigOverrides = ConfigOverrides()

    @property
    def files(self) -> list[str]:
        """Return every file that a load reads."""
        return [*self.weight_files, *([self.adapter.file] if self.adapter else [])]


def read(
    location: ModelLocation, quantize: str | None, model_impl: str = "auto", overrides: ConfigOverrides | None = None
) -> ModelDescription:
    """Describe the model, or refuse it. Only a GGUF model's weights, or an adapter's, are fetched for this."""
    overrides = overrides or ConfigOverrides()
    if location.gguf and model_impl == TRANSFORMERS:
        raise StartError("--model-impl is transformers, but a GGUF file is served only by native models")
    if location.gguf:
        model = _read_gguf(location, quantize, overrides)
    else:
        model = _read_hf(location, quantize, model_impl, overrides)
    return model._replace(info=template_overrides.apply(model.info, model.tokenizer, overrides), overrides=overrides)


def _read_hf(
    location: ModelLocation, quantize: str | None, model_impl: str, overrides: ConfigOverrides
) -> ModelDescription:
    config = hf_config.read_config(location.folder, overrides)
    model_config = families.describe(config, model_impl)
    adapter = None
    if location.adapter:
        adapter = MergedAdapter(
            config_json=(location.adapter.folder / CONFIG_FILE).read_bytes(),
            file=weight_files.fetch_adapter(location.adapter),
            is_base_tied=model_config.tied_embeddings,
            has_inputs_first=config.model_type in merge_plan.TYPES_WITH_INPUTS_FIRST,
        )
        if vocabulary := merge_plan.SavedAdapter.read(adapter.config_json, adapter.file).vocabulary:
            _resize_vocabulary(config, vocabulary)
            model_config = structs.replace(families.describe(config, model_impl), tied_embeddings=False)
    quantization = quantization_config.choose(quantize, quantization_config.read(location.folder))
    tokenizer, info = hf_config.read_tokenizer(location, config)
    saved_dtype = hf_config.saved_dtype(config)
    return ModelDescription(model_config, info, tokenizer, saved_dtype, quantization, adapter=adapter, config=config)


def _resize_vocabulary(config: Any, tokens: int) -> None:
    for each in (config, config.get_text_config()):
        if hasattr(each, "vocab_size"):
            each.vocab_size = tokens


def _read_gguf(location: ModelLocation, quantize: str | None, overrides: ConfigOverrides) -> ModelDescription:
    # Their libraries would slow every other start.
    from mainstay.engine.checkpoint.gguf import config as gguf_config
    from mainstay.engine.checkpoint.gguf import header as gguf_header
    from mainstay.engine.checkpoint.gguf import tokenizer as gguf_tokenizer

    header = gguf_header.read(weight_files.fetch(location))
    model_config = gguf_config.describe(header, overrides)
    tokenizer, info = gguf_tokenizer.read(header.metadata, model_config.vocab_size)
    info = structs.replace(info, sha=location.sha, pipeline_tag=location.pipeline_tag)
    layout = gguf_config.layout(header, model_config)
    quantization = quantization_config.choose(quantize, footprint.of_gguf(layout))
    return ModelDescription(model_config, info, tokenizer, gguf_config.saved_dtype(header), quantization, layout)


def fetch_weights(location: ModelLocation, model: ModelDescription) -> ModelDescription:
    """Fetch the weight files, and return the description with their paths and with the sizes that their headers show.

    A file that is cut or unsafe is refused, and so is an adapter that does not fit the weights.
    """
    files = weight_files.fetch(location)
    model = model._replace(weight_files=tuple(files))
    if location.gguf:  # `read` has checked and sized these
        return model
    quantization = model.quantization
    headers = tensor_headers.headers_of(tensor_headers.read(files))
    if model.adapter:
        headers = merge_plan.merged_headers(model.adapter, headers, quantization)
        if quantization and not quantization.at_load:
            quantization = structs.replace(quantization, is_undone_by_adapter=True)
            log.warning(
                "The base is quantized, but the matrices that the adapter changes are held unquantized",
                to_keep_them_quantized=SERVE_UNMERGED,
            )
    model = _with_images(location, model, headers)
    return model._replace(
        model_config=weight_blocks.with_block_bytes(model.model_config, headers, quantization),
        quantization=footprint.with_layer_share(quantization, headers, model.model_config),
    )


def _with_images(location: ModelLocation, model: ModelDescription, headers: Headers) -> ModelDescription:
    """Return the description with the model's vision tower, or else with the reason why it takes no images."""
    if getattr(model.config, "vision_config", None) is None:
        return model
    tokens = {id: token.content for id, token in model.tokenizer.get_added_tokens_decoder().items()}
    try:
        tower = vision.describe(model.config, location.folders, tokens, headers, model.quantization, model.overrides)
    except NotServed as reason:
        log.info("The model is served for text alone", reason=str(reason))
        return model._replace(info=structs.replace(model.info, no_images_reason=str(reason)))
    return model._replace(
        model_config=structs.replace(model.model_config, vision=tower),
        info=structs.replace(model.info, image_family=tower.family, image_placeholder=tower.family.placeholder),
    )
