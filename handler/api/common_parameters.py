"""The generation parameters that TGI's and OpenAI's dialects all take, and that mean the same in each."""

import re
from dataclasses import replace

from msgspec import structs

from mainstay.engine.protocol.messages import Sampling
from mainstay.handler.api.cache_keys import CacheKeys, end_user
from mainstay.handler.errors import Invalid
from mainstay.handler.input import structured_output
from mainstay.handler.input.request import GenerateRequest
from mainstay.handler.input.structured_output import Constraint, ResponseFormat, Schema, StructuredOutputs

MAX_BIAS = 100.0


class CommonParameters(CacheKeys, kw_only=True):
    """Sampling, stopping and structured output. Null means absent."""

    do_sample: bool | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    typical_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    seed: int | None = None
    best_of: int | None = None
    stop: str | list[str] | None = None
    ignore_eos: bool | None = None
    ignore_eos_token: bool | None = None
    include_stop_str_in_output: bool | None = None
    skip_special_tokens: bool | None = None
    spaces_between_special_tokens: bool | None = None
    add_special_tokens: bool | None = None
    logit_bias: dict[str, float] | None = None
    min_tokens: int | None = None
    stop_token_ids: list[int] | None = None
    response_format: ResponseFormat | None = None
    grammar: ResponseFormat | str | None = None
    json_schema: Schema | None = None
    structured_outputs: StructuredOutputs | None = None
    guided_json: Schema | None = None
    guided_regex: str | None = None
    guided_choice: list[str] | None = None
    guided_grammar: str | None = None

    @property
    def ignores_eos(self) -> bool:
        return bool(self.ignore_eos or self.ignore_eos_token)

    def constraint(self) -> Constraint | None:
        """Return the structured output that the request asks for, under whichever name."""
        bare_schema = None if self.json_schema is None else ResponseFormat(type="json_schema", value=self.json_schema)
        guided = StructuredOutputs(
            json=self.guided_json, regex=self.guided_regex, choice=self.guided_choice, grammar=self.guided_grammar
        )
        return structured_output.at_most_one(
            structured_output.from_format("response_format", self.response_format)
            + structured_output.from_format("grammar", self.grammar)
            + structured_output.from_format("json_schema", bare_schema)
            + structured_output.from_structured("structured_outputs.", self.structured_outputs)
            + structured_output.from_structured("guided_", guided)
        )

    def apply_to(self, request: GenerateRequest) -> GenerateRequest:
        """Return the request with the parameters that no dialect reads in a way of its own."""
        show_special_tokens = self.skip_special_tokens is False
        return replace(
            request,
            bias=_bias(self.logit_bias or {}),
            min_new_tokens=self.min_tokens or 0,
            stop=(self.stop,) if isinstance(self.stop, str) else tuple(dict.fromkeys(self.stop or ())),
            stop_ids=frozenset(self.stop_token_ids or ()),
            ignore_eos=self.ignores_eos,
            show_special_tokens=show_special_tokens,
            join_added_tokens=show_special_tokens and self.spaces_between_special_tokens is False,
            user=end_user(self),
            cache_salt=self.cache_salt or "",
        )


def sampling_from(**values: float | None) -> Sampling:
    """Return sampling parameters with these values, and with the default for each that is None."""
    return structs.replace(Sampling(), **{name: value for name, value in values.items() if value is not None})


def _bias(logit_bias: dict[str, float]) -> dict[int, float]:
    if not all(re.fullmatch(r"-?[0-9]{1,10}", id) for id in logit_bias):
        raise Invalid("`logit_bias` must have token ids as its keys", "logit_bias")
    return {int(id): min(max(amount, -MAX_BIAS), MAX_BIAS) for id, amount in logit_bias.items()}
