"""Holds a choice's reasoning to a number of tokens, with no help from the engine.

The choice is submitted with the budget as its limit. If it gets there while it reasons, the closing marker is added as
if the model had written it. Then it is resubmitted with its real limit, as after a heal, and hits its own pages.
"""

from typing import NamedTuple

from mainstay.engine.protocol.messages import Token
from mainstay.handler.generation.choice import Choice
from mainstay.handler.input.request import ValidChoice
from mainstay.handler.input.tokenizer import Tokenizer
from mainstay.handler.output.detokenizer import CHARACTER_TOKENS, REPLACEMENT


class Continuation(NamedTuple):
    """How a choice goes on: with these tokens, and then with the model's own up to this length."""

    forced_ids: list[int]
    max_length: int


def first_max_length(request: ValidChoice) -> int:
    """Return the length at which the engine is first to end a choice."""
    params = request.params
    if params.reasoning_budget is None or params.parser_config.thinking not in ("maybe", "begun"):
        return request.max_length
    return min(len(request.prompt_ids) + params.reasoning_budget, request.max_length)


def is_pause(request: ValidChoice, token: Token) -> bool:
    """Tell whether the engine has ended a choice only for its budget."""
    return token.last and token.position + 1 < request.max_length and token.id not in request.stop_ids


def continuation(choice: Choice, tokenizer: Tokenizer) -> Continuation:
    """Return how a choice goes on after a pause."""
    request = choice.request
    config = request.params.parser_config
    closing = config.framing.reasoning_end if config.framing else config.reasoning.closing
    kinds = {part.kind for part in choice.processor.parts}
    written = "".join(output.decoded for output in choice.outputs)
    if kinds - {"reasoning"} or closing in written:
        return Continuation([], request.max_length)
    last_bytes = b"".join(tokenizer.token_bytes(output.id) for output in choice.outputs[-CHARACTER_TOKENS:])
    overrun = len(choice.outputs) - (request.params.reasoning_budget or 0)
    inside_character = last_bytes.decode(errors="replace").endswith(REPLACEMENT) and overrun < CHARACTER_TOKENS
    if inside_character or not kinds:  # it is too early to close, or to tell whether it reasons
        return Continuation([], len(request.prompt_ids) + len(choice.outputs) + 1)
    forced_text = closing if config.framing else f"\n{closing}"  # as models write it
    return Continuation(tokenizer.encode(forced_text, add_special_tokens=False), request.max_length)
