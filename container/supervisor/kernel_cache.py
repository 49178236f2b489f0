"""Keeps Triton's compiled kernels from one engine to the next, whatever is done to the temporary folder.

Triton needs a real folder, and writes that folder's path into its files. So it is given a descriptor's path, behind
which the folder can be exchanged for a new one, filled from a copy in memory.
"""

import os
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

from mainstay.container import linux

# Tried after TMPDIR. /dev/shm would not do: NCCL needs its room, and Triton may not load code from it.
OTHER_PARENTS = ("/tmp", "/var/tmp")


class KernelCache:
    """Triton's cache folder, at `path`, and a copy of its files in memory."""

    def __init__(self) -> None:
        self._descriptor = os.open(os.devnull, os.O_RDONLY)
        self._folder: Path | None = None
        self._saved: dict[Path, bytes] = {}
        self.path = linux.descriptor_path(self._descriptor)

    def save(self) -> None:
        """Copy what the first engine has compiled. Call it once that is ready."""
        if folder := self._folder:
            with suppress(OSError):  # then a replacement may have to compile again
                files = (path for path in folder.rglob("*") if path.is_file())
                self._saved = {path.relative_to(folder): path.read_bytes() for path in files}

    def restore(self) -> None:
        """Write the folder anew if it or a saved file is missing. Call it before an engine starts."""
        if self._is_intact():
            return
        for parent in (os.environ.get("TMPDIR") or "/tmp", *OTHER_PARENTS):
            with suppress(OSError):  # an engine on a CPU does without
                self._fill_new_folder(parent)
                return

    def close(self) -> None:
        self._remove_folder()
        os.close(self._descriptor)

    def _is_intact(self) -> bool:
        folder = self._folder
        return folder is not None and folder.exists() and all((folder / name).exists() for name in self._saved)

    def _fill_new_folder(self, parent: str) -> None:
        self._remove_folder()
        folder = self._folder = Path(tempfile.mkdtemp(prefix="mainstay-kernels-", dir=parent))
        try:
            for name, data in self._saved.items():
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                (folder / name).write_bytes(data)
        except OSError:
            self._remove_folder()
            raise
        opened = os.open(folder, os.O_RDONLY)
        os.dup2(opened, self._descriptor, inheritable=False)
        os.close(opened)

    def _remove_folder(self) -> None:
        if self._folder:
            shutil.rmtree(self._folder, ignore_errors=True)
        self._folder = None
