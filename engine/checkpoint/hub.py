"""Finds a model's files, in a folder, on S3 or on the Hugging Face Hub, and downloads only those that are needed."""

import errno
import glob
import json
import os
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

import huggingface_hub
import structlog
from huggingface_hub import constants, errors
from huggingface_hub.utils import http_backoff, httpx  # type: ignore[attr-defined]

from mainstay.engine.checkpoint import model_files
from mainstay.engine.checkpoint.model_files import ANY_WEIGHTS, INDEX, SINGLE, SMALL
from mainstay.engine.checkpoint.progress import Meter
from mainstay.engine.checkpoint.source import ModelLocation, ModelSource
from mainstay.engine.protocol.errors import StartError

log = structlog.get_logger(target="fetch")

_LFS_POINTER = b"version https://git-lfs"
# Enough for a copy of a Hub cache: models--owner--name/snapshots/COMMIT/config.json.
_DEPTHS = ("*", "*/*", "*/*/*", "*/*/*/*")


class _Client(httpx.Client):
    """The library asks for commits and listings with no timeout, and asks again for minutes after one."""

    silence = ""  # on the class, since the library makes a new client after a failed connection

    def send(self, request: httpx.Request, **options: Any) -> httpx.Response:
        if request.extensions["timeout"]["read"]:  # a file, which has the library's own limits
            return super().send(request, **options)
        if not _Client.silence:
            limit = 3 * constants.HF_HUB_ETAG_TIMEOUT
            request.extensions["timeout"] = httpx.Timeout(limit).as_dict()
            try:
                return super().send(request, **options)
            except httpx.TimeoutException:
                _Client.silence = f"it did not answer within {limit} s"
                log.warning("The Hub is silent, so only the cache's listing is used", seconds=limit)
        raise errors.OfflineModeIsEnabled(_Client.silence)  # the library turns to the cache, with no retry


def locate(settings: ModelSource) -> ModelLocation:
    """The model's folder, with everything in it but the weights."""
    name = settings.model_id
    try:
        if name.lower().startswith("s3://"):
            return _from_s3(settings)
        path = Path(os.path.expanduser(name))  # noqa: PTH111 (pathlib's raises for a user who has no home)
        if path.is_dir():
            return _in_folder(path.resolve(), name)
        if path.match(model_files.GGUF) and path.exists():
            return ModelLocation(path.absolute().parent, gguf=model_files.gguf_parts(path.name))
        if path.match(model_files.GGUF) and ":" not in name and len(path.parts) != 2:
            raise StartError(f"there is no file {name!r}; one on the Hub is named as owner/name:FILE")
        if path.exists():
            raise StartError(f"the model {name!r} is a file, and no .gguf; name the folder that holds its config.json")
    except OSError as error:
        raise _unreadable(error) from error
    return _from_hub(settings)


def weight_files(source: ModelLocation) -> list[str]:
    try:
        names = list(source.gguf) or _indexed(source.folder / INDEX)
        if source.weights_dir and not source.gguf:
            source = ModelLocation(Path(source.weights_dir))
            model_files.refuse_adapter(source.folder)
        paths = [source.folder / name for name in names or [SINGLE]]
        if not all(path.is_file() for path in paths):
            source.fetch([glob.escape(name) for name in names or [SINGLE]])
        if names and not source.gguf and not any(path.is_file() for path in paths):  # an index from before a merge
            source.fetch([SINGLE])
            paths = [source.folder / SINGLE] if (source.folder / SINGLE).is_file() else paths
        if not names and not paths[0].is_file():
            source.fetch([ANY_WEIGHTS])
            loose = model_files.loose_weights(path.name for path in source.folder.iterdir())
            paths = [source.folder / name for name in loose] or paths
        for path in paths:
            if not path.is_file():
                formats = "" if names else "; weights are read from safetensors or GGUF only, never from a pickle"
                raise StartError(f"{str(source.folder)!r} has no {path.name}{formats}")
            with path.open("rb") as file:  # safetensors reports a file that it may not read as missing
                if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
                    raise StartError(f"{path} is only a Git LFS pointer: run `git lfs pull` there")
    except OSError as error:
        raise _unreadable(error) from error
    return list(map(str, paths))


def _indexed(index: Path) -> list[str]:
    try:
        return sorted(set(json.loads(index.read_bytes())["weight_map"].values())) if index.exists() else []
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise StartError(f"{INDEX} is not a list of shards: {error!r}") from error


def _unreadable(error: OSError) -> StartError:
    return StartError(f"the model cannot be read by user {os.getuid()}: {error}")


def _below(folder: Path) -> list[str]:
    return [path.relative_to(folder).as_posix() for depth in _DEPTHS for path in folder.glob(depth)]


def _in_folder(folder: Path, model_id: str, advice: str = "name the file of one") -> ModelLocation:
    configured = any((folder / name).exists() for name in model_files.CONFIGS)
    paths = [path.name for path in folder.glob(ANY_WEIGHTS) if configured] or _below(folder)
    if gguf := model_files.find_gguf(model_id, paths, advice):
        return ModelLocation(folder, gguf=gguf)
    if configured:
        return ModelLocation(folder)
    inner = folder / model_files.find_model(model_id, paths)
    log.info("Found the model in a subfolder", folder=str(inner))
    return ModelLocation(inner)


def _from_s3(settings: ModelSource) -> ModelLocation:
    from mainstay.engine.checkpoint.s3 import Copy  # boto3 would slow every other start

    copy = Copy(settings.model_id, Path(settings.cache_dir or constants.HF_HUB_CACHE).expanduser())
    if copy.packed:
        copy.unpack()
        return _in_folder(copy.folder, settings.model_id, "pack only one")
    copy.fetch(SMALL)
    return ModelLocation(copy.folder, fetch=copy.fetch, gguf=copy.gguf)


def _from_hub(settings: ModelSource) -> ModelLocation:
    """owner/name:Q4_K_M names one of a repository's GGUF files, as it does for llama.cpp."""
    repository, _, wanted = settings.model_id.partition(":")
    if "://" not in settings.model_id:
        settings = settings._replace(model_id=repository)
    hooks, _Client.silence = huggingface_hub.get_session().event_hooks, ""
    huggingface_hub.set_client_factory(partial(_Client, event_hooks=hooks, follow_redirects=True, timeout=None))
    folder = _download(settings, settings.revision, SMALL)
    settled = False
    try:
        info = huggingface_hub.model_info(repository, revision=settings.revision, token=settings.read_token())
        tag, paths = info.pipeline_tag, [each.rfilename for each in info.siblings or []]
    except Exception:  # offline, and served from the cache: TGI treats the tag as unknown too
        tag, paths = None, _below(folder)
        if wanted or not any(model_files.matches(path, [ANY_WEIGHTS, model_files.GGUF]) for path in paths):
            paths = _listed(settings, folder.name) or paths
        else:  # with no index to say that a file is missing, asking for more would only wait through minutes of retries
            settled = INDEX not in paths
    source = ModelLocation(
        folder, folder.name, tag, gguf=gguf_in_repository(repository, paths, wanted), weights_dir=settings.weights_dir
    )
    return source if settled else source._replace(fetch=partial(_download, settings, folder.name))


def gguf_in_repository(repository: str, paths: Iterable[str], wanted: str) -> list[str]:
    advice = f"name one by its type or its file, as in {repository}:Q4_K_M"
    return model_files.find_gguf(repository, paths, advice, wanted)


def _listed(settings: ModelSource, commit: str) -> list[str]:
    """The listing that a download leaves in the cache."""
    try:
        files = huggingface_hub.get_cached_repo_tree(settings.model_id, revision=commit, cache_dir=_cache(settings))
    except errors.CachedRepoTreeNotFoundError:
        return []
    return [each.path for each in files]


def _cache(settings: ModelSource) -> str:
    """Older TGI images kept models in /data itself, newer ones in /data/hub."""
    if settings.cache_dir:
        return settings.cache_dir
    repository = "--".join(["models", *settings.model_id.split("/")])
    caches = (constants.HF_HUB_CACHE, constants.HF_HOME)
    return next((cache for cache in caches if os.path.isdir(f"{cache}/{repository}")), caches[0])  # noqa: PTH112


def _patiently(download: Callable[..., str], revision: str) -> Path:
    """The library retries every call to a busy Hub but the first, which asks for the revision's commit."""
    try:
        return Path(download())
    except errors.LocalEntryNotFoundError as error:  # so the cache cannot serve
        cause = error.__cause__
        if not isinstance(cause, errors.HfHubHTTPError):
            raise
        asked, status = cause.response.request, cause.response.status_code
        if (status != 429 and status < 500) or not asked.url.path.endswith(f"/revision/{revision}"):
            raise
    reply = http_backoff("GET", str(asked.url), headers=asked.headers)
    huggingface_hub.hf_raise_for_status(reply)
    folder = Path(download(revision=reply.json()["sha"]))
    ref = folder.parents[1] / "refs" / revision  # a download by commit leaves none, and an offline start needs it
    ref.parent.mkdir(parents=True, exist_ok=True)
    ref.write_text(folder.name)
    return folder


def _download(settings: ModelSource, revision: str | None, patterns: list[str]) -> Path:
    model, cache = f"the model {settings.model_id!r}", _cache(settings)
    download = partial(
        huggingface_hub.snapshot_download,
        settings.model_id,
        revision=revision,
        cache_dir=cache,
        allow_patterns=patterns,
        ignore_patterns=list(model_files.NOT_SHARDS) if patterns == [ANY_WEIGHTS] else None,
        token=settings.read_token(),
        tqdm_class=Meter,
    )
    try:
        return _patiently(download, revision or constants.DEFAULT_REVISION)
    except errors.HFValidationError as error:
        raise StartError(f"{model} is not an s3:// address, and neither a folder nor a Hub id (owner/name)") from error
    except errors.GatedRepoError as error:
        raise StartError(f"{model} is gated: accept its terms on the Hub and set HF_TOKEN") from error
    except errors.RevisionNotFoundError as error:
        raise StartError(f"{model} has no revision {revision!r}") from error
    except errors.RepositoryNotFoundError as error:
        raise StartError(f"{model} is not a folder and was not found on the Hub; if private, set HF_TOKEN") from error
    except Exception as error:  # the network, the disk, or the Hub itself
        if isinstance(error, OSError) and error.errno in (errno.EACCES, errno.EROFS):
            return _as_cached(download, model, error)
        cause = " ".join(str(error.__cause__ or error).split())
        raise StartError(f"{model} is not a folder and could not be fetched from the Hub: {cause}") from error


def _as_cached(download: Callable[..., str], model: str, error: OSError) -> Path:
    """A cache that is another user's, or read-only, may hold all that is needed."""
    try:
        folder = download(local_files_only=True)
    except OSError:
        advice = "set HUGGINGFACE_HUB_CACHE to a folder that is writable and has room"
        raise StartError(f"{model} could not be saved: {error}; {advice}") from error
    log.warning("The cache cannot be written, so it is used as it is", reason=str(error))
    return Path(folder)
