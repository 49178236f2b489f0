"""Rows to sample, and the penalties by their definition."""

from collections import Counter

import torch

from mainstay.engine.core.sequence import Sequence
from mainstay.engine.sampling import sampler
from mainstay.engine.sampling.row import rows_of
from mainstay.engine.sampling.token_counts import TokenCounts
from tests.engine.fakes import submit


def sequence(sampling, prompt=(1, 2), output=()):
    return Sequence(submit(prompt, 100, sampling), [*prompt, *output])


def rows(sequences):
    return [row for each in sequences for row in rows_of(each)]


def choose(operators, logits, sequences):
    own_rows = rows(sequences)
    counts = TokenCounts(len(own_rows), logits.shape[1], logits.device)
    return sampler.read_tokens(sampler.Sampler(operators, counts).sample(logits, own_rows, own_rows), own_rows)


def penalized_by_definition(logits, row):
    params, tokens = row.params, [*row.sequence.tokens, *row.drafts]
    generated = Counter(tokens[row.sequence.request.prompt_length :])
    result = logits.tolist()
    for id, count in Counter(tokens).items():
        result[id] *= params.repetition_penalty if result[id] < 0 else 1 / params.repetition_penalty
        result[id] -= params.share_penalty * count / len(tokens)
        result[id] -= params.frequency_penalty * generated[id] + params.presence_penalty * (id in generated)
    return torch.tensor(result)
