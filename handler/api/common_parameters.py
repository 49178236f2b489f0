"""The parameters that every dialect takes, and that mean the same in each."""

import re
from typing import Any

from mainstay.handler.api.cache_keys import Names, end_user
from mainstay.handler.errors import Invalid
from mainstay.handler.input import structured_output
from mainstay.handler.input.structured_output import Constraint, ResponseFormat, Schema, StructuredOutputs

MAX_BIAS = 100.0


class CommonParameters(Names, kw_only=True):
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

    def constraint(self) -> Constraint | None:
        older = StructuredOutputs(self.guided_json, self.guided_regex, self.guided_choice, grammar=self.guided_grammar)
        bare = None if self.json_schema is None else ResponseFormat("json_schema", self.json_schema)
        return structured_output.only(
            structured_output.from_format("response_format", self.response_format)
            + structured_output.from_format("grammar", self.grammar)
            + structured_output.from_format("json_schema", bare)
            + structured_output.from_structured("structured_outputs.", self.structured_outputs)
            + structured_output.from_structured("guided_", older)
        )

    def ask_fields(self) -> dict[str, Any]:
        """Return the fields of an `Ask` that no dialect reads in a way of its own."""
        return {
            "bias": _bias(self.logit_bias or {}),
            "min_new_tokens": self.min_tokens or 0,
            "stop": (self.stop,) if isinstance(self.stop, str) else tuple(dict.fromkeys(self.stop or ())),
            "stop_ids": frozenset(self.stop_token_ids or ()),
            "ignore_eos": bool(self.ignore_eos or self.ignore_eos_token),
            "show_special_tokens": self.skip_special_tokens is False,
            "join_added_tokens": self.skip_special_tokens is False and self.spaces_between_special_tokens is False,
            "user": end_user(self),
            "cache_salt": self.cache_salt or "",
        }


def _bias(given: dict[str, float]) -> dict[int, float]:
    if not all(re.fullmatch(r"-?[0-9]{1,10}", id) for id in given):
        raise Invalid("`logit_bias` must have token ids as its keys", "logit_bias")
    return {int(id): min(max(amount, -MAX_BIAS), MAX_BIAS) for id, amount in given.items()}
