"""OpenAI's completions dialect, `/v1/completions`."""

from dataclasses import replace
from operator import itemgetter
from typing import Any, Literal

from mainstay.handler.api.base import Reply
from mainstay.handler.api.openai import base
from mainstay.handler.api.openai.base import Envelope, OpenAI, OpenAIBody, OpenAIFinishReason
from mainstay.handler.api.routes import GenerationRoute
from mainstay.handler.errors import Invalid
from mainstay.handler.generation.choice import Choice
from mainstay.handler.input.request import GenerateRequest
from mainstay.handler.input.validation import require
from mainstay.handler.output.echo import echo_prompt
from mainstay.handler.output.processor import TokenOutput

DEFAULT_MAX_TOKENS = 16


class CompletionBody(OpenAIBody):
    """A request for the completion of one prompt or of several."""

    prompt: str | list[Any]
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
        body = base.parse_body(self.body, CompletionBody)
        prompts = _split_prompts(body.prompt)
        limit = self.context.state.settings.max_client_batch_size
        require(len(prompts) <= limit, "prompt", f"takes up to {limit} prompts (MAX_CLIENT_BATCH_SIZE)", len(prompts))
        top_logprobs = None if body.logprobs is None or body.logprobs is False else int(body.logprobs)
        self._text_lengths: dict[int, int] = {}  # what each choice has been sent so far, by its index
        echo = bool(body.echo)
        prompt_only = echo and body.max_tokens == 0
        request = GenerateRequest(
            prompt=prompts[0],
            prompt_field="prompt",
            top_field="logprobs",
            add_special_tokens=body.add_special_tokens is not False,
            max_new_tokens=1 if prompt_only else body.max_tokens,
            default_new_tokens=DEFAULT_MAX_TOKENS,
            score_prompt=echo and top_logprobs is not None,
            echo=echo,
            prompt_only=prompt_only,
        )
        request = self.with_parameters(request.constrained_by(body.constraint()), body, top_logprobs)
        return [replace(request, prompt=prompt) for prompt in prompts]

    def reply(self) -> Completion:
        choices = [self._choice(choice, choice.outputs) for choice in self.context.choices]
        return Completion(object="text_completion", choices=choices, usage=self.usage(), **self.envelope_fields)

    def chunk_choices(self, choice: Choice, output: TokenOutput) -> list[CompletionChoice]:
        return [self._choice(choice, [] if choice.request.params.prompt_only else [output])]

    def chunk(self, choices: list[CompletionChoice]) -> Completion:
        return Completion(object="text_completion", choices=choices, **self.envelope_fields)

    def _choice(self, choice: Choice, outputs: list[TokenOutput]) -> CompletionChoice:
        params = choice.request.params
        echoes = params.echo and choice.index not in self._text_lengths
        if echoes:
            outputs = echo_prompt(choice.request, choice.tracked.prompt_scores, self.context.state.tokenizer) + outputs
        text = "".join(output.text for output in outputs)
        offset = self._text_lengths.get(choice.index, 0)
        self._text_lengths[choice.index] = offset + len(text)
        logprobs = self._logprobs(outputs, offset) if params.sampling.logprobs else None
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
            offset += len(output.text)
        return logprobs


def _split_prompts(value: str | list[Any]) -> list[str | list[int]]:
    is_batch = isinstance(value, list) and value and all(isinstance(item, str | list) for item in value)
    prompts = list(value) if is_batch else [value]
    if any(isinstance(prompt, list) and any(type(id) is not int for id in prompt) for prompt in prompts):
        raise Invalid("`prompt` must be a string or a list of token ids, or a list of those", "prompt")
    return prompts


ROUTES = [GenerationRoute("/v1/completions", "OpenAI's completions", Completions)]
