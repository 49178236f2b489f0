"""Learns a model's shape and size wherever it is, in a folder, in S3 or on the Hub, without fetching its weights."""

import json
import re
from collections.abc import Callable, Iterable, Mapping
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath

import huggingface_hub
from botocore.exceptions import ClientError
from huggingface_hub import errors as hub_errors

from infra import console
from infra.account import errors
from infra.account.session import Aws
from infra.planning import fit, quantized, variables
from infra.planning.sizing import Weights
from infra.planning.spec import Spec
from infra.problem import Problem

INDEX = "model.safetensors.index.json"
SINGLE = "model.safetensors"
GGUF = "*.gguf"
# All that the server reads beside the weights.
SMALL_FILES = (
    INDEX,
    "config.json",
    "adapter_config.json",
    "generation_config.json",
    *quantized.OLD_FILES,
    "tokenizer*",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "chat_template.*",
)
_NOT_SHARDS = (".*", "*/*", "*adapter*", "*training*", "consolidated*")
_UNCHECKED = "--skip-checks deploys it unchecked"

Reader = Callable[[str], bytes]


def model_root(paths: Iterable[str], model: str) -> str:
    """The outermost folder with a config, as a prefix. The server too looks below the folder that it is given."""
    configs = (path for path in map(PurePosixPath, paths) if path.name in ("config.json", "adapter_config.json"))
    folders = {path.parent for path in configs}
    roots = sorted(folder.as_posix() for folder in folders if folders.isdisjoint(folder.parents))
    if len(roots) > 1:
        raise Problem(f"{model} holds {len(roots)} models, such as {roots[0]} and {roots[1]}: name the folder of one")
    return "" if roots in ([], ["."]) else roots[0] + "/"


def _weights(names: list[str], read: Reader, model: str) -> list[str]:
    if INDEX in names:
        try:
            shards = sorted(set(json.loads(read(INDEX))["weight_map"].values()))
            return [SINGLE] if SINGLE in names and set(shards).isdisjoint(names) else shards
        except (ValueError, LookupError, TypeError, AttributeError):
            raise Problem(f"the {INDEX} of {model} is not a list of shards") from None
    loose = sorted(name for name in names if name.endswith(".safetensors") and not _matches(name, _NOT_SHARDS))
    return loose if loose and SINGLE not in names else [SINGLE]


def _matches(name: str, patterns: Iterable[str]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)


def needed_files(names: list[str], read: Reader, model: str) -> list[str]:
    """Folders often hold the weights twice, and a trainer's state besides."""
    if "config.json" not in names:
        adapter = "; it holds a LoRA adapter, which is not supported" * ("adapter_config.json" in names)
        raise Problem(f"{model} has no config.json{adapter}")
    weights = _weights(names, read, model)
    if missing := [name for name in weights if name not in names]:
        raise Problem(f"{model} has no {missing[0]}; weights are read from safetensors only")
    if not {"tokenizer.json", "tokenizer.model", "vocab.json"} & set(names):
        raise Problem(f"{model} has no tokenizer.json")
    return sorted(name for name in names if "/" not in name and _matches(name, SMALL_FILES)) + weights


def _is_gguf(names: Iterable[str]) -> bool:
    """The server takes safetensors where it finds both."""
    suffixes = {PurePosixPath(name).suffix for name in names}
    return ".gguf" in suffixes and ".safetensors" not in suffixes


def _unchecked_gguf(model: str, size_bytes: int | None) -> Weights:
    console.say(f"{model} is GGUF, so its model's type, and whether it fits, are not checked.")
    return Weights(size_bytes)


def _gguf_parts(path: Path) -> list[Path]:
    if not (split := re.fullmatch(r"(.*)-\d{5}-of-(\d{5})\.gguf", path.name)):
        return [path]
    parts = [path.with_name(f"{split[1]}-{part + 1:05}-of-{split[2]}.gguf") for part in range(int(split[2]))]
    if missing := [part for part in parts if not part.is_file()]:
        raise Problem(f"{path} is one part of a model, and {missing[0].name} is missing")
    return parts


def folder_files(given: Path) -> list[Path]:
    """`given` may also be a GGUF file."""
    files = _gguf_parts(given) if given.is_file() else _checkpoint_files(given)
    for path in files:
        with path.open("rb") as file:
            if file.read(23) == b"version https://git-lfs":
                raise Problem(f"{path} is only a Git LFS pointer: run `git lfs pull` there")
    return files


def _checkpoint_files(given: Path) -> list[Path]:
    below = (path for depth in range(1, 5) for path in given.glob("/".join("*" * depth)))
    folder = given / model_root((path.relative_to(given).as_posix() for path in below), str(given))
    names = [path.name for path in folder.iterdir() if path.is_file()]
    if _is_gguf(names):
        raise Problem(f"{folder} holds GGUF: pass the file itself as --model")
    return [folder / name for name in needed_files(names, lambda name: (folder / name).read_bytes(), str(folder))]


def _shape(names: list[str], read: Reader, model: str) -> fit.Shape:
    old_files = {name: read(name) for name in quantized.OLD_FILES if name in names}
    return fit.read_shape(read("config.json"), model, old_files)


def in_folder(files: list[Path], checked: bool) -> Weights:
    folder = files[0].parent
    names = [path.name for path in files]
    size = sum(path.stat().st_size for path in files)
    if _is_gguf(names):
        return _unchecked_gguf(names[0], size)
    return Weights(size, _shape(names, lambda name: (folder / name).read_bytes(), str(folder)) if checked else None)


def split_uri(uri: str) -> tuple[str, str]:
    bucket, _, key = uri.partition("://")[2].partition("/")
    return bucket, key


def remote(aws: Aws | None, spec: Spec) -> Weights:
    """The model that the container would load. Without `aws`, only the Hub can be asked."""
    model = variables.text(spec.environment, *variables.MODEL) or variables.MOUNT
    uri, mounted = model, (model + "/").startswith(variables.MOUNT + "/")
    if mounted:
        if not spec.data_uri:
            raise Problem(f"the model is to be in {model}, but nothing is put there: pass --model")
        uri = spec.data_uri + (model.removeprefix(variables.MOUNT).strip("/") if spec.data_uri.endswith("/") else "")
    elif not model.startswith(("s3://", "/")):
        return _on_hub(model, spec)
    if not (aws and uri.startswith("s3://")):
        console.say(f"{uri} cannot be read from here, so whether the model fits is not checked.")
        return Weights()
    try:
        return _in_s3(aws, uri, mounted)._replace(container_fetches=not mounted)
    except ClientError as error:
        raise Problem(f"{uri} cannot be read ({errors.message(error)}); {_UNCHECKED}") from error


def _in_s3(aws: Aws, uri: str, mounted: bool) -> Weights:
    bucket, key = split_uri(uri)
    if key.endswith((".tar.gz", ".tgz", ".tar")):
        size = aws.call("s3", "head_object", Bucket=bucket, Key=key)["ContentLength"]
        console.say(f"{uri} is an archive, so its model's type, and whether it fits, are not checked.")
        return Weights(size)
    if key.endswith(".gguf"):
        if mounted and re.search(r"-\d{5}-of-\d{5}\.gguf$", key):
            raise Problem(
                f"{uri} is one part of a model, and SageMaker would copy no other: name a prefix that has all"
            )
        return _unchecked_gguf(uri, aws.call("s3", "head_object", Bucket=bucket, Key=key)["ContentLength"])
    prefix = key and key.rstrip("/") + "/"
    listed = aws.every("s3", "list_objects_v2", "Contents", Bucket=bucket, Prefix=prefix)
    sizes: Mapping[str, int] = {each["Key"].removeprefix(prefix): each["Size"] for each in listed}
    if mounted and (markers := [name for name in sizes if name.endswith("/") or not name]):
        raise Problem(f"SageMaker fails on the empty folder object s3://{bucket}/{prefix}{markers[0]}: delete that one")
    if _is_gguf(sizes):
        return _unchecked_gguf(uri, sum(sizes.values()))
    root = model_root(sizes, uri)

    def read(name: str) -> bytes:
        return bytes(aws.call("s3", "get_object", Bucket=bucket, Key=prefix + root + name)["Body"].read())

    needed = needed_files([name.removeprefix(root) for name in sizes if name.startswith(root)], read, uri)
    size = sum(sizes.values()) if mounted else sum(sizes[root + name] for name in needed)  # SageMaker copies all
    return Weights(size, _shape(needed, read, uri))


def _on_hub(model: str, spec: Spec) -> Weights:
    if spec.model.get("EnableNetworkIsolation"):
        raise Problem(f"the container has no network, so it cannot fetch {model}: pass a folder or s3:// as --model")
    model, _, wanted = model.partition(":")
    # With the container's token and not the user's, so that what passes here will pass there.
    token = variables.text(spec.environment, *variables.HUB_TOKEN) or False
    revision = variables.text(spec.environment, *variables.REVISION) or None

    def read(name: str) -> bytes:
        return Path(huggingface_hub.hf_hub_download(model, name, revision=revision, token=token)).read_bytes()

    try:
        info = huggingface_hub.model_info(model, revision=revision, token=token, timeout=30)
        names = [each.rfilename for each in info.siblings or []]
        if info.gated:  # a copy in this machine's cache would hide a refusal
            huggingface_hub.auth_check(model, token=token)
        if wanted or _is_gguf(names):
            return _unchecked_gguf(model, None)._replace(container_fetches=True)
        needed_files(names, read, model)
        shape = _shape(names, read, model)
    except Problem:
        raise
    except hub_errors.HFValidationError:
        raise Problem(f"the model {model!r} is not a folder, an s3:// address or a Hub id such as owner/name") from None
    except hub_errors.GatedRepoError:
        raise Problem(f"{model} is gated: accept its terms on the Hub, and pass --env HF_TOKEN") from None
    except hub_errors.RevisionNotFoundError:
        raise Problem(f"{model} has no revision {revision!r}") from None
    except hub_errors.RepositoryNotFoundError:
        raise Problem(f"{model} is not a folder and is not on the Hub; if it is private, pass --env HF_TOKEN") from None
    except Exception as error:  # the network, the disk, or the Hub itself
        cause = " ".join(str(error).split())
        raise Problem(f"{model} is not a folder and could not be read on the Hub ({cause}); {_UNCHECKED}") from error
    return Weights(2 * shape.parameters, shape, container_fetches=True)
