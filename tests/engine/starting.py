"""The server's start in this process, from a model id and its variables to a loaded model."""

import random
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import msgspec
import pytest
import torch
from tokenizers import Tokenizer
from tokenizers.models import BPE

from mainstay.container.config import arguments
from mainstay.container.processes import fetch
from mainstay.engine.attention.base import Span
from mainstay.engine.distributed.collectives import TensorParallelGroup
from mainstay.engine.distributed.tensor_parallel import TensorParallelRank
from mainstay.engine.loader import load
from mainstay.engine.protocol.config import EngineConfig
from mainstay.engine.protocol.heartbeat import Heartbeat
from mainstay.engine.protocol.model_info import ModelInfo
from mainstay.engine.worker.worker import Batch, Worker, WorkerConfig
from tests.engine.checkpoints import CPU, ONLY_RANK, save_tiny
from tests.engine.models.test_families import Ranks

PROMPT = random.Random(0).choices(range(280), k=40)


def save_model(folder, **changes):
    """A tiny checkpoint with a tokenizer."""
    save_tokenizer(save_tiny(folder, **changes))
    return folder


def save_tokenizer(folder, tokens=300):
    Tokenizer(BPE({f"t{id}": id for id in range(tokens)}, [])).save(str(folder / "tokenizer.json"))


class Started(NamedTuple):
    config: EngineConfig
    info: ModelInfo
    tokenizer: Tokenizer

    def load(self, rank=ONLY_RANK, hardware=CPU):
        return load.load(self.config, None, rank, hardware, TensorParallelGroup(), Heartbeat(Heartbeat.blank(1)))

    def logprobs(self, ids=PROMPT):
        """Those of one forward pass, with a thread for each rank."""
        shards, ranks = self.config.shards, Ranks()
        models = [self.load(TensorParallelRank(rank, shards)) for rank in range(shards)]

        def logits(rank):
            group = TensorParallelGroup()
            if shards > 1:
                group.all_reduce = partial(ranks.all_reduce, rank)
            worker = Worker(models[rank], group, 1, lambda: None)
            worker.open(WorkerConfig("in-place", 32, 3, 96))
            worker.forward(Batch(ids, [Span(0, len(ids), [2, 0, 1])], list(range(len(ids)))))
            return worker.logits(0, len(ids))

        with ThreadPoolExecutor(shards) as threads:
            joined = torch.cat(list(threads.map(logits, range(shards))), -1)
        return joined[:, : self.config.model_config.vocab_size].log_softmax(-1)

    def assert_answers_as(self, oracle, ids=PROMPT):
        torch.testing.assert_close(self.logprobs(ids), oracle.logprobs(ids), atol=2e-3, rtol=0)


def start(model_id, **variables):
    """Run the fetch process on a CPU."""
    settings, _ = arguments.parse([], {name: str(value) for name, value in variables.items()}, str(model_id))
    written = {}
    with pytest.MonkeyPatch.context() as patch, tempfile.TemporaryDirectory() as folder:
        patch.setattr(fetch, "write", written.__setitem__)
        patch.setattr(fetch.gpus, "count", lambda: 0)
        patch.setattr(fetch.start_adapters, "AdapterStore", lambda files: None)  # which only LORA_ADAPTERS needs
        files = SimpleNamespace(tokenizer=Path(folder, "tokenizer.json"), model_info="info", engine_config="engine")
        fetch.run(files, SimpleNamespace(settings=settings))
        config = msgspec.json.decode(msgspec.json.encode(written["engine"]), type=EngineConfig)
        return Started(config, written["info"], Tokenizer.from_file(str(files.tokenizer)))
