"""The parts that can be run one by one. Each is a few stages, and each stage a process."""

from typing import NamedTuple

SMALL, LARGE, TINY = "llama-1b", "llama-8b", "tiny"

# The name of each stage's figures in the report, and the function of `bench.gpu` that takes them.
STAGES = {
    "card": "card.run",
    "weights": "weights.run",
    "kernels": "kernels.run",
    "served": "served.run",
    "transformers": "baseline.run",
    "traffic": "traffic.run",
    "unquantized": "quantized.run_unquantized",
    "awq": "quantized.run_awq",
    "fp8": "quantized.run_fp8",
    "loaded_heal": "heals.run_loaded",
    "loaded_heal_without_spare": "heals.run_loaded_without_spare",
    "without_keeping": "heals.run_without_keeping",
    "ranks": "heals.run_ranks",
}


class Part(NamedTuple):
    """A part of the benchmark that can be asked for by name: its models and its stages."""

    about: str
    models: tuple[str, ...]
    stages: tuple[str, ...]


PARTS = {
    "serve": Part(
        "the 1B answers, agrees with transformers, and heals three faults",
        (SMALL,),
        ("weights", "served", "transformers"),
    ),
    "kernels": Part("every back end and fused kernel against its reference", (LARGE, SMALL), ("kernels",)),
    "ranks": Part("ten heals of several GPUs, and what they leave in /dev/shm", (SMALL,), ("weights", "ranks")),
    "speed": Part(
        "the same as `serve` for the 8B, whose speeds have goals", (LARGE,), ("weights", "served", "transformers")
    ),
    "traffic": Part("sampling, arrivals, and one long request among short ones", (LARGE,), ("weights", "traffic")),
    "heal": Part(
        "a heal of 128 requests of 2,000 tokens, with a spare engine and without; what keeping costs",
        (LARGE,),
        ("weights", "loaded_heal", "loaded_heal_without_spare", "without_keeping"),
    ),
    "quantized": Part("AWQ and FP8 beside 16 bits", (LARGE,), ("weights", "unquantized", "awq", "fp8")),
}


def objection(part: str, shards: int, own_model: bool) -> str | None:
    """Return why a part cannot be run."""
    if part == "ranks" and shards == 1:
        return "it needs a --num-shard of 2 or more"
    if part == "quantized" and own_model:
        return "it needs the random weights, so leave --model out"
    return None
