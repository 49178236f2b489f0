"""Makes a folder that runs `bench.gpu` on an offline machine with only Python, torch and transformers."""

import argparse
import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[2]
SOURCE = ("bench", "mainstay")  # the links in `mainstay` are copied as folders
MOST_BYTES = 60 * 10**6
# What torch and transformers bring with them, and what the benchmark never imports.
_THERE = {"huggingface-hub", "jinja2", "numpy", "safetensors", "tokenizers", "torch", "tqdm", "transformers"}
_UNUSED = {"aiohttp", "gguf"}
_PLATFORMS = [f"manylinux_2_{minor}_x86_64" for minor in range(17, 36)] + ["manylinux2014_x86_64"]
_MARK = "python-version"


def requirements() -> list[str]:
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    needed = [*project["dependencies"], *project["optional-dependencies"]["serve"]]
    return [each for each in needed if re.split(r"[^\w.-]", each)[0] not in _THERE | _UNUSED]


def make(folder: Path, python_version: str) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    (folder / _MARK).write_text(python_version)
    shutil.copy(Path(__file__).with_name("kit_main.py"), folder / "__main__.py")
    for name in SOURCE:
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__", "*.so"))
    options = ["--quiet", "--no-compile", "--no-warn-conflicts", "--only-binary=:all:", f"--target={folder}/packages"]
    options += [f"--constraint={ROOT}/constraints.txt", f"--python-version={python_version}"]
    options += [f"--platform={each}" for each in _PLATFORMS]
    subprocess.run([sys.executable, "-m", "pip", "install", *options, *requirements()], check=True)
    shutil.rmtree(folder / "packages/botocore/data")  # large, and read only for a call to AWS
    shutil.make_archive(str(folder / "packages"), "zip", folder / "packages")  # unpacked, they exceed `MOST_BYTES`
    shutil.rmtree(folder / "packages")


def main() -> int:
    parser = argparse.ArgumentParser("python -m bench.gpu.kit", description=__doc__, allow_abbrev=False)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--python-version", default="3.12", help="that of the machine with the GPU")
    given = parser.parse_args()
    if given.folder.exists() and not (given.folder / _MARK).exists():
        parser.error(f"{given.folder} exists and is no earlier kit, so it is not replaced")
    make(given.folder, given.python_version)
    size = sum(path.stat().st_size for path in given.folder.rglob("*") if path.is_file())
    print(f"The kit takes {size / 1e6:.0f} MB. Copy it to the machine, and there run: python3 {given.folder}")
    if size > MOST_BYTES:
        print(f"That is over its limit of {MOST_BYTES / 1e6:.0f} MB", file=sys.stderr)
    return int(size > MOST_BYTES)


if __name__ == "__main__":
    sys.exit(main())
