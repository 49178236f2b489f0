"""Turns a prompt into token outputs, for a reply that echoes it."""

from mainstay.engine.protocol.messages import PromptScores
from mainstay.handler.input.request import ValidChoice
from mainstay.handler.input.tokenizer import Tokenizer
from mainstay.handler.output.detokenizer import REPLACEMENT, Detokenizer
from mainstay.handler.output.processor import TokenOutput


def echo_prompt(request: ValidChoice, scores: PromptScores | None, tokenizer: Tokenizer) -> list[TokenOutput]:
    """Return an output for each prompt token. The first, and all if there are no `scores`, have the logprob 0."""
    ids = request.prompt_ids
    logprobs = [0.0, *scores.logprobs] if scores else [0.0] * len(ids)
    tops = [(), *scores.top] if scores and scores.top else [()] * len(ids)
    return [
        TokenOutput(id, text, special=False, logprob=logprob, top=top, finish_reason=None, decoded=text)
        for id, text, logprob, top in zip(ids, _texts(request, tokenizer), logprobs, tops, strict=True)
    ]


def _texts(request: ValidChoice, tokenizer: Tokenizer) -> list[str]:
    ids = request.prompt_ids
    prompt = request.params.prompt
    detokenizer = Detokenizer(tokenizer.decode, prompt_ids=[])
    if not isinstance(prompt, str):
        return [detokenizer.add(id) for id in ids]
    # A BOS that the caller did not write is scored, but is no part of the text.
    unwritten = {id for id in tokenizer.special_ids.intersection(ids) if tokenizer.decode([id]) not in prompt}
    texts = ["" if id in unwritten else detokenizer.add(id) for id in ids]
    # A string cannot end inside a character, so what the detokenizer held back for one is the caller's own text.
    texts[-1] += prompt[len(prompt.rstrip(REPLACEMENT)) :]
    return texts
