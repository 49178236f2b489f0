"""Turns the stages' raw figures into the report: shares of the card's limits, goals, and what failed."""

from collections.abc import Iterator

from bench.gpu.parts import LARGE
from bench.server import Json

MAX_LOGPROB_ERROR = 0.2
# For the 8B on an H100.
GOALS = {"decode_1": 0.8, "decode_128": 0.65, "prefill": 0.65}
HEAL_GOAL_SECONDS = 10.0
AWQ_GOAL = 2.0
_CAUSES = {"kill": "crash", "spin": "hang", "assert": "device"}


def compose(card: Json, models: dict[str, Json], shards: int, has_flags: bool = False) -> Json:
    """Any stage may be missing or unfinished. `has_flags` says that the user may have asked for a slow path."""
    speeds = {name: dict(_speeds(card, stages, shards)) | dict(_quantized(stages)) for name, stages in models.items()}
    judged = [LARGE] if LARGE in models else list(models)
    failures = [f"card: {card['error']}"] if "error" in card else []
    failures += [f"{name}: {each}" for name, stages in models.items() for each in _failures(card, stages, has_flags)]
    return {
        "goals": {name: _goals(models[name], speeds[name]) for name in judged},
        "failures": failures,
        "card": card,
        "shards": shards,
        "models": {name: {"speed": speeds[name], **stages} for name, stages in models.items()},
    }


def _goals(stages: Json, speeds: Json) -> Json:
    goals: Json = {
        name: {"share_of_limit": speeds.get(name, {}).get("share_of_limit"), "at_least": goal}
        for name, goal in GOALS.items()
    }
    pause_ms = stages.get("served", {}).get("heals", {}).get("kill", {}).get("pause_ms")
    goals["heal"] = {"seconds": pause_ms and pause_ms / 1000, "at_most": HEAL_GOAL_SECONDS}
    goals["awq"] = {"over_16_bits": speeds.get("awq_1", {}).get("over_16_bits"), "at_least": AWQ_GOAL}
    return goals


def _rates(stage: Json) -> Json:
    """Return a stage's decode figures for those batch sizes that it has run."""
    return {rows: measured for rows, measured in stage.get("decode", {}).items() if "tokens_per_s" in measured}


def _quantized(stages: Json) -> Iterator[tuple[str, Json]]:
    plain = _rates(stages.get("unquantized", {}))
    for form in ("awq", "fp8"):
        for rows, measured in _rates(stages.get(form, {})).items():
            rate = measured["tokens_per_s"]
            over = round(rate / plain[rows]["tokens_per_s"], 2) if rows in plain else None
            yield f"{form}_{rows}", {"tokens_per_s": round(rate, 1), "over_16_bits": over}


def _speeds(card: Json, stages: Json, shards: int) -> Iterator[tuple[str, Json]]:
    weights, served, theirs = (stages.get(name, {}) for name in ("weights", "served", "transformers"))
    if "shape" not in weights or "prefill" not in served:
        return
    shape, layer = weights["shape"], weights["layer_weights"]
    layers, head = shape["layers"], shape["vocab_size"] * shape["hidden_size"]
    queries, keys = shape["heads"] * shape["head_size"], shape["kv_heads"] * shape["head_size"]
    value_bytes = 4 if served["dtype"] == "float32" else 2

    def beside(ours: float, limit: float, baseline: float | None) -> Json:
        return {
            "tokens_per_s": round(ours, 1),
            "share_of_limit": round(ours / limit, 3),
            "over_transformers": baseline and round(ours / baseline, 2),
        }

    for rows, measured in _rates(served).items():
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


def _failures(card: Json, stages: Json, has_flags: bool) -> Iterator[str]:
    on_gpu = card.get("name") != "cpu"
    for stage, figures in stages.items():
        yield from (f"{stage}: {each}" for each in _failures_of(figures, on_gpu, has_flags))


def _failures_of(figures: Json, on_gpu: bool, has_flags: bool) -> Iterator[str]:
    if "error" in figures:
        yield figures["error"]
    elif figures.get("unfinished"):
        yield "it has not finished"
    for name, error in figures.get("errors", {}).items():
        if not isinstance(error, str) and error > figures["allowed"]:
            yield f"{name} is off the reference by {error:.2g}"
    yield from (f"{name} failed its self-check" for name in figures.get("degraded", []))
    yield from (f"an engine failed at the start: {detail}" for detail in figures.get("incidents_at_start", []))
    if on_gpu and not has_flags and "attention" in figures and not figures["graph_rows"]:
        yield f"it served on {figures['attention']}, with no CUDA graphs"
    for name, error in figures.get("logprob_errors", {}).items():
        if not error <= MAX_LOGPROB_ERROR:
            yield f"the logprobs of {name} are off transformers' by {error:.2g}"
    for fault, healed in figures.get("heals", {}).items():
        if on_gpu and healed["cause"] != _CAUSES[fault]:
            yield f"the fault {fault!r} was taken for a {healed['cause']}"
    if figures.get("left_in_shm"):
        yield f"it left {', '.join(figures['left_in_shm'])} in /dev/shm"
