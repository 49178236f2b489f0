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
_PASSED_OVER = ("checkpoint-*", "tmp-checkpoint-*", "last-checkpoint", ".*")  # a trainer's folders, and hidden ones
_ADAPTER_DEPTH = 4
SMALL = [
    INDEX,
    *CONFIGS,
    _INNER_ADAPTER,
    "generation_config.json",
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
# What lies beside GGUF models and is none: a vision tower, and the statistics that guided the quantizing.
_NOT_MODELS = (".*", "*mmproj*", "imatrix*", "*.imatrix.gguf")


def matches(name: str, patterns: Iterable[str]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)


def own_name(path: PurePath) -> str:
    """Return a file's name from the folder of its model down."""
    return f"{TEMPLATES}/{path.name}" if path.parent.name == TEMPLATES else path.name


def small_files(folder: Path) -> list[Path]:
    """Return all that is read of a checkpoint beside its weights."""
    files = [*folder.iterdir(), *folder.glob(f"{TEMPLATES}/*")]
    return sorted(file for file in files if file.is_file() and matches(own_name(file), SMALL))


def refuse_adapter(folder: Path) -> None:
    """Refuse a folder whose weights may be only an adapter's base. No file tells those from merged ones."""
    if (folder / "adapter_config.json").exists():
        raise StartError(
            f"{str(folder)!r} holds a LoRA adapter, which is not supported: merge it into its base model (PEFT's"
            " merge_and_unload), or remove adapter_config.json if the folder holds the merged weights already"
        )
    inner = (file for depth in range(_ADAPTER_DEPTH) for file in folder.glob("*/" * depth + _INNER_ADAPTER))
    _refuse_inner_adapter(str(folder), PurePosixPath(), (file.relative_to(folder).as_posix() for file in inner))


def _refuse_inner_adapter(model_id: str, folder: PurePosixPath, paths: Iterable[str]) -> None:
    """Refuse a model that has an adapter in a subfolder, unless a trainer left it there on its way."""
    for file in sorted(PurePosixPath(path) for path in paths if matches(path, [_INNER_ADAPTER])):
        inner = file.parent.relative_to(folder).parts if file.is_relative_to(folder) else ()
        if inner and not any(matches(name, _PASSED_OVER) for name in inner):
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
    """The shards of a checkpoint that has no index, as TGI leaves them in its cache. `._` files come from a Mac."""
    return sorted(name for name in names if matches(name, [ANY_WEIGHTS]) and not matches(name, NOT_SHARDS))


def gguf_parts(path: str) -> list[str]:
    """All the files of the model that this is one of."""
    if not (found := _PART.search(path)):
        return [path]
    return [_PART.sub(f"-{part:05}-of-{found[1]}", path) for part in range(1, max(int(found[1]), 1) + 1)]


def find_gguf(model_id: str, paths: Iterable[str], advice: str, wanted: str = "") -> list[str]:
    """The files of the one GGUF model, or none if there are safetensors and no GGUF is `wanted`, by name or by type."""
    paths = list(paths)
    if not wanted and any(matches(path, [ANY_WEIGHTS, f"*{INDEX}"]) for path in paths):
        return []
    files = [path for path in paths if matches(path, [GGUF])]
    models = sorted({gguf_parts(path)[0] for path in files if not matches(PurePosixPath(path).name, _NOT_MODELS)})
    models = [each for each in models if not (_PART.search(each) and _PART.sub("", each) in models)]  # there whole too
    if wanted:
        ending = re.compile(rf"(^|[-./]){re.escape(wanted)}(-\d{{5}}-of-\d{{5}})?(\.gguf)?$", re.IGNORECASE)
        if not (chosen := [wanted] if wanted in files else list(filter(ending.search, models))):
            raise StartError(f"{model_id!r} has no GGUF file for {wanted!r}; it has {', '.join(models) or 'none'}")
        models = chosen
    if len(models) > 1:
        raise StartError(f"{model_id!r} holds {len(models)} GGUF models ({', '.join(models)}): {advice}")
    if models and not wanted and str(PurePosixPath(models[0]).with_name("adapter_config.json")) in paths:
        raise StartError(
            f"{model_id!r} holds a LoRA adapter, which is not supported, beside a GGUF model. If that is the merged"
            f" one, {advice}"
        )
    if models and not wanted:
        _refuse_inner_adapter(model_id, PurePosixPath(models[0]).parent, paths)
    return gguf_parts(models[0]) if models else []


def find_model(model_id: str, paths: Iterable[str]) -> PurePosixPath:
    """The outermost folder with a config. An archive or an upload often puts a folder or two around the model."""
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
        return Selection({name: part for part, name in names.items() if part in paths}, list(names.values()))
    folder = find_model(model_id, paths)
    _refuse_inner_adapter(model_id, folder, paths)
    files = {path: PurePosixPath(path) for path in paths if not path.endswith("/")}
    own = {own_name(file): path for path, file in files.items() if file.name and file == folder / own_name(file)}
    return Selection(own, [])


def split_key(key: str) -> tuple[str, str]:
    """Return the prefix to list for an S3 key, and the GGUF file that the key names, if it does."""
    folder, _, named_gguf = key.rpartition("/") if matches(key, [GGUF]) else (key, "", "")
    return folder and folder.rstrip("/") + "/", named_gguf  # without the slash, `llama` would take `llama-old` too
