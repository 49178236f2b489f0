"""`/adapters` reads plain files under the allowed folders, and nothing else."""

import os

import pytest

from mainstay.handler.adapters.reading import MAX_CONFIG_BYTES, open_files
from mainstay.handler.errors import Forbidden

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"


@pytest.fixture
def root(tmp_path):
    for folder in ("allowed/a", "allowed-not/a"):
        (tmp_path / folder).mkdir(parents=True)
        for name in (CONFIG, WEIGHTS):
            (tmp_path / folder / name).write_text(name)
    return tmp_path


def read(root, src, allowed="allowed"):
    with open_files(f"{root}/{src}", [str(root / allowed)]) as files:
        return {name: file.read().decode() for name, file in files.items()}


def test_links_that_stay_inside_are_followed_as_a_hub_cache_needs(root):
    (root / "mount").symlink_to("allowed")
    (root / "allowed/a" / WEIGHTS).rename(root / "allowed/blob")
    (root / "allowed/a" / WEIGHTS).symlink_to("../blob")
    assert read(root, "allowed/a/../a/", allowed="mount") == {CONFIG: CONFIG, WEIGHTS: WEIGHTS}


def test_a_pickle_is_taken_only_where_there_are_no_safetensors(root):
    (root / "allowed/a/adapter_model.bin").write_text("")
    assert list(read(root, "allowed/a")) == [CONFIG, WEIGHTS]
    (root / "allowed/a" / WEIGHTS).unlink()
    assert list(read(root, "allowed/a")) == [CONFIG, "adapter_model.bin"]


def test_outside_the_error_does_not_show_what_is_there(root):
    (root / "allowed/link").symlink_to("../allowed-not/a")
    (root / "allowed/a" / WEIGHTS).unlink()
    (root / "allowed/a" / WEIGHTS).symlink_to(root / "allowed-not/a" / WEIGHTS)
    messages = set()
    for src in ("allowed-not/a", "nothing", "allowed/../allowed-not/a", "allowed/link", "allowed/a"):
        with pytest.raises(Forbidden, match="MAINSTAY_ADAPTER_FOLDERS") as raised:
            read(root, src)
        messages.add(str(raised.value))
    assert len(messages) == 1


@pytest.mark.parametrize(
    ("name", "make", "words"),
    [
        (WEIGHTS, os.mkfifo, "is not a plain file"),
        (WEIGHTS, os.mkdir, "is not a plain file"),
        (WEIGHTS, lambda path: None, f"has no {WEIGHTS}"),
        (WEIGHTS, lambda path: path.symlink_to(path), "symbolic links"),
        (CONFIG, lambda path: path.write_bytes(b" " * (MAX_CONFIG_BYTES + 1)), "has over"),
    ],
)
def test_what_is_no_such_file_is_refused_at_once(root, name, make, words):
    (root / "allowed/a" / name).unlink()
    make(root / "allowed/a" / name)
    with pytest.raises(OSError, match=words):
        read(root, "allowed/a")
