"""How this copy of Mainstay was installed, and the hints that depend on that.

Mainstay is on no package index, where its name may be a stranger's. So a hint names the folder, wheel or URL that the
installer recorded in `direct_url.json` (PEP 610).
"""

import json
import re
import shlex
import subprocess
import sys
from importlib import metadata
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

_EXTRAS = ("otlp", "plot", "quantize", "serve")
# The file that each of these leaves in the virtual environment. The Dockerfile writes the first.
_MARKERS = {"image": "mainstay-image", "pipx": "pipx_metadata.json", "uv tool": "uv-receipt.toml"}


class Installation(NamedTuple):
    """Where Mainstay came from, and what installed it."""

    installer: str = "pip"  # or uv, or a key of `_MARKERS`
    path: Path | None = None  # a folder or a wheel that is still there
    url: str | None = None  # a repository or an archive, as pip takes it
    is_editable: bool = False


def find() -> Installation:
    """Return what the installer recorded. A copy that runs without an install has no source."""
    try:
        distribution = metadata.distribution("mainstay")
    except metadata.PackageNotFoundError:
        return Installation()
    plain_installer = "uv" if (distribution.read_text("INSTALLER") or "").strip() == "uv" else "pip"
    installer = next((name for name, file in _MARKERS.items() if Path(sys.prefix, file).exists()), plain_installer)
    record = json.loads(distribution.read_text("direct_url.json") or "{}")
    url = record.get("url", "")
    if repository := record.get("vcs_info"):
        return Installation(installer, url=f"{repository['vcs']}+{url}@{repository['commit_id']}")
    if not url.startswith("file:"):
        return Installation(installer, url=url or None)
    from urllib.request import url2pathname  # it would slow every command's start

    path = Path(url2pathname(urlsplit(url).path))
    if not path.exists():
        return Installation(installer)
    return Installation(installer, path, is_editable=record.get("dir_info", {}).get("editable", False))


def missing_packages(extra: str) -> list[str]:
    """Return the packages of an extra that are not installed."""
    requirements = [line for line in metadata.requires("mainstay") or [] if line.endswith(f'extra == "{extra}"')]
    needed = [re.split(r"[^\w.-]", requirement)[0] for requirement in requirements]
    return [name for name in needed if not any(metadata.Distribution.discover(name=name))]


def install_hint(*extras: str) -> str:
    """Return advice, such as "run `...`", that installs this same Mainstay again with these extras."""
    installation = find()
    if installation.installer == "uv tool":  # it removes whatever its command does not name
        extras += tuple(extra for extra in _EXTRAS if extra not in extras and not missing_packages(extra))
    suffix = f"[{','.join(extras)}]" if extras else ""
    on_disk = f"{installation.path or '.'}{suffix}"
    requirement = f"mainstay{suffix} @ {installation.url}" if installation.url else on_disk
    installer_words = {
        "pip": [sys.executable, "-m", "pip", "install"],
        "uv": ["uv", "pip", "install", "--python", sys.executable, "--reinstall-package", "mainstay"],
        "uv tool": ["uv", "tool", "install", "--reinstall"],
        "pipx": ["pipx", "install", "--force"],
        "image": ["RUN", "pip", "install"],
    }[installation.installer]
    words = [*installer_words, *(["--editable"] if installation.is_editable else []), requirement]
    command = subprocess.list2cmdline(words) if sys.platform == "win32" else shlex.join(words)
    if installation.installer == "image":
        return f"build an image from this one, with `{command}`"
    if installation.url or installation.path:
        return f"run `{command}`"
    return f"run `{command}` in a clone of Mainstay"


def docs_page(name: str) -> str:
    """Return where to find a page of the docs, which an install does not copy."""
    installation = find()
    page = Path("docs", name)
    if installation.path and (installation.path / page).is_file():
        return str(installation.path / page)
    return f"{page.as_posix()} in Mainstay's repository"
