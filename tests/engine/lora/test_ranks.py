"""Adapters on a model that is split over two ranks."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from bench.server import Server
from mainstay.engine.attention.base import Span
from mainstay.engine.distributed.collectives import TensorParallelGroup
from mainstay.engine.distributed.tensor_parallel import TensorParallelRank
from mainstay.engine.lora.slots import AdapterLimits
from mainstay.engine.worker.worker import Batch, Worker, WorkerConfig
from tests.engine.checkpoints import Oracle, PatientLoader, config_of, on_device, read, save_tiny, source
from tests.engine.lora.peft_adapters import PeftOracle, stored, write_adapter

PROMPT = [5, 290, 7, 150, 151, 149]
VOCABULARY = 301  # so that the second rank's tables are padded
VARIANTS = {
    "dora": {"target_modules": r".*(_proj|embed_tokens|lm_head)", "use_dora": True},
    "replaced": {"modules_to_save": ["embed_tokens", "lm_head"]},
}


class Threads(TensorParallelGroup):
    """One of two ranks that are threads."""

    def __init__(self, rank, given, met):
        self.rank, self.given, self.met = rank, given, met

    def exchange(self, value):
        self.given[self.rank] = value
        self.met.wait()
        both = list(self.given)
        self.met.wait()
        return both

    def all_reduce(self, tensor):
        return sum(self.exchange(tensor.clone()))

    def all_gather(self, tensor):
        return torch.cat(self.exchange(tensor), -1)

    def all_reduce_min(self, number):
        return min(self.exchange(number))


def write_variants(base, folder):
    return {name: write_adapter(base, folder / name, **config) for name, config in VARIANTS.items()}


@pytest.mark.parametrize(
    ("family", "model_impl", "sizes"),
    [
        ("llama", "native", {"attention_bias": True, "mlp_bias": True, "num_key_value_heads": 1}),
        ("phi3", "native", {}),
        ("llama", "transformers", {"attention_bias": True, "mlp_bias": True}),
    ],
)
def test_two_ranks_give_peft_s_logits(tmp_path, family, model_impl, sizes):
    base = save_tiny(tmp_path / "base", family=family, vocab_size=VOCABULARY, **sizes)
    folders = list(write_variants(base, tmp_path).values())
    adapters, config = list(map(stored, folders)), config_of(base, 2, model_impl)
    models = [on_device(read(config, source(base), TensorParallelRank(rank, 2))) for rank in range(2)]
    given, met = [None, None], threading.Barrier(2, timeout=120)

    def logits(rank):
        limits = AdapterLimits(slots=2, max_rank=8, vocab_size=VOCABULARY)
        worker = Worker(models[rank], Threads(rank, given, met), 3, lambda: None, adapter_limits=limits)
        worker.open(WorkerConfig("in-place", 32, 3, 96))
        for slot, adapter in enumerate(adapters):
            worker.load_adapter(adapter, slot, 1 << 30)
            assert not PatientLoader(worker).finish_adapter().error
        spans = [Span(0, len(PROMPT), [page]) for page in range(3)]
        worker.forward(Batch(PROMPT * 3, spans, list(range(3 * len(PROMPT))), adapter_slots=[0, 1, None]))
        return worker.logits(0, 3 * len(PROMPT))

    with ThreadPoolExecutor(2) as threads:
        got, _ = threads.map(logits, range(2))
    oracles = [*(PeftOracle(base, folder) for folder in folders), Oracle(base)]
    wanted = torch.cat([oracle.logprobs(PROMPT) for oracle in oracles])
    torch.testing.assert_close(got[:, :VOCABULARY].log_softmax(-1), wanted, atol=2e-3, rtol=0)


@pytest.mark.slow
def test_a_server_of_two_ranks_with_more_adapters_than_slots_gives_peft_s_tokens(tmp_path, tokenizer):
    base = save_tiny(tmp_path / "base", attention_bias=True)
    tokenizer.save_pretrained(base)
    folders = write_variants(base, tmp_path)
    listed = ",".join(f"{name}={folder}" for name, folder in folders.items())
    flags = ["--dtype", "float32", "--num-shard", "2", "--max-loras", "1", "--lora-adapters", listed]
    with Server("--model-id", str(base), *flags, env={"MAINSTAY_HANG_SECONDS": "60"}) as server:

        def answer(name):
            parameters = {"max_new_tokens": 6, "ignore_eos": True, "details": True, "adapter_id": name}
            reply = server.call("/generate", {"inputs": PROMPT, "parameters": parameters})
            assert reply.status == 200, reply.body
            return [token["id"] for token in reply.json["details"]["tokens"]]

        oracles = {name: PeftOracle(base, folder) for name, folder in folders.items()} | {None: Oracle(base)}
        with ThreadPoolExecutor(6) as threads:
            answers = list(threads.map(answer, [*oracles] * 2))
        assert answers == [oracle.greedy(PROMPT, 6) for oracle in oracles.values()] * 2
        assert server.logged(level="ERROR") == []
