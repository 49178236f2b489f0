"""The fetch process reads a native model without torch, and makes the same of it as with torch."""

import subprocess
import sys

import pytest
from tokenizers import Tokenizer
from tokenizers.models import WordLevel

from mainstay.engine.models.families import FAMILIES
from mainstay.engine.protocol.config import EngineConfig
from mainstay.engine.protocol.model_info import ModelInfo
from mainstay.handler.protocol.shared_files import read
from tests.engine.checkpoints import save_tiny
from tests.engine.models.test_families import TINY
from tests.engine.starting import start

FETCH = """
import sys
from pathlib import Path
from types import SimpleNamespace

from mainstay.container.config import arguments
from mainstay.container.processes import fetch

fetch.start_adapters.AdapterStore = lambda files: None
for folder in sys.argv[1:]:
    files = {name: Path(folder, name) for name in ("tokenizer", "model_info", "engine_config")}
    for file in files.values():
        file.touch()
    settings, _ = arguments.parse([], {}, folder)
    fetch.run(SimpleNamespace(**files), SimpleNamespace(settings=settings))
assert "torch._C" not in sys.modules, "torch was imported"
"""


@pytest.mark.slow
def test_every_native_family(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")  # or a CUDA build of torch would be asked for the GPUs
    folders = [save_tiny(tmp_path / family, family=family, **TINY[family]) for family in FAMILIES]
    for folder in folders:
        Tokenizer(WordLevel({"a": 0, "b": 1, "c": 2}, "a")).save(str(folder / "tokenizer.json"))
    subprocess.run([sys.executable, "-c", FETCH, *folders], check=True)
    for folder in folders:
        expected = start(folder)
        config = read(folder / "engine_config", EngineConfig)
        assert (config.model_config, config.saved_dtype) == (expected.config.model_config, expected.config.saved_dtype)
        assert read(folder / "model_info", ModelInfo) == expected.info
