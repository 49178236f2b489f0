"""Joins the options of LMI or of AWS's vLLM image with Mainstay's own settings.

Each option is honoured, is listed as having no effect, or stops the start. Where it meets one of Mainstay's names, a
flag wins, and a variable wins too, unless the other is an OPTION_ or SM_VLLM_ variable: those two must agree.
"""

import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import fields
from typing import Any, NamedTuple

from mainstay.container.config.other_servers import defaults, options, sources
from mainstay.container.config.other_servers.model_folder import PROPERTIES, FolderReader, ModelFolder
from mainstay.container.config.other_servers.sources import Option, Rank
from mainstay.container.config.settings import Settings
from mainstay.engine.protocol.errors import StartError
from mainstay.handler.protocol.config import NamedAdapter

IGNORE_VARIABLE = "MAINSTAY_IGNORED_OPTIONS"

_PARSERS = {field.name: field.metadata["spec"].read for field in fields(Settings)}
_SET_FOR_ANY_SERVER = ("SM_NUM_GPUS", "PORT")  # by SageMaker's tools and by the image, so an option beats them
_ONLY_WHEN_ROLLING = ("lmi_tgi_compat", "lmi_output_formatter")
_NOT_FOLDERS = (".tar.gz", ".tgz", ".tar", ".gguf")


class Given(NamedTuple):
    """A setting's value, and the flag, variable or key that gave it."""

    source: str
    value: Any
    rank: Rank | None = None  # None for Mainstay's own names


def translate(
    own: Mapping[str, Given], environment: Mapping[str, str], mounted_model: str, read_folder: FolderReader
) -> tuple[dict[str, Any], list[str]]:
    """Return the value of each setting that is not to have Mainstay's default, and what was given to no effect."""
    translation = _Translation(own, environment)
    values = translation.run(mounted_model, read_folder)
    return values, list(dict.fromkeys(translation.without_effect))


class _Translation:
    """The settings so far. `run` adds the options to them."""

    def __init__(self, own: Mapping[str, Given], environment: Mapping[str, str]) -> None:
        self.without_effect: list[str] = []
        self._given = dict(own)
        self._ignored = {name.lower() for name in self._value("ignored_options")}
        self._environment = {name: text for name, text in environment.items() if not self._passes_over(name)}
        self._server = sources.which_server(self._environment, self._value("lmi_format"), "lmi_version" in own)
        for other in sources.PREFIXES.keys() - {self._server}:
            self.without_effect += sources.variables_of(other, self._environment)

    def run(self, mounted_model: str, read_folder: FolderReader) -> dict[str, Any]:
        folder = self._find_folder(mounted_model, read_folder)
        properties = self._read_properties(folder)
        if folder and (self._server or properties):
            self._refuse_code(folder)
        by_name = self._winning_options(properties)
        lmi_format = self._wire_format(by_name)
        for option in by_name.values():
            self._apply(option, folder, lmi_format)
        self._guard_access()

        values = {name: given.value for name, given in self._given.items()}
        if self._server:
            values = defaults.of_server(self._server, values, self._value("lmi_version")) | values
        values |= {"lmi_format": lmi_format}
        if self._server != "vLLM":
            enables_lora = "enable_lora" in by_name and defaults.is_true(by_name["enable_lora"])
            self._add_adapters(values, folder, read_folder, enables_lora)
        return values

    def _value(self, setting: str) -> Any:
        return self._given[setting].value if setting in self._given else getattr(Settings, setting)

    def _passes_over(self, source: str) -> bool:
        """Tell whether the user has asked to start without a variable, key or file, and if so note that."""
        is_ignored = source.lower() in self._ignored
        if is_ignored:
            self.without_effect.append(source)
        return is_ignored

    # The model's folder.

    def _find_folder(self, mounted_model: str, read_folder: FolderReader) -> ModelFolder | None:
        """Return the folder in which the other server would look for its own files."""
        named = self._given.get("model_id")
        if self._server == "vLLM":
            mounted = read_folder(mounted_model) if mounted_model else None
            is_other = named and named.value != mounted_model
            is_overruled = (mounted and is_other) or "SM_VLLM_MODEL" in self._environment
            if named and named.source == "HF_MODEL_ID" and is_overruled:
                self.without_effect.append(self._given.pop("model_id").source)  # it is that image's last resort
            return mounted
        path = named.value if named else mounted_model
        if path.endswith(_NOT_FOLDERS) and self._server:
            self.without_effect.append(f"any {PROPERTIES} in or beside {path}")
        # S3 is asked only for LMI, since boto3 would slow every other start.
        if not path or path.endswith(_NOT_FOLDERS) or (path.startswith("s3://") and not self._server):
            return None
        return read_folder(path)

    def _read_properties(self, folder: ModelFolder | None) -> dict[str, str]:
        if not folder or folder.properties_file is None or self._passes_over(PROPERTIES):
            return {}
        if self._server == "vLLM":
            self.without_effect.append(PROPERTIES)
            return {}
        return {key: text for key, text in folder.properties().items() if not self._passes_over(key)}

    def _refuse_code(self, folder: ModelFolder) -> None:
        for name in folder.code_files:
            if not self._passes_over(name):
                raise StartError(
                    f"{folder.path}/{name} may change requests or replies, and {options.NO_CODE}. To serve the model"
                    f" without it, add {name} to {IGNORE_VARIABLE}"
                )
        if "requirements.txt" in folder.files:
            self.without_effect.append("requirements.txt")

    def _add_adapters(
        self, values: dict[str, Any], folder: ModelFolder | None, read_folder: FolderReader, enables_lora: bool
    ) -> None:
        """Serve what LMI would find under `adapters/`: beside serving.properties, and beside a model from S3."""
        model = self._given.get("model_id")
        is_downloaded = model and model.rank is not None and model.value.startswith("s3://")
        download = read_folder(model.value) if model and is_downloaded else None
        found = (download.adapters if download else {}) | (folder.adapters if folder else {})
        if found and enables_lora:
            listed = values.get("lora_adapters", ())
            names = {adapter.name for adapter in listed}
            values["lora_adapters"] = (
                *listed,
                *(NamedAdapter(*each) for each in found.items() if each[0] not in names),
            )
        elif found and self._server and "lora_adapters" not in values:
            values.setdefault("merge_adapter", False)
            self.without_effect.append("adapters/")

    # The options.

    def _winning_options(self, properties: Mapping[str, str]) -> dict[str, Option]:
        by_name: dict[str, Option] = {}
        for option in sources.gather(self._server, self._environment, properties):
            if not option.name or by_name.setdefault(option.name, option).text != option.text:
                self.without_effect.append(option.source)
        return by_name

    def _wire_format(self, by_name: Mapping[str, Option]) -> str | None:
        chosen: str | None = self._value("lmi_format")
        if self._server == "LMI" and not chosen:
            return defaults.wire_format(by_name, self._value("lmi_version"))
        with suppress(StartError):
            if chosen == defaults.wire_format(by_name, self._value("lmi_version")):
                return chosen
        self.without_effect += [by_name[name].source for name in options.OF_WIRE_FORMAT if name in by_name]
        return chosen

    def _apply(self, option: Option, folder: ModelFolder | None, lmi_format: str | None) -> None:
        if option.name in options.OF_WIRE_FORMAT:
            return
        row = options.honoured(option.name)
        if row is None:
            _refuse_unless_harmless(option)
            self.without_effect.append(option.source)
        elif (row.setting in _ONLY_WHEN_ROLLING and lmi_format != "rolling") or (given := _read(option, row)) is None:
            self.without_effect.append(option.source)
        elif row.setting == "model_id":
            self._set_model(given, folder)
        elif row.setting == "chat_template" and folder and given.value.removeprefix("./") in folder.files:
            self._set(row.setting, given._replace(value=f"{folder.path}/{given.value.removeprefix('./')}"))
        else:
            self._set(row.setting, given)

    def _set_model(self, given: Given, folder: ModelFolder | None) -> None:
        named = self._given.get("model_id")
        names_the_folder = folder is not None and self._server != "vLLM" and (named is None or named.rank is None)
        if not names_the_folder:
            self._set("model_id", given)
        elif folder and folder.holds_model and not self._server:  # a stray file does not swap the model
            self.without_effect.append(given.source)
        else:
            self._given["model_id"] = given

    def _set(self, setting: str, given: Given) -> None:
        earlier = self._given.setdefault(setting, given)
        if earlier.value == given.value:
            return
        if setting == "rope_parameters" and earlier.rank is not None:  # each of several options gives a part
            joined = json.loads(given.value) | json.loads(earlier.value)
            self._given[setting] = earlier._replace(value=json.dumps(joined))
        elif earlier.source in _SET_FOR_ANY_SERVER and self._server and given.value is not None:
            self._given[setting] = given
            self.without_effect.append(earlier.source)
        elif _wins(earlier, given):
            self.without_effect.append(given.source)
        else:
            raise StartError(
                f"{earlier.source} and {given.source} are one setting, but their values differ: remove one"
            )

    def _guard_access(self) -> None:
        """Keep an option from locking every caller out, or from opening more than Mainstay's own default would."""
        behind_sagemaker = self._value("behind_sagemaker")
        key = self._given.get("api_key")
        if key and key.rank is not None and behind_sagemaker:
            raise StartError(
                f"{key.source} never guarded /invocations, but here it would, and SageMaker passes no key on: remove it"
            )
        routes = self._given.get("adapter_routes")
        if routes and routes.rank is not None and routes.value and not behind_sagemaker:
            del self._given["adapter_routes"]


def _wins(earlier: Given, later: Given) -> bool:
    """Tell whether `earlier` overrules an option. If not, the two contradict each other."""
    if earlier.rank is not None:
        return earlier.rank != later.rank
    is_flag = earlier.source.startswith("--")
    return is_flag or earlier.source in _SET_FOR_ANY_SERVER or later.rank is not Rank.VARIABLE


def _read(option: Option, row: options.Honoured) -> Given | None:
    """Return what an option gives its setting, or None if this value has no effect."""
    if option.is_left_out and not isinstance(getattr(Settings, row.setting), bool):
        return None
    try:
        text = row.convert(option.text)
        return None if text is None else Given(option.source, _PARSERS[row.setting](text), option.rank)
    except ValueError as rule:
        quoted = "" if row.setting == "api_key" else f". Given: {option.text!r}"
        raise StartError(f"{option.source} must be {rule}{quoted}") from None


def _refuse_unless_harmless(option: Option) -> None:
    """Raise for an option that is not honoured and may change answers or access. Its value may be a secret."""
    advice = f"To start without it, remove it or add it to {IGNORE_VARIABLE}"
    if row := options.refused(option.name):
        if option.text.lower() not in row.harmless and not option.is_left_out:
            condition = f" unless it is {' or '.join(row.harmless)}" if row.harmless else ""
            raise StartError(f"{option.source} is not supported{condition}: {row.reason}. {advice}")
    elif not (option.is_left_out or options.is_among(option.name, options.WITHOUT_EFFECT)):
        raise StartError(f"{option.source} is not known, and may change answers or access. {advice}")
