"""Which server an endpoint runs, and what `--from-endpoint` sets so that its callers notice no change."""

import copy
import re
from collections.abc import Collection
from typing import Literal

from mainstay.container.config import arguments
from mainstay.container.config.other_servers.model_folder import PROPERTIES, ModelFolder
from mainstay.container.config.other_servers.sources import PREFIXES
from mainstay.container.config.settings import Settings
from mainstay.infra.errors import CommandError
from mainstay.infra.planning import variables
from mainstay.infra.planning.spec import Spec
from mainstay.infra.planning.state import Endpoint
from mainstay.installation import docs_page

Server = Literal["TGI", "LMI", "vLLM"]

[SINGLE_TENANT] = arguments.variables("single_tenant")
[_IGNORED_OPTIONS] = arguments.variables("ignored_options")
[_IMAGE_SOURCES] = arguments.variables("image_sources")
[_LMI_FORMAT] = arguments.variables("lmi_format")
[_LMI_TGI_COMPAT] = arguments.variables("lmi_tgi_compat")
[_LMI_OUTPUT_FORMATTER] = arguments.variables("lmi_output_formatter")

# The variables that Mainstay has from TGI, and that neither LMI nor vLLM's image reads.
_ONLY_TGI = {
    name
    for setting in arguments.SPECS
    for name in arguments.variables(setting)
    if not name.startswith(("MAINSTAY_", "SAGEMAKER_")) and name not in ("HF_MODEL_ID", "HUGGINGFACE_HUB_CACHE")
}

_LMI_IMAGE_WORDS = {"djl", "lmi", "deepjavalibrary"}
_VLLM_IMAGE = re.compile(r"(^|/)(huggingface-)?vllm(:(?!.*omni)|$)")  # AWS's own
_OLDEST_LMI = 10
_DJL_MINOR_OF_OLDEST = 28  # up to 0.36, each release of DJL Serving had one of LMI

# Servers that cannot be moved: words in their images' names, and the prefixes of their variables.
_OTHER_SERVERS = {
    "vLLM-Omni": ({"omni"}, ()),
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


def _image_name(spec: Spec) -> str:
    image: str = spec.container["Image"]
    return image.partition("/")[2].partition("@")[0].lower()


def _with_prefix(spec: Spec, *prefixes: str) -> list[str]:
    return sorted(key for key in spec.environment if key.startswith(prefixes))


def check_server(name: str, source: Spec, assume_tgi: bool) -> Server:
    """Return the server that the endpoint `name` runs, or refuse it. `assume_tgi` settles what its image does not."""
    image = _image_name(source)
    words = set(re.findall(r"[a-z]+", image))
    differs = (
        "whose requests, replies and settings differ from Mainstay's, so its callers would break. Deploy under another"
        " name without --from-endpoint, and move the callers to that"
    )
    for server, (image_words, _) in _OTHER_SERVERS.items():
        if words & image_words:
            raise CommandError(f"{name} runs {server} (the image {image}), {differs}")
    if _TOOLKIT_IMAGE.search(image):
        raise CommandError(f"{name} runs an inference toolkit (the image {image}), {differs}")
    if words & _LMI_IMAGE_WORDS:
        return "LMI"
    if _VLLM_IMAGE.search(image) or (_with_prefix(source, PREFIXES["vLLM"]) and "vllm" in words):
        return "vLLM"
    if "vllm" in words:
        raise CommandError(f"{name} runs a build of vLLM that is not AWS's (the image {image}), {differs}")
    if assume_tgi:
        return "TGI"
    for server, (_, prefixes) in _OTHER_SERVERS.items():
        if its_variables := _with_prefix(source, *prefixes):
            raise CommandError(
                f"{name} runs {server} (it sets {its_variables[0]}), {differs}. If it is TGI, pass --assume-tgi"
            )
    if _SAME_API_IMAGE.search(image):
        return "TGI"
    by_variables = [server for server, prefix in PREFIXES.items() if _with_prefix(source, prefix)]
    if len(by_variables) == 1:
        return by_variables[0]
    if by_variables or not any(map(_SAME_API_VARIABLE.fullmatch, source.environment)):
        raise CommandError(
            f"neither the image {image} nor the variables of {name} show which server it runs, and only the callers of"
            " TGI, LMI and AWS's vLLM image can be kept. If it is TGI, pass --assume-tgi"
        )
    return "TGI"


def adjust_variables(server: Server, source: Endpoint, spec: Spec, given: Collection[str]) -> None:
    """Make the variables of `spec` name `server` and no other. `given` are those that the user has passed now."""
    environment = spec.environment
    others = tuple(prefix for other, prefix in PREFIXES.items() if other != server)
    passed_over = {name for name in environment if name.startswith(others) or (server != "TGI" and name in _ONLY_TGI)}
    if server == "vLLM" and spec.data_uri and environment.get("HF_MODEL_ID", variables.MOUNT) != variables.MOUNT:
        passed_over.add("HF_MODEL_ID")  # that image prefers the mounted model
    for name in passed_over.difference(given):  # it had no effect, and would have one now
        del environment[name]
    if server == "LMI" and not variables.first_set(environment, variables.LMI_VERSION):
        environment[variables.LMI_VERSION] = str(_lmi_version(source.name, _image_name(source.spec)))
    if server == "vLLM":
        variables.keep_defaults_of("vLLM", environment)


def _lmi_version(name: str, image: str) -> int:
    tag = image.partition(":")[2]
    if lmi := re.search(r"lmi-?(\d+)", tag):
        version = int(lmi[1])
    elif djl := re.match(r"0\.(\d+)\.\d+-", tag):
        version = _OLDEST_LMI + int(djl[1]) - _DJL_MINOR_OF_OLDEST
    else:
        raise CommandError(
            f"{name} runs LMI, whose replies depend on its version, and the image {image} does not show that: pass"
            f" --env {variables.LMI_VERSION}=N, with the number that follows `lmi` in AWS's tag"
        )
    if version < _OLDEST_LMI:
        raise CommandError(f"{name} runs {image}, and only the replies of LMI {_OLDEST_LMI} and later are served")
    return version


def with_model_of(source: Spec, spec: Spec) -> Spec:
    """Return `source` with the variables of `spec`, but for those that name the model."""
    joined = copy.deepcopy(source)
    of_model = {name: value for name, value in source.environment.items() if name in variables.MODEL}
    others = {name: value for name, value in spec.environment.items() if name not in variables.MODEL}
    joined.container["Environment"] = others | of_model
    return joined


def ignore_properties(environment: dict[str, str], folder: ModelFolder | None) -> None:
    """Keep a serving.properties that TGI never read from taking effect."""
    if folder and folder.properties_file is not None:
        environment.setdefault(_IGNORED_OPTIONS, PROPERTIES)


def check_settings(name: str, settings: Settings) -> None:
    """Refuse settings that name a file of the old image."""
    sources = [settings.model_id, *(adapter.source for adapter in settings.lora_adapters)]
    folders = [source for source in sources if source.startswith("/")]
    for path in [*folders, *arguments.config_overrides(settings).paths]:
        if not path.startswith("/opt/ml/"):
            raise CommandError(
                f"{name} reads {path} from its image, and Mainstay's has no such file: put it into the model's folder"
                f" and name it under {variables.MOUNT}, or for a model pass --model"
            )


def pin_format(environment: dict[str, str], settings: Settings) -> None:
    """Write LMI's wire format into the variables, so that it outlasts the serving.properties that may have set it."""
    environment.setdefault(_LMI_FORMAT, str(settings.lmi_format))
    if settings.lmi_tgi_compat and not variables.first_set(environment, "OPTION_TGI_COMPAT"):
        environment.setdefault(_LMI_TGI_COMPAT, "true")
    if settings.lmi_output_formatter and not variables.first_set(environment, "OPTION_OUTPUT_FORMATTER"):
        environment.setdefault(_LMI_OUTPUT_FORMATTER, settings.lmi_output_formatter)


def notes(server: Server, spec: Spec, settings: Settings) -> list[str]:
    """Return what the owner of an endpoint that runs `server` should know before it becomes `spec`."""
    found = [] if server == "TGI" else _notes_on_lmi_and_vllm(server, spec, settings)
    if not variables.first_set(spec.environment, SINGLE_TENANT):
        found.append(
            f"{server} shares its prefix cache among all callers. Here a request that names no `user`, session or"
            " `cache_salt` reuses only the leading system message and tools, and its own earlier conversation. If"
            f" callers may see each other's prompts, --env {SINGLE_TENANT}=true shares all."
        )
    return found


def _notes_on_lmi_and_vllm(server: Server, spec: Spec, settings: Settings) -> list[str]:
    model = spec.data_uri if settings.model_id == variables.MOUNT else settings.model_id
    adapters = ", ".join(adapter.name for adapter in settings.lora_adapters)
    found = [f"The model is {model}" + (f", with the adapters {adapters}." if adapters else ".")]
    if server == "LMI" and variables.first_set(spec.environment, _LMI_FORMAT):
        found.append(f"/invocations answers in the {settings.lmi_format} format of LMI {settings.lmi_version}.")
    gpus = min(machine.gpus for machine in spec.machines)
    had_copies = server == "LMI" or variables.value_of(spec.environment, "SM_VLLM_DATA_PARALLEL_SIZE") not in ("", "1")
    if had_copies and settings.asked_shards and 2 * settings.asked_shards <= gpus:
        found.append(
            f"{server} may have run several copies of the model on an instance. Here one runs, on"
            f" {settings.asked_shards} of the {gpus} GPUs: raise the tensor parallelism, or take smaller instances."
        )
    found.append(f"Past {settings.max_concurrent_requests} open requests, an instance answers 429.")
    if not settings.image_sources:
        found.append(f"An image is fetched by its URL only from the hosts in {_IMAGE_SOURCES}, which is not set.")
    return [*found, f"For all that differs, see {docs_page('from-lmi.md')}."]
