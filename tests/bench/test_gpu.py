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
    assert (
        max(tiny["kernels"]["errors"][f"triton, with {each}"] for each in ("sinks", "heads of 512", "latents")) < 1e-4
    )
    for operator in ("causal_conv", "delta_rule", "mamba2_scan"):
        assert tiny["kernels"]["errors"][f"recurrent, {operator}"] < 1e-4
    assert tiny["kernels"]["errors"]["flash-attn"].startswith("not run")
    assert max(tiny["kernels"]["errors"][f"quantized_product, {kind}"] for kind in ("uint4", "table4", "fp8")) < 1e-4
    assert max(tiny["kernels"]["errors"][f"grouped_product, {kind}"] for kind in ("unquantized", "fp4", "fp8")) < 1e-4
    assert max(tiny["kernels"]["errors"][kernel] for kernel in ("lora_product", "sampler")) < 1e-4
    errors = tiny["transformers"]["logprob_errors"]
    assert max(errors["prefill"], errors["decode"], errors["decode_among_streams"], errors["decode_after_heals"]) < 1e-3
    assert all(tiny["speed"][name]["over_transformers"] for name in ("decode_1", "decode_4", "prefill"))
    assert all(tiny["speed"][name]["over_16_bits"] for name in ("awq_1", "awq_4", "fp8_1", "fp8_4"))
    assert report["goals"]["tiny"]["awq"]["over_16_bits"] > 0
    heals = tiny["served"]["heals"]
    assert [each["cause"] for each in heals.values()] == ["crash", "crash", "hang", "crash"]
    assert {each["rank"] for each in heals.values()} == {1}
    assert heals["kill_alone"]["same_tokens"]
    assert (tiny["loaded_heal"]["prompt_tokens"], tiny["loaded_heal"]["heals"]["kill"]["cause"]) == (2000, "crash")
    assert (len(tiny["ranks"]["pauses_ms"]), tiny["ranks"]["left_in_shm"]) == (10, [])
    traffic = tiny["traffic"]
    penalized = traffic["sampling"]["top_p_and_penalties"]
    assert report["goals"]["tiny"]["sampling"]["over_greedy"] == penalized["over_greedy"] > 0
    assert min(traffic["arrivals"]["slowdown"], traffic["long_request"]["slowdown"]) > 0
    assert min(traffic["attention_microseconds"]["gather, float8_e4m3fn"].values()) > 0


def test_a_rehearsal_heals_under_load_with_a_spare_and_without(report):
    tiny = report["models"]["tiny"]
    with_spare = tiny["loaded_heal"]["heals"]["kill"]
    without = tiny["loaded_heal_without_spare"]["heals"]["kill"]
    assert (with_spare["kept"], without["kept"]) == (["weights", "kv_cache", "spare"], ["weights", "kv_cache"])
    assert (len(with_spare["spare_pids"]), without["spare_pids"]) == (2, [])
    assert ("warm_up_ms" in with_spare["parts"], "warm_up_ms" in without["parts"]) == (False, True)
    for healed in (with_spare, without):
        assert healed["kept_tokens"] > 4 * 2000
        assert healed["recomputed_tokens"] == 0
        assert healed["longest_pause_ms"] > 0
    assert tiny["loaded_heal"]["pool_tokens"] == tiny["loaded_heal_without_spare"]["pool_tokens"]
    assert not tiny["without_keeping"]["keeps_memory"]
    goals = report["goals"]["tiny"]
    assert goals["loaded_heal"]["seconds"] == with_spare["pause_ms"] / 1000
    assert goals["keeping"]["over_not_keeping"] > 0


def test_each_part_keeps_its_server_s_log(results):
    for part, incidents in {"serve": 4, "ranks": 10, "traffic": 0, "heal": 2, "quantized": 0}.items():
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


GOOD_KILL = {
    "cause": "crash",
    "requests": 4,
    "pause_ms": 1500,
    "spare_ready": True,
    "kept": ["weights", "kv_cache", "spare"],
    "recomputed_tokens": 0,
}


@pytest.mark.parametrize(
    ("of_the_heal", "of_the_server", "failures"),
    [
        ({}, {}, []),
        ({"kept": ["weights"]}, {}, ["after 'kill', these were not kept: kv_cache, spare"]),
        ({"kept": ["weights", "kv_cache"], "spare_ready": False}, {}, []),
        ({"recomputed_tokens": 900}, {}, ["after 'kill', 900 tokens were recomputed"]),
        ({"same_tokens": False}, {}, ["after 'kill', the answer had other tokens"]),
        ({"same_tokens": None}, {}, []),
        ({}, {"spare_was_late": True}, ["the spare engine did not get ready"]),
        ({}, {"steps_out_of_memory": 2}, ["2 steps ran out of memory"]),
    ],
)
def test_what_a_heal_loses_is_a_failure(of_the_heal, of_the_server, failures):
    stage = {"keeps_memory": True, "heals": {"kill": GOOD_KILL | of_the_heal}} | of_the_server
    found = findings.compose({"name": "H100"}, {"8b": {"loaded_heal": stage}}, 1)["failures"]
    assert found == [f"8b: loaded_heal: {each}" for each in failures]


@pytest.mark.parametrize(("has_flags", "failures"), [(False, 1), (True, 0)])
def test_a_card_that_keeps_nothing_is_a_failure_unless_a_flag_may_have_asked_for_that(has_flags, failures):
    stage = {"keeps_memory": False, "heals": {"kill": GOOD_KILL | {"kept": [], "spare_ready": False}}}
    assert len(findings.compose({"name": "H100"}, {"8b": {"served": stage}}, 1, has_flags)["failures"]) == failures


def test_what_keeping_and_the_spare_cost():
    def rates(alone, batched):
        measured = {"1": alone, "128": batched}
        return {rows: {"tokens_per_s": rate, "prompt_tokens": 128} for rows, rate in measured.items()}

    with_spare = {"keeps_memory": True, "spare_bytes": 900 << 20, "used_bytes": 71_000 << 20}
    stages = {
        "loaded_heal": with_spare | {"decode": rates(99, 9700), "heals": {"kill": GOOD_KILL}},
        "loaded_heal_without_spare": {"used_bytes": 70_000 << 20},
        "without_keeping": {"decode": rates(100, 10_000)},
    }
    report = findings.compose({"name": "H100"}, {"8b": stages}, 1)
    goals = report["goals"]["8b"]
    assert (goals["keeping"]["over_not_keeping"], goals["loaded_heal"]["seconds"]) == (0.97, 1.5)
    assert report["models"]["8b"]["spare"] == {"spare_bytes": 900 << 20, "measured_bytes": 1000 << 20}
    assert report["failures"] == ["8b: the spare engine took 1000 MiB, and was left 900"]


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
