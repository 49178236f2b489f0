"""`/v1/completions`"""

from collections.abc import Iterable
from dataclasses import replace
from operator import itemgetter
from typing import Any

from mainstay.handler.api.base import Json, plain_grammar
from mainstay.handler.api.openai.base import Common, OpenAI, read
from mainstay.handler.errors import Invalid
from mainstay.handler.generation.context import Choice
from mainstay.handler.input.request import GenerateRequest
from mainstay.handler.input.validation import require
from mainstay.handler.output.detokenizer import UNFINISHED, Detokenizer
from mainstay.handler.output.processor import TokenOutput

DEFAULT_MAX_TOKENS = 16


class CompletionBody(Common):
    prompt: str | list[Any]
    logprobs: int | bool | None = None  # a count, so even 0 asks for the chosen token's
    echo: bool | None = None


def _prompts(given: str | list[Any]) -> list[str | list[int]]:
    several = isinstance(given, list) and given and all(isinstance(each, str | list) for each in given)
    prompts = list(given) if several else [given]
    if any(isinstance(each, list) and any(type(id) is not int for id in each) for each in prompts):
        raise Invalid("`prompt` must be a string or a list of token ids, or a list of those", "prompt")
    return prompts


class Completion(OpenAI):
    span = "completions"
    id_prefix = "cmpl"
    reply_object = chunk_object = "text_completion"

    def asks(self) -> list[GenerateRequest]:
        given = read(self.body, CompletionBody)
        prompts, most = _prompts(given.prompt), self.call.service.settings.max_client_batch_size
        require(len(prompts) <= most, "prompt", f"takes up to {most} prompts (MAX_CLIENT_BATCH_SIZE)", len(prompts))
        logprobs = None if given.logprobs is None or given.logprobs is False else int(given.logprobs)
        self._echo, self._logprobs = bool(given.echo), logprobs is not None
        self._offsets: dict[int, int] = {}  # how much text each choice has had
        prompt_only = self._echo and given.max_tokens == 0
        ask = self.common_ask(
            given,
            logprobs=logprobs,
            prompt=prompts[0],
            prompt_field="prompt",
            limit_field="max_tokens",
            top_field="logprobs",
            add_special_tokens=given.add_special_tokens is not False,
            max_new_tokens=1 if prompt_only else given.max_tokens,
            default_new_tokens=DEFAULT_MAX_TOKENS,
            score_prompt=self._echo and self._logprobs,
            echo=self._echo,
            prompt_only=prompt_only,
            **plain_grammar(given.constraint()),
        )
        return [replace(ask, prompt=each) for each in prompts]

    def whole(self, run: Choice) -> Json:
        return self._fields(run, run.answer.pieces)

    def deltas(self, run: Choice, piece: TokenOutput) -> list[Json]:
        return [self._fields(run, [] if run.job.ask.prompt_only else [piece])]

    def _fields(self, run: Choice, pieces: list[TokenOutput]) -> Json:
        echoed = self._echoed(run) if self._echo and run.index not in self._offsets else []
        text, offset = "".join(piece.text for piece in echoed + pieces), self._offsets.get(run.index, 0)
        self._offsets[run.index] = offset + len(text)
        if not self._logprobs:
            return {"text": text}
        spelling = self.call.service.vocabulary.spelling
        lists: dict[str, list[Any]] = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
        for piece in echoed + pieces:
            # Tokens that are parts of characters may be spelled alike, and then the likeliest stands.
            ranked = sorted([*piece.top, (piece.id, piece.logprob)], key=itemgetter(1))
            top = {spelling(id): logprob for id, logprob in ranked}
            for each, value in zip(lists.values(), (spelling(piece.id), piece.logprob, top, offset), strict=True):
                each.append(value)
            offset += len(piece.text)
        if echoed:  # nothing came before the first token
            lists["token_logprobs"][0] = lists["top_logprobs"][0] = None
        return {"text": text, "logprobs": lists}

    def _echoed(self, run: Choice) -> list[TokenOutput]:
        vocabulary, ids, scores = self.call.service.vocabulary, run.job.prompt_ids, run.entry.prompt_scores
        detokenizer, prompt = Detokenizer(vocabulary.decode, []), run.job.ask.prompt
        # A BOS that the caller did not write is scored, but is no part of the text.
        added = {id for id in vocabulary.special_ids.intersection(ids) if isinstance(prompt, str)}
        added = {id for id in added if vocabulary.decode([id]) not in prompt}
        logprobs: Iterable[float] = [0.0, *scores.logprobs] if scores else [0.0] * len(ids)
        tops = [(), *scores.top] if scores and scores.top else [()] * len(ids)
        texts = ["" if id in added else detokenizer.add(id) for id in ids]
        if isinstance(prompt, str):  # it cannot end inside a character, so what looks so is the caller's own text
            texts[-1] += prompt[len(prompt.rstrip(UNFINISHED)) :]
        return [
            TokenOutput(id, text, False, logprob, top, None)
            for id, text, logprob, top in zip(ids, texts, logprobs, tops, strict=True)
        ]
