"""transformers on the same weights: whether it scores the server's answer alike, and how fast it does the same work."""

import json
from functools import partial
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM

from bench.gpu.card import seconds
from bench.gpu.job import Job
from bench.report import report
from bench.server import Json

DECODE_STEPS = 24


def _fits_one_card(folder: Path) -> bool:
    return sum(file.stat().st_size for file in folder.glob("*.safetensors")) < 0.8 * torch.cuda.mem_get_info()[1]


def _logprob_errors(net: Any, answer: Json, device: str) -> dict[str, float]:
    """Return them in units of the logits' spread. Rounding gives a few hundredths, and the wrong context about 1."""
    ids, ours = (torch.tensor(answer[name], device=device) for name in ("ids", "logprobs"))
    logprobs = net(ids[None]).logits[0, :-1].to(device).float().log_softmax(-1)
    squares = ((logprobs.gather(1, ids[1:, None])[:, 0] - ours) / logprobs.std(-1)).square()
    prompt, rest = squares.tensor_split([answer["prompt_tokens"] - 1])
    return {"prefill": float(prompt.mean().sqrt()), "decode": float(rest.mean().sqrt())}


@torch.inference_mode()
def run(job: Job) -> None:
    if not job.served.exists():
        raise SystemExit("the server gave nothing to compare")
    served = json.loads(job.served.read_text())
    torch.backends.cuda.enable_cudnn_sdp(False)  # as in the engine: it would compile a plan in each step that is timed
    spread = {} if job.rehearsal or _fits_one_card(Path(job.folder)) else {"device_map": "auto"}  # needs `accelerate`
    net: Any = AutoModelForCausalLM.from_pretrained(job.folder, dtype=served["dtype"], **spread)
    if not spread:
        net.to(job.device)

    errors: dict[str, float] = {}
    for suffix, answer in served["answers"].items():
        errors |= {name + suffix: error for name, error in _logprob_errors(net, answer, job.device).items()}
        report(logprob_errors=errors)

    def random_ids(rows: int, tokens: float) -> torch.Tensor:
        return torch.randint(net.config.vocab_size, (rows, int(tokens)), device=job.device)

    if "prefill" in served:
        long = random_ids(2, served["prefill"]["prompt_tokens"])
        report(prefill=long.numel() / seconds(job, partial(net, long, logits_to_keep=1), 2))
    rates = {}
    for rows, same in served["decode"].items():
        if "not_run" in same:
            continue
        # Steps on a cache that is already filled, which spares it the overhead of `generate`.
        cache = net(random_ids(1, same["context_tokens"]), logits_to_keep=1).past_key_values
        cache.batch_repeat_interleave(int(rows))
        step = partial(net, random_ids(int(rows), 1), None, None, cache)  # its name differs among versions
        rates[rows] = int(rows) / seconds(job, step, DECODE_STEPS)
        report(decode=rates)
