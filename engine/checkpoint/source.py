"""Where a model is asked for, what the settings change of it, and where it was found."""

import glob
from collections.abc import Callable, Sequence
from pathlib import Path, PurePosixPath
from typing import NamedTuple


class ModelSource(NamedTuple):
    """The settings that say where a model is."""

    model_id: str
    revision: str | None = None
    cache_dir: str | None = None
    weights_dir: str | None = None  # holds a Hub model's safetensors files, in place of the cache
    read_token: Callable[[], str | None] = lambda: None  # called only for a model on the Hub
    # The rest is for a model that is, or comes with, an adapter.
    base_model: str | None = None
    base_pin: str | None = None
    merge_adapter: bool | None = None
    ignores_inner_adapters: bool = False  # those in subfolders are there for requests to name
    sees_server_paths: bool = True  # not so for `deploy`, when it reads a model that is not on its machine


def _read_file(path: str) -> bytes | None:
    return Path(path).expanduser().read_bytes()


class ConfigOverrides(NamedTuple):
    """The settings that take the place of a checkpoint's own."""

    chat_template: str | None = None  # a path, or the text
    tokenizer_config_path: str | None = None
    rope_scaling: str | None = None
    rope_factor: float | None = None
    rope_parameters: str = "{}"  # a JSON object
    max_total_tokens: int | None = None
    language_model_only: bool = False
    mm_processor_kwargs: str = "{}"  # a JSON object
    read_file: Callable[[str], bytes | None] = _read_file  # `deploy`'s gives None for a file that it cannot see

    @property
    def has_template_text(self) -> bool:
        """Return whether `chat_template` is no path. It is told as vLLM tells it."""
        return any(character in (self.chat_template or "") for character in "{}\n")

    @property
    def paths(self) -> list[str]:
        """Return the files that these settings name."""
        template_path = None if self.has_template_text else self.chat_template
        return [path for path in (template_path, self.tokenizer_config_path) if path]


def read_range(file: str, start: int, size: int) -> bytes:
    with Path(file).open("rb") as stream:
        stream.seek(start)
        return stream.read(size)


class ModelLocation(NamedTuple):
    """A model's local folder, which may not have its weights yet."""

    folder: Path
    sha: str | None = None  # its commit, if it is from the Hub
    pipeline_tag: str | None = None
    fetch: Callable[[list[str]], object] = lambda patterns: None  # downloads the files that match into the folder
    gguf: Sequence[str] = ()  # the files of a GGUF model, relative to the folder
    weights_dir: str | None = None  # as in `ModelSource`
    paths: Sequence[str] = ()  # all that there is to fetch, relative to the folder
    read_range: Callable[[str, int, int], bytes] = read_range  # `deploy` fetches only a weight file's header
    adapter: "ModelLocation | None" = None  # the one to merge into this model

    def subfolder(self, path: PurePosixPath) -> "ModelLocation":
        """Return the location of a folder inside this one."""
        if not path.parts:
            return self
        prefix = f"{path}/"
        return self._replace(
            folder=self.folder / path,
            fetch=lambda patterns: self.fetch([glob.escape(prefix) + pattern for pattern in patterns]),
            paths=[each.removeprefix(prefix) for each in self.paths if each.startswith(prefix)],
        )

    @property
    def folders(self) -> list[Path]:
        """Return where a tokenizer, a template or a generation config is looked for: first with the adapter."""
        return [self.adapter.folder, self.folder] if self.adapter else [self.folder]
