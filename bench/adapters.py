"""`chat` over many LoRA adapters, as a share of the base's rate in the same run: `python -m bench.adapters`."""

import argparse
import json
import time
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import cycle
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import numpy as np
from huggingface_hub import hf_hub_download
from safetensors import safe_open
from safetensors.numpy import save_file

from bench import workloads
from bench.report import report
from bench.server import MODEL, Json, Server
from bench.workloads import WARM_UP, WORKLOADS
from mainstay.engine.protocol.adapter import CONFIG_FILE, WEIGHT_FILES
from mainstay.infra.bench.apis import OpenAi
from mainstay.infra.bench.summary import summarize
from mainstay.infra.bench.workload import Request, Workload


@dataclass(frozen=True)
class InTurn(OpenAi):
    """Names each of some models in turn."""

    names: Iterator[str] = field(default_factory=lambda: cycle([""]))

    def body(self, request: Request) -> Json:
        return super().body(request) | {"model": next(self.names)}


def linear_shapes(model_id: str) -> dict[str, list[int]]:
    """Return the outputs and inputs of each linear layer but the LM head, which are peft's `all-linear`."""
    file = Path(model_id, "model.safetensors")
    with safe_open(file if file.exists() else hf_hub_download(model_id, file.name), "numpy") as weights:
        names = [name for name in weights.keys() if name.endswith("_proj.weight")]  # noqa: SIM118 (it is no dict)
        return {name.removesuffix(".weight"): weights.get_slice(name).get_shape() for name in names}


def write_adapter(folder: Path, shapes: dict[str, list[int]], rank: int, seed: int) -> Path:
    """Write an adapter of small random values, in float32 as peft does."""
    random = np.random.default_rng(seed)
    tensors = {}
    for path, (outputs, inputs) in shapes.items():
        for half, shape in (("A", (rank, inputs)), ("B", (outputs, rank))):
            tensors[f"base_model.model.{path}.lora_{half}.weight"] = (random.random(shape, np.float32) - 0.5) / 25
    folder.mkdir(exist_ok=True)
    save_file(tensors, folder / WEIGHT_FILES[0])
    (folder / CONFIG_FILE).write_text(json.dumps({"peft_type": "LORA", "r": rank, "lora_alpha": rank}))
    return folder


def register(server: Server, name: str, folder: Path) -> float:
    """Register an adapter, and return the seconds that it took."""
    began = time.monotonic()
    if (reply := server.call("/adapters", {"name": name, "src": str(folder)})).status != 200:
        raise RuntimeError(f"an adapter was refused: {reply.body!r}")
    return time.monotonic() - began


def rate(server: Server, workload: Workload, names: list[str]) -> float:
    traces = workloads.run_on(server, InTurn(names=cycle(names)), workload)
    return float(summarize(traces)["output_tokens_per_s"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model-id", default=MODEL, help="a model with one model.safetensors")
    parser.add_argument("--used", type=int, default=8, help="the adapters that the requests take in turn")
    parser.add_argument("--registered", type=int, default=100, help="all adapters, with those")
    parser.add_argument("--rank", type=int, default=16)
    parser.add_argument("--requests", type=int, default=WORKLOADS["chat"].requests)
    parser.add_argument("--rounds", type=int, default=3, help="the median is reported")
    given = parser.parse_args()
    chat = replace(WORKLOADS["chat"], requests=given.requests)
    shapes = linear_shapes(given.model_id)
    used = [f"used-{seed}" for seed in range(given.used)]

    with TemporaryDirectory() as scratch:
        folders = {name: write_adapter(Path(scratch, name), shapes, given.rank, seed) for seed, name in enumerate(used)}
        store_mib = given.registered * ((folders[used[0]] / WEIGHT_FILES[0]).stat().st_size // 2**20 + 2)
        flags = ["--model-id", given.model_id, "--max-batch-total-tokens", "32768"]
        flags += ["--lora-adapters", ",".join(f"{name}={folder}" for name, folder in folders.items())]
        flags += ["--adapter-routes", "--adapter-folders", scratch, "--adapter-store-mib", str(store_mib)]
        with Server(*flags) as server:
            seconds = [
                register(server, f"idle-{seed}", write_adapter(Path(scratch, "idle"), shapes, given.rank, seed))
                for seed in range(given.used, given.registered)
            ]
            rate(server, replace(WARM_UP, requests=given.used + 1), ["", *used])
            rounds = [(rate(server, chat, [""]), rate(server, chat, used)) for _ in range(given.rounds)]
            registered = len(server.call("/adapters").json["adapters"])
    for base, adapted in rounds:
        report(base_tokens_per_s=round(base, 1), adapters_tokens_per_s=round(adapted, 1))
    report(
        adapters_over_base=round(median(adapted / base for base, adapted in rounds), 2),
        used=given.used,
        registered=registered,
        rank=given.rank,
        median_registration_ms=round(median(seconds) * 1000) if seconds else None,
    )


if __name__ == "__main__":
    main()
