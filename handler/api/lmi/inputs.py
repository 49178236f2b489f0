"""Reads LMI's own body, `inputs` and `parameters`. LMI hands the parameters to vLLM, so they mean what OpenAI's do."""

from collections.abc import Collection, Iterator
from typing import Any

from msgspec import structs

from mainstay.handler.api import parameter_aliases
from mainstay.handler.api.body import Json, convert
from mainstay.handler.api.cache_keys import CacheKeys
from mainstay.handler.api.lmi.base import Lmi, read_by_lmi
from mainstay.handler.api.openai.base import OpenAIBody, apply_parameters
from mainstay.handler.api.tgi import check_inputs
from mainstay.handler.errors import SchemaError
from mainstay.handler.generation.choice import Choice
from mainstay.handler.generation.context import RequestContext
from mainstay.handler.input.request import GenerateRequest

DEFAULT_NEW_TOKENS = 30


class LmiParameters(OpenAIBody):
    """LMI's generation parameters. `max_new_tokens`, `stop_sequences` and `truncate` are read under vLLM's names."""

    return_full_text: bool | None = None
    details: bool | None = None
    decoder_input_details: bool | None = None
    top_n_tokens: int | None = None


class InputsBody(CacheKeys):
    """A request in LMI's format."""

    inputs: str | list[int]
    parameters: LmiParameters | None = None
    stream: bool | None = None


_KEYS = {*LmiParameters.__struct_fields__, "max_new_tokens", "num_beams", "stop_sequences", "truncate"}
_NEVER_SHOWN = {"prompt_logprobs", "stream_options"}  # LMI's replies have no place for what these ask for


class Inputs(Lmi):
    """The base of both formats' dialects for `inputs`."""

    prompt_key = "inputs"
    body_type = InputsBody

    prompt: str | list[int]  # these two are set by `read`
    parameters: LmiParameters

    def __init__(self, context: RequestContext, body: Json) -> None:
        super().__init__(context, body)
        self.span_name = "generate_stream" if self.stream else "generate"

    def wants_stream(self) -> bool:
        return parameter_aliases.wants_stream(self.body)

    def given_parameters(self) -> Json:
        parameters = self.body.get("parameters")
        if not isinstance(parameters, dict | None):
            raise SchemaError(f"`parameters` must be an object. Given: {type(parameters).__name__}", "parameters")
        return parameters or {}

    def read(self, inputs: Any, passed_over: Collection[str]) -> None:
        """Validate the body. As on LMI, parameters at its top level do not count, nor do those in `passed_over`."""
        check_inputs({"inputs": inputs})
        counted = read_by_lmi(self.given_parameters(), _KEYS)
        counted = {key: value for key, value in counted.items() if key not in passed_over and key not in _NEVER_SHOWN}
        cache_keys = {key: self.body.get(key) for key in CacheKeys.__struct_fields__}
        parameters = parameter_aliases.gather(cache_keys | {"parameters": counted}, LmiParameters.__struct_fields__)
        # Not strictly, since LMI takes "7" and 7.0 for 7.
        body = convert({"inputs": inputs, "parameters": parameters}, InputsBody, strict=False)
        convert({"inputs": "", "stream": self.body.get("stream")}, InputsBody)
        self.prompt = body.inputs
        self.parameters = body.parameters or LmiParameters()

    def set_defaults(self, **defaults: object) -> None:
        """Give a value to each of these parameters that the body left out."""
        unset = {name: value for name, value in defaults.items() if getattr(self.parameters, name) is None}
        self.parameters = structs.replace(self.parameters, **unset)

    def request(self, top_tokens: int | None, **fields: Any) -> GenerateRequest:
        """Return the body's request, with these further `fields`. `top_tokens` is None for no logprobs."""
        parameters = self.parameters
        request = GenerateRequest(
            prompt=self.prompt,
            prompt_field="inputs",
            limit_field="max_new_tokens",
            add_special_tokens=parameters.add_special_tokens is not False,
            max_new_tokens=parameters.max_tokens,
            default_new_tokens=self.context.state.settings.default_max_new_tokens or DEFAULT_NEW_TOKENS,
            **fields,
        )
        return apply_parameters(self.context, request.constrained_by(parameters.constraint()), parameters, top_tokens)

    def token_text(self, id: int) -> str:
        return self.context.state.tokenizer.decode([id])

    def prompt_text(self) -> str:
        return self.prompt if isinstance(self.prompt, str) else self.context.state.tokenizer.decode(self.prompt)

    def generated_text(self, choice: Choice) -> str:
        return (self.prompt_text() if self.parameters.return_full_text else "") + choice.processor.text


def scored_prompt(choice: Choice) -> Iterator[tuple[int, float]]:
    """Yield each of the prompt's tokens with its logprob, but for the first, which has none."""
    if scores := choice.tracked.prompt_scores:
        yield from zip(choice.request.prompt_ids[1:], scores.logprobs, strict=True)
