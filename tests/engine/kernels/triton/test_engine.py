"""A whole model on the path that a GPU takes: Triton, fused kernels, padded static buffers and overlap."""

import pytest
import torch
from structlog.testing import capture_logs

from bench.server import Server
from mainstay.engine.attention.triton import TritonAttention
from mainstay.engine.device.hardware import Hardware
from mainstay.engine.distributed.collectives import TensorParallelGroup
from mainstay.engine.kernels import selection, selfcheck
from mainstay.engine.kernels.cpu import library
from mainstay.engine.kernels.triton import attention, fused
from mainstay.engine.layers.ops import Operators
from mainstay.engine.protocol.config import EngineConfig
from mainstay.engine.protocol.messages import Sampling
from mainstay.engine.worker.decode_graphs import DecodeGraphs
from mainstay.engine.worker.worker import Worker
from tests.engine.attention.ragged import shape_of
from tests.engine.checkpoints import Oracle, load, real_engine, save_tiny
from tests.engine.fakes import drain, ids, run, submit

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


def select(folder, notes, **given):
    decoder = load(folder)
    settings = EngineConfig(decoder.config, [], 300, 8, 0, 1, attention="triton", **given)
    with capture_logs() as lines:
        selected = selection.select(Worker(decoder, TensorParallelGroup(), 8, lambda: None), settings, notes)
    reasons = {line["kernel"]: line["reason"] for line in lines if line["log_level"] == "error"}
    assert selected.failed == tuple(reasons)
    return selected.worker_config, reasons


def test_a_triton_kernel_that_is_wrong_or_fails_gives_way_to_the_next(folder, tmp_path, monkeypatch):
    decode = attention.decode
    monkeypatch.setattr(attention, "decode", lambda q, k, v, table, n, *rest: decode(q, k, v, table, n - 1, *rest))
    monkeypatch.setattr(fused, "gated", lambda gate_up, gelu: 1 / 0)
    monkeypatch.setattr(fused, "add_norm", lambda x, delta, w, eps, _: torch.rms_norm(x + delta, w.shape, w, eps))
    layout, failed = select(folder, tmp_path)
    following = "native" if library.best() else "in-place"
    assert (layout.attention, layout.fused_kernels, layout.graph_rows) == (following, ("rotate_store",), ())
    assert failed.keys() == {"triton", "gated", "add_norm"}
    assert failed["gated"] == "ZeroDivisionError: division by zero"


@pytest.mark.parametrize("split", [False, True])
def test_a_triton_decode_that_is_wrong_only_on_long_contexts_is_caught(split, monkeypatch):
    decode, card = attention.decode, Hardware(torch.device("cpu"), torch.float32, capability=90, processors=4)

    def shortsighted(q, keys, values, table, lengths, parts, *rest):
        return decode(q, keys, values, table, lengths.clamp(max=128) if (parts > 1) == split else lengths, parts, *rest)

    monkeypatch.setattr(attention, "decode", shortsighted)
    assert selfcheck.error_of("triton", shape_of(1, 1, 64), card) > selfcheck.tolerance(torch.bfloat16)


def test_triton_serves_without_graphs_if_they_go_stale(folder, tmp_path, monkeypatch):
    fill = DecodeGraphs._fill
    monkeypatch.setattr(DecodeGraphs, "_fill", lambda graphs, spans, size: fill(graphs, [], size))
    layout, failed = select(folder, tmp_path)
    assert (layout.attention, layout.graph_rows, list(failed)) == ("triton", (), ["cuda-graphs"])


def test_a_server_on_triton_with_two_ranks_names_it_and_gives_transformers_tokens(folder, tokenizer):
    tokenizer.save_pretrained(folder)
    flags = ["--attention-backend", "triton", "--cuda-graphs", "2", "--overlap", "--num-shard", "2"]
    slow = {"MAX_BATCH_PREFILL_TOKENS": "8", "MAINSTAY_HANG_SECONDS": "60"}
    with Server("--model-id", str(folder), "--dtype", "float32", *flags, env=slow) as server:
        line = server.line("Connected")
        assert (line["attention"], line["graph_rows"], line["fused_kernels"]) == (
            "triton",
            [2],
            list(Operators._fields),
        )
        assert server.call("/info").json["attention"] == "triton"
        parameters = {"max_new_tokens": 5, "ignore_eos": True, "details": True}
        reply = server.call("/generate", {"inputs": [5, 290, 7], "parameters": parameters}).json
        assert [token["id"] for token in reply["details"]["tokens"]] == Oracle(folder).greedy([5, 290, 7], 5)
        assert server.logged(level="ERROR") == []
