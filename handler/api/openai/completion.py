"""OpenAI's completions dialect, `/v1/completions`."""

from dataclasses import replace
from operator import attrgetter, itemgetter
from typing import Any, Literal

from mainstay.handler.api.base import Reply
from mainstay.handler.api.openai import base
from mainstay.handler.api.openai.base import Envelope, OpenAI, OpenAIBody, OpenAIFinishReason
from mainstay.handler.api.routes import GenerationRoute
from mainstay.handler.errors import Invalid
from mainstay.handler.generation.choice import Choice
from mainstay.handler.input.infill import with_suffix
from mainstay.handler.input.request import GenerateRequest
from mainstay.handler.input.tokenizer import Tokenizer
from mainstay.handler.input.validation import require
from mainstay.handler.output.echo import echo_prompt
from mainstay.handler.output.processor import TokenOutput

DEFAULT_MAX_TOKENS = 16


class CompletionBody(OpenAIBody):
    """A request for the completion of one prompt or of several."""

    prompt: str | list[Any]
    suffix: str | None = None
    logprobs: int | bool | None = None  # a count, so even 0 asks for the chosen token's
    echo: bool | None = None


class CompletionLogprobs(Reply):
    """Four lists with an item for each token."""

    tokens: list[str]
    token_logprobs: list[float | None]
    top_logprobs: list[dict[str, float | None] | None]
    text_offset: list[int]


class CompletionChoice(Reply):
    """A choice's text, or the part of it that one chunk adds."""

    index: int
    logprobs: CompletionLogprobs | None
    text: str
    finish_reason: OpenAIFinishReason | None
    stop_reason: str | int | None


class Completion(Envelope):
    """A whole reply, or a chunk of a stream."""

    object: Literal["text_completion"]
    choices: list[CompletionChoice]


class Completions(OpenAI):
    """Completes raw prompts, with no chat template."""

    prompt_key = "prompt"
    body_type = CompletionBody
    reply_type = Completion
    event_types = (Completion,)
    span_name = "completions"
    id_prefix = "cmpl"

    def requests(self) -> list[GenerateRequest]:
        is_null = self.body.get("prompt", "") is None  # which OpenAI takes for an empty prompt
        body = self._body = base.parse_body(self.body | {"prompt": ""} if is_null else self.body, CompletionBody)
        prompts = _split_prompts(body.prompt)
        limit = self.context.state.settings.max_client_batch_size
        require(len(prompts) <= limit, "prompt", f"takes up to {limit} prompts (MAX_CLIENT_BATCH_SIZE)", len(prompts))
        top_logprobs = None if body.logprobs is None or body.logprobs is False else int(body.logprobs)
        self._shows_logprobs = top_logprobs is not None
        self._offsets: dict[int, int] = {}  # where each choice's next token begins, by the choice's index
        echo = bool(body.echo)
        prompt_only = body.max_tokens == 0
        request = GenerateRequest(
            prompt=prompts[0],
            prompt_field="prompt",
            top_field="logprobs",
            add_special_tokens=body.add_special_tokens is not False,
            max_new_tokens=1 if prompt_only else body.max_tokens,
            default_new_tokens=DEFAULT_MAX_TOKENS,
            score_prompt=echo and self._shows_logprobs,
            echo=echo,
            prompt_only=prompt_only,
        )
        if self._ranks_choices:
            top_logprobs = top_logprobs or 0
        request = base.apply_parameters(self.context, request.constrained_by(body.constraint()), body, top_logprobs)
        request = self.with_choices(request, body)
        return [self._for_prompt(request, prompt) for prompt in prompts]

    def samples(self, body: OpenAIBody) -> int:
        returned = 1 if body.n is None else body.n
        if not self._ranks_choices or body.best_of is None or returned < 1:
            return returned
        limit = self.context.state.settings.max_concurrent_requests
        rule = f"must be >= `n` and <= {limit} (MAX_CONCURRENT_REQUESTS)"
        require(returned < body.best_of <= limit, "best_of", rule, body.best_of)
        require(not self.stream, "best_of", "cannot be above `n` on a stream", body.best_of)
        return body.best_of

    @property
    def _ranks_choices(self) -> bool:
        return self._body.best_of not in (None, 1, self._body.n)

    def _for_prompt(self, request: GenerateRequest, prompt: str | list[int]) -> GenerateRequest:
        tokenizer = self.context.state.tokenizer
        request = replace(request, prompt=prompt)
        if self._body.suffix:
            return with_suffix(request, self._body.suffix, tokenizer)
        if prompt == "":
            return replace(request, prompt=_document_start(tokenizer), begins_text=True)
        return request

    def reply(self) -> Completion:
        returned = self._best_choices() if self._ranks_choices else self.context.choices
        choices = [self._choice(choice, choice.outputs) for choice in returned]
        for index, choice in enumerate(choices):
            choice.index = index
        return Completion(object="text_completion", choices=choices, usage=self.usage(), **self.envelope_fields)

    def chunk_choices(self, choice: Choice, output: TokenOutput) -> list[CompletionChoice]:
        return [self._choice(choice, [] if choice.request.params.prompt_only else [output])]

    def chunk(self, choices: list[CompletionChoice]) -> Completion:
        return Completion(object="text_completion", choices=choices, **self.envelope_fields)

    def _best_choices(self) -> list[Choice]:
        """Return the `n` choices of each prompt that have the highest mean logprob."""
        choices = self.context.choices
        samples = choices[0].request.params.samples
        best = []
        for start in range(0, len(choices), samples):
            ranked = sorted(choices[start : start + samples], key=attrgetter("mean_logprob"), reverse=True)
            best += ranked[: self._body.n or 1]
        return best

    def _choice(self, choice: Choice, outputs: list[TokenOutput]) -> CompletionChoice:
        params = choice.request.params
        echoes = params.echo and choice.index not in self._offsets
        if echoes:
            outputs = echo_prompt(choice.request, choice.tracked.prompt_scores, self.context.state.tokenizer) + outputs
        text = "".join(output.text for output in outputs)
        offset = self._offsets.get(choice.index, 0)
        self._offsets[choice.index] = offset + sum(len(output.decoded) for output in outputs)
        logprobs = self._logprobs(outputs, offset) if self._shows_logprobs else None
        if logprobs and echoes:  # nothing came before the first token
            logprobs.token_logprobs[0] = None
            logprobs.top_logprobs[0] = None
        return CompletionChoice(choice.index, logprobs, text, base.finish_reason(choice), base.stop_reason(choice))

    def _logprobs(self, outputs: list[TokenOutput], offset: int) -> CompletionLogprobs:
        token_text = self.context.state.tokenizer.token_text
        logprobs = CompletionLogprobs(tokens=[], token_logprobs=[], top_logprobs=[], text_offset=[])
        for output in outputs:
            # Tokens that are parts of characters may have the same text. The likeliest comes last, and so wins.
            ranked = sorted([*output.top, (output.id, output.logprob)], key=itemgetter(1))
            logprobs.tokens.append(token_text(output.id))
            logprobs.token_logprobs.append(output.logprob)
            logprobs.top_logprobs.append({token_text(id): logprob for id, logprob in ranked})
            logprobs.text_offset.append(offset)
            offset += len(output.decoded)
        return logprobs


def _document_start(tokenizer: Tokenizer) -> list[int]:
    """Return the prompt for a new document: BOS, or where there is none, the end of the document before."""
    model_info = tokenizer.model_info
    bos_id = tokenizer.token_id(model_info.special_tokens.get("bos_token", ""))
    return sorted(model_info.eos_ids)[:1] if bos_id is None else [bos_id]


def _split_prompts(value: str | list[Any]) -> list[str | list[int]]:
    is_batch = isinstance(value, list) and value and all(isinstance(item, str | list) for item in value)
    prompts = list(value) if is_batch else [value]
    if any(isinstance(prompt, list) and any(type(id) is not int for id in prompt) for prompt in prompts):
        raise Invalid("`prompt` must be a string or a list of token ids, or a list of those", "prompt")
    return prompts


ROUTES = [GenerationRoute("/v1/completions", "OpenAI's completions", Completions)]
