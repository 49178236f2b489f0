"""Turns the stages' raw figures into the report: shares of the card's limits, goals, and what failed."""

from collections.abc import Iterator
from itertools import chain

from bench.gpu.parts import LARGE
from bench.server import Json

MAX_LOGPROB_ERROR = 0.2
# For the 8B on an H100.
GOALS = {"decode_1": 0.8, "decode_128": 0.65, "prefill": 0.65}
HEAL_GOAL_SECONDS = 10.0
LOADED_HEAL_GOAL_SECONDS = 2.0
KEEPING_GOAL = 0.98  # of the decode rate without it
AWQ_GOAL = 2.0
SAMPLING_GOAL = 0.9  # of the greedy rate, with top-p and penalties
_CAUSES = {"kill": "crash", "kill_alone": "crash", "spin": "hang", "assert": "device"}


def compose(card: Json, models: dict[str, Json], shards: int, has_flags: bool = False) -> Json:
    """Any stage may be missing or unfinished. `has_flags` says that the user may have asked for a slow path."""
    speeds = {
        name: dict(chain(_speeds(card, stages, shards), _quantized(stages), _keeping(stages)))
        for name, stages in models.items()
    }
    judged = [LARGE] if LARGE in models else list(models)
    failures = [f"card: {card['error']}"] if "error" in card else []
    failures += [f"{name}: {each}" for name, stages in models.items() for each in _failures(card, stages, has_flags)]
    return {
        "goals": {name: _goals(models[name], speeds[name]) for name in judged},
        "failures": failures,
        "card": card,
        "shards": shards,
        "models": {name: {"speed": speeds[name], "spare": _spare(stages), **stages} for name, stages in models.items()},
    }


def _goals(stages: Json, speeds: Json) -> Json:
    goals: Json = {
        name: {"share_of_limit": speeds.get(name, {}).get("share_of_limit"), "at_least": goal}
        for name, goal in GOALS.items()
    }
    goals["heal"] = {"seconds": _seconds_of_kill(stages.get("served", {})), "at_most": HEAL_GOAL_SECONDS}
    loaded = stages.get("loaded_heal", {})
    goals["loaded_heal"] = {
        "seconds": _seconds_of_kill(loaded),
        "at_most": LOADED_HEAL_GOAL_SECONDS,
        "requests": loaded.get("requests"),
        "prompt_tokens": loaded.get("prompt_tokens"),
        "seconds_without_spare": _seconds_of_kill(stages.get("loaded_heal_without_spare", {})),
    }
    shares = [figures["over_not_keeping"] for _, figures in _keeping(stages)]
    goals["keeping"] = {"over_not_keeping": min(shares, default=None), "at_least": KEEPING_GOAL}
    goals["awq"] = {"over_16_bits": speeds.get("awq_1", {}).get("over_16_bits"), "at_least": AWQ_GOAL}
    penalized = stages.get("traffic", {}).get("sampling", {}).get("top_p_and_penalties", {})
    goals["sampling"] = {"over_greedy": penalized.get("over_greedy"), "at_least": SAMPLING_GOAL}
    return goals


def _seconds_of_kill(stage: Json) -> float | None:
    pause_ms = stage.get("heals", {}).get("kill", {}).get("pause_ms")
    return None if pause_ms is None else pause_ms / 1000


def _spare(stages: Json) -> Json:
    """Return the room that a spare engine was left on each GPU, and what it took."""
    with_spare = stages.get("loaded_heal", {})
    used_with = with_spare.get("used_bytes")
    used_without = stages.get("loaded_heal_without_spare", {}).get("used_bytes")
    measured_bytes = used_with - used_without if used_with and used_without else None
    return {"spare_bytes": with_spare.get("spare_bytes"), "measured_bytes": measured_bytes}


def _keeping(stages: Json) -> Iterator[tuple[str, Json]]:
    """Yield the decode rates with kept memory, each over that of the same batch without."""
    kept = stages.get("loaded_heal", {})
    plain = _rates(stages.get("without_keeping", {}))
    for rows, measured in _rates(kept).items():
        if kept["keeps_memory"] and measured["prompt_tokens"] == plain.get(rows, {}).get("prompt_tokens"):
            rate = measured["tokens_per_s"]
            over = round(rate / plain[rows]["tokens_per_s"], 3)
            yield f"keeping_{rows}", {"tokens_per_s": round(rate, 1), "over_not_keeping": over}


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
    spare = _spare(stages)
    if spare["measured_bytes"] and spare["measured_bytes"] > spare["spare_bytes"]:
        yield f"the spare engine took {spare['measured_bytes'] >> 20} MiB, and was left {spare['spare_bytes'] >> 20}"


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
        if _CAUSES[fault] == "crash" and (figures["keeps_memory"] or not has_flags):
            yield from (f"after {fault!r}, {each}" for each in _losses(healed))
    if figures.get("spare_was_late"):
        yield "the spare engine did not get ready"
    if steps := figures.get("steps_out_of_memory"):
        yield f"{steps} steps ran out of memory"
    if figures.get("left_in_shm"):
        yield f"it left {', '.join(figures['left_in_shm'])} in /dev/shm"


def _losses(healed: Json) -> Iterator[str]:
    """Yield what a heal lost that a kill should have left it."""
    expected = ["weights", "kv_cache", "spare"] if healed["spare_ready"] else ["weights", "kv_cache"]
    if lost := [name for name in expected if name not in healed["kept"]]:
        yield f"these were not kept: {', '.join(lost)}"
    if healed["recomputed_tokens"] > healed["requests"]:
        yield f"{healed['recomputed_tokens']} tokens were recomputed"
    elif healed.get("same_tokens") is False:  # recomputing would have rounded differently
        yield "the answer had other tokens"
