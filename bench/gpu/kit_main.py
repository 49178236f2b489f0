"""The kit's `__main__.py`: `python3 FOLDER` runs `bench.gpu` on the folder's own source and packages."""

import os
import sys
from pathlib import Path

if __name__ == "__main__":
    kit = Path(__file__).resolve().parent
    needed, found = (kit / "python-version").read_text(), f"{sys.version_info.major}.{sys.version_info.minor}"
    if found != needed:
        sys.exit(f"This kit is for Python {needed}, and this is {found}: make it with --python-version {found}")
    path = os.pathsep.join(filter(None, [str(kit), str(kit / "packages"), os.environ.get("PYTHONPATH")]))
    os.execve(
        sys.executable, [sys.executable, "-P", "-m", "bench.gpu", *sys.argv[1:]], {**os.environ, "PYTHONPATH": path}
    )
