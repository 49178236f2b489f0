"""`python -m bench.gpu`, rehearsed, so that it works on the day that it has a card."""

import copy
import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from bench.gpu import findings

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(torch.cuda.is_available(), reason="with a GPU, run the benchmark itself"),
]


def bench(*flags):
    command = [sys.executable, "-m", "bench.gpu", *map(str, flags)]
    return subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    out = tmp_path_factory.mktemp("report") / "report.json"
    done = bench("--rehearse", "--num-shard", 2, "--dtype", "float32", "--overlap", "--out", out)
    assert done.returncode == 0, done.stdout + done.stderr
    return json.loads(out.read_text())


def test_a_rehearsal_checks_measures_and_heals(report):
    tiny = report["models"]["tiny"]
    assert tiny["kernels"]["errors"]["triton, with a window and a soft cap"] < 1e-4
    assert tiny["kernels"]["errors"]["flash-attn"].startswith("not run")
    assert max(tiny["transformers"]["logprob_errors"].values()) < 1e-3
    assert all(tiny["speed"][name]["over_transformers"] for name in ("decode_1", "decode_4", "prefill"))
    assert max(tiny["kernels"]["errors"][f"quantized_product, {kind}"] for kind in ("uint4", "table4", "fp8")) < 1e-4
    assert report["goals"]["tiny"]["awq"]["over_16_bits"] > 0
    heals = tiny["served"]["heals"]
    assert [(each["cause"], each["rank"]) for each in heals.values()] == [("crash", 1), ("hang", 1), ("crash", 1)]


def test_each_kind_of_failure_reaches_the_report(report):
    tiny = copy.deepcopy(report["models"]["tiny"])
    del tiny["speed"]
    tiny["kernels"]["errors"]["triton"] = 0.5
    tiny["served"]["failed_self_checks"] = ["gated"]
    tiny["transformers"] = {"logprob_errors": {"decode": float("nan")}, "error": "it ran out of time"}
    failures = findings.compose(report["card"] | {"name": "H100"}, {"tiny": tiny}, 2)["failures"]
    assert failures == [
        "tiny: transformers: it ran out of time",
        "tiny: triton is off the reference by 0.5",
        "tiny: gated failed its self-check",
        "tiny: the logprobs of decode are off transformers' by nan",
        "tiny: the fault 'assert' was taken for a crash",
    ]


def test_shares_of_the_limits_for_the_8b():
    sizes = {"layers": 32, "hidden_size": 4096, "heads": 32, "kv_heads": 8, "head_size": 128, "vocab_size": 128256}
    kernels = {"shape": sizes | {"tied_embeddings": False}, "layer_weights": 218_103_808}
    decode = {"1": {"tokens_per_s": 100, "context_tokens": 0}, "128": {"tokens_per_s": 12800, "context_tokens": 1000}}
    served = {"dtype": "bfloat16", "decode": decode, "prefill": {"tokens_per_s": 40_000, "prompt_tokens": 2048}}
    card = {"name": "H100", "memory_bytes_per_s": 3e12, "matrix_flops": 8e14}
    card |= {"pinned_copy_bytes_per_s": 5e10, "pageable_copy_bytes_per_s": 1e10}
    parts = {"kernels": kernels, "served": served, "transformers": {}}
    speed = findings.compose(card, {"8b": parts}, 1)["models"]["8b"]["speed"]
    # 15.0 GB of weights in 10 ms; 16.8 GB of cache besides; 14.1 GFLOP a token.
    assert [speed[name]["share_of_limit"] for name in ("decode_1", "decode_128", "prefill")] == [0.5, 1.06, 0.705]
    assert speed["copy_of_the_weights_ms"] == {"pinned": 321, "pageable": 1606}


@pytest.mark.parametrize(
    ("flags", "message"), [([], "sees no GPU"), (["--rehearse", "--seconds", 0.01], "out of time")]
)
def test_it_says_why_it_cannot_start(flags, message, tmp_path):
    done = bench(*flags, "--out", tmp_path / "report.json")
    assert (done.returncode, message in done.stderr) == (2, True)
