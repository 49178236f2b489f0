"""Chooses the next token for all rows of a step at once, without waiting for the device."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from mainstay.engine.core.engine import SampledToken
from mainstay.engine.core.scheduler import Sequence
from mainstay.engine.device.transfers import upload
from mainstay.engine.protocol.messages import Sampling
from mainstay.engine.sampling.draw import draw
from mainstay.engine.sampling.filters import filtered
from mainstay.engine.sampling.masks import add_biases, forbid
from mainstay.engine.sampling.penalties import penalize

# Colder than this the draw is the best token in all but name, and the division could overflow.
GREEDY_BELOW = 1e-5


class Chosen(NamedTuple):
    """The last three have only the rows that asked for them."""

    ids: Tensor
    finite: Tensor
    logprobs: Tensor
    top_ids: Tensor
    top_logprobs: Tensor


def choose(logits: Tensor, sequences: list[Sequence], native: bool = False) -> Chosen:
    """Bias, penalties and masks come first, then the filters."""
    settings = [sequence.request.sampling for sequence in sequences]
    finite = logits.amax(-1).isfinite()
    if not (logits.is_cpu and finite.all()):  # to ask a GPU would be to wait for it
        logits.masked_fill_(~finite[:, None], 0)  # the next step may already need an id from each row
    reported = _reported(settings)
    raw = _index([row for row in reported if settings[row].raw_logprobs], logits)
    untouched = logits[raw].clone()
    for change in (add_biases, penalize, forbid):
        change(logits, sequences)
    drawn = [row for row, each in enumerate(settings) if each.temperature >= GREEDY_BELOW]
    ids = _best(logits) if len(drawn) < len(sequences) else logits.new_empty(len(drawn), dtype=torch.int64)
    if drawn:
        at = _index(drawn, logits)
        probabilities = filtered(logits[at], [settings[row] for row in drawn], native)
        seeds, positions = [settings[row].seed for row in drawn], [len(sequences[row].tokens) for row in drawn]
        ids[at] = draw(probabilities, seeds, positions)
        if reported:
            logits[at] = probabilities.log_()
    if not reported:
        return Chosen(ids, finite, ids[:0], ids[:0], ids[:0])
    logits[raw] = untouched
    at = _index(reported, logits)
    logprobs = logits[at].log_softmax(-1)
    best = logprobs.topk(min(max(settings[row].top_tokens for row in reported), logits.shape[1]))
    return Chosen(ids, finite, logprobs.gather(1, ids[at][:, None])[:, 0], best.indices, best.values)


def picks(chosen: Chosen, sequences: list[Sequence]) -> list[SampledToken | None]:
    """Read what has reached the host. `None` stands for a row whose logits were not finite."""
    settings = [sequence.request.sampling for sequence in sequences]
    made = [SampledToken(token) for token in chosen.ids.long().tolist()]
    for row, logprob, tokens, values in zip(
        _reported(settings),
        chosen.logprobs.tolist(),
        chosen.top_ids.long().tolist(),
        chosen.top_logprobs.tolist(),
        strict=True,
    ):
        top = [pair for pair in zip(tokens, values, strict=True) if pair[1] > -math.inf]
        made[row] = SampledToken(made[row].id, logprob, tuple(top[: settings[row].top_tokens]))
    return [pick if sound else None for pick, sound in zip(made, chosen.finite.tolist(), strict=True)]


def _best(logits: Tensor) -> Tensor:
    """On a CPU numpy's argmax is vectorised, and torch's is not."""
    return torch.from_numpy(logits.numpy().argmax(-1)) if logits.is_cpu else logits.argmax(-1)


def _reported(settings: list[Sampling]) -> list[int]:
    return [row for row, each in enumerate(settings) if each.logprobs or each.top_tokens]


def _index(rows: list[int], logits: Tensor) -> Tensor | slice:
    return slice(len(rows)) if len(rows) in (0, len(logits)) else upload(rows, logits.device)
