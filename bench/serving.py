"""Speed beside transformers' `generate`, and memory, in one run: `python -m bench.serving`."""

import argparse
import multiprocessing
import random
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from itertools import pairwise
from statistics import median
from typing import Any

from bench import upkeep, workloads
from bench.report import report
from bench.server import MODEL, Server
from bench.workloads import WARM_UP, WORKLOADS
from mainstay.infra.bench.summary import summarize
from mainstay.infra.bench.workload import ORDINARY_IDS, Request, Workload

_TIDE = {
    "type": "object",
    "properties": {
        "port": {"type": "string", "maxLength": 40},
        "hour": {"type": "integer"},
        "high": {"type": "boolean"},
    },
    "required": ["port", "hour", "high"],
    "additionalProperties": False,
}
# Too long to end, so that answers have the same lengths as without it.
CONSTRAINED = {"structured_outputs": {"json": {"type": "array", "items": _TIDE, "minItems": 40}}}
SAMPLED = {"temperature": 0.8, "top_p": 0.95}


def generate_rate(model_id: str, dtype: str) -> tuple[float, int, int]:
    """transformers on `single`: tokens a second, and the model's parameters and KV values a token."""
    import torch
    from transformers import AutoModelForCausalLM
    from transformers.utils import logging

    logging.disable_progress_bar()
    model: Any = AutoModelForCausalLM.from_pretrained(model_id, dtype=getattr(torch, dtype))

    def generate(request: Request) -> int:
        ids = torch.tensor([request.prompt])
        length = {"max_new_tokens": request.output_tokens, "min_new_tokens": request.output_tokens}
        [generated] = model.generate(ids, attention_mask=torch.ones_like(ids), do_sample=False, **length)
        return len(generated) - len(request.prompt)

    generate(next(WARM_UP.draw()))
    began = time.monotonic()
    rate = sum(map(generate, WORKLOADS["single"].draw())) / (time.monotonic() - began)
    config = model.config
    return rate, model.num_parameters(), 2 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim


def measure(server: Server, workload: Workload, **options: object) -> dict[str, float]:
    figures = summarize(workloads.run(server, workload, **options))
    return {
        "output_tokens_per_s": round(figures["output_tokens_per_s"], 1),
        "median_first_token_ms": round(figures["first_token_ms"]["p50"]),
    }


def pause_beside_a_prompt(server: Server, tokens: int = 4000) -> float:
    """A running stream's longest gap while a long prompt is computed, as a share of that prompt's time."""
    body = {"inputs": [1000], "parameters": {"max_new_tokens": 4000, "ignore_eos": True}}
    events = server.stream("/generate_stream", body)
    next(events)
    with ThreadPoolExecutor(1) as thread:
        arrivals, prompt = [time.monotonic()], random.choices(ORDINARY_IDS, k=tokens)
        answer = thread.submit(workloads.complete, server, prompt, 1)
        while not answer.done():
            next(events)
            arrivals.append(time.monotonic())
        answer.result()
    return max(later - earlier for earlier, later in pairwise(arrivals)) / (arrivals[-1] - arrivals[0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model-id", default=MODEL)
    parser.add_argument("--rounds", type=int, default=3, help="the median is reported")
    given = parser.parse_args()

    baselines = {}
    for dtype in ("float32", "bfloat16"):  # in a process of its own, which leaves no threads or memory behind
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as apart:
            baselines[dtype], parameters, kv_values = apart.submit(generate_rate, given.model_id, dtype).result()
        report(transformers=dtype, output_tokens_per_s=round(baselines[dtype], 1))

    with Server("--model-id", given.model_id, "--max-batch-total-tokens", "32768") as server:
        workloads.run(server, WARM_UP)
        rounds = [
            {name: measure(server, workload) for name, workload in WORKLOADS.items()} for _ in range(given.rounds)
        ]
        constrained = [measure(server, WORKLOADS["chat"], **CONSTRAINED) for _ in range(given.rounds)]
        sampled = [measure(server, WORKLOADS["chat"], **SAMPLED) for _ in range(given.rounds)]
        shares = upkeep.shares(server, WORKLOADS["chat"])
        pause = median(pause_beside_a_prompt(server) for _ in range(given.rounds))
        info = server.call("/info").json
        # By now every page of the pool has been used. PSS counts a page that processes share once.
        memory = [process.memory_full_info() for process in server.family()]
    figures = {
        name: {figure: median(each[name][figure] for each in rounds) for figure in rounds[0][name]}
        for name in WORKLOADS
    }
    for name, measured in figures.items():
        report(workload=name, **measured)
    single, chat = (figures[name]["output_tokens_per_s"] for name in ("single", "chat"))
    weights = parameters * (4 if info["model_dtype"] == "float32" else 2)
    wide_pool = info["model_dtype"] == "float32" or (
        info["model_device_type"] == "cpu" and info["attention"] != "native"
    )
    pool = info["max_batch_total_tokens"] * kv_values * (4 if wide_pool else 2)
    report(
        dtype=info["model_dtype"],
        single_over_transformers=round(single / max(baselines.values()), 2),
        chat_over_single=round(chat / single, 2),
        chat_with_a_schema_over_chat=round(median(each["output_tokens_per_s"] for each in constrained) / chat, 2),
        chat_sampled_over_chat=round(median(each["output_tokens_per_s"] for each in sampled) / chat, 2),
        **shares,
        pause_over_long_prefill=round(pause, 3),
        weights_mb=weights // 10**6,
        pool_mb=pool // 10**6,
        beyond_weights_and_pool_mb=(sum(getattr(each, "pss", each.rss) for each in memory) - weights - pool) // 10**6,
        the_same_by_summed_rss_mb=(sum(each.rss for each in memory) - weights - pool) // 10**6,
    )


if __name__ == "__main__":
    main()
