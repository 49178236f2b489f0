"""Checks the tool format that each chat template gets: `python -m bench.templates FOLDER...`.

The check shares nothing with the detection. Jinja itself has the template write a model's turn with calls, and the
parser, set up as for a request, must read exactly those calls from it however the text is cut. Then the server must
render some awkward conversations with none of their text lost. The exit status is 1 if a format is wrong.
"""

import argparse
import json
import random
import re
import sys
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise, product
from os.path import commonprefix
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import tokenizers
from jinja2.sandbox import SandboxedEnvironment

from mainstay.engine.protocol.model_info import ModelInfo
from mainstay.handler.errors import RequestError
from mainstay.handler.input.chat import Conversation, chat_request
from mainstay.handler.input.chat_template import ChatTemplate
from mainstay.handler.input.request import GenerateRequest
from mainstay.handler.input.tokenizer import Tokenizer
from mainstay.handler.tools.output import join_parts
from mainstay.handler.tools.parser import OutputParser, ParserConfig

Json = dict[str, Any]
Calls = list[tuple[str, Json]]

PROVED = "reads awkward calls"
PROVED_PLAIN = "reads plain calls"
UNPROVED = "writes no call to check"
FALLBACK = "gets the server's prompt"
WRONG = "WRONG"
NO_TOOLS = "knows no tools"

_SPECIAL_TOKENS = {"bos_token": "<s>", "eos_token": "</s>"}
_QUESTION = "Which boats have berthed?"
_TYPES: dict[str, Json] = {
    "note": {"type": "string"},
    "code": {"type": "string"},
    "count": {"type": "integer"},
    "depth": {"type": "number"},
    "urgent": {"type": "boolean"},
    "boats": {"type": "array", "items": {"type": "string"}},
    "limits": {"type": "object", "additionalProperties": {"type": "number"}},
}
_SCHEMA = {
    "type": "object",
    "properties": {key: schema | {"description": "A value"} for key, schema in _TYPES.items()},
    "required": [],
}
_TOOLS = [
    {"type": "function", "function": {"name": name, "description": "Asks the harbour", "parameters": _SCHEMA}}
    for name in ("log_entry", "list-boats")
]
_AWKWARD_CALLS: Calls = [
    ("log_entry", {"note": 'She said "go" & <b>left</b>\n  at C:\\dock {é 🦊', "code": "007", "count": -3}),
    ("list-boats", {"boats": ["Ann, B]", "12"], "limits": {"low": 0.5}, "urgent": True, "depth": 2.5}),
    ("list-boats", {}),
]
_PLAIN_CALLS: Calls = [("log_entry", {"note": "calm"})]


class Result(NamedTuple):
    """What came of one template."""

    format: str
    verdict: str
    unserved: list[str]  # the conversations that failed or lost text


class _Server:
    """The server's way from a conversation to a request, for one template."""

    def __init__(self, source: str, tool_format: str) -> None:
        info = ModelInfo(None, None, 1, frozenset(), source, _SPECIAL_TOKENS)
        self.template = ChatTemplate(info, tool_format)
        self._tokenizer = Tokenizer(tokenizers.Tokenizer(tokenizers.models.BPE()), info)

    def request(self, messages: list[Json], tools: list[Json]) -> GenerateRequest:
        conversation = msgspec.convert({"messages": messages, "tools": tools}, Conversation)
        return chat_request(conversation, self._tokenizer, self.template, should_abort=lambda: False)


class _Writer:
    """Has a template write a model's turn, with none of the server's code."""

    def __init__(self, source: str) -> None:
        def refuse(message: str) -> None:
            raise ValueError(message)

        environment = SandboxedEnvironment(trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"])
        environment.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False} | options)
        environment.globals |= {"raise_exception": refuse, "strftime_now": time.strftime, **_SPECIAL_TOKENS}
        self._template = environment.from_string(re.sub(r"\{%-?\s*(end)?generation\s*-?%\}", "", source))

    def turns(self, calls: Calls) -> Iterator[str]:
        """Yield all that follows the question, for each way of giving the calls in which the template writes them."""
        for tools, content, encode in product((_TOOLS, None), ("", None), (dict, json.dumps)):
            listed = [_call(index, name, encode(arguments)) for index, (name, arguments) in enumerate(calls)]
            turn = {"role": "assistant", "content": content, "reasoning_content": "", "tool_calls": listed}
            if calls[0][0] in (text := self._after_question([turn], tools=tools)):
                yield text

    def header(self) -> str:
        """Return what stands between the question and the model's turn."""
        prompts = (self._after_question([], tools=tools, add_generation_prompt=True) for tools in (_TOOLS, None))
        return next(filter(None, prompts), "")

    def _after_question(self, messages: list[Json], **variables: Any) -> str:
        try:
            text = self._template.render(messages=[_says("user", _QUESTION), *messages], **variables)
        except Exception:  # a template is a program, and can fail in any way
            return ""
        return text.rpartition(_QUESTION)[2]


def check(source: str, tool_format: str = "auto") -> Result:
    server = _Server(source, tool_format)
    return Result(server.template.format_name, _verdict(source, server), _unserved(server))


def _verdict(source: str, server: _Server) -> str:
    code = re.sub(r"\{#.*?#\}", "", source, flags=re.DOTALL)
    if not re.search(r"\b(tools|tool_calls)\b", code):
        return NO_TOOLS
    try:
        request = server.request([_says("user", _QUESTION)], _TOOLS)
    except RequestError:
        return FALLBACK
    format = server.template.tool_format
    if format.name == "smollm2" and "<tool_call>[" not in source:
        return FALLBACK
    writer = _Writer(source)
    config = request.parser_config
    # Some templates take only one call in a turn.
    if _reads(writer, config, _AWKWARD_CALLS) or all(_reads(writer, config, [call]) for call in _AWKWARD_CALLS):
        return PROVED
    if _reads(writer, config, _PLAIN_CALLS):
        return PROVED_PLAIN
    # One that tells the model to write in this format may still write earlier calls in another.
    asks_for_it = (
        format.opening and format.opening in code and format.opening not in "".join(writer.turns(_PLAIN_CALLS))
    )
    return WRONG if any(writer.turns(_PLAIN_CALLS)) and not asks_for_it else UNPROVED


def _reads(writer: _Writer, config: ParserConfig, calls: Calls) -> bool:
    """Tell whether the parser finds just these calls, and no content before them, in the template's turn."""
    header = writer.header()
    for text in writer.turns(calls):
        start = len(commonprefix([header, text]))  # noqa: RUF071 (these are texts, not paths)
        if start == len(header):
            turn, turn_config = text[start:], config
        elif config.thinking == "ended" and config.reasoning.closing in text:  # both close it, in different ways
            turn, turn_config = text.partition(config.reasoning.closing)[2], config
        else:  # the prompt opens reasoning that an earlier turn lacks, so they part inside a tag or before it
            tag_start = re.sub(r"<[^<>]*\Z", "", text[:start])
            turn = text[len(tag_start) :]
            only_closes = turn.lstrip().startswith(config.reasoning.closing)
            turn_config = config if only_closes else replace(config, thinking="maybe")
        if all(_parsed(pieces, turn_config) == calls for pieces in _cuts(turn)):
            return True
    return False


def _cuts(text: str) -> Iterator[list[str]]:
    yield [text]
    yield list(text)
    generator = random.Random(0)
    for _ in range(3):
        places = sorted(generator.choices(range(len(text)), k=len(text) // 4))
        yield [text[start:end] for start, end in pairwise([0, *places, len(text)])]


def _parsed(pieces: list[str], config: ParserConfig) -> Calls | None:
    parser = OutputParser(config)
    parts = [part for piece in pieces for part in parser.add(piece)] + parser.close(natural=True)
    first = next((part.kind for part in parts if part.text.strip()), None)
    try:
        calls = [(name, json.loads(arguments)) for name, arguments in join_parts(parts).calls]
    except ValueError:
        return None
    return calls if first == "name" else None


def _says(role: str, content: str) -> Json:
    return {"role": role, "content": content}


def _call(index: int, name: str, arguments: object) -> Json:
    return {"id": f"call{index:05}", "type": "function", "function": {"name": name, "arguments": arguments}}


def _conversations() -> dict[str, list[Json]]:
    """Return conversations as agents send them. Each word that begins with `kept` must reach the prompt."""
    system, later = _says("system", "keptSystem"), _says("developer", "keptLater")
    ask, again = _says("user", "keptAsk"), _says("user", "keptAgain")
    answer = _says("assistant", "keptAnswer")
    calls = [_call(index, "log_entry", json.dumps({"note": f"keptCall{index}"})) for index in range(2)]
    results = [_says("tool", f"keptResult{index}") | {"tool_call_id": call["id"]} for index, call in enumerate(calls)]
    tool_round = [{"role": "assistant", "tool_calls": calls}, *results]
    cut_off = {"role": "assistant", "tool_calls": [_call(0, "log_entry", '{"note": "keptCut')]}
    return {
        "system": [system, ask],
        "two systems": [system, later, ask],
        "late system": [system, ask, answer, later, again],
        "two users": [ask, again],
        "assistant first": [system, answer, ask],
        "empty answer": [ask, _says("assistant", ""), again],
        "results": [system, ask, *tool_round],
        "user after results": [system, ask, *tool_round, again],
        "cut-off call": [ask, cut_off, again],
    }


def _unserved(server: _Server) -> list[str]:
    failed = []
    for name, messages in _conversations().items():
        has_calls = any("tool_calls" in message for message in messages)
        try:
            prompts = [
                str(server.request(messages, tools).prompt) for tools in ([_TOOLS] if has_calls else [[], _TOOLS])
            ]
        except RequestError:
            failed.append(f"{name} (refused)")
            continue
        words = re.findall(r"kept\w+", json.dumps(messages))
        if lost := [word for word in words if not all(word in prompt for prompt in prompts)]:
            failed.append(f"{name} (lost {' '.join(lost)})")
    return failed


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="+", type=Path, help="each has chat templates, in .jinja files")
    files = [file for folder in parser.parse_args().folders for file in sorted(folder.glob("*.jinja"))]
    if not files:
        parser.error("the folders have no .jinja files")
    results = []
    for file in files:
        result = check(file.read_text())
        results.append(result)
        print(f"{file.stem:52} {result.format:17} {result.verdict:25} {'; '.join(result.unserved)}".rstrip())
    counts = Counter(result.verdict for result in results)
    print(f"\n{len(files)} templates")
    for verdict in (PROVED, PROVED_PLAIN, UNPROVED, FALLBACK, WRONG, NO_TOOLS):
        print(f"{counts[verdict]:4} {verdict}")
    own = counts[PROVED] + counts[PROVED_PLAIN] + counts[UNPROVED]
    print(f"{own} of the {len(files) - counts[NO_TOOLS]} that know tools use their own format")
    print(f"{sum(not result.unserved for result in results)} serve every conversation whole")
    return int(counts[WRONG] > 0)


if __name__ == "__main__":
    sys.exit(main())
