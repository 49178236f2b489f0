"""Which of a checkpoint's files are needed, and where among someone's folders the model is."""

import posixpath
import re
from collections.abc import Collection, Iterable
from fnmatch import fnmatchcase
from pathlib import Path, PurePath, PurePosixPath
from typing import NamedTuple

from mainstay.engine.protocol.errors import StartError

INDEX = "model.safetensors.index.json"
SINGLE = "model.safetensors"
ANY_WEIGHTS = "*.safetensors"
# Pickles go by their exact names, since a trainer's optimizer.bin and training_args.bin lie beside them.
PICKLE_INDEX = "pytorch_model.bin.index.json"
PICKLE_SINGLE = "pytorch_model.bin"
PICKLES = (PICKLE_SINGLE, "pytorch_model-*.bin")
INDEXES = (INDEX, PICKLE_INDEX)
WEIGHTS = (ANY_WEIGHTS, *PICKLES, "adapter_model.bin")
BASE_FOLDERS = ("base", "base_model")  # beside an adapter, a model in one of these is its base
CONFIGS = ("config.json", "adapter_config.json")
TEMPLATES = "additional_chat_templates"  # the only subfolder that belongs to a model
_INNER_ADAPTER = "*/adapter_config.json"  # fetched only so that it is noticed
_IGNORED_FOLDERS = ("checkpoint-*", "tmp-checkpoint-*", "last-checkpoint", ".*")  # a trainer's, and hidden ones
# Enough for a subfolder in a copy of a Hub cache: models--owner--name/snapshots/COMMIT/adapter/adapter_config.json.
_SEARCH_DEPTHS = ("*", "*/*", "*/*/*", "*/*/*/*", "*/*/*/*/*")
# All that is read of a checkpoint beside its weights.
SMALL = [
    *INDEXES,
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
    "preprocessor_config.json",
    "processor_config.json",
    "video_preprocessor_config.json",
    "serving.properties",
    f"{TEMPLATES}/*.jinja",
]
ARCHIVES = (".tar.gz", ".tgz", ".tar")
# Mistral keeps a second copy of the weights, under its own names, as consolidated.safetensors.
NOT_SHARDS = (".*", "*/*", "*adapter*", "*training*", "consolidated*", "optimizer*", "value_head*")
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


def refuse_adapter(folder: Path, reader: str) -> None:
    """Refuse a folder with a LoRA adapter, for a `reader` that would take only the weights beside it."""
    if (folder / "adapter_config.json").exists():
        raise StartError(
            f"{str(folder)!r} holds a LoRA adapter, which {reader} does not take: merge it into its base model (peft's"
            " merge_and_unload), or remove adapter_config.json if the folder holds the merged weights already"
        )


def require_config(folder: Path) -> None:
    if not (folder / "config.json").is_file():
        raise StartError(f"{str(folder)!r} has no config.json")


def has_tokenizer(folder: Path) -> bool:
    return any((folder / name).is_file() for name in ("tokenizer.json", "tokenizer.model", "vocab.json"))


def is_weights(name: str) -> bool:
    """Return whether a file holds a model's own weights, and not an adapter's or a trainer's."""
    return bool(loose_weights([name])) or matches(name, PICKLES)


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
    folder = PurePosixPath(model).parent
    adapters = _folders_with("adapter_config.json", paths)
    if not wanted and any(_is_part_of(folder, adapter) for adapter in adapters):
        raise StartError(
            f"{model_id!r} holds a LoRA adapter beside a GGUF model, into which none is merged. If that is the merged"
            f" one, {advice}"
        )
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


class Layout(NamedTuple):
    """Where in a listing the model and its adapters are. With no model there is exactly one adapter."""

    model: PurePosixPath | None
    adapters: list[PurePosixPath]

    @property
    def folders(self) -> list[PurePosixPath]:
        return self.adapters if self.model is None else [self.model, *self.adapters]


ONLY_A_MODEL = Layout(PurePosixPath(), [])


def find_layout(model_id: str, paths: Collection[str]) -> Layout:
    """Find the one model or adapter in a listing, and what belongs to it. An archive often puts folders around them."""
    adapters = _folders_with("adapter_config.json", paths)
    with_weights = {file.parent for file in map(PurePosixPath, paths) if is_weights(file.name)}
    # Some trainers save the base's config.json with an adapter.
    models = _folders_with("config.json", paths) - (adapters - with_weights)
    outermost = sorted(folder for folder in models | adapters if (models | adapters).isdisjoint(folder.parents))
    if not outermost:
        raise _no_config(model_id, paths)
    if len(outermost) == 1 and (adapter := outermost[0]) in adapters:
        inner_models = [folder for folder in (models & with_weights) - adapters if _is_part_of(adapter, folder)]
        declared = [folder for folder in sorted(inner_models) if folder.name in BASE_FOLDERS]
        bases = declared[:1] or ([adapter] if adapter in models else inner_models)
        return Layout(bases[0] if len(bases) == 1 else None, [adapter])
    plain_models = [folder for folder in outermost if folder not in adapters]
    if len(plain_models) != 1:
        listed = ", ".join(repr(str(folder)) for folder in outermost[:5])
        raise StartError(f"{model_id!r} holds {len(outermost)} models, such as {listed}: name the folder of one")
    [model] = plain_models
    return Layout(model, sorted(folder for folder in adapters if folder in outermost or _is_part_of(model, folder)))


def lone_archive(paths: Collection[str]) -> str | None:
    """Return the archive in a listing that has only one, and no model besides."""
    archives = _archives(paths)
    return archives[0] if len(archives) == 1 and not any(_folders_with(name, paths) for name in CONFIGS) else None


def _archives(paths: Iterable[str]) -> list[str]:
    return sorted(path for path in paths if path.endswith(ARCHIVES) and not PurePosixPath(path).name.startswith("."))


def _folders_with(name: str, paths: Iterable[str]) -> set[PurePosixPath]:
    return {file.parent for file in map(PurePosixPath, paths) if file.name == name}


def _is_part_of(folder: PurePosixPath, inner: PurePosixPath) -> bool:
    """Return whether `inner` is that folder or lies in it, and is neither a trainer's checkpoint nor hidden."""
    if not inner.is_relative_to(folder):
        return False
    return not any(matches(name, _IGNORED_FOLDERS) for name in inner.relative_to(folder).parts)


def _no_config(model_id: str, paths: Iterable[str]) -> StartError:
    if archives := _archives(paths):
        advice = "name that object" if model_id.lower().startswith("s3://") else "name the file"
        return StartError(f"{model_id!r} has no config.json, only the archive {archives[0]!r}: {advice}")
    return StartError(f"{model_id!r} has no config.json")


class Selection(NamedTuple):
    """The files of one model in a listing."""

    paths: dict[str, str]  # where each file is in the listing, by its path in the local copy
    gguf: list[str]  # the names of a GGUF model's parts


def select(model_id: str, paths: Collection[str], named_gguf: str = "") -> Selection:
    """Pick the files of the one model, and of its adapters, out of the listing of an S3 prefix."""
    if not paths:
        raise StartError(f"nothing is under {model_id!r}; name the prefix that holds the model's config.json")
    if named_gguf and named_gguf not in paths:
        raise StartError(f"there is no object {model_id!r}")
    if parts := find_gguf(model_id, paths, "name the object of one", named_gguf):
        names = {part: PurePosixPath(part).name for part in parts}
        return Selection({name: part for part, name in names.items() if part in paths}, gguf=list(names.values()))
    folders = find_layout(model_id, paths).folders
    root = PurePosixPath(posixpath.commonpath(folders))
    files = {path: PurePosixPath(path) for path in paths if not path.endswith("/") and ".." not in path.split("/")}
    selected = {
        str(file.relative_to(root)): path
        for path, file in files.items()
        if file.name and any(file == folder / own_name(file) for folder in folders)
    }
    return Selection(selected, gguf=[])


def split_key(key: str) -> tuple[str, str]:
    """Return the prefix to list for an S3 key, and the GGUF file that the key names, if it does."""
    folder = key
    named_gguf = ""
    if matches(key, [GGUF]):
        folder, _, named_gguf = key.rpartition("/")
    prefix = folder.rstrip("/") + "/" if folder else ""  # without the slash, `llama` would take `llama-old` too
    return prefix, named_gguf
