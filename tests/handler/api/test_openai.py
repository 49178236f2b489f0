"""OpenAI's routes through its own SDK, against the real model."""

import json

import openai
import pytest

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
COUNT = "1, 2, 3, 4,"


@pytest.fixture(scope="module")
def client(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0) as client:
        yield client


def chat(client, messages=QUESTION, **options):
    return client.chat.completions.create(messages=messages, **{"model": "", "temperature": 0} | options)


def test_chat_equals_transformers_on_the_model_s_own_template(client, oracle, tokenizer):
    prompt = tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True)["input_ids"]
    wanted, reply = oracle.greedy(prompt, 50, eos_token_id=2), chat(client)
    assert reply.choices[0].message.content == tokenizer.decode(wanted, skip_special_tokens=True)
    assert (reply.choices[0].finish_reason, reply.object, reply.id[:9]) == ("stop", "chat.completion", "chatcmpl-")
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (len(prompt), len(wanted))
    assert reply.system_fingerprint.startswith("mainstay-")
    assert chat(client).usage.prompt_tokens_details.cached_tokens == 32


def test_the_sdk_s_accumulator_rebuilds_the_unstreamed_reply(client):
    options = {"model": "tgi", "messages": QUESTION, "seed": 5, "max_completion_tokens": 12, "max_tokens": 1}
    whole = client.chat.completions.create(**options)
    with client.chat.completions.stream(**options, stream_options={"include_usage": True}) as stream:
        stream.until_done()
        streamed = stream.current_completion_snapshot
    assert streamed.choices[0].message.role == "assistant"
    assert streamed.choices[0].message.content == whole.choices[0].message.content
    assert streamed.choices[0].finish_reason == whole.choices[0].finish_reason
    assert streamed.usage.completion_tokens == whole.usage.completion_tokens > 1


@pytest.mark.parametrize("path", ["/v1/chat/completions", "/invocations"])
def test_a_chat_stream_on_the_wire(server, path):
    body = {"messages": QUESTION, "max_tokens": 2, "temperature": 0, "stream": True}
    *events, done, end = server.call(path, body | {"stream_options": {"include_usage": True}}).body.split(b"\n\n")
    assert (done, end) == (b"data: [DONE]", b"")
    *chunks, last = (json.loads(event.removeprefix(b"data: ")) for event in events)
    assert [(chunk["choices"][0]["delta"], chunk["choices"][0]["finish_reason"]) for chunk in chunks] == [
        ({"role": "assistant", "content": ""}, None),
        ({"content": "The"}, None),
        ({"content": " capital"}, "length"),
    ]
    assert (last["choices"], last["usage"]["completion_tokens"], last["timings"]["resumes"]) == ([], 2, 0)
    assert len({(chunk["id"], chunk["created"]) for chunk in [*chunks, last]}) == 1
    assert "timings" in list(server.stream(path, body))[-1]


def test_the_ways_to_write_a_conversation_agree(client):
    plain = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Name a\ncolour."}]
    parts = [{"type": "text", "text": "Name a"}, {"type": "text", "text": "colour."}]
    other = [{"role": "developer", "content": "Be brief."}, {"role": "user", "content": parts, "tool_calls": None}]
    first, second = (chat(client, messages, max_tokens=6) for messages in (plain, other))
    assert (first.choices, first.usage.prompt_tokens) == (second.choices, second.usage.prompt_tokens)


def test_a_final_assistant_message_is_continued(client):
    messages = [*QUESTION, {"role": "assistant", "content": "The capital of France is"}]
    assert chat(client, messages, max_tokens=1).choices[0].message.content == " Paris"


def test_completions_take_text_or_ids_and_default_to_16_tokens(client, server, oracle, tokenizer):
    ids = tokenizer.encode(COUNT)
    wanted = tokenizer.decode(oracle.greedy(ids, 16))
    for prompt in (COUNT, [COUNT], ids, [ids]):
        assert client.completions.create(model="m", prompt=prompt, temperature=0).choices[0].text == wanted
    assert server.call("/invocations", {"prompt": ids, "temperature": 0}).json["choices"][0]["text"] == wanted


@pytest.mark.parametrize(
    ("options", "text", "reason"),
    [
        ({"stop": "6, 7"}, " 5, ", "stop"),
        ({"stop": ["never", "6, 7"], "extra_body": {"include_stop_str_in_output": True}}, " 5, 6, 7", "stop"),
        ({"stop": "6, 7", "max_tokens": 6}, " 5, 6,", "length"),
        ({"stop": "6, 8", "max_tokens": 8}, " 5, 6, 7", "length"),
    ],
    ids=str,
)
def test_a_stop_string_across_tokens_streams_as_it_reads(client, options, text, reason):
    options = {"model": "m", "prompt": COUNT, "temperature": 0} | options
    [whole] = client.completions.create(**options).choices
    pieces = [chunk.choices[0] for chunk in client.completions.create(**options, stream=True)]
    assert (whole.text, whole.finish_reason) == (text, reason)
    assert ("".join(piece.text for piece in pieces), pieces[-1].finish_reason) == (text, reason)


def test_a_stop_string_matches_a_hidden_token_only_as_a_whole(client):
    def finish(stop):
        options = {"model": "m", "prompt": "<|im_start|>user\nHi<|im_end|>\n", "temperature": 0, "max_tokens": 3}
        return client.completions.create(**options, stop=stop).choices[0].finish_reason

    assert (finish("start"), finish("<|im_start|>")) == ("length", "stop")


def test_the_penalties_are_openai_s(client):
    def text(**penalty):
        return (
            client.completions.create(model="m", prompt=COUNT, temperature=0, max_tokens=30, **penalty).choices[0].text
        )

    assert text(presence_penalty=0, frequency_penalty=0) == text() != text(frequency_penalty=2)
    assert text(frequency_penalty=2).startswith(" 5,")  # the prompt's commas and spaces do not count


def test_truncating_to_what_fits(client):
    extra = {"truncate_prompt_tokens": -1}
    options = {"model": "m", "prompt": [500] * 50, "max_tokens": 8190, "temperature": 0, "stop": ["e", " ", "\n"]}
    assert client.completions.create(**options, extra_body=extra).usage.prompt_tokens == 2


def test_errors_are_the_sdk_s_own_even_for_a_stream(client):
    with pytest.raises(openai.BadRequestError) as raised:
        chat(client, max_tokens=9000, stream=True)
    assert raised.value.body["message"].startswith("This model's maximum context length is 8192 tokens")
    with pytest.raises(openai.BadRequestError) as raised:
        chat(client, n=0)
    assert (raised.value.param, raised.value.type) == ("n", "invalid_request_error")
