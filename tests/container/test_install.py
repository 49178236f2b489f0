"""Installed as a package, away from the checkout, it serves."""

import shutil
import site
import subprocess
import sys
from pathlib import Path

import pytest

from bench.server import Server
from mainstay.container.config import settings_doc
from mainstay.engine.kernels.cpu import library
from tests import ROOT

OWN = "their-handler their-infra\n"


def run(*command, cwd=None):
    return subprocess.run(command, check=True, cwd=cwd, capture_output=True, text=True).stdout


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree as a commit, so that what is not yet committed is tested too."""
    folder = tmp_path_factory.mktemp("repository")
    shutil.copytree(
        ROOT,
        folder,
        symlinks=True,
        dirs_exist_ok=True,
        ignore=shutil.ignore_patterns(".*", "build", "*.egg-info", "__pycache__", "*.so"),
    )
    git = ("git", "-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false")
    for arguments in (["init"], ["add", "."], ["commit", "--message", "test"]):
        run(*git, *arguments, cwd=folder)
    return folder


def own_project(folder):
    """A user's project with our folders' names. Its `infra` has no __init__.py, so any installed one would win."""
    (folder / "infra").mkdir(parents=True)
    (folder / "infra/stack.py").write_text("NAME = 'their-infra'")
    (folder / "handler.py").write_text("NAME = 'their-handler'")
    return folder


@pytest.mark.parametrize("source", ["wheel", "git"])
@pytest.mark.slow
def test_it_serves(source, repository, tiny, tmp_path, monkeypatch):
    if source == "git":  # as on a machine with no compiler
        monkeypatch.setenv("CC", "no-such-compiler")
        monkeypatch.setenv("CXX", "no-such-compiler")
    requirement = f"git+{repository.as_uri()}"
    if source == "wheel":
        unzipped = shutil.copytree(repository, tmp_path / "unzipped", symlinks=True)
        for link in filter(Path.is_symlink, list((unzipped / "mainstay").iterdir())):  # as a zip archive leaves them
            target = str(link.readlink())
            link.unlink()
            link.write_text(target)
        run(sys.executable, "-m", "build", "--outdir", tmp_path, unzipped)  # through an sdist
        [requirement] = tmp_path.glob("*.whl")
    python = tmp_path / "venv/bin/python"
    run(sys.executable, "-m", "venv", "--without-pip", tmp_path / "venv")
    run(sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", requirement)
    bare = subprocess.run([python.with_name("mainstay"), "serve"], capture_output=True, text=True)
    [line] = bare.stderr.splitlines()
    origin = repository if source == "git" else requirement
    assert (bare.returncode, "torch" in line, str(origin) in line) == (2, True, True)
    assert {"serve", "deploy", "local"} <= set(run(python.with_name("mainstay"), "--help").split())
    # Borrow the dependencies. A folder added so has its own .pth files skipped, the checkout's among them.
    [packages] = tmp_path.glob("venv/lib/*/site-packages")
    (packages / "borrowed.pth").write_text(site.getsitepackages()[0])
    assert run(python, "-P", "-c", "from mainstay import engine; print(engine.__file__)").startswith(str(packages))
    assert {path.name.partition("-")[0] for path in packages.iterdir()} == {"mainstay", "borrowed.pth"}
    project = own_project(tmp_path / "project")
    assert run(python, "-c", "import handler, infra.stack; print(handler.NAME, infra.stack.NAME)", cwd=project) == OWN
    assert run(python.with_name("mainstay"), "deploy", "--help", cwd=project)
    env = {"PYTHONPATH": str(project)}
    with Server("--model-id", str(tiny), command=[python.with_name("mainstay")], cwd=project, env=env) as server:
        reply = server.call("/invocations", {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 3})
        assert reply.json["usage"]["completion_tokens"] == 3
        compiled = source == "wheel" and library.best()
        assert server.call("/info").json["attention"] == ("native" if compiled else "in-place")


def test_the_settings_page_is_up_to_date():
    assert (ROOT / "docs/settings.md").read_text() == settings_doc.page(), "run `make settings-doc`"
