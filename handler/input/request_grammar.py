"""Decides what a request's output is held to, and writes the tightest grammar for it that compiles."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache, partial
from typing import NamedTuple

from msgspec import json

from mainstay.handler.errors import BadConstraint, Invalid
from mainstay.handler.input.lanes import Lanes
from mainstay.handler.input.request import GenerateRequest
from mainstay.handler.input.schemas.budget import Budget, OverBudget
from mainstay.handler.input.schemas.fitting import fit, tightest
from mainstay.handler.input.schemas.loosening import TooLarge
from mainstay.handler.input.schemas.reader import read_schema
from mainstay.handler.input.schemas.schema import Keywords, Origin, Schema
from mainstay.handler.input.structured_output import json_rule
from mainstay.handler.input.tokenizer import Tokenizer
from mainstay.handler.tools.any_order import ANY_ORDER
from mainstay.handler.tools.grammar import AllowedOutput, turn_grammar
from mainstay.handler.tools.lenient_grammar import can_be_lenient, lenient_grammar
from mainstay.handler.tools.tool_format import ToolFormat

LARGE_CHARACTERS = 10_000  # the work on more than this is queued
STRICT_SECONDS = 10.0  # of CPU time, for the schemas that must be held
OPTIONAL_SECONDS = 2.0  # and for the others
ANSWER = ""  # among the tools' names, this stands for the answer

# Where a grammar leaves only one text, llguidance forces the tokenizer's own tokens for it. If that text spells a
# special token, it forces a token that the grammar does not allow. With this, the model spells the text as it likes.
_NO_FORCING = '%llguidance {"no_forcing": true}'
_LANES = Lanes(LARGE_CHARACTERS)


class Grammar(NamedTuple):
    """A request's grammar, and the schemas that its output is checked against at the end."""

    text: str
    accepts: Callable[[str], bool]  # a whole text
    schemas: dict[str, Schema]  # by the tool's name, or `ANSWER`


def request_grammar(
    request: GenerateRequest, tokenizer: Tokenizer, is_disabled: bool, should_abort: Callable[[], bool]
) -> Grammar | None:
    """Return a request's grammar, or None if its output is free. Refuse it if what must be held cannot be."""
    constraint = request.constraint
    tool_choice = request.tool_choice
    format = request.parser_config.format
    if constraint or tool_choice.strict_names:
        if is_disabled:
            raise Invalid("grammar is not supported, since DISABLE_GRAMMAR_SUPPORT is set", _field(request))
        if not tokenizer.follows_grammars:
            raise BadConstraint(_field(request), "no constraint can be followed with this model's tokenizer")
    else:
        is_wanted = format and (can_hold_unasked(format) or tool_choice.is_narrowed) and not request.ignore_eos
        if is_disabled or not (is_wanted and tokenizer.follows_grammars):
            return None

    size = len(json.encode([tool_choice.schemas, constraint and (constraint.schema or constraint.rule)]))
    search = _Search(request, tokenizer)
    try:
        # Nearly every first try succeeds. The others take longer than their size tells, so they are always queued.
        grammar = _LANES.run(search.try_tightest, size, should_abort)
        return grammar or _LANES.run(search.try_looser, max(size, LARGE_CHARACTERS + 1), should_abort)
    except OverBudget:
        raise BadConstraint(_field(request), "the schemas take too long to compile") from None


def can_hold_unasked(format: ToolFormat) -> bool:
    """Tell whether a grammar can hold a format's calls and not push the model out of its own syntax anywhere."""
    return format.json_arguments and (can_be_lenient(format) or not format.framing)


def _field(request: GenerateRequest) -> str:
    return request.constraint.field if request.constraint else "tools"


class _Search:
    """Tries ever looser grammars for one request. A tool that is not strict is left free before anything is refused."""

    def __init__(self, request: GenerateRequest, tokenizer: Tokenizer) -> None:
        self._request = request
        self._tokenizer = tokenizer
        self._compile = cache(tokenizer.compile_grammar)
        self._strict = request.tool_choice.strict_names | ({ANSWER} if request.constraint else set())
        self._schemas: dict[str, Schema] = {}
        self._error = ""

    def try_tightest(self) -> Grammar | None:
        sources = self._request.tool_choice.schemas
        if (constraint := self._request.constraint) and constraint.schema is not None:
            sources[ANSWER] = dict(constraint.schema)

        def read(name: str, budget: Budget) -> Keywords:
            origin = Origin(_field(self._request)) if name == ANSWER else Origin("tools", name)
            self._schemas[name] = read_schema(sources[name], origin, budget)
            with suppress(TooLarge):
                return tightest(self._schemas[name], budget)
            return {}

        loosened = dict(self._each(list(sources), read))
        return self._try(loosened, any_order=True) if all(loosened.values()) else None

    def try_looser(self) -> Grammar | None:
        def fitted(name: str, budget: Budget) -> Keywords:
            return fit(self._schemas[name], self._compile_error, budget)

        loosened = dict(self._each(list(self._schemas), fitted))
        strict = {name: schema for name, schema in loosened.items() if name in self._strict}
        for attempt in (partial(self._try, loosened, True), partial(self._try, loosened), partial(self._try, strict)):
            if grammar := attempt():
                return grammar
        if self._strict:
            raise BadConstraint(_field(self._request), self._error)
        return None

    def _each(self, names: list[str], loosen: Callable[[str, Budget], Keywords]) -> Iterator[tuple[str, Keywords]]:
        """Loosen each schema. One that need not be held is left out if it fails, or if the time is up."""
        budget = Budget(STRICT_SECONDS)
        yield from ((name, loosen(name, budget)) for name in names if name in self._strict)
        budget = Budget(OPTIONAL_SECONDS)
        with suppress(OverBudget):
            for name in names:
                if name not in self._strict:
                    with suppress(Invalid):
                        yield name, loosen(name, budget)

    def _compile_error(self, schema: Keywords) -> str:
        return self._tokenizer.compile_grammar(f"start: value\nvalue: {json_rule(schema)}").error

    def _try(self, loosened: dict[str, Keywords], any_order: bool = False) -> Grammar | None:
        if not (loosened or self._strict or self._request.tool_choice.is_narrowed):
            return None
        text = self._write(loosened, any_order)
        if self._may_spell_special_token(loosened):
            text = f"{_NO_FORCING}\n{text}"
        compiled = self._compile(text)
        self._error = compiled.error
        return (
            None
            if compiled.error
            else Grammar(text, compiled.accepts, {name: self._schemas[name] for name in loosened})
        )

    def _write(self, loosened: dict[str, Keywords], any_order: bool) -> str:
        tool_choice = self._request.tool_choice
        config = self._request.parser_config
        special_id = self._tokenizer.special_id
        constraint = self._request.constraint
        if constraint and ANSWER in loosened:
            constraint = constraint._replace(rule=json_rule(loosened[ANSWER]))
        tools = {name: loosened.get(name, {}) for name in tool_choice.schemas}
        if any_order:
            tools |= {name: schema | {ANY_ORDER: True} for name, schema in tools.items() if name not in self._strict}
        if config.format and can_be_lenient(config.format) and not (self._strict or tool_choice.is_narrowed):
            held = {name: tools[name] for name in loosened}
            return lenient_grammar(held, config.format, config, special_id, self._tokenizer.textless_ids)
        return turn_grammar(AllowedOutput(tools, tool_choice.forced, constraint), config, special_id)

    def _may_spell_special_token(self, loosened: dict[str, Keywords]) -> bool:
        """Tell whether the caller's part of a grammar may have a special token's text. A regex spells it in any way."""
        constraint = self._request.constraint
        if constraint and constraint.is_regex:
            return True
        text = json.encode(loosened).decode() + (constraint.unescaped if constraint else "")
        has_regex = '"pattern' in text  # `pattern` or `patternProperties`
        return has_regex or self._tokenizer.spells_special_token(text)
