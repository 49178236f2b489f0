"""The sampler: chooses the next token for all rows of a step at once, without waiting for the device."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from mainstay.engine.core.runner import SampledToken
from mainstay.engine.device.transfers import upload
from mainstay.engine.protocol.messages import Sampling
from mainstay.engine.sampling import penalties
from mainstay.engine.sampling.masks import add_biases, forbid
from mainstay.engine.sampling.operators import SamplingOperators
from mainstay.engine.sampling.row import Row
from mainstay.engine.sampling.token_counts import TokenCounts

# Below this temperature the draw is greedy in all but name, and the division could overflow.
GREEDY_BELOW = 1e-5


class SamplerOutput(NamedTuple):
    """The sampled rows, on the device. The last three have only the rows that asked for logprobs."""

    ids: Tensor
    finite: Tensor
    logprobs: Tensor
    top_ids: Tensor
    top_logprobs: Tensor


class Sampler:
    """Samples with one device's operators, and holds the counts that penalties need."""

    def __init__(self, operators: SamplingOperators, counts: TokenCounts) -> None:
        self._operators = operators
        self._counts = counts

    def sample(self, logits: Tensor, rows: list[Row], step_rows: list[Row]) -> SamplerOutput:
        """Apply the bias, the penalties, the masks and the filters, in that order, and draw.

        `rows` are a slice of `step_rows`. Their `logits` are float32, and may be overwritten.
        """
        logits = logits.contiguous()
        params = [row.params for row in rows]
        finite = logits.amax(-1).isfinite()
        if not (logits.is_cpu and finite.all()):  # to ask a GPU would be to wait for it
            logits.masked_fill_(~finite[:, None], 0)  # the next step may already need an id from each row

        logprob_rows = _logprob_rows(params)
        raw_rows = _index([row for row in logprob_rows if params[row].raw_logprobs], logits)
        raw_logits = logits[raw_rows].clone()

        add_biases(logits, rows)
        self._penalize(logits, rows, step_rows)
        forbid(logits, rows)

        random_rows = [row for row, own in enumerate(params) if own.temperature >= GREEDY_BELOW]
        has_greedy_rows = len(random_rows) < len(rows)
        ids = _argmax(logits) if has_greedy_rows else logits.new_empty(len(rows), dtype=torch.int64)
        if random_rows:
            index = _index(random_rows, logits)
            random_params = [params[row] for row in random_rows]
            probabilities = self._operators.filter_logits(logits[index], random_params)
            seeds = [own.seed for own in random_params]
            positions = [rows[row].position for row in random_rows]
            ids[index] = self._operators.draw(probabilities, seeds, positions)
            if logprob_rows:
                logits[index] = probabilities.log_()

        if not logprob_rows:
            nothing = ids[:0]
            return SamplerOutput(ids, finite, logprobs=nothing, top_ids=nothing, top_logprobs=nothing)
        logits[raw_rows] = raw_logits
        index = _index(logprob_rows, logits)
        logprobs = logits[index].log_softmax(-1)
        top_tokens = max(params[row].top_tokens for row in logprob_rows)
        top = logprobs.topk(min(top_tokens, logits.shape[1]))  # a selection, which sorts only what it returns
        sampled_logprobs = logprobs.gather(1, ids[index][:, None])[:, 0]
        return SamplerOutput(ids, finite, sampled_logprobs, top.indices, top.values)

    def _penalize(self, logits: Tensor, rows: list[Row], step_rows: list[Row]) -> None:
        indices = penalties.penalized(rows)
        if not indices:
            return
        own_rows = [rows[index] for index in indices]
        slots = self._counts.update(own_rows, step_rows)
        self._operators.penalize(logits, self._counts.table, penalties.plan(own_rows, indices, slots, logits.device))


def read_tokens(output: SamplerOutput, rows: list[Row]) -> list[SampledToken | None]:
    """Return each row's token from an output that has reached the host, or None if its logits were not finite."""
    params = [row.params for row in rows]
    tokens = [SampledToken(token_id) for token_id in output.ids.long().tolist()]
    for row, logprob, top_ids, top_logprobs in zip(
        _logprob_rows(params),
        output.logprobs.tolist(),
        output.top_ids.long().tolist(),
        output.top_logprobs.tolist(),
        strict=True,
    ):
        possible = [(id, value) for id, value in zip(top_ids, top_logprobs, strict=True) if value > -math.inf]
        tokens[row] = SampledToken(tokens[row].id, logprob, tuple(possible[: params[row].top_tokens]))
    return [token if is_finite else None for token, is_finite in zip(tokens, output.finite.tolist(), strict=True)]


def _argmax(logits: Tensor) -> Tensor:
    # On a CPU numpy's argmax is vectorised, and torch's is not.
    return torch.from_numpy(logits.numpy().argmax(-1)) if logits.is_cpu else logits.argmax(-1)


def _logprob_rows(params: list[Sampling]) -> list[int]:
    return [row for row, own in enumerate(params) if own.logprobs or own.top_tokens]


def _index(rows: list[int], logits: Tensor) -> Tensor | slice:
    """Return an index for these rows. For none or all of them it is a slice, which needs no copy."""
    return slice(len(rows)) if len(rows) in (0, len(logits)) else upload(rows, logits.device)
