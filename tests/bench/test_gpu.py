"""`bench.gpu` and its kit, rehearsed, so that they work on the day that they have a card."""

import copy
import json
import os
import shutil
import subprocess
import sys
from importlib.metadata import distribution

import pytest
import torch
from packaging.requirements import Requirement

from bench.gpu import findings, parts
from bench.server import wait_for
from tests import ROOT

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(torch.cuda.is_available(), reason="with a GPU, run the benchmark itself"),
]


def bench(*flags, module="bench.gpu"):
    return subprocess.run([sys.executable, "-m", module, *map(str, flags)], cwd=ROOT, capture_output=True, text=True)


def link_packages(names, packages):
    """Give a venv these of our own packages, and what they need."""
    for found in map(distribution, names):
        tops = {file.parts[0] for file in found.files} - {"..", "__pycache__"}
        if new := [top for top in tops if not (packages / top).exists()]:
            for top in new:
                (packages / top).symlink_to(found.locate_file(top))
            needs = map(Requirement, found.requires or [])
            link_packages([each.name for each in needs if not each.marker or each.marker.evaluate()], packages)


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    """The folder of a whole rehearsal, by a copy of the kit, in a venv that has only torch, Triton and transformers."""
    folder, version = tmp_path_factory.mktemp("kit"), f"{sys.version_info.major}.{sys.version_info.minor}"
    made = bench(folder / "made", "--python-version", version, module="bench.gpu.kit")
    assert made.returncode == 0, made.stdout + made.stderr
    shutil.move(folder / "made", folder / "copy")
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder / "bare"], check=True)
    link_packages(["torch", "triton", "transformers"], folder / f"bare/lib/python{version}/site-packages")
    python, env = folder / "bare/bin/python", os.environ | {"PYTHONPATH": ""}
    assert subprocess.run([python, "-c", "import mainstay"], cwd=folder, env=env, capture_output=True).returncode
    command = [python, "copy", "--rehearse", "--num-shard", "2", "--dtype", "float32", "--overlap"]
    done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return folder


@pytest.fixture
def report(results):
    return json.loads((results / "gpu-report.json").read_text())


def test_a_rehearsal_checks_measures_and_heals(report):
    tiny = report["models"]["tiny"]
    assert list(report["part_seconds"]) == list(parts.PARTS)
    assert tiny["kernels"]["errors"]["triton, with a window and a soft cap"] < 1e-4
    assert tiny["kernels"]["errors"]["flash-attn"].startswith("not run")
    assert max(tiny["kernels"]["errors"][f"quantized_product, {kind}"] for kind in ("uint4", "table4", "fp8")) < 1e-4
    errors = tiny["transformers"]["logprob_errors"]
    assert max(errors["prefill"], errors["decode"], errors["decode_among_streams"], errors["decode_after_heals"]) < 1e-3
    assert all(tiny["speed"][name]["over_transformers"] for name in ("decode_1", "decode_4", "prefill"))
    assert all(tiny["speed"][name]["over_16_bits"] for name in ("awq_1", "awq_4", "fp8_1", "fp8_4"))
    assert report["goals"]["tiny"]["awq"]["over_16_bits"] > 0
    heals = tiny["served"]["heals"]
    assert [(each["cause"], each["rank"]) for each in heals.values()] == [("crash", 1), ("hang", 1), ("crash", 1)]
    assert (tiny["loaded_heal"]["prompt_tokens"], tiny["loaded_heal"]["heals"]["kill"]["cause"]) == (2000, "crash")
    assert (len(tiny["ranks"]["pauses_ms"]), tiny["ranks"]["left_in_shm"]) == (10, [])
    traffic = tiny["traffic"]
    assert traffic["sampling"]["top_p_and_penalties"]["over_greedy"] > 0
    assert min(traffic["arrivals"]["slowdown"], traffic["long_request"]["slowdown"]) > 0


def test_each_part_keeps_its_server_s_log(results):
    for part, incidents in {"serve": 3, "ranks": 10, "traffic": 0, "heal": 1, "quantized": 0}.items():
        log = (results / f"gpu-{part}.log").read_text()
        assert ('"Connected"' in log, log.count('"Incident"')) == (True, incidents)


def test_a_server_that_cannot_start_leaves_its_reason_in_the_report_and_the_log(tmp_path):
    done = bench("--rehearse", "--part", "traffic", "--out", tmp_path / "report.json", "--attention-backend=flash-attn")
    [failure] = json.loads((tmp_path / "report.json").read_text())["failures"]
    assert done.returncode == 1
    assert all("flash-attn cannot be used" in each for each in (failure, (tmp_path / "gpu-traffic.log").read_text()))


def test_a_run_that_is_killed_leaves_what_it_had_measured(tmp_path):
    out = tmp_path / "report.json"
    command = [sys.executable, "-m", "bench.gpu", "--rehearse", "--part", "serve", "--out", out]
    with subprocess.Popen(command, cwd=ROOT, stderr=subprocess.DEVNULL) as run:
        try:
            wait_for(lambda: out.exists() and '"pool_tokens"' in out.read_text(), 300)
        finally:
            run.terminate()
    report = json.loads(out.read_text())
    assert (report["failures"], report["card"]["name"]) == (["tiny: served: it has not finished"], "cpu")


def test_each_kind_of_failure_reaches_the_report(report):
    tiny = {name: copy.deepcopy(report["models"]["tiny"][name]) for name in ("kernels", "served", "ranks")}
    tiny["kernels"]["errors"]["triton"] = 0.5
    tiny["served"] |= {"degraded": ["gated"], "incidents_at_start": ["killed by SIGSEGV"], "attention": "gather"}
    tiny["ranks"] |= {"left_in_shm": ["nccl-abcdef"], "graph_rows": [1]}
    tiny["transformers"] = {"logprob_errors": {"decode": float("nan")}, "error": "it ran out of time"}
    failures = findings.compose(report["card"] | {"name": "H100"}, {"tiny": tiny}, 2)["failures"]
    assert failures == [
        "tiny: kernels: triton is off the reference by 0.5",
        "tiny: served: gated failed its self-check",
        "tiny: served: an engine failed at the start: killed by SIGSEGV",
        "tiny: served: it served on gather, with no CUDA graphs",
        "tiny: served: the fault 'assert' was taken for a crash",
        "tiny: ranks: it left nccl-abcdef in /dev/shm",
        "tiny: transformers: it ran out of time",
        "tiny: transformers: the logprobs of decode are off transformers' by nan",
    ]


def test_shares_of_the_limits_for_the_8b():
    sizes = {"layers": 32, "hidden_size": 4096, "heads": 32, "kv_heads": 8, "head_size": 128, "vocab_size": 128256}
    weights = {"shape": sizes | {"tied_embeddings": False}, "layer_weights": 218_103_808}
    decode = {"1": {"tokens_per_s": 100, "context_tokens": 0}, "128": {"tokens_per_s": 12800, "context_tokens": 1000}}
    served = {"dtype": "bfloat16", "decode": decode, "prefill": {"tokens_per_s": 40_000, "prompt_tokens": 2048}}
    card = {"name": "H100", "memory_bytes_per_s": 3e12, "matrix_flops": 8e14}
    card |= {"pinned_copy_bytes_per_s": 5e10, "pageable_copy_bytes_per_s": 1e10}
    speed = findings.compose(card, {"8b": {"weights": weights, "served": served}}, 1)["models"]["8b"]["speed"]
    # 15.0 GB of weights in 10 ms; 16.8 GB of cache besides; 14.1 GFLOP a token.
    assert [speed[name]["share_of_limit"] for name in ("decode_1", "decode_128", "prefill")] == [0.5, 1.06, 0.705]
    assert speed["copy_of_the_weights_ms"] == {"pinned": 321, "pageable": 1606}


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "sees no GPU"),
        (["--rehearse", "--seconds", 0.01], "out of time"),
        (["--part", "ranks"], "--num-shard of 2"),
    ],
)
def test_it_says_why_it_cannot_start(flags, message, tmp_path):
    done = bench(*flags, "--out", tmp_path / "report.json")
    assert (done.returncode, message in done.stderr) == (2, True)
