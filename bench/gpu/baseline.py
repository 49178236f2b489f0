"""transformers on the same weights: whether it scores the server's answer alike, and how fast it does the same work."""

import json
from functools import partial
from typing import Any

import torch
from transformers import AutoModelForCausalLM

from bench.gpu.card import seconds
from bench.gpu.job import Job
from bench.report import report

DECODE_STEPS = 24


@torch.inference_mode()
def run(job: Job) -> None:
    if not job.served.exists():
        raise SystemExit("the server gave nothing to compare")
    served = json.loads(job.served.read_text())
    spread = {"device_map": "auto"} if job.shards > 1 and not job.rehearsal else {}  # that needs `accelerate`
    net: Any = AutoModelForCausalLM.from_pretrained(job.folder, dtype=served["dtype"], **spread)
    if not spread:
        net.to(job.device)

    answer = served["answer"]
    ids, ours = (torch.tensor(answer[name], device=job.device) for name in ("ids", "logprobs"))
    logprobs = net(ids[None]).logits[0, :-1].to(job.device).float().log_softmax(-1)
    # In units of the spread of the logits. Rounding gives a few hundredths, and the wrong context about 1.
    errors = (logprobs.gather(1, ids[1:, None])[:, 0] - ours) / logprobs.std(-1)
    prompt, rest = errors.split([answer["prompt"] - 1, len(ids) - answer["prompt"]])
    report(
        logprob_errors={"prefill": float(prompt.square().mean().sqrt()), "decode": float(rest.square().mean().sqrt())}
    )

    def random_ids(rows: int, tokens: float) -> torch.Tensor:
        return torch.randint(net.config.vocab_size, (rows, int(tokens)), device=job.device)

    long = random_ids(2, served["prefill"]["prompt_tokens"])
    report(prefill=long.numel() / seconds(job, partial(net, long, logits_to_keep=1), 2))
    rates = {}
    for rows, same in served["decode"].items():
        # Steps on a cache that is already filled, which spares it the overhead of `generate`.
        cache = net(random_ids(1, same["context_tokens"]), logits_to_keep=1).past_key_values
        cache.batch_repeat_interleave(int(rows))
        step = partial(net, random_ids(int(rows), 1), None, None, cache)  # its name differs among versions
        rates[rows] = int(rows) / seconds(job, step, DECODE_STEPS)
        report(decode=rates)
