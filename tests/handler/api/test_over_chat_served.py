"""Responses and Messages through the running server and their own SDKs. The engine recites where a test says so."""

import http.client
import json
import os
import shutil
import signal
from contextlib import closing
from typing import Literal

import anthropic
import openai
import pydantic
import pytest
from openai.types.responses import Response

from tests.handler.api.sdk_types import joined_message, joined_response, strictly, text_of
from tests.handler.tools.schemas import record
from tests.healing.conftest import faulty  # noqa: F401
from tests.healing.faulty import SCRIPTED, SLOW

pytestmark = pytest.mark.slow

KEY = "s3cret"
HEADERS = {"x-api-key": KEY}
ORIGIN = "https://a.example"
TEMPLATE = (
    "{{ lead }}\n{{ tools | tojson }} <tool_call>{% for m in messages %}[{{ m.role }}]{{ m.reasoning }}{{ m.content }}"
    "{% endfor %}<think>\n{{ '</think>' if enable_thinking is false }}"
)
ASK = [{"role": "user", "content": "When is high tide in Brest?"}]
TIDE = '{"port": "Brést 🦊", "days": 2}'
CALLING = f'Two tides.\n</think>\n\nChecking.\n<tool_call>\n{{"name": "Tide", "arguments": {TIDE}}}\n</tool_call>'
ANSWERING = "It is known.\n</think>\n\nAt noon."
RECITE = {"model": "any", "extra_body": {"seed": SCRIPTED}}
THINKING = {"max_tokens": 200, "thinking": {"type": "adaptive"}}


class Tide(pydantic.BaseModel):
    port: Literal["Brést 🦊", "Cork"]
    days: Literal[1, 2]


@pytest.fixture(scope="module")
def reciter(faulty, tiny, tmp_path_factory):  # noqa: F811
    folder = shutil.copytree(tiny, tmp_path_factory.mktemp("reciter") / "model")
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    env = {"MAINSTAY_HANG_SECONDS": "60", "API_KEY": KEY, "CORS_ALLOW_ORIGIN": ORIGIN}
    with faulty("--max-total-tokens", "2048", model=folder, **env) as running:
        yield running


@pytest.fixture
def recite(reciter, tokenizer):
    return lambda text: reciter.script.write_text(" ".join(map(str, tokenizer.encode(text + "<|im_end|>" * 50))))


@pytest.fixture(scope="module")
def responses(reciter):
    with openai.OpenAI(base_url=f"{reciter.url}/v1", api_key=KEY, max_retries=0) as client:
        yield client.responses


@pytest.fixture(scope="module")
def claude(reciter):
    with anthropic.Anthropic(base_url=reciter.url, api_key=KEY, max_retries=0) as client:
        yield client


def streamed_response(responses, **request):
    with responses.stream(**request) as stream:
        return stream.get_final_response()


def streamed_message(messages, /, **request):
    with messages.stream(**request) as stream:
        return stream.get_final_message()


@pytest.mark.parametrize("stream", [False, True])
def test_a_tool_round_in_responses(responses, recite, stream):
    def create(**request):
        request |= RECITE | {"tools": [openai.pydantic_function_tool(Tide)], "store": True, "metadata": {"a": "b"}}
        return streamed_response(responses, **request) if stream else responses.parse(**request)

    recite(CALLING)
    first = create(input=ASK, instructions="Be brief.")
    thought, text, call = first.output
    assert (thought.content[0].text, text.content[0].text) == ("Two tides.", "Checking.")
    assert (call.parsed_arguments, call.status) == (Tide.model_validate_json(TIDE), "completed")
    assert 0 < first.usage.output_tokens_details.reasoning_tokens < first.usage.output_tokens
    recite(ANSWERING)
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "noon"}
    second = create(input=[*ASK, *first.output, result], instructions="Be brief.")
    assert (second.output_text, second.status, second.metadata) == ("At noon.", "completed", {"a": "b"})
    assert 0 < second.usage.input_tokens_details.cached_tokens < second.usage.input_tokens


@pytest.mark.parametrize("stream", [False, True])
def test_a_tool_round_in_messages(claude, recite, stream):
    def create(**request):
        request |= RECITE | THINKING | {"tools": [{"name": "Tide", "input_schema": Tide.model_json_schema()}]}
        return streamed_message(claude.messages, **request) if stream else claude.messages.create(**request)

    recite(CALLING)
    first = create(messages=ASK)
    thought, text, call = first.content
    assert (thought.thinking, text.text, call.input) == ("Two tides.", "Checking.", json.loads(TIDE))
    assert first.stop_reason == "tool_use"
    recite(ANSWERING)
    result = {"role": "user", "content": [{"type": "tool_result", "tool_use_id": call.id, "content": "noon"}]}
    second = create(messages=[*ASK, {"role": "assistant", "content": first.content}, result])
    assert (second.content[-1].text, second.stop_reason) == ("At noon.", "end_turn")
    assert second.usage.cache_read_input_tokens > 0


def test_the_beta_client_s_tool_runner(claude, recite):
    ports = []

    @anthropic.beta_tool(name="Tide")
    def tide(port: str, days: int) -> str:
        """Give the next high tide."""
        ports.append(port)
        recite(ANSWERING)
        return "noon"

    recite(CALLING)
    last = claude.beta.messages.tool_runner(messages=ASK, tools=[tide], **RECITE, **THINKING).until_done()
    assert (ports, last.content[-1].text) == (["Brést 🦊"], "At noon.")


def test_the_parse_helpers_give_typed_answers(responses, claude):
    request = {"model": "any", "input": ASK, "text_format": Tide, "reasoning": {"effort": "none"}, "temperature": 0}
    wanted = responses.parse(**request).output_parsed
    assert isinstance(wanted, Tide)
    assert streamed_response(responses, **request).output_parsed == wanted
    request = {"model": "any", "messages": ASK, "max_tokens": 99, "output_format": Tide, "extra_body": {"seed": 1}}
    wanted = claude.messages.parse(**request).parsed_output
    assert isinstance(wanted, Tide)
    assert streamed_message(claude.messages, **request).parsed_output == wanted


def test_the_counts_are_the_prompts_lengths(responses, claude):
    request = {"model": "any", "input": ASK, "instructions": "Be brief. " * 20}
    used = responses.create(**request, max_output_tokens=1).usage
    assert responses.input_tokens.count(**request).input_tokens == used.input_tokens
    request = {"model": "any", "messages": ASK, "system": "Be terse. " * 20}
    used = claude.messages.create(**request, max_tokens=1).usage
    for messages in (claude.messages, claude.beta.messages):
        assert messages.count_tokens(**request).input_tokens == used.input_tokens
    warmed = claude.messages.create(**request, max_tokens=0)
    assert (warmed.content, warmed.usage.output_tokens, warmed.usage.cache_read_input_tokens > 0) == ([], 0, True)
    assert warmed.usage.cache_read_input_tokens + warmed.usage.input_tokens == used.input_tokens


def test_a_budget_closes_the_reasoning_and_only_that(claude, recite, tokenizer):
    def ask(budget, max_tokens=99):
        thinking = {"type": "enabled", "budget_tokens": budget}
        request = RECITE | {"messages": ASK, "max_tokens": max_tokens, "thinking": thinking}
        message = streamed_message(claude.messages, **request)
        return [getattr(block, block.type) for block in message.content], message.stop_reason

    overwritten = " x" * len(tokenizer.encode("\n</think>"))
    recite(f"One two three{overwritten} Noon.")
    assert ask(3) == (["One two three", " Noon."], "end_turn")
    assert ask(3, max_tokens=4) == (["One two three"], "max_tokens")
    recite(f"One🦊{overwritten} Noon.")
    assert ask(2) == (["One🦊", " Noon."], "end_turn")
    recite(ANSWERING)
    closed_at = len(tokenizer.encode(ANSWERING.partition("\n\n")[0]))
    for budget in range(closed_at, closed_at + 7):
        assert ask(budget) == (["It is known.", "At noon."], "end_turn")


WORDS = record(words={"type": "array", "items": {"enum": ["ebb", "flood", "slack"]}, "minItems": 20, "maxItems": 20})


@pytest.mark.parametrize("path", ["/v1/responses", "/v1/messages"])
def test_a_kill_in_the_middle_of_a_call_changes_nothing(reciter, tokenizer, path):
    if path == "/v1/responses":
        body = {"input": ASK, "tools": [{"type": "function", "name": "note", "parameters": WORDS}]}
        body |= {"tool_choice": {"type": "function", "name": "note"}, "reasoning": {"effort": "none"}}
    else:
        body = {"messages": ASK, "tools": [{"name": "note", "input_schema": WORDS}]}
        body |= {"tool_choice": {"type": "tool", "name": "note"}, "thinking": {"type": "enabled", "budget_tokens": 9}}
    body |= {"seed": 5, "temperature": 1}
    body["chat_template_kwargs"] = {"lead": tokenizer.decode([SLOW])}
    whole = reciter.call(path, body, HEADERS).json
    engines = reciter.call("/status", None, HEADERS).json["engine_pids"]
    events = []
    for event in reciter.stream(path, body | {"stream": True}, HEADERS):
        events.append(event)
        if engines and "words" in "".join(map(arguments_in, events)):
            os.kill(engines.pop(), signal.SIGKILL)
    assert events[-1]["timings"]["resumes"] == 1
    if path == "/v1/responses":
        strictly(Response, whole)
        [arguments] = map(text_of, joined_response(events)["output"])
        assert (arguments, len(json.loads(arguments)["words"])) == (text_of(whole["output"][0]), 20)
    else:
        strictly(anthropic.types.Message, whole)
        thought, call = joined_message(events)["content"]
        assert (thought, call | {"id": ""}) == (whole["content"][0], whole["content"][1] | {"id": ""})
        assert len(call["input"]["words"]) == 20


def arguments_in(event):
    delta = event.get("delta", "")
    return delta if isinstance(delta, str) else delta.get("partial_json", "")


def test_an_answer_that_misses_its_schema_is_an_error(reciter, responses, claude, recite):
    schema = {"type": "object", "minProperties": 2}
    recite('Hm</think>{"a": 1, "a": 2}')
    format = {"type": "json_schema", "name": "pair", "schema": schema}
    request = RECITE | {"input": ASK, "text": {"format": format}}
    with pytest.raises(openai.BadRequestError, match=r"text\.format"):
        responses.create(**request)
    with pytest.raises(openai.APIError, match="minProperties"):
        streamed_response(responses, **request)
    body = {"input": ASK, "text": {"format": format}, "seed": SCRIPTED, "stream": True}
    events = list(reciter.stream("/v1/responses", body, HEADERS))
    failed = joined_response(events)
    assert (failed["status"], failed["output"][-1]["status"], events[-1]["type"]) == ("failed", "incomplete", "error")
    request = RECITE | THINKING | {"messages": ASK}
    request["output_config"] = {"format": {"type": "json_schema", "schema": schema}}
    with pytest.raises(anthropic.BadRequestError, match=r"output_config\.format"):
        claude.messages.create(**request)
    with pytest.raises(anthropic.APIStatusError, match="invalid_request_error"):
        streamed_message(claude.messages, **request)


def test_a_limit_beyond_the_context_is_lowered_and_a_prompt_beyond_it_refused(responses, claude, recite):
    def words(count):
        return [{"role": "user", "content": " a" * count}]

    request = {"model": "any", "max_tokens": 8000, "extra_body": {"ignore_eos": True}}
    message = claude.messages.create(messages=words(2020), **request)
    assert message.stop_reason == "model_context_window_exceeded"
    with pytest.raises(anthropic.BadRequestError, match=r"prompt is too long: \d+ tokens > 2047 maximum"):
        claude.messages.create(messages=words(2050), **request)
    assert claude.messages.count_tokens(model="any", messages=words(2050)).input_tokens > 2050
    request = {"model": "any", "input": [*words(2050), {"role": "assistant", "content": "Yes"}, *ASK]}
    with pytest.raises(openai.BadRequestError, match="maximum context length"):
        responses.create(**request)
    truncated = responses.create(**request, truncation="auto", max_output_tokens=1)
    assert truncated.usage.input_tokens == responses.input_tokens.count(model="any", input=ASK).input_tokens
    assert (truncated.status, truncated.incomplete_details.reason) == ("incomplete", "max_output_tokens")


def test_the_key_the_request_id_and_the_timings(reciter, claude):
    request = {"model": "any", "messages": ASK}
    stranger = claude.with_options(api_key="wrong").messages
    for call in (lambda: stranger.create(**request, max_tokens=1), lambda: stranger.count_tokens(**request)):
        with pytest.raises(anthropic.AuthenticationError) as refused:
            call()
        assert strictly(anthropic.types.ErrorResponse, refused.value.body).error.type == "authentication_error"
        assert refused.value.request_id
    assert reciter.call("/v1/messages", request, {"x-api-key": KEY.upper()}).status == 401
    assert reciter.call("/invocations", {}, {"X-Amzn-SageMaker-Custom-Attributes": "route=/status"}).status == 401
    reply = reciter.call("/v1/messages", request | {"max_tokens": 2}, HEADERS | {"Origin": ORIGIN})
    assert reciter.line_of(reply.headers["request-id"])["span"]["name"] == "messages"
    assert "request-id" in reply.headers["Access-Control-Expose-Headers"].split(", ")
    assert reply.headers["x-generated-tokens"] == "2"


def test_a_page_may_send_the_key(reciter):
    asked = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "anthropic-version, x-api-key"}
    with closing(http.client.HTTPConnection("127.0.0.1", reciter.port)) as connection:
        connection.request("OPTIONS", "/v1/messages", headers=asked | {"Origin": ORIGIN})
        assert connection.getresponse().headers["Access-Control-Allow-Headers"] == "anthropic-version, x-api-key"
