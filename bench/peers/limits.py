"""How fast this machine reads and multiplies, and how much of each a workload cannot do without."""

import json
import math
import re
import timeit
from pathlib import Path
from typing import Any

from msgspec import Struct
from safetensors import safe_open

from mainstay.infra.bench.workload import Workload

VALUE_BYTES = 2  # of a weight, a key or a value
_EXPERT = re.compile(r"\.experts\.|moe\.(in|out)put_linear")


class Limits(Struct):
    """The machine's memory bandwidth and peak matrix throughput."""

    read_bytes_per_s: float
    matrix_flops: float


def measure() -> Limits:
    """Return the best of several tries and ways. Call it in its own process, so that torch's threads end with it."""
    import torch

    memory = torch.ones(1 << 16, 1 << 12)  # 1 GiB, which no cache holds
    row = torch.ones(1 << 12)
    reading = min(min(timeit.repeat(read, number=1, repeat=5)) for read in (memory.sum, lambda: memory @ row))
    square = torch.randn(2048, 2048)
    # Without instructions for it, a product in bfloat16 is never the faster, and can take minutes.
    native = any(torch.cpu.get_capabilities().get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))
    squares = [square, square.to_mkldnn(), *([square.bfloat16()] if native else [])]
    multiplying = min(
        min(timeit.Timer(lambda: torch.nn.functional.linear(matrix, matrix)).repeat(8, 1))  # noqa: B023
        for matrix in squares
    )
    return Limits(memory.nbytes / reading, 2 * len(square) ** 3 / multiplying)


def stolen_share(before: Any, after: Any) -> float:
    """Return the share of the CPU time between two of psutil's readings that the host gave to other machines."""
    return float(after.steal - before.steal) / float(sum(after) - sum(before))


class Size(Struct):
    """A model's size, in values. The last three are for one token, over all layers."""

    layer_weights: int
    head_weights: int
    query_values: int
    kv_values: int
    idle_weights: int = 0  # those of the experts that the token is not routed to


def size_of(folder: Path) -> Size:
    config = json.loads((folder / "config.json").read_text())
    weights: dict[str, int] = {}
    for file in folder.glob("*.safetensors"):
        with safe_open(file, "numpy") as tensors:
            names = tensors.keys()
            weights |= {name: math.prod(tensors.get_slice(name).get_shape()) for name in names if "layers." in name}
    expert_weights = sum(count for name, count in weights.items() if _EXPERT.search(name))
    experts = config.get("num_local_experts") or config.get("num_experts") or config.get("n_routed_experts") or 1
    idle_weights = expert_weights - expert_weights * config.get("num_experts_per_tok", 1) // experts
    attention_layers = config["num_hidden_layers"] - (config.get("layer_types") or []).count("linear_attention")
    heads = config["num_attention_heads"]
    values = attention_layers * (config.get("head_dim") or config["hidden_size"] // heads)
    kv_heads = config.get("num_key_value_heads") or heads
    head_weights = config["vocab_size"] * config["hidden_size"]
    return Size(sum(weights.values()), head_weights, heads * values, 2 * kv_heads * values, idle_weights)


class Work(Struct):
    """The memory traffic and the arithmetic of a workload."""

    read_bytes: float
    flops: float


def least_work(size: Size, workload: Workload) -> Work:
    """Return a perfect server's work: every step is full, and a shared prefix is computed once and read once a step."""
    shared = workload.shared_tokens
    lengths = list(workload.lengths())
    outputs = sum(output for _, output in lengths)
    steps = max(outputs / (workload.clients or workload.requests), *(output for _, output in lengths))
    unshared = [prompt + output - 1 for prompt, output in lengths]  # the last token is never fed back
    attended = shared * (shared + 1) // 2 + sum(tokens * shared + tokens * (tokens + 1) // 2 for tokens in unshared)
    reread = steps * shared + sum(sum(range(prompt + 1, prompt + output)) for prompt, output in lengths)
    products = (
        (size.layer_weights - size.idle_weights) * (shared + sum(unshared))
        + size.head_weights * outputs
        + 2 * size.query_values * attended
    )
    values = steps * (size.layer_weights + size.head_weights) + reread * size.kv_values
    return Work(VALUE_BYTES * values, 2 * products)
