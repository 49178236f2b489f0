"""`/v1/chat/completions`"""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import takewhile
from typing import Any, NamedTuple

from msgspec import Raw, json

from mainstay.handler.api.base import Json
from mainstay.handler.api.openai.base import Common, OpenAI, read
from mainstay.handler.errors import Invalid
from mainstay.handler.generation.context import Choice
from mainstay.handler.input import chat, limits
from mainstay.handler.input.chat import Message, NamedChoice, Tool, ToolChoice
from mainstay.handler.input.chat_template import Template
from mainstay.handler.input.control_tokens import Controls, ControlTokens
from mainstay.handler.input.request import GenerateRequest
from mainstay.handler.input.structured_output import Constraint
from mainstay.handler.output.processor import TokenOutput
from mainstay.handler.tools.grammar import Grammar
from mainstay.handler.tools.history import short_id
from mainstay.handler.tools.output import Part
from mainstay.handler.tools.parser import ParserConfig, Thinking, thinking_after
from mainstay.handler.worker_state import WorkerState


class ChatBody(Common):
    messages: list[Message]
    max_completion_tokens: int | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    reasoning_effort: str | None = None
    enable_thinking: bool | None = None
    include_reasoning: bool | None = None
    tools: list[Tool] | None = None
    tool_choice: str | NamedChoice | None = None
    tool_prompt: str | None = None
    parallel_tool_calls: bool | None = None
    logprobs: bool | None = None
    top_logprobs: int | None = None


class Prompt(NamedTuple):
    text: str
    controls: Controls
    thinking: Thinking
    shared: str  # the start of `text` that no turn of the conversation has a part in


def prompt_for(given: ChatBody, service: WorkerState, has_left: Callable[[], bool] | None = None) -> Prompt:
    """Render a long conversation in its turn, since a template takes much memory and keeps the interpreter busy."""
    vocabulary = service.vocabulary
    work = partial(render, given, service.template, vocabulary.control_tokens)
    return vocabulary.in_turn(work, len(json.encode(given)), has_left)


def render(given: ChatBody, template: Template, tokens: ControlTokens) -> Prompt:
    if not given.messages:
        raise Invalid("`messages` cannot be empty", "messages")
    if given.add_generation_prompt and given.continue_final_message:
        raise Invalid("`add_generation_prompt` and `continue_final_message` cannot both be true")
    messages, tools = list(chat.for_template(given.messages)), given.tools or []
    limits.at_most(limits.MAX_TOOLS, tools, "tools", "tools")
    if tools and given.tool_prompt and (asked := [each for each in messages if each["role"] == "user"]):
        asked[-1]["content"] += f"\n---\n{given.tool_prompt}"
    go_on = given.continue_final_message
    if go_on is None:  # as TGI 3 does
        unfinished = messages[-1]["role"] == "assistant" and "tool_calls" not in messages[-1]
        go_on = unfinished and given.add_generation_prompt is None
    new_turn = not go_on and given.add_generation_prompt is not False

    messages = [tokens.mark_message(message) for message in messages]
    described = tokens.mark([tool.for_template() for tool in tools])
    variables = {name: tokens.mark(value) for name, value in _variables(given).items()}
    marked = template.render(messages, described, new_turn, go_on, variables)
    text, controls = tokens.find(marked)

    system = list(takewhile(lambda message: message["role"] == "system", messages))
    # Any other variable may hold a user's own text.
    switches = {name: each for name, each in variables.items() if isinstance(each, bool) or name == "reasoning_effort"}
    shared = template.shared_start(text, system, described, switches)
    return Prompt(text, controls, thinking_after(marked, messages[-1]["content"] if go_on else None), shared)


def _variables(given: ChatBody) -> dict[str, Any]:
    effort, own = given.reasoning_effort, given.chat_template_kwargs or {}
    variables: dict[str, Any] = {"reasoning_effort": effort, "enable_thinking": effort != "none"} if effort else {}
    if given.enable_thinking is not None:
        if own.get("enable_thinking") not in (None, given.enable_thinking):
            names = "`enable_thinking` and `chat_template_kwargs.enable_thinking`"
            raise Invalid(f"{names} mean the same, so they cannot differ", "enable_thinking")
        own = own | {"enable_thinking": given.enable_thinking}
    return variables | own


class Chat(OpenAI):
    span = "chat_completions"
    id_prefix = "chatcmpl"
    reply_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def asks(self) -> list[GenerateRequest]:
        given = self._given = read(self.body, ChatBody)
        if given.top_logprobs and not given.logprobs:
            raise Invalid("`top_logprobs` needs `logprobs` to be true", "top_logprobs")
        template, constraint = self.call.service.template, given.constraint()
        offer = self._offer = chat.offer(given.tools or [], given.tool_choice)
        prompt = prompt_for(given, self.call.service, self.call.has_left)
        thinking = prompt.thinking
        # A model that does not reason is not let out of its constraint to try.
        if thinking == "maybe" and (constraint or offer.forced) and not template.thinks:
            thinking = "no"
        one_call = given.parallel_tool_calls is False or offer.mode == "named"
        grammar = self._grammar(offer, constraint, thinking, one_call)
        constrained = None if offer.forced else constraint  # a forced call takes its place
        # A grammar for the whole answer decides where it ends, and may need the marker's text.
        runs_on = constraint or offer.forced or given.ignore_eos or given.ignore_eos_token
        newer = given.max_completion_tokens is not None
        ask = self.common_ask(
            given,
            logprobs=(given.top_logprobs or 0) if given.logprobs else None,
            prompt=prompt.text,
            controls=prompt.controls,
            shared_text=prompt.shared,
            prompt_field="messages",
            limit_field="max_completion_tokens" if newer else "max_tokens",
            top_field="top_logprobs",
            add_special_tokens=bool(given.add_special_tokens),  # the template brings its own BOS
            max_new_tokens=given.max_completion_tokens if newer else given.max_tokens,
            default_new_tokens=self.call.service.settings.default_max_new_tokens,
            end_markers=() if runs_on else self.call.service.vocabulary.card.end_markers,
            grammar=grammar,
            constraint=constrained,
            held_tools=frozenset(each.name for each in offer.functions if each.strict or offer.forced),
            grammar_field=constrained.field if constrained else "tools",
            reading=ParserConfig(
                thinking, template.format if offer.functions else None, offer.schemas, one_call, bool(constrained)
            ),
        )
        return [ask]

    def opening(self) -> list[Json]:
        # The SDK joins every repeated string, so the role is sent once, in a chunk of its own.
        return [{"delta": {"role": "assistant", "content": ""}}]

    def whole(self, run: Choice) -> Json:
        texts: dict[tuple[str, int], list[str]] = {}
        for part in self._shown([part for piece in run.answer.pieces for part in piece.parts]):
            texts.setdefault((part.kind, part.call), []).append(part.text)
        joined, output = {key: "".join(each) for key, each in texts.items()}, run.answer.reader.output
        message: Json = {"role": "assistant", "content": joined.get(("content", 0), None if joined else "")}
        if thought := joined.get(("reasoning", 0)):
            message |= {"reasoning": thought, "reasoning_content": thought}
        if output.begun:
            message["tool_calls"] = [
                self._tool_call(run, index, joined["name", index], joined.get(("arguments", index), ""))
                for index in range(output.begun)
            ]
        return {"message": message, "logprobs": self._logprobs(run.answer.pieces)}

    def deltas(self, run: Choice, piece: TokenOutput) -> list[Json]:
        deltas = [self._delta(run, part) for part in self._shown(piece.parts)]
        chunks = [{"delta": each} for each in deltas or [{} if self._offer.functions else {"content": ""}]]
        return [*chunks[:-1], chunks[-1] | {"logprobs": self._logprobs([piece])}]

    def finish_reason(self, run: Choice) -> str:
        output, reason = run.answer.reader.output, super().finish_reason(run)
        if output.completed < max(output.begun, self._offer.forced):
            return "length"
        return "tool_calls" if reason == "stop" and output.begun and self._offer.mode != "named" else reason

    def _grammar(self, offer: ToolChoice, constraint: Constraint | None, thinking: Thinking, one_call: bool) -> str:
        format, grammar = self.call.service.template.format, Grammar(self.call.service.vocabulary.special_id)
        if offer.forced:
            if constraint and constraint.field != "response_format":
                raise Invalid(
                    f"`{constraint.field}` cannot be given when `tool_choice` forces a call", constraint.field
                )
            return grammar.text(grammar.calls(format, offer.schemas, one_call), thinking)
        schemas = {each.name: each.schema if each.strict else {} for each in offer.functions}
        if constraint:
            calls = [grammar.calls(format, schemas, one_call, marked=True)] if schemas else []
            return grammar.text(grammar.rule(" | ".join([grammar.answer(constraint), *calls])), thinking)
        if any(each.strict for each in offer.functions):
            return grammar.text(grammar.text_or_calls(format, schemas, one_call), thinking)
        return ""

    def _shown(self, parts: Sequence[Part]) -> list[Part]:
        return [part for part in parts if part.kind != "reasoning" or self._given.include_reasoning is not False]

    def _delta(self, run: Choice, part: Part) -> Json:
        match part.kind:
            case "reasoning":
                return {"reasoning": part.text, "reasoning_content": part.text}
            case "name":
                return {"tool_calls": [{"index": part.call, **self._tool_call(run, part.call, part.text, "")}]}
            case "arguments":
                return {"tool_calls": [{"index": part.call, "function": {"arguments": part.text}}]}
        return {"content": part.text}

    def _tool_call(self, run: Choice, index: int, name: str, arguments: str) -> Json:
        id = short_id(f"{run.entry.request.key} {index}")  # the only kind that Mistral's templates take back
        return {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}

    def _logprobs(self, pieces: list[TokenOutput]) -> Json | None:
        if not self._given.logprobs:
            return None
        vocabulary = self.call.service.vocabulary

        def entry(id: int, logprob: float) -> Json:
            return {"token": vocabulary.spelling(id), "logprob": logprob, "bytes": list(vocabulary.raw(id))}

        def encoded(piece: TokenOutput) -> Raw:  # at once, since as objects it takes several times the memory
            top = [entry(*each) for each in piece.top]
            return Raw(json.encode(entry(piece.id, piece.logprob) | {"top_logprobs": top}))

        return {"content": list(map(encoded, pieces))}
