"""Checks an endpoint before `--from-endpoint` migrates it. Only TGI's callers would notice no change."""

import re

from mainstay.infra.errors import CommandError
from mainstay.infra.planning import variables
from mainstay.infra.planning.spec import Spec

SINGLE_TENANT = "MAINSTAY_SINGLE_TENANT"

# Other servers: words in their images' names, and the prefixes of their variables.
_OTHER_SERVERS = {
    "LMI": ({"djl", "lmi", "deepjavalibrary"}, ("OPTION_", "SERVING_")),
    "vLLM": ({"vllm"}, ("SM_VLLM_", "VLLM_")),
    "SGLang": ({"sglang"}, ("SM_SGLANG_",)),
    "Triton": ({"triton", "tritonserver"}, ("SAGEMAKER_TRITON_",)),
    "NIM": ({"nim"}, ("NIM_",)),
    "TEI": ({"tei", "embeddings"}, ("POOLING", "MAX_BATCH_TOKENS")),
    "llama.cpp": ({"cpp"}, ("LLAMA_ARG_", "SM_LLAMA_CPP_")),
    "Ollama": ({"ollama"}, ("OLLAMA_",)),
}
_TOOLKIT_IMAGE = re.compile(r"(pytorch|tensorflow)-inference")
_SAME_API_IMAGE = re.compile(r"(?<![a-z])tgi(?![a-z])|text-generation-inference|mainstay")
# Not SM_NUM_GPUS or HF_MODEL_ID, which are set for any server.
_SAME_API_VARIABLE = re.compile(
    r"MAINSTAY_.*|MAX_(INPUT_LENGTH|(INPUT|TOTAL|BATCH_PREFILL|BATCH_TOTAL)_TOKENS)|NUM_SHARD"
    r"|HF_MODEL_QUANTIZE|MESSAGES_API_ENABLED"
)


def check_server(name: str, source: Spec, assume_tgi: bool) -> None:
    """Refuse the endpoint `name` unless it runs TGI or Mainstay. `assume_tgi` settles what its image does not."""
    image = source.container["Image"].partition("/")[2].partition("@")[0].lower()
    words = set(re.findall(r"[a-z]+", image))
    differs = (
        "whose requests, replies and settings differ from TGI's and Mainstay's, so its callers would break. Deploy"
        " under another name without --from-endpoint, and move the callers to that"
    )
    for server, (image_words, _) in _OTHER_SERVERS.items():
        if words & image_words:
            raise CommandError(f"{name} runs {server} (the image {image}), {differs}")
    if _TOOLKIT_IMAGE.search(image):
        raise CommandError(f"{name} runs an inference toolkit (the image {image}), {differs}")
    if assume_tgi:
        return
    for server, (_, prefixes) in _OTHER_SERVERS.items():
        if its_variables := sorted(key for key in source.environment if key.startswith(prefixes)):
            raise CommandError(
                f"{name} runs {server} (it sets {its_variables[0]}), {differs}. If it is TGI, pass --assume-tgi"
            )
    if not (_SAME_API_IMAGE.search(image) or any(map(_SAME_API_VARIABLE.fullmatch, source.environment))):
        raise CommandError(
            f"neither the image {image} nor the variables of {name} show that it runs TGI, and the callers of another"
            " server would break. If it is TGI, pass --assume-tgi"
        )


def notes(spec: Spec) -> list[str]:
    """Return what the owner of a TGI endpoint should know before it becomes `spec`."""
    if variables.first_set(spec.environment, SINGLE_TENANT):
        return []
    return [
        "TGI shares its prefix cache among all callers. Here a request that names no `user`, session or `cache_salt`"
        " reuses only the leading system message and tools, and its own earlier conversation. If callers may see each"
        f" other's prompts, --env {SINGLE_TENANT}=true shares all."
    ]
