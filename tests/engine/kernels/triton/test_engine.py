"""A whole model on the path that a GPU takes: Triton, fused kernels, padded static buffers and overlap."""

import pytest
import torch
from structlog.testing import capture_logs

from bench.server import Server
from mainstay.engine.attention.triton import TritonAttention
from mainstay.engine.device.hardware import Hardware
from mainstay.engine.distributed.collectives import TensorParallelGroup
from mainstay.engine.kernels import matmul, selection, selfcheck
from mainstay.engine.kernels.cpu import library
from mainstay.engine.kernels.cpu import lora as cpu_lora
from mainstay.engine.kernels.lora import LORA
from mainstay.engine.kernels.triton import attention, fused, sampling
from mainstay.engine.layers.ops import Operators
from mainstay.engine.lora import slots
from mainstay.engine.lora.batch import GraphAdapters
from mainstay.engine.lora.slots import AdapterLimits
from mainstay.engine.protocol.config import EngineConfig
from mainstay.engine.protocol.messages import Sampling
from mainstay.engine.sampling.operators import SAMPLER
from mainstay.engine.worker import cpu_graphs
from mainstay.engine.worker.decode_graphs import DecodeGraphs
from mainstay.engine.worker.state_runs import GraphRuns
from mainstay.engine.worker.worker import Worker, WorkerConfig
from tests.engine.attention.ragged import shape_of
from tests.engine.checkpoints import Oracle, load, real_engine, save_tiny
from tests.engine.fakes import drain, ids, run, submit
from tests.engine.models import hybrid

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(torch.cuda.is_available(), reason="these run the interpreter; a GPU has bench.gpu"),
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("tiny"), num_attention_heads=2, num_key_value_heads=1)


def test_triton_graphs_and_overlap_give_the_plain_path_s_tokens(folder, monkeypatch):
    decoder, sampled = load(folder), Sampling(temperature=1.2, top_p=0.9, repetition_penalty=1.3, seed=3)
    requests = [submit(range(20), 8), submit([7, 8], 13, sampled), submit(range(100, 106), 5), submit([9], 9)]
    plain = real_engine(decoder, back_end="reference")
    requests[3].stop_ids = frozenset(ids(run(plain, requests[3])[0])[2:3])
    wanted = [ids(events) for events in run(plain, *requests)]
    assert wanted[0] == Oracle(folder).greedy(requests[0].tokens, 8)

    replayed, replay = [], DecodeGraphs.run
    monkeypatch.setattr(DecodeGraphs, "run", lambda *given: (replayed.append(len(given[2])), replay(*given))[1])
    monkeypatch.setattr(TritonAttention, "graph_contexts", lambda attention, rows: (16,))  # as flash-attn has
    layout = {"fused_kernels": Operators._fields, "graph_rows": (1, 3)}
    engine = real_engine(decoder, pages=12, page_tokens=8, step_tokens=16, back_end="triton", overlap=True, **layout)
    engine.receive(0, requests)
    events = drain(engine)
    assert [ids(e for e in events if getattr(e, "ticket", 0) == each.ticket) for each in requests] == wanted
    assert set(replayed) == {1, 2, 3}  # 2 is padded, and 4 has no graph


def select(folder, notes, pack=matmul.packed, **given):
    decoder = load(folder, pack=pack)
    settings = EngineConfig(decoder.config, [], 300, 8, 0, 1, attention="triton", **given)
    with capture_logs() as lines:
        selected = selection.select(Worker(decoder, TensorParallelGroup(), 8, lambda: None), settings, notes)
    reasons = {line["kernel"]: line["reason"] for line in lines if line["log_level"] == "error"}
    assert selected.failed == tuple(reasons)
    return selected.worker_config, reasons


def test_a_triton_kernel_that_is_wrong_or_fails_gives_way_to_the_next(folder, tmp_path, monkeypatch):
    decode = attention.decode
    monkeypatch.setattr(attention, "decode", lambda q, *rest: decode(q / 2, *rest))
    monkeypatch.setattr(sampling, "draw", lambda weights, seeds, positions: weights.argmax(-1))
    monkeypatch.setattr(fused, "gated", lambda gate_up, gelu: 1 / 0)
    monkeypatch.setattr(fused, "add_norm", lambda x, delta, w, eps, _: torch.rms_norm(x + delta, w.shape, w, eps))
    layout, failed = select(folder, tmp_path)
    following = "native" if library.best() else "in-place"
    assert (layout.attention, layout.fused_kernels, layout.graph_rows) == (following, ("rotate_store",), ())
    assert failed.keys() == {"triton", "gated", "add_norm", SAMPLER}
    assert failed["gated"] == "ZeroDivisionError: division by zero"


@pytest.mark.parametrize(("kernel", "split"), [("decode", False), ("decode", True), ("prefill", True)])
def test_a_triton_kernel_that_is_wrong_only_on_long_contexts_is_caught(kernel, split, monkeypatch):
    right = getattr(attention, kernel)
    card = Hardware(torch.device("cpu"), torch.float32, capability=90, processors=4)

    def wrong(q, out, pages, division, *rest):
        right(q, out, pages, division, *rest)
        helper_counts = division.helper_ends.diff(prepend=torch.zeros(1))
        out[division.tiles[(division.tiles[:, 3] > 40) & ((helper_counts > 0) == split), 1]] = 0

    monkeypatch.setattr(attention, kernel, wrong)
    assert selfcheck.error_of("triton", shape_of(1, 1, 64), card) > selfcheck.tolerance(torch.bfloat16)


def test_triton_serves_without_graphs_if_they_go_stale(folder, tmp_path, monkeypatch):
    fill = DecodeGraphs._fill
    monkeypatch.setattr(DecodeGraphs, "_fill", lambda graphs, spans, size: fill(graphs, [], size))
    layout, failed = select(folder, tmp_path)
    assert (layout.attention, layout.graph_rows, list(failed)) == ("triton", (), ["cuda-graphs"])


@pytest.mark.parametrize("goes_stale", [False, True])
def test_only_the_adapters_lose_their_graphs_if_those_go_stale(folder, tmp_path, monkeypatch, goes_stale):
    fill = GraphAdapters.fill
    if goes_stale:  # they keep the rows of their first batch
        monkeypatch.setattr(GraphAdapters, "fill", lambda own, *given: own._tiles.any() or fill(own, *given))
    worker = Worker(load(folder), TensorParallelGroup(), 8, lambda: None, adapter_limits=AdapterLimits(1, 8, 300))
    has_native = worker.model.hardware.has_native
    if has_native:  # the interpreter is slow, so the compiled kernels stand in for Triton's
        monkeypatch.setattr(selection, "_ON_A_GPU", ("native",))
        monkeypatch.setattr(slots, "triton_kernel", lambda: cpu_lora.KERNEL)
        monkeypatch.setattr(cpu_graphs, "capturer", lambda *_: None)  # or the eager steps would go stale too
    monkeypatch.setattr(selfcheck, "passes", lambda kernel, *_: kernel in ("native" if has_native else "triton", LORA))
    settings = EngineConfig(worker.model.config, [], 300, 8, 0, 1, attention="triton", graph_rows=(3,))
    chosen, failed = selection.select(worker, settings, tmp_path)
    assert (chosen.graph_rows, chosen.fused_kernels) == ((3,), () if goes_stale else (LORA,))
    assert ("lora-graphs" in failed, worker.adapters.residents) == (goes_stale, {})


@pytest.mark.parametrize("lost", [{}, {"source": 0}, {"targets": ()}], ids=str)
def test_the_check_of_graphs_sees_states_that_are_not_read_or_not_saved(monkeypatch, lost):
    fill = GraphRuns.fill
    monkeypatch.setattr(
        GraphRuns, "fill", lambda own, runs, size: fill(own, [run._replace(**lost) for run in runs], size)
    )
    model = hybrid.HybridModel(hybrid.CONV, hybrid.window(3), hybrid.SCAN, hybrid.FULL)
    worker = Worker(model, TensorParallelGroup(), 8, lambda: None)
    assert selection._graphs_pass(worker, WorkerConfig("triton", 32, 3, 96)) == (not lost)


def test_a_hybrid_with_experts_gets_their_kernels_and_graphs_and_gives_transformers_tokens(tmp_path, monkeypatch):
    monkeypatch.setattr(selfcheck, "_LONG_TOKENS", 2)  # the interpreter is slow
    sizes = {"num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": 16, "num_experts": 4}
    sizes |= {"num_experts_per_tok": 2, "moe_intermediate_size": 32, "shared_expert_intermediate_size": 32}
    sizes |= {
        "linear_num_key_heads": 1,
        "linear_num_value_heads": 2,
        "linear_key_head_dim": 8,
        "linear_value_head_dim": 8,
    }
    folder = save_tiny(tmp_path, family="qwen3_next", layer_types=["linear_attention", "full_attention"], **sizes)
    chosen, failed = select(folder, tmp_path, pack=matmul.plain, graph_rows=(3,))
    assert (chosen.fused_kernels, chosen.graph_rows, failed) == (
        ("causal_conv", "delta_rule", "grouped_product", SAMPLER),
        (3,),
        {},
    )
    kernels = {"back_end": "triton", "fused_kernels": chosen.fused_kernels, "graph_rows": chosen.graph_rows}
    engine = real_engine(load(folder, pack=matmul.plain), step_tokens=8, graph_tokens=(8,), **kernels)
    assert engine.runner.worker.capture_mixed_graph()
    prompts = [list(range(5, 16)), [7, 8]]
    answers = run(engine, *(submit(prompt, 4) for prompt in prompts))
    assert list(map(ids, answers)) == [Oracle(folder).greedy(prompt, 4) for prompt in prompts]


def test_a_server_on_triton_with_two_ranks_names_it_and_gives_transformers_tokens(folder, tokenizer):
    tokenizer.save_pretrained(folder)
    flags = ["--attention-backend", "triton", "--cuda-graphs", "2", "--overlap", "--num-shard", "2"]
    slow = {"MAX_BATCH_PREFILL_TOKENS": "8", "MAINSTAY_HANG_SECONDS": "60"}
    with Server("--model-id", str(folder), "--dtype", "float32", *flags, env=slow) as server:
        line = server.line("Connected")
        assert (line["attention"], line["graph_rows"], line["fused_kernels"]) == (
            "triton",
            [2],
            [*Operators._fields, SAMPLER],
        )
        assert server.call("/info").json["attention"] == "triton"
        parameters = {"max_new_tokens": 5, "ignore_eos": True, "details": True}
        reply = server.call("/generate", {"inputs": [5, 290, 7], "parameters": parameters}).json
        assert [token["id"] for token in reply["details"]["tokens"]] == Oracle(folder).greedy([5, 290, 7], 5)
        sampled = {"temperature": 0.8, "top_p": 0.9, "repetition_penalty": 1.5, "presence_penalty": 1.0, "seed": 3}
        reply = server.call("/generate", {"inputs": [5, 290, 7], "parameters": parameters | sampled}).json
        [on_one_rank] = run(real_engine(load(folder)), submit([5, 290, 7], 5, Sampling(**sampled)))
        assert [token["id"] for token in reply["details"]["tokens"]] == ids(on_one_rank)
        assert server.logged(level="ERROR") == []
