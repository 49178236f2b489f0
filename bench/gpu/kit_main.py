"""The kit's `__main__.py`: `python3 FOLDER` runs `bench.gpu` on the folder's own source and packages."""

import os
import runpy
import shutil
import sys
import tempfile
from pathlib import Path

if __name__ == "__main__":
    kit = Path(__file__).resolve().parent
    needed, found = (kit / "python-version").read_text(), f"{sys.version_info.major}.{sys.version_info.minor}"
    if found != needed:
        sys.exit(f"This kit is for Python {needed}, and this is {found}: make it with --python-version {found}")
    with tempfile.TemporaryDirectory() as packages:
        shutil.unpack_archive(kit / "packages.zip", packages)
        sys.path[:1] = [str(kit), packages]
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(kit), packages, os.environ.get("PYTHONPATH")]))
        runpy.run_module("bench.gpu", run_name="__main__", alter_sys=True)
