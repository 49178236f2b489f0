"""The LoRA kernel: its numbers, its self-check, and adapters on the path that a GPU takes."""

import pytest
import torch

from mainstay.engine.distributed.collectives import TensorParallelGroup
from mainstay.engine.kernels import selfcheck
from mainstay.engine.kernels.lora import LORA
from mainstay.engine.kernels.triton import lora
from mainstay.engine.lora.batch import GraphAdapters
from mainstay.engine.lora.slots import AdapterLimits
from mainstay.engine.worker.worker import Worker
from tests.engine.checkpoints import load, real_engine, save_tiny
from tests.engine.lora.test_against_peft import EVERYTHING, assert_as_peft, oracles_of, write_each

pytestmark = pytest.mark.slow
interpreted = pytest.mark.skipif(torch.cuda.is_available(), reason="these run the interpreter; a GPU has bench.gpu")


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    sizes = {"num_hidden_layers": 1, "num_attention_heads": 1, "num_key_value_heads": 1}
    return save_tiny(tmp_path_factory.mktemp("base"), attention_bias=True, **sizes)


@pytest.mark.parametrize("few_rows", [0, 256])
def test_deltas_of_ragged_sizes(card, few_rows, monkeypatch):
    monkeypatch.setattr(lora, "FEW_ROWS", few_rows)
    monkeypatch.setattr(lora, "SPLITS", 2)  # the interpreter is slow
    assert selfcheck.error_of_lora(card, [(300, (133, 7))], max_rank=20) <= selfcheck.tolerance(card.activations)


@interpreted
def test_the_self_check_sees_a_kernel_that_leaves_out_a_tile(base, monkeypatch):
    monkeypatch.setattr(lora, "SPLITS", 1)
    limits = AdapterLimits(slots=2, max_rank=8, vocab_size=300)
    worker = Worker(load(base), TensorParallelGroup(), 8, lambda: None, adapter_limits=limits)
    assert worker.passes_self_check(LORA, ())
    forgetful = lora.KERNEL._replace(add_deltas=lambda x, out, table, tiles: lora.add_deltas(x, out, table, tiles[1:]))
    monkeypatch.setattr(lora, "KERNEL", forgetful)
    assert not worker.passes_self_check(LORA, ())


@interpreted
def test_padded_graphs_and_overlap_give_peft_s_tokens(base, tmp_path, monkeypatch):
    monkeypatch.setattr(lora, "SPLITS", 1)
    filled, fill = [], GraphAdapters.fill
    monkeypatch.setattr(GraphAdapters, "fill", lambda *given: (filled.append(len(given[2])), fill(*given)))
    variants = {"DoRA": {"target_modules": EVERYTHING, "use_dora": True}, "plain": {"target_modules": ["v_proj"]}}
    adapters = write_each(base, tmp_path, variants)
    kernels = {"back_end": "triton", "fused_kernels": (LORA,), "graph_rows": (4,)}
    engine = real_engine(load(base), pages=8, overlap=True, loras=2, **kernels)
    assert_as_peft(engine, adapters, oracles_of(base, adapters), prompt=[5, 6, 7], tokens=4)
    assert len(set(filled)) > 1
