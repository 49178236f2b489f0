"""Crash notes tell an engine what killed the one before it.

A note is made before something that may kill the process, such as a kernel's first run, and is removed after it.
"""

from pathlib import Path
from typing import Protocol


class Note(Protocol):
    """One note. An empty file will do."""

    def exists(self) -> bool: ...

    def touch(self) -> None: ...

    def unlink(self) -> None: ...


class CrashNotes(Protocol):
    """The notes, by name. A folder will do."""

    def __truediv__(self, name: str, /) -> Note: ...


class FileNotes:
    """Notes in a single file. It is only appended to, so a kill at any moment leaves the others whole."""

    def __init__(self, path: Path) -> None:
        self._path = path

    def __truediv__(self, name: str) -> Note:
        return _FileNote(self._path, name)


class _FileNote:
    def __init__(self, path: Path, name: str) -> None:
        self._path = path
        self._made = f"+{name}"
        self._removed = f"-{name}"

    def exists(self) -> bool:
        lines = self._path.read_text().splitlines()
        return lines.count(self._made) > lines.count(self._removed)

    def touch(self) -> None:
        if not self.exists():
            self._append(self._made)

    def unlink(self) -> None:
        self._append(self._removed)

    def _append(self, line: str) -> None:
        with self._path.open("a") as file:
            file.write(f"{line}\n")
