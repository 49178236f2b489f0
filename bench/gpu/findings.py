"""Turns the parts' raw figures into the report: shares of the card's limits, goals, and what failed."""

from collections.abc import Iterator

from bench.server import Json

MAX_LOGPROB_ERROR = 0.2
# For the 8B on an H100.
GOALS = {"decode_1": 0.8, "decode_128": 0.65, "prefill": 0.65}
HEAL_GOAL_SECONDS = 10.0
AWQ_GOAL = 2.0
_CAUSES = {"kill": "crash", "spin": "hang", "assert": "device"}


def compose(card: Json, models: dict[str, Json], shards: int) -> Json:
    speeds = {name: dict(_speeds(card, parts, shards)) for name, parts in models.items()}
    first = next(iter(models))
    goals: Json = {
        name: {"share_of_limit": speeds[first].get(name, {}).get("share_of_limit"), "at_least": goal}
        for name, goal in GOALS.items()
    }
    pause_ms = models[first]["served"].get("heals", {}).get("kill", {}).get("pause_ms")
    goals["heal"] = {"seconds": pause_ms and pause_ms / 1000, "at_most": HEAL_GOAL_SECONDS}
    four_bits, sixteen = models[first].get("awq", {}).get("decode"), speeds[first].get("decode_1")
    over = four_bits and sixteen and round(four_bits["tokens_per_s"] / sixteen["tokens_per_s"], 2)
    goals["awq"] = {"over_16_bits": over, "at_least": AWQ_GOAL}
    return {
        "goals": {first: goals},
        "failures": [f"{name}: {each}" for name, parts in models.items() for each in _failures(card, parts)],
        "card": card,
        "shards": shards,
        "models": {name: {"speed": speeds[name], **parts} for name, parts in models.items()},
    }


def _speeds(card: Json, parts: Json, shards: int) -> Iterator[tuple[str, Json]]:
    kernels, served, theirs = parts["kernels"], parts["served"], parts["transformers"]
    if "shape" not in kernels or "prefill" not in served:
        return
    shape, layer = kernels["shape"], kernels["layer_weights"]
    layers, head = shape["layers"], shape["vocab_size"] * shape["hidden_size"]
    queries, keys = shape["heads"] * shape["head_size"], shape["kv_heads"] * shape["head_size"]
    value_bytes = 4 if served["dtype"] == "float32" else 2

    def beside(ours: float, limit: float, baseline: float | None) -> Json:
        return {
            "tokens_per_s": round(ours, 1),
            "share_of_limit": round(ours / limit, 3),
            "over_transformers": baseline and round(ours / baseline, 2),
        }

    for rows, measured in served["decode"].items():
        # A step reads the layers and the head once, and each row's keys and values.
        read = (layers * (layer + int(rows) * measured["context_tokens"] * 2 * keys) + head) * value_bytes
        limit = int(rows) * shards * card["memory_bytes_per_s"] / read
        yield f"decode_{rows}", beside(measured["tokens_per_s"], limit, theirs.get("decode", {}).get(rows))
    # The last layer stops after attention for all tokens but the last, and a token attends to half the prompt.
    products = (layers - 1) * layer + shape["hidden_size"] * (queries + 2 * keys)
    flops = 2 * products + 2 * layers * queries * served["prefill"]["prompt_tokens"]
    limit = shards * card["matrix_flops"] / flops
    yield "prefill", beside(served["prefill"]["tokens_per_s"], limit, theirs.get("prefill"))
    own_bytes = (layers * layer + (2 - shape["tied_embeddings"]) * head) * value_bytes / shards
    rates = {kind: card[f"{kind}_copy_bytes_per_s"] for kind in ("pinned", "pageable")}
    yield "copy_of_the_weights_ms", {kind: round(1000 * own_bytes / rate) for kind, rate in rates.items()}


def _failures(card: Json, parts: Json) -> Iterator[str]:
    yield from (f"{name}: {figures['error']}" for name, figures in parts.items() if "error" in figures)
    for name, error in parts["kernels"].get("errors", {}).items():
        if not isinstance(error, str) and error > parts["kernels"]["allowed"]:
            yield f"{name} is off the reference by {error:.2g}"
    for figures in parts.values():
        yield from (f"{name} failed its self-check" for name in figures.get("failed_self_checks", []))
    for name, error in parts["transformers"].get("logprob_errors", {}).items():
        if not error <= MAX_LOGPROB_ERROR:
            yield f"the logprobs of {name} are off transformers' by {error:.2g}"
    for fault, healed in parts["served"].get("heals", {}).items():
        if card["name"] != "cpu" and healed["cause"] != _CAUSES[fault]:
            yield f"the fault {fault!r} was taken for a {healed['cause']}"
