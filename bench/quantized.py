"""One stream's decode rate and the weights' memory, AWQ over 16-bit, in one run: `python -m bench.quantized`.

Unless --awq names a checkpoint, the weights are rounded without calibration, which changes neither figure.
"""

import argparse
import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

from bench.report import report
from bench.server import Server

MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"


def make(model_id: str, out: Path) -> None:
    from transformers import AutoModelForCausalLM

    from bench.rounding import round_to_nearest
    from mainstay.container.config.arguments import model_source
    from mainstay.container.config.settings import Settings
    from mainstay.container.quantize import autoawq, command, output
    from mainstay.engine.checkpoint import hf_config, resolve, weight_files
    from mainstay.engine.models import families

    settings = Settings(model_id=model_id)
    source = resolve.locate(model_source(settings))
    weight_files.fetch(source)
    group = command.group_size(families.describe(hf_config.read_config(source.folder)), None)
    with output.whole_or_absent(out) as staging:
        net = AutoModelForCausalLM.from_pretrained(source.folder, dtype="auto")
        round_to_nearest(net, group)
        autoawq.save(net, source.folder, staging, group)


def decode_rate(server: Server, tokens: int) -> float:
    body = {"inputs": list(range(1000, 1032)), "parameters": {"max_new_tokens": tokens, "ignore_eos": True}}
    arrivals = [time.monotonic() for event in server.stream("/generate_stream", body) if "token" in event]
    if len(arrivals) != tokens:
        raise RuntimeError(f"{len(arrivals)} of {tokens} tokens came")
    return (tokens - 1) / (arrivals[-1] - arrivals[0])


def weight_bytes(server: Server) -> int:
    """Return the size of the kept memory that the standby maps. It has the weights, and no pool."""
    server.settled()
    engines = server.status()["engine_pids"]
    [standby] = [each for each in server.family() if "standby" in each.cmdline() and each.pid not in engines]
    sizes = [mapping.size for mapping in standby.memory_maps() if "memfd:" in mapping.path and "kept" in mapping.path]
    if not sizes:
        raise RuntimeError("the weights are not in kept memory, so their size is not known")
    return sum(sizes)


def serving(model: object) -> Server:
    return Server("--model-id", str(model), "--max-batch-total-tokens", "1024")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model-id", default=MODEL)
    parser.add_argument("--awq", type=Path, help="its AWQ checkpoint, which is made there if absent")
    parser.add_argument("--tokens", type=int, default=48)
    parser.add_argument("--rounds", type=int, default=3, help="the median is reported")
    given = parser.parse_args()
    if given.tokens < 2 or given.rounds < 1:
        parser.error("--tokens must be at least 2, and --rounds at least 1")

    with TemporaryDirectory() as scratch:
        awq = given.awq or Path(scratch, "awq")
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as apart:  # leaves no memory behind
            if not (awq / "config.json").exists():
                apart.submit(make, given.model_id, awq).result()
        with serving(given.model_id) as plain, serving(awq) as quantized:
            servers = plain, quantized
            held = list(map(weight_bytes, servers))
            # In turns, so that the machine's moods fall on both. The first round warms up.
            rounds = [[decode_rate(server, given.tokens) for server in servers] for _ in range(given.rounds + 1)][1:]
            infos = [server.call("/info").json for server in servers]
    rates = [median(each) for each in zip(*rounds, strict=True)]
    for info, rate, size in zip(infos, rates, held, strict=True):
        weights = info["quantization"] or info["model_dtype"]
        report(weights=weights, decode_tokens_per_s=round(rate, 1), weights_mb=size // 10**6)
    report(awq_rate_over_16_bit=round(rates[1] / rates[0], 2), awq_memory_over_16_bit=round(held[1] / held[0], 3))


if __name__ == "__main__":
    main()
