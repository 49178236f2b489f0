"""Several answers to one request, logprobs, and the parameters that name tokens."""

from statistics import fmean

import openai
import pytest

PROMPT = "The capital of France is"
HELLO = [{"role": "user", "content": "Say héllo 🦊"}]


@pytest.fixture(scope="module")
def client(server):
    return openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0)


def complete(client, prompt=PROMPT, max_tokens=5, **more):
    return client.completions.create(model="any", prompt=prompt, max_tokens=max_tokens, **{"temperature": 0} | more)


def test_each_sample_of_each_prompt_has_its_index_and_a_prompt_counts_once(client, tokenizer):
    prompts, sampled = [PROMPT, "Once upon"], {"temperature": 1.2, "extra_body": {"ignore_eos": True}}
    reply = complete(client, prompts, n=2, seed=7, **sampled)
    alone = [complete(client, each, seed=seed, **sampled).choices[0].text for each in prompts for seed in (7, 8)]
    assert [(each.index, each.text) for each in reply.choices] == list(enumerate(alone))
    assert len(set(alone)) == 4
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (
        sum(len(tokenizer.encode(p)) for p in prompts),
        20,
    )
    *chunks, last = complete(
        client, prompts, n=2, seed=7, stream=True, stream_options={"include_usage": True}, **sampled
    )
    streamed = [[each for chunk in chunks for each in chunk.choices if each.index == index] for index in range(4)]
    assert ["".join(each.text for each in own) for own in streamed] == alone
    assert {tuple(each.finish_reason for each in own) for own in streamed} == {(None,) * 4 + ("length",)}
    assert last.usage.total_tokens == reply.usage.total_tokens


def test_chat_choices_that_end_apart_stream_as_they_read(client, server):
    request = {"model": "any", "messages": HELLO, "n": 3, "seed": 1, "max_tokens": 12, "stop": "e", "logprobs": True}
    whole = client.chat.completions.create(**request).choices
    with client.chat.completions.stream(**request) as stream:
        streamed = stream.until_done().current_completion_snapshot.choices

    def summary(choice):
        return choice.message.content, choice.finish_reason, [each.token for each in choice.logprobs.content]

    assert list(map(summary, streamed)) == list(map(summary, whole))
    assert len({len(each.logprobs.content) for each in whole}) > 1
    assert server.idle()["queued"] == 0


def test_chat_logprobs_are_the_model_s_own_and_their_bytes_join_to_the_text(client, oracle, tokenizer):
    shaped = {"temperature": 0.5, "top_p": 0.5, "frequency_penalty": 1, "extra_body": {"guided_choice": ["é🦊"]}}
    [choice] = client.chat.completions.create(
        model="any", messages=HELLO, logprobs=True, top_logprobs=20, **shaped
    ).choices
    listed = choice.logprobs.content
    assert bytes(byte for each in listed for byte in each.bytes).decode() == choice.message.content == "é🦊"
    prompt = tokenizer.encode(tokenizer.apply_chat_template(HELLO, add_generation_prompt=True, tokenize=False))
    best = oracle.logprobs(prompt)[-1].topk(20)
    assert [each.logprob for each in listed[0].top_logprobs] == pytest.approx(best.values.tolist(), abs=1e-3)
    assert listed[0].top_logprobs[0].token == tokenizer.decode(best.indices[0])
    assert listed[0].logprob < best.values[0]


@pytest.mark.parametrize("new_tokens", [0, 2])
def test_echo_scores_the_prompt_as_transformers_does(client, oracle, tokenizer, new_tokens):
    prompt = "Naïve 🦊 tides"
    ids = tokenizer.encode(prompt)
    ids += oracle.greedy(ids, 2)[:new_tokens]
    reply = complete(client, prompt, new_tokens, echo=True, logprobs=1)
    [choice], scores = reply.choices, reply.choices[0].logprobs
    assert (choice.text, choice.finish_reason, reply.usage.completion_tokens) == (
        tokenizer.decode(ids),
        "length",
        new_tokens,
    )
    assert (scores.token_logprobs[0], scores.top_logprobs[0]) == (None, None)
    assert scores.token_logprobs[1:] == pytest.approx(oracle.scores(ids), abs=1e-3)
    best = oracle.logprobs(ids)[:-1].amax(-1).tolist()
    assert [max(each.values()) for each in scores.top_logprobs[1:]] == pytest.approx(best, abs=1e-3)
    assert choice.text[scores.text_offset[-1] :] == scores.tokens[-1]
    chunks = [chunk.choices[0] for chunk in complete(client, prompt, new_tokens, echo=True, logprobs=1, stream=True)]
    assert "".join(each.text for each in chunks) == choice.text
    assert [offset for each in chunks for offset in each.logprobs.text_offset] == scores.text_offset


def test_a_prompt_that_ends_in_broken_text_keeps_it_out_of_the_answer(client, tokenizer):
    only = {"extra_body": {"guided_choice": ["ebb"]}}
    assert complete(client, tokenizer.encode("a 🦊")[:-1], **only).choices[0].text == "ebb"
    assert complete(client, "caf\ufffd", **only).choices[0].text == "ebb"
    assert complete(client, "caf\ufffd", echo=True, **only).choices[0].text == "caf\ufffdebb"
    assert complete(client, "caf\ufffd", 0, echo=True).choices[0].text == "caf\ufffd"


def test_logit_bias_bans_and_forces(client, oracle, tokenizer):
    first, second = oracle.logprobs(tokenizer.encode(PROMPT))[-1].topk(2).indices.tolist()
    assert complete(client, max_tokens=1, logit_bias={first: -100}).choices[0].text == tokenizer.decode(second)
    assert complete(client, max_tokens=2, logit_bias={"9000": 1e30}).choices[0].text == tokenizer.decode([9000] * 2)


def test_min_tokens_holds_off_the_end_and_stop_ids_bring_it(client, oracle, tokenizer):
    eager = {"logit_bias": {tokenizer.eos_token_id: 100}}
    assert complete(client, **eager).usage.completion_tokens == 1
    assert complete(client, **eager, extra_body={"min_tokens": 3}).usage.completion_tokens == 4
    tokens = oracle.greedy(tokenizer.encode(PROMPT), 2)
    [choice] = complete(client, extra_body={"stop_token_ids": tokens[1:]}).choices
    assert (choice.text, choice.finish_reason, choice.stop_reason) == (tokenizer.decode(tokens[:1]), "stop", tokens[1])


def test_best_of_gives_the_likeliest_and_lists_the_other(server):
    parameters = {"best_of": 2, "temperature": 2, "max_new_tokens": 4, "details": True, "return_full_text": True}
    for _ in range(4):
        details = server.call("/generate", {"inputs": PROMPT, "parameters": parameters}).json["details"]
        [other] = details["best_of_sequences"]
        assert fmean(each["logprob"] for each in details["tokens"]) >= fmean(
            each["logprob"] for each in other["tokens"]
        )
        assert (other["generated_text"].startswith(PROMPT), other["seed"] != details["seed"]) == (True, True)
    [event] = server.stream("/generate_stream", {"inputs": PROMPT, "parameters": parameters})
    assert "`best_of` != 1 is not supported when streaming" in event["error"]


def test_chat_tokenize_is_transformers_template(server, tokenizer):
    reply = server.call("/chat_tokenize", {"messages": HELLO}).json
    text = tokenizer.apply_chat_template(HELLO, add_generation_prompt=True, tokenize=False)
    assert (reply["templated_text"], [each["id"] for each in reply["tokenize_response"]]) == (
        text,
        tokenizer.encode(text),
    )
