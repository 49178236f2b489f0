"""`bench.peers`: its sums, and a whole run with a second Mainstay as the peer."""

import json
import shlex
import subprocess
import sys
from collections import namedtuple

import psutil
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoModelForCausalLM

from bench.peers import limits, results, servers
from bench.peers.limits import Limits, Size, Work
from bench.peers.results import Measurement, Results
from bench.server import MAINSTAY, wait_for
from mainstay.infra.bench.workload import Workload
from tests import ROOT

pytestmark = pytest.mark.slow


def test_the_least_arithmetic_is_what_torch_counts(tiny):
    """Token by token, so that no product is masked away."""
    net = AutoModelForCausalLM.from_pretrained(tiny, attn_implementation="eager")
    cache = None
    with torch.no_grad(), FlopCounterMode(display=False) as counter:
        for position in range(30 + 10 + 5 - 1):
            step = (net if position >= 39 else net.model)(torch.tensor([[7]]), cache=cache, use_cache=True)
            cache = step.past_key_values
    workload = Workload(clients=1, requests=1, shared_tokens=30, prompt_tokens=10, output_tokens=5)
    assert limits.least_work(limits.size_of(tiny), workload).flops == pytest.approx(counter.get_total_flops(), rel=2e-3)


def test_clients_share_each_read_of_the_weights_and_the_prefix():
    workload = Workload(clients=2, requests=4, shared_tokens=100, prompt_tokens=10, output_tokens=3)
    steps, own = 6, 4 * (11 + 12)
    assert limits.least_work(Size(700, 300, 0, 5), workload).read_bytes == 2 * (steps * 1000 + (steps * 100 + own) * 5)


def test_ratios_are_of_medians_and_against_the_faster_peer():
    rates = {"mainstay": [30, 90, 20], "slow": [5, 100, 10], "fast": [20, 20, 1], "mainstay-other": [40]}
    measured = [
        Measurement("m", name, "chat", Work(600, 60), figures | {"first_token_ms": {"mean": 1 / rate, "p90": rate**2}})
        for name, rounds in rates.items()
        for rate in rounds
        for figures in [{"output_tokens_per_s": rate, "seconds": 60 / rate}]
    ]
    ours, *_ = results.rows(Results("", 1, limits=[Limits(1000, 10), Limits(500, 50)], measurements=measured))
    assert (ours.better_peer, ours.rate_ratio, ours.first_token_p90_ratio) == ("fast", 1.5, 2.25)
    assert (ours.first_token_mean_ratio, ours.memory_share, ours.matrix_share) == pytest.approx((2 / 3, 0.3, 0.6))


def test_stolen_time_is_a_share_of_the_turn_alone():
    times = namedtuple("times", "user steal")
    assert limits.stolen_share(times(500, 70), times(560, 110)) == 0.4


def test_a_command_keeps_its_quotes_and_braces():
    [_, peer] = servers.contenders(None, ["""old=serve {model} -p {port} -c '{"a": "b=c"}'"""]).values()
    assert peer.arguments(model="my model", port=1) == ["serve", "my model", "-p", "1", "-c", '{"a": "b=c"}']


def test_a_server_is_frozen_between_its_turns_and_none_of_it_is_left(tiny, tmp_path):
    with servers.running(servers.contenders(None, [])["mainstay"], tmp_path / "log", tiny, "m") as started:
        for _ in range(2):
            with started.turn() as client:
                assert client.call("/health").status == 200
            parent = psutil.Process(started.process.pid)
            family = [parent, *parent.children(recursive=True)]
            wait_for(lambda: {each.status() for each in family} == {psutil.STATUS_STOPPED})  # noqa: B023
    assert started.process.returncode == 0
    assert not psutil.wait_procs(family, 30)[1]


def test_a_run_outlasts_a_broken_peer_and_resumes(tiny, tmp_path):
    config, out = tmp_path / "peers.toml", tmp_path / "out"
    twin = shlex.join([*MAINSTAY, "serve", "--hostname", "127.0.0.1", "--port", "{port}", "--model-id", "{model}"])
    config.write_text(f'[twin]\ncommand = {json.dumps(twin)}\nworkloads = ["prefix"]\nenv = {{DTYPE = "float32"}}')

    def peers(*more):
        options = ["--model-id", tiny, "--config", config, "--out", out, "--scale", "0.04", "--rounds", "2", *more]
        command = [sys.executable, "-m", "bench.peers", "--workloads", "prefix", "long", *options]
        return subprocess.run(command, cwd=ROOT, capture_output=True, text=True)

    first = peers("--peer", "broken=false {port}", "--servers", "mainstay", "broken")
    assert (first.returncode, first.stderr) == (1, f"failed: broken on {tiny.name}\n")
    assert "holds an earlier run" in peers().stderr
    before = json.loads((out / "results.json").read_text())["measurements"]
    assert "with another command" in peers("--resume", "--peer", "mainstay=true {port}").stderr
    assert peers("--resume", "--rounds", "3").returncode == 0
    saved = json.loads((out / "results.json").read_text())
    assert saved["measurements"][:4] == before
    assert [(each["server"], each["workload"]) for each in saved["measurements"][-3:]] == [
        ("mainstay", "prefix"),
        ("twin", "prefix"),
        ("mainstay", "long"),
    ]
    assert [(row["workload"], row["server"], row["rounds"], row["better_peer"]) for row in saved["rows"]] == [
        ("prefix", "mainstay", 3, "twin"),
        ("prefix", "twin", 3, "twin"),
        ("long", "mainstay", 3, None),
    ]
    assert f"({saved['rows'][0]['rate_ratio']:.2f}x)" in (out / "peers.svg").read_text()
