"""A model in a tar archive on this machine."""

import pytest

from mainstay.engine.protocol.errors import StartError
from tests.engine.checkpoint.test_sources import LITTER, MODEL, SHARDS, archive, contents, fetch, under


def test_it_is_unpacked_once_for_each_version(tmp_path):
    file, cache = tmp_path / "model.tar.gz", str(tmp_path / "cache")
    file.write_bytes(archive(under("job/", MODEL | LITTER)))
    folder, weights = fetch(file, huggingface_hub_cache=cache)
    assert (contents(folder), weights) == (MODEL, SHARDS)
    (folder / SHARDS[0]).write_text("kept")
    assert contents(fetch(file, huggingface_hub_cache=cache)[0])[SHARDS[0]] == "kept"
    file.write_bytes(archive(MODEL | {SHARDS[0]: "new"}))
    assert contents(fetch(file, huggingface_hub_cache=cache)[0])[SHARDS[0]] == "new"


@pytest.mark.parametrize(
    ("content", "message"),
    [(None, "there is no file"), (b"text", "not a whole tar archive"), (archive({"a.txt": ""}), "has no config.json")],
    ids=["missing", "no archive", "no model"],
)
def test_what_is_wrong_with_it_is_named_each_time(tmp_path, content, message):
    if content:
        (tmp_path / "model.tar.gz").write_bytes(content)
    for _ in range(2):
        with pytest.raises(StartError, match=message):
            fetch(tmp_path / "model.tar.gz", huggingface_hub_cache=str(tmp_path / "cache"))
