"""A build of the CPU kernels is used only with the source that it was made from."""

import shutil

import pytest

from mainstay.engine.kernels.cpu import build_files, library
from mainstay.engine.protocol.errors import StartError

pytestmark = pytest.mark.skipif(not library.best(), reason="the kernels were not compiled")


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """A copy of the real source and of its AVX2 build."""
    shutil.copytree(build_files.FOLDER / "csrc", tmp_path / "csrc")
    shutil.copy(build_files.find("avx2"), tmp_path / "_avx2.abi3.so")
    monkeypatch.setattr(build_files, "FOLDER", tmp_path)
    return tmp_path


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("program.cpp", lambda text: text.replace("case LORA", "case LORA + 1")),
        ("lora.h", lambda text: text + "\n"),
        ("linear.h", lambda text: text[:-10]),
        ("linear.h", lambda text: text[10:]),
        ("new.h", lambda text: "#pragma once\n"),
    ],
)
def test_a_build_is_refused_once_its_source_has_changed(folder, name, change):
    source = folder / "csrc" / name
    source.touch()
    assert [build.name for build in library.builds()] == ["avx2"]
    source.write_text(change(source.read_text()))
    with pytest.raises(StartError, match=r"out of date: .*_avx2.abi3.so .* install .*--disable-custom-kernels"):
        library.builds()


def test_an_old_file_that_a_new_install_left_behind_is_ignored(folder):
    for name in ("_avx2.a.so", "_avx2.cpython-311-x86_64-linux-gnu.so"):
        (folder / name).write_bytes(b"an older build")
    assert build_files.find("avx2") == folder / "_avx2.abi3.so"


def test_an_install_without_a_compiler_has_no_build(folder):
    (folder / "_avx2.abi3.so").unlink()
    assert library.builds() == []
