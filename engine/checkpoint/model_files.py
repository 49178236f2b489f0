"""Which of a checkpoint's files are needed, and where among someone's folders the model is."""

import re
from collections.abc import Collection, Iterable
from fnmatch import fnmatchcase
from pathlib import Path, PurePath, PurePosixPath
from typing import NamedTuple

from mainstay.engine.protocol.errors import StartError

INDEX = "model.safetensors.index.json"
SINGLE = "model.safetensors"
ANY_WEIGHTS = "*.safetensors"
CONFIGS = ("config.json", "adapter_config.json")
TEMPLATES = "additional_chat_templates"  # the only subfolder that belongs to a model
_INNER_ADAPTER = "*/adapter_config.json"  # fetched only so that it is noticed
_IGNORED_FOLDERS = ("checkpoint-*", "tmp-checkpoint-*", "last-checkpoint", ".*")  # a trainer's, and hidden ones
_ADAPTER_DEPTH = 4
# Enough for a copy of a Hub cache: models--owner--name/snapshots/COMMIT/config.json.
_SEARCH_DEPTHS = ("*", "*/*", "*/*/*", "*/*/*/*")
# All that is read of a checkpoint beside its weights.
SMALL = [
    INDEX,
    *CONFIGS,
    _INNER_ADAPTER,
    "generation_config.json",
    "hf_quant_config.json",
    "quant_config.json",
    "quantize_config.json",
    "tokenizer*",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "chat_template.*",
    f"{TEMPLATES}/*.jinja",
]
ARCHIVES = (".tar.gz", ".tgz", ".tar")
# Mistral keeps a second copy of the weights, under its own names, as consolidated.safetensors.
NOT_SHARDS = (".*", "*/*", "*adapter*", "*training*", "consolidated*")
GGUF = "*.gguf"
_PART = re.compile(r"-\d{5}-of-(\d{5})(?=\.gguf$)")
# GGUF files that are no models: a vision tower, and the statistics that guided the quantizing.
_NOT_MODELS = (".*", "*mmproj*", "imatrix*", "*.imatrix.gguf")


def matches(name: str, patterns: Iterable[str]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)


def paths_below(folder: Path) -> list[str]:
    """Return the relative paths in a folder, as deep as a model is looked for."""
    return [path.relative_to(folder).as_posix() for depth in _SEARCH_DEPTHS for path in folder.glob(depth)]


def own_name(path: PurePath) -> str:
    """Return a file's path relative to its model's folder."""
    return f"{TEMPLATES}/{path.name}" if path.parent.name == TEMPLATES else path.name


def small_files(folder: Path) -> list[Path]:
    """Return the files in a model's folder that match `SMALL`."""
    files = [*folder.iterdir(), *folder.glob(f"{TEMPLATES}/*")]
    return sorted(file for file in files if file.is_file() and matches(own_name(file), SMALL))


def refuse_adapter(folder: Path) -> None:
    """Refuse a folder that holds a LoRA adapter. No file says whether the weights beside it have it merged in."""
    if (folder / "adapter_config.json").exists():
        raise StartError(
            f"{str(folder)!r} holds a LoRA adapter, which is not supported: merge it into its base model (PEFT's"
            " merge_and_unload), or remove adapter_config.json if the folder holds the merged weights already"
        )
    configs = (file for depth in range(_ADAPTER_DEPTH) for file in folder.glob("*/" * depth + _INNER_ADAPTER))
    _refuse_inner_adapter(str(folder), PurePosixPath(), (file.relative_to(folder).as_posix() for file in configs))


def _refuse_inner_adapter(model_id: str, folder: PurePosixPath, paths: Iterable[str]) -> None:
    """Refuse a model that has an adapter in a subfolder, unless that is a trainer's checkpoint or is hidden."""
    for file in sorted(PurePosixPath(path) for path in paths if matches(path, [_INNER_ADAPTER])):
        subfolders = file.parent.relative_to(folder).parts if file.is_relative_to(folder) else ()
        if subfolders and not any(matches(name, _IGNORED_FOLDERS) for name in subfolders):
            raise StartError(
                f"{model_id!r} holds a LoRA adapter in {str(file.parent)!r}, which is not supported: merge it into its"
                " base model (PEFT's merge_and_unload), or serve a copy without that folder if the weights are right"
                " as they are"
            )


def require_config(folder: Path) -> None:
    refuse_adapter(folder)
    if not (folder / "config.json").is_file():
        raise StartError(f"{str(folder)!r} has no config.json")


def require_tokenizer(folder: Path) -> None:
    if not any((folder / name).is_file() for name in ("tokenizer.json", "tokenizer.model", "vocab.json")):
        raise StartError(f"{str(folder)!r} has no tokenizer.json")


def loose_weights(names: Iterable[str]) -> list[str]:
    """Return the shards of a checkpoint with no index, as TGI leaves them in its cache. `._` files come from a Mac."""
    return sorted(name for name in names if matches(name, [ANY_WEIGHTS]) and not matches(name, NOT_SHARDS))


def gguf_parts(path: str) -> list[str]:
    """Return the paths of all the parts of a GGUF model, given that of any one."""
    if not (suffix := _PART.search(path)):
        return [path]
    count = suffix[1]
    return [_PART.sub(f"-{part:05}-of-{count}", path) for part in range(1, max(int(count), 1) + 1)]


def find_gguf(model_id: str, paths: Iterable[str], advice: str, wanted: str = "") -> list[str]:
    """Return the files of the GGUF model to serve, or none. Safetensors come first, unless a GGUF model is `wanted`.

    `wanted` is a file or a type, such as Q4_K_M. `advice` tells the user how to choose among several models.
    """
    paths = list(paths)
    if not wanted and any(matches(path, [ANY_WEIGHTS, f"*{INDEX}"]) for path in paths):
        return []
    files = [path for path in paths if matches(path, [GGUF])]
    models = _wanted_gguf_models(model_id, files, wanted) if wanted else _gguf_models(files)
    if not models:
        return []
    if len(models) > 1:
        raise StartError(f"{model_id!r} holds {len(models)} GGUF models ({', '.join(models)}): {advice}")
    [model] = models
    if not wanted:
        folder = PurePosixPath(model).parent
        if str(folder / "adapter_config.json") in paths:
            raise StartError(
                f"{model_id!r} holds a LoRA adapter, which is not supported, beside a GGUF model. If that is the merged"
                f" one, {advice}"
            )
        _refuse_inner_adapter(model_id, folder, paths)
    return gguf_parts(model)


def _gguf_models(files: list[str]) -> list[str]:
    """Return the first file of each model. Of a model that is there both whole and split, the whole one counts."""
    models = {gguf_parts(file)[0] for file in files if not matches(PurePosixPath(file).name, _NOT_MODELS)}
    also_whole = {model for model in models if _PART.search(model) and _PART.sub("", model) in models}
    return sorted(models - also_whole)


def _wanted_gguf_models(model_id: str, files: list[str], wanted: str) -> list[str]:
    if wanted in files:
        return [wanted]
    models = _gguf_models(files)
    ending = re.compile(rf"(^|[-./]){re.escape(wanted)}(-\d{{5}}-of-\d{{5}})?(\.gguf)?$", re.IGNORECASE)
    if matching := [model for model in models if ending.search(model)]:
        return matching
    raise StartError(f"{model_id!r} has no GGUF file for {wanted!r}; it has {', '.join(models) or 'none'}")


def find_model(model_id: str, paths: Iterable[str]) -> PurePosixPath:
    """Return the outermost folder with a config. An archive or an upload often puts a folder or two around a model."""
    files = [PurePosixPath(path) for path in paths]
    folders = {file.parent for file in files if file.name in CONFIGS}
    outermost = sorted(folder for folder in folders if folders.isdisjoint(folder.parents))
    if len(outermost) > 1:
        listed = ", ".join(repr(str(folder)) for folder in outermost[:5])
        raise StartError(f"{model_id!r} holds {len(outermost)} models, such as {listed}: name the folder of one")
    if outermost:
        return outermost[0]
    if archives := sorted(str(file) for file in files if file.name.endswith(ARCHIVES)):
        advice = "name that object" if model_id.lower().startswith("s3://") else "unpack it"
        raise StartError(f"{model_id!r} has no config.json, only the archive {archives[0]!r}: {advice}")
    raise StartError(f"{model_id!r} has no config.json")


class Selection(NamedTuple):
    """The files of one model in a listing."""

    paths: dict[str, str]  # where each file is in the listing, by its name in the model's folder
    gguf: list[str]  # the names of a GGUF model's parts


def select(model_id: str, paths: Collection[str], named_gguf: str = "") -> Selection:
    """Pick the files of the one model out of the listing of an S3 prefix."""
    if not paths:
        raise StartError(f"nothing is under {model_id!r}; name the prefix that holds the model's config.json")
    if named_gguf and named_gguf not in paths:
        raise StartError(f"there is no object {model_id!r}")
    if parts := find_gguf(model_id, paths, "name the object of one", named_gguf):
        names = {part: PurePosixPath(part).name for part in parts}
        return Selection({name: part for part, name in names.items() if part in paths}, gguf=list(names.values()))
    folder = find_model(model_id, paths)
    _refuse_inner_adapter(model_id, folder, paths)
    files = {path: PurePosixPath(path) for path in paths if not path.endswith("/")}
    in_folder = {own_name(file): path for path, file in files.items() if file.name and file == folder / own_name(file)}
    return Selection(in_folder, gguf=[])


def split_key(key: str) -> tuple[str, str]:
    """Return the prefix to list for an S3 key, and the GGUF file that the key names, if it does."""
    folder = key
    named_gguf = ""
    if matches(key, [GGUF]):
        folder, _, named_gguf = key.rpartition("/")
    prefix = folder.rstrip("/") + "/" if folder else ""  # without the slash, `llama` would take `llama-old` too
    return prefix, named_gguf
