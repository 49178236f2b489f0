"""Tools, reasoning and constraints through the running server and real clients."""

import json
import re
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import jsonschema
import openai
import pydantic
import pytest
from huggingface_hub import InferenceClient

from tests.handler.tools.schemas import SCHEMAS, TIDE, record
from tests.healing.conftest import faulty  # noqa: F401
from tests.healing.faulty import SCRIPTED

ASK = [{"role": "user", "content": "When is high tide in Brest, over the next 2 days?"}]
TOOLS = [{"type": "function", "function": {"name": "tide", "description": "Tide times", "parameters": TIDE}}]
CALL = '<tool_call>\n{"name": "tide", "arguments": {"port": "Brést🦊", "days": 2}}\n</tool_call>'
THINKING = (
    "{{ tools | tojson }} <tool_call>{% for m in messages %}{{ m.content }}{% endfor %}"
    "<think>\n{{ '</think>' if enable_thinking is false }}"
)


class Tide(pydantic.BaseModel):
    port: Literal["Brest", "Cork"]
    days: int = pydantic.Field(ge=1, le=7)


def sdk(server):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0)


def summary(choice):
    message = choice.message
    calls = [(each.function.name, each.function.arguments) for each in message.tool_calls or []]
    return getattr(message, "reasoning", None), message.content or None, calls, choice.finish_reason


def both_ways(server, **request):
    """The reply, once it is seen that the SDK's accumulator makes the same of the stream."""
    chat, request = sdk(server).chat.completions, {"model": "any", "messages": ASK, "temperature": 0} | request
    whole = chat.create(**request)
    with chat.stream(**request) as stream:
        streamed = stream.until_done().current_completion_snapshot
    assert list(map(summary, streamed.choices)) == list(map(summary, whole.choices))
    for choice in streamed.choices:
        ids = [each.id for each in choice.message.tool_calls or [] if re.fullmatch("[a-zA-Z0-9]{9}", each.id)]
        assert (choice.message.role, len(set(ids))) == ("assistant", len(choice.message.tool_calls or []))
    return whole


@pytest.fixture(scope="module")
def thinker(faulty, tiny, tmp_path_factory):  # noqa: F811
    """Random weights under the template of a model that reasons and knows tools."""
    folder = shutil.copytree(tiny, tmp_path_factory.mktemp("thinker") / "model")
    (folder / "chat_template.jinja").write_text(THINKING)
    with faulty("--model-id", str(folder), MAINSTAY_OVERLAP="true", MAINSTAY_HANG_SECONDS="10") as running:
        yield running


@pytest.fixture
def saying(thinker, tokenizer):
    def ask(text, **request):
        thinker.script.write_text(" ".join(map(str, tokenizer.encode(text) + [tokenizer.eos_token_id] * 50)))
        return summary(both_ways(thinker, seed=SCRIPTED, **{"tools": TOOLS} | request).choices[0])

    return ask


def test_a_thought_then_text_then_parallel_calls(saying):
    text, call = f"Two tides.\n</think>\n\nChecking.\n{CALL}\n{CALL}", ("tide", '{"port": "Brést🦊", "days": 2}')
    assert saying(text) == ("Two tides.", "Checking.", [call, call], "tool_calls")
    assert saying(text, parallel_tool_calls=False) == ("Two tides.", "Checking.", [call], "tool_calls")
    assert saying(text, tool_choice="none") == ("Two tides.", f"Checking.\n{CALL}\n{CALL}", [], "stop")
    assert saying(text, extra_body={"include_reasoning": False})[:2] == (None, "Checking.")


def test_a_call_that_is_cut_off_ends_as_length(saying, thinker):
    cut = ("Hm", None, [("tide", '{"port": "Br')], "length")
    assert saying("Hm</think>" + CALL.partition("ést")[0]) == cut
    assert saying("Hm</think>" + CALL, stop=["ést"]) == cut
    assert saying("Hm</think>" + CALL, max_tokens=24)[3] == "length"
    stopped = both_ways(thinker, tools=TOOLS, tool_choice="required", stop="\n", reasoning_effort="none")
    assert stopped.choices[0].finish_reason == "length"
    assert saying("Hm, and so") == ("Hm, and so", None, [], "stop")


def test_a_rule_that_no_grammar_holds_is_checked_before_the_answer_ends(thinker, tokenizer):
    schema = record(tags={"type": "array", "uniqueItems": True})
    tools = [{"type": "function", "function": {"name": "note", "parameters": schema}}]
    chat = {"messages": ASK, "seed": SCRIPTED, "reasoning_effort": "none"}
    tgi = {"inputs": "Go", "parameters": {"seed": SCRIPTED, "grammar": {"type": "json", "value": schema}}}
    for body, form, status in (
        (chat | {"guided_json": schema}, "%s", 400),
        (chat | {"tools": tools}, '<tool_call>{"name": "note", "arguments": %s}</tool_call>', 400),
        (tgi, "%s", 422),
    ):
        for tags in ("[1, 2]", "[1, 1]"):
            ids = tokenizer.encode(form % f'{{"tags": {tags}}}') + [tokenizer.eos_token_id] * 50
            thinker.script.write_text(" ".join(map(str, ids)))
            whole = thinker.call("/invocations", body)
            events = json.dumps(list(thinker.stream("/invocations", body | {"stream": True})))
            misses = ["breaks `uniqueItems`: at `$.tags`" in text for text in (whole.body.decode(), events)]
            ends_well = bool(re.search('"finish_reason": "|"generated_text": "', events))
            wanted = (200, [False, False], True) if tags == "[1, 2]" else (status, [True, True], False)
            assert (whole.status, misses, ends_well) == wanted


def test_a_constraint_starts_after_the_thought(thinker, tokenizer):
    request = {"max_tokens": 12, "extra_body": {"guided_choice": ["ebb", "flood"]}}
    thought, content, _, finish = summary(both_ways(thinker, **request).choices[0])
    assert (len(thought) > 12, content, finish) == (True, None, "length")
    assert both_ways(thinker, **request, reasoning_effort="none").choices[0].message.content in ("ebb", "flood")


def test_200_sampled_outputs_over_varied_schemas_all_validate(thinker):
    def sample(seed):
        schema = SCHEMAS[seed % len(SCHEMAS)]
        format = {"type": "json_schema", "json_schema": {"name": "x", "schema": schema}}
        body = {"prompt": "Go", "response_format": format, "seed": seed, "temperature": 1.5, "max_tokens": 300}
        [choice] = thinker.call("/v1/completions", body).json["choices"]
        jsonschema.validate(json.loads(choice["text"]), schema)
        return choice["text"], choice["finish_reason"]

    with ThreadPoolExecutor(20) as clients:
        texts, finishes = zip(*clients.map(sample, range(200)), strict=True)
    assert (set(finishes), len(set(texts)) > 120) == ({"stop"}, True)


def test_the_same_call_though_the_engine_is_killed_in_its_arguments(thinker):
    schema = record(
        words={"type": "array", "items": {"type": "string", "maxLength": 8}, "minItems": 60, "maxItems": 60}
    )
    tools = [{"type": "function", "function": {"name": "note", "parameters": schema}}]
    body = {"messages": ASK, "tools": tools, "tool_choice": "note", "seed": 5, "reasoning_effort": "none"}
    [wanted] = thinker.call("/invocations", body).json["choices"][0]["message"]["tool_calls"]
    arguments, killed = "", False
    for chunk in thinker.stream("/invocations", body | {"stream": True}):
        arguments += "".join(
            each["function"]["arguments"] for each in chunk["choices"][0]["delta"].get("tool_calls", [])
        )
        if len(arguments) > 20 and not killed:
            killed = thinker.signal_engine(signal.SIGKILL)
    assert (arguments, chunk["timings"]["resumes"]) == (wanted["function"]["arguments"], 1)
    jsonschema.validate(json.loads(arguments), schema)


@pytest.mark.parametrize(
    ("choice", "finish"), [("required", "tool_calls"), ({"type": "function", "function": {"name": "tide"}}, "stop")]
)
def test_a_forced_call_from_a_model_whose_template_knows_no_tools(server, choice, finish):
    reply = both_ways(server, tools=TOOLS, tool_choice=choice, parallel_tool_calls=False, max_tokens=60)
    _, content, [(name, arguments)], reason = summary(reply.choices[0])
    assert (reply.choices[0].message.content, content, name, reason) == (None, None, "tide", finish)
    jsonschema.validate(json.loads(arguments), TIDE)
    [call] = reply.choices[0].message.tool_calls
    history = [
        *ASK,
        reply.choices[0].message.model_dump(),
        {"role": "tool", "tool_call_id": call.id, "content": "noon"},
    ]
    shown = server.call("/chat_tokenize", {"messages": history, "tools": TOOLS}).json["templated_text"]
    assert shown.endswith("<tool_response>noon</tool_response><|im_end|>\n<|im_start|>assistant\n")


def test_the_sdk_s_parse_gives_typed_answers_and_calls(server):
    chat, request = sdk(server).chat.completions, {"model": "any", "messages": ASK, "temperature": 0, "max_tokens": 60}
    assert isinstance(chat.parse(**request, response_format=Tide).choices[0].message.parsed, Tide)
    tools = [openai.pydantic_function_tool(Tide)]
    reply = chat.parse(**request, tools=tools, tool_choice="required", parallel_tool_calls=False)
    assert isinstance(reply.choices[0].message.tool_calls[0].function.parsed_arguments, Tide)
    with pytest.raises(openai.LengthFinishReasonError):
        chat.parse(**request | {"max_tokens": 3}, response_format=Tide)


def test_inference_client_s_grammar_and_tools(server):
    client = InferenceClient(base_url=server.url)
    text = client.text_generation(
        "A tide:", grammar={"type": "json", "value": TIDE}, max_new_tokens=60, return_full_text=False
    )
    jsonschema.validate(json.loads(text), TIDE)
    reply = client.chat_completion(ASK, tools=TOOLS, tool_choice={"function": {"name": "tide"}}, max_tokens=60, seed=1)
    jsonschema.validate(json.loads(reply.choices[0].message.tool_calls[0].function.arguments), TIDE)


@pytest.mark.parametrize(
    ("constraint", "pattern"),
    [
        ({"response_format": {"type": "regex", "value": "(🦊é숲){3}"}}, "(🦊é숲){3}"),
        ({"response_format": {"type": "json_object", "value": json.dumps(record(n={"const": 1}))}}, r'\{"n": ?1\}'),
        ({"response_format": {"type": "json_schema", "value": {"name": "n", "schema": {"const": [1]}}}}, r"\[1\]"),
        ({"response_format": {"type": "json_object"}, "max_tokens": 2}, r"\{.*"),
        (
            {"structured_outputs": {"regex": r"^\d{2}/\d{2}$"}, "min_tokens": 30, "ignore_eos": True},
            "[0-9]{2}/[0-9]{2}",
        ),
        ({"structured_outputs": {"choice": ['say "a/b"\n', "<tool_call>|.*"]}}, 'say "a/b"\n|<tool_call>\\|\\.\\*'),
        ({"guided_choice": ["a\x7f\\"]}, r"a\x7f\\"),
        ({"guided_regex": "a b\nc#"}, "a b\nc#"),
        ({"guided_json": {"enum": [7]}, "structured_outputs": {"json": '{"enum": [7]}'}}, "7"),
    ],
    ids=lambda each: str(each)[:40],
)
def test_every_spelling_of_a_constraint(thinker, constraint, pattern):
    request = {"max_tokens": 60, "reasoning_effort": "none", "extra_body": constraint}
    assert re.fullmatch(pattern, both_ways(thinker, **request).choices[0].message.content, re.DOTALL)


def test_a_regex_beside_free_text_changes_neither(thinker):
    def ask(parameters):
        return thinker.call("/generate", {"inputs": "Go", "parameters": {"max_new_tokens": 60} | parameters}).json

    bodies = [{}, {"grammar": {"type": "regex", "value": "[a-f ]{200}"}}, {"do_sample": True, "seed": 3}]
    with ThreadPoolExecutor(3) as clients:
        assert list(clients.map(ask, bodies)) == list(map(ask, bodies))


def test_a_bad_constraint_s_text_stays_out_of_the_log(thinker):
    reply = thinker.call("/v1/completions", {"prompt": "a", "guided_regex": "(secret"}, {"x-request-id": "bad"})
    assert "secret" in reply.json["error"]["message"]
    assert "secret" not in json.dumps(thinker.line_of("bad"))
