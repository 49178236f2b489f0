"""Downloads a model from the Hugging Face Hub.

The cache, the offline fallback, and the timeouts and retries of files are `huggingface_hub`'s own. Each piece here that
wraps it says what the library lacks.
"""

import errno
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
from mainstay.engine.checkpoint.model_files import ANY_WEIGHTS, INDEX, SMALL
from mainstay.engine.checkpoint.progress import Meter
from mainstay.engine.checkpoint.source import ModelLocation, ModelSource
from mainstay.engine.protocol.errors import StartError

log = structlog.get_logger(target="fetch")


def locate_repository(source: ModelSource) -> ModelLocation:
    """Download all of a repository that is needed but its weights, and return its snapshot in the cache.

    owner/name:Q4_K_M names one of a repository's GGUF files, as it does for llama.cpp.
    """
    repository, _, wanted_gguf = source.model_id.partition(":")
    if "://" not in source.model_id:  # a URL stays whole, for the error that refuses it
        source = source._replace(model_id=repository)
    _TimeoutClient.install()
    folder = _download(source, SMALL)
    commit = folder.name
    info = _repository_info(source)
    source = source._replace(revision=commit)  # the branch may move before the weights are fetched

    may_fetch = True
    if info:
        paths = [file.rfilename for file in info.siblings or []]
    else:  # the Hub is out of reach, and the snapshot came from the cache
        paths = model_files.paths_below(folder)
        has_weights = any(model_files.matches(path, [*model_files.WEIGHTS, model_files.GGUF]) for path in paths)
        if wanted_gguf or not has_weights:
            paths = _cached_listing(source) or paths
        elif INDEX not in paths:  # nothing says that a shard is missing, and the library would retry for minutes
            may_fetch = False

    location = ModelLocation(
        folder,
        sha=commit,
        pipeline_tag=info.pipeline_tag if info else None,  # offline, TGI treats it as unknown too
        gguf=gguf_in_repository(repository, paths, wanted_gguf),
        weights_dir=source.weights_dir,
        paths=paths or model_files.paths_below(folder),
    )
    return location._replace(fetch=partial(_download, source)) if may_fetch else location


def gguf_in_repository(repository: str, paths: Iterable[str], wanted: str) -> list[str]:
    """Return the files of the repository's GGUF model, or none if its safetensors are to be served."""
    advice = f"name one by its type or its file, as in {repository}:Q4_K_M"
    return model_files.find_gguf(repository, paths, advice, wanted)


def _repository_info(source: ModelSource) -> huggingface_hub.ModelInfo | None:
    """Return the repository's pipeline tag and files, or None if the Hub does not give them.

    The library's cache cannot replace this call: it keeps no tag, and no listing that has an invalid Xet hash.
    """
    try:
        return huggingface_hub.model_info(source.model_id, revision=source.revision, token=source.read_token())
    except Exception:  # the cache may still serve, and a download will say what is wrong if it cannot
        return None


def _cached_listing(source: ModelSource) -> list[str]:
    """Return the repository's paths from the listing that a download leaves in the cache, if there is one."""
    try:
        files = huggingface_hub.get_cached_repo_tree(
            source.model_id, revision=source.revision, cache_dir=_cache_dir(source)
        )
    except errors.CachedRepoTreeNotFoundError:
        return []
    return [file.path for file in files]


def _cache_dir(source: ModelSource) -> str:
    """Return the cache to use. The library looks only in /data/hub, but older TGI images kept models in /data."""
    if source.cache_dir:
        return source.cache_dir
    repository_folder = "--".join(["models", *source.model_id.split("/")])
    for cache in (constants.HF_HUB_CACHE, constants.HF_HOME):
        if os.path.isdir(f"{cache}/{repository_folder}"):  # noqa: PTH112 (pathlib's raises where it may not look)
            return cache
    return constants.HF_HUB_CACHE


def _download(source: ModelSource, patterns: list[str]) -> Path:
    """Download the files that match, and return the snapshot's folder. A failure is told with its remedy."""
    model = f"the model {source.model_id!r}"
    download = partial(
        huggingface_hub.snapshot_download,
        source.model_id,
        revision=source.revision,
        cache_dir=_cache_dir(source),
        allow_patterns=patterns,
        ignore_patterns=list(model_files.NOT_SHARDS) if patterns == [ANY_WEIGHTS] else None,
        token=source.read_token(),
        tqdm_class=Meter,
    )
    try:
        return _retrying_commit_lookup(download, source.revision or constants.DEFAULT_REVISION)
    except errors.HFValidationError as error:
        raise StartError(f"{model} is not an s3:// address, and neither a folder nor a Hub id (owner/name)") from error
    except errors.GatedRepoError as error:
        raise StartError(f"{model} is gated: accept its terms on the Hub and set HF_TOKEN") from error
    except errors.RevisionNotFoundError as error:
        raise StartError(f"{model} has no revision {source.revision!r}") from error
    except errors.RepositoryNotFoundError as error:
        raise StartError(f"{model} is not a folder and was not found on the Hub; if private, set HF_TOKEN") from error
    except Exception as error:  # the network, the disk, or the Hub itself
        if isinstance(error, OSError) and error.errno in (errno.EACCES, errno.EROFS):
            return _from_read_only_cache(download, model, error)
        cause = " ".join(str(error.__cause__ or error).split())
        raise StartError(f"{model} is not a folder and could not be fetched from the Hub: {cause}") from error


def _retrying_commit_lookup(download: Callable[..., str], revision: str) -> Path:
    """Download, and retry the lookup of the revision's commit if the Hub is busy and the cache cannot serve.

    The library retries its listings and its files, but makes this first call only once, in `resolve_revision` too.
    """
    try:
        return Path(download())
    except errors.LocalEntryNotFoundError as error:
        if not isinstance(error.__cause__, errors.HfHubHTTPError):
            raise
        refusal = error.__cause__.response
        is_busy = refusal.status_code == 429 or refusal.status_code >= 500
        if not (is_busy and refusal.request.url.path.endswith(f"/revision/{revision}")):
            raise
    reply = http_backoff("GET", str(refusal.request.url), headers=refusal.request.headers)
    huggingface_hub.hf_raise_for_status(reply)
    folder = Path(download(revision=reply.json()["sha"]))
    ref = folder.parents[1] / "refs" / revision  # a download by commit leaves none, and an offline start needs it
    ref.parent.mkdir(parents=True, exist_ok=True)
    ref.write_text(folder.name)
    return folder


def _from_read_only_cache(download: Callable[..., str], model: str, write_error: OSError) -> Path:
    """Return the cached snapshot after a write has failed. A read-only cache may well hold all that is needed.

    The library falls back on its cache when the Hub fails, but not when the disk does.
    """
    try:
        folder = download(local_files_only=True)
    except OSError:
        advice = "set HUGGINGFACE_HUB_CACHE to a folder that is writable and has room"
        raise StartError(f"{model} could not be saved: {write_error}; {advice}") from write_error
    log.warning("The cache cannot be written, so it is used as it is", reason=str(write_error))
    return Path(folder)


class _TimeoutClient(httpx.Client):
    """An HTTP client that puts a timeout on the Hub's API calls, and makes no more of them once one has timed out.

    The library's own timeouts cover only files. It asks for commits and listings with `timeout=None`, which overrides
    a client's default, and it would retry a listing that timed out for minutes.
    """

    _gave_up_reason = ""  # on the class, since the library makes a new client after a failed connection

    @classmethod
    def install(cls) -> None:
        cls._gave_up_reason = ""
        hooks = huggingface_hub.get_session().event_hooks  # they enforce HF_HUB_OFFLINE
        huggingface_hub.set_client_factory(partial(cls, event_hooks=hooks, follow_redirects=True, timeout=None))

    def send(self, request: httpx.Request, **options: Any) -> httpx.Response:
        if request.extensions["timeout"]["read"]:  # a file
            return super().send(request, **options)
        if not self._gave_up_reason:
            seconds = 3 * constants.HF_HUB_ETAG_TIMEOUT
            request.extensions["timeout"] = httpx.Timeout(seconds).as_dict()
            try:
                return super().send(request, **options)
            except httpx.TimeoutException:
                _TimeoutClient._gave_up_reason = f"it did not answer within {seconds} s"
                log.warning("The Hub is silent, so only the cache's listing is used", seconds=seconds)
        raise errors.OfflineModeIsEnabled(self._gave_up_reason)  # the library turns to the cache, with no retry
