"""Finds the files that `pip install` compiled from csrc/, and refuses those of any other source.

A pull changes the source and the Python that calls it, but not the build. An old build would skip the operations that
it does not know and misread the others, with no error. So each build holds a copy of its source: see csrc/program.cpp.
"""

from pathlib import Path

from mainstay import installation
from mainstay.engine.protocol.errors import StartError

FOLDER = Path(__file__).parent


def find(name: str) -> Path | None:
    """Return the file of a build, or None if it was never compiled. An old file beside a current one is ignored."""
    files = sorted(FOLDER.glob(f"_{name}.*so"))
    current = next(filter(_is_current, files), None)
    if files and not current:
        raise StartError(
            f"the CPU kernels are out of date: {files[0]} was not built from the source beside it. To build them again,"
            f" install a C++ compiler and {installation.install_hint()}. Or pass --disable-custom-kernels"
        )
    return current


def _is_current(file: Path) -> bool:
    build = file.read_bytes()
    sources = [FOLDER / "csrc/program.cpp", *FOLDER.glob("csrc/*.h")]
    return all(b"\0" + source.read_bytes() + b"\0" in build for source in sources)
