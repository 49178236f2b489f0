"""Hints fit the way in which Mainstay was installed."""

import json
import re
import subprocess
import sys
from importlib import metadata

import pytest

from mainstay import VERSION, installation
from tests import ROOT

PIP = "/venv/python -m pip install"
GIT = {"url": "https://example.com/m.git", "vcs_info": {"vcs": "git", "commit_id": "abc"}}
FROM_GIT = "'mainstay[plot] @ git+https://example.com/m.git@abc'"


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Leaves what an installer would: its record of the source, its name, and its own file in the environment."""

    def install(record, installer="pip", marker="pyvenv.cfg"):
        info = tmp_path / "mainstay-0.dist-info"
        info.mkdir()
        (info / "INSTALLER").write_text(f"{installer}\n")
        if record:
            (info / "direct_url.json").write_text(json.dumps(record).replace("HERE", str(tmp_path)))
        (tmp_path / marker).touch()
        (tmp_path / "my clone/docs").mkdir(parents=True)
        (tmp_path / "my clone/docs/deploy.md").touch()
        (tmp_path / "m.whl").touch()
        monkeypatch.setattr(metadata, "distribution", lambda name: metadata.PathDistribution(info))
        monkeypatch.setattr(installation, "missing_packages", lambda extra: [] if extra == "serve" else [extra])
        monkeypatch.setattr(sys, "prefix", str(tmp_path))
        monkeypatch.setattr(sys, "executable", "/venv/python")

    return install


def local(name, **dir_info):
    return {"url": f"file://HERE/{name}", "dir_info": dir_info}


@pytest.mark.parametrize(
    ("how", "hint"),
    [
        ([local("my%20clone", editable=True)], f"run `{PIP} --editable 'HERE/my clone[plot]'`"),
        ([local("my%20clone")], f"run `{PIP} 'HERE/my clone[plot]'`"),
        ([local("m.whl")], f"run `{PIP} 'HERE/m.whl[plot]'`"),
        ([local("deleted.whl")], f"run `{PIP} '.[plot]'` in a clone of Mainstay"),
        ([None], f"run `{PIP} '.[plot]'` in a clone of Mainstay"),
        ([{"url": "https://example.com/m.whl"}], f"run `{PIP} 'mainstay[plot] @ https://example.com/m.whl'`"),
        ([GIT], f"run `{PIP} {FROM_GIT}`"),
        ([GIT, "uv"], f"run `uv pip install --python /venv/python --reinstall-package mainstay {FROM_GIT}`"),
        ([GIT, "pip", "pipx_metadata.json"], f"run `pipx install --force {FROM_GIT}`"),
        ([local("m.whl"), "uv", "uv-receipt.toml"], "run `uv tool install --reinstall 'HERE/m.whl[plot,serve]'`"),
        (
            [local("m.whl"), "pip", "mainstay-image"],
            "build an image from this one, with `RUN pip install 'HERE/m.whl[plot]'`",
        ),
    ],
)
def test_a_hint_names_the_source_and_the_installer(install, tmp_path, how, hint):
    install(*how)
    assert installation.install_hint("plot") == hint.replace("HERE", str(tmp_path))


@pytest.mark.parametrize(
    ("record", "page"),
    [
        (local("my%20clone"), "HERE/my clone/docs/deploy.md"),
        (local("m.whl"), "docs/deploy.md in Mainstay's repository"),
        (GIT, "docs/deploy.md in Mainstay's repository"),
    ],
)
def test_a_page_of_the_docs_is_named_with_its_place(install, tmp_path, record, page):
    install(record)
    assert installation.docs_page("deploy.md") == page.replace("HERE", str(tmp_path))


def test_every_page_that_a_hint_names_is_there():
    sources = [file for folder in ("container", "engine", "handler", "infra") for file in (ROOT / folder).rglob("*.py")]
    pages = {page for file in sources for page in re.findall(r"docs_page\(.([\w.-]+)", file.read_text())}
    assert "deploy.md" in pages
    assert pages <= {file.name for file in (ROOT / "docs").iterdir()}


@pytest.mark.parametrize(
    ("tag", "heading", "error"),
    [
        (f"v{VERSION}", VERSION, ""),
        (VERSION, VERSION, f"its tag is v{VERSION}"),
        (f"v{VERSION}1", VERSION, f"its tag is v{VERSION}"),
        (f"v{VERSION}", "Unreleased", "CHANGELOG.md is 'Unreleased'"),
    ],
)
def test_a_release_needs_the_version_s_tag_and_heading(tmp_path, tag, heading, error):
    for name in (".ci", "mainstay"):
        (tmp_path / name).symlink_to(ROOT / name)
    (tmp_path / "CHANGELOG.md").write_text(f"# Changelog\n\n## {heading}\n\n## {VERSION}\n")
    checked = subprocess.run([tmp_path / ".ci/check-tag", tag], capture_output=True, text=True)
    assert (checked.returncode, error in checked.stderr) == (bool(error), True)
