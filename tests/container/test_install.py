"""Installed as a package, away from the checkout, it serves."""

import shutil
import site
import subprocess
import sys

import pytest

from bench.server import Server
from container.config import settings_doc
from engine.kernels.cpu import library
from tests import ROOT


def run(*command, cwd=None):
    return subprocess.run(command, check=True, cwd=cwd, capture_output=True, text=True).stdout


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree as a commit, so that what is not yet committed is tested too."""
    folder = tmp_path_factory.mktemp("repository")
    shutil.copytree(
        ROOT,
        folder,
        dirs_exist_ok=True,
        ignore=shutil.ignore_patterns(".*", "build", "*.egg-info", "__pycache__", "*.so"),
    )
    git = ("git", "-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false")
    for arguments in (["init"], ["add", "."], ["commit", "--message", "test"]):
        run(*git, *arguments, cwd=folder)
    return folder


@pytest.mark.parametrize("source", ["wheel", "git"])
@pytest.mark.slow
def test_it_serves(source, repository, tiny, tmp_path, monkeypatch):
    if source == "git":  # as on a machine with no compiler
        monkeypatch.setenv("CC", "no-such-compiler")
        monkeypatch.setenv("CXX", "no-such-compiler")
    requirement = f"git+{repository.as_uri()}"
    if source == "wheel":
        run(sys.executable, "-m", "build", "--wheel", "--outdir", tmp_path, repository)
        [requirement] = tmp_path.glob("*.whl")
    python = tmp_path / "venv/bin/python"
    run(sys.executable, "-m", "venv", "--without-pip", tmp_path / "venv")
    run(sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", requirement)
    bare = subprocess.run([python.with_name("mainstay"), "serve"], capture_output=True, text=True)
    [line] = bare.stderr.splitlines()
    assert (bare.returncode, "torch" in line, "pip install '.[serve]'" in line) == (2, True, True)
    assert {"serve", "deploy", "local"} <= set(run(python.with_name("mainstay"), "--help").split())
    # Borrow the dependencies. A folder added so has its own .pth files skipped, the checkout's among them.
    [packages] = tmp_path.glob("venv/lib/*/site-packages")
    (packages / "borrowed.pth").write_text(site.getsitepackages()[0])
    assert run(python, "-P", "-c", "import engine; print(engine.__file__)").startswith(str(packages))
    with Server("--model-id", str(tiny), command=[python.with_name("mainstay")], cwd=tmp_path) as server:
        reply = server.call("/invocations", {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 3})
        assert reply.json["usage"]["completion_tokens"] == 3
        compiled = source == "wheel" and library.best()
        assert server.call("/info").json["attention"] == ("native" if compiled else "in-place")


def test_the_settings_page_is_up_to_date():
    assert (ROOT / "docs/settings.md").read_text() == settings_doc.page(), "run `make settings-doc`"
