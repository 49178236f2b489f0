"""TGI's routes, against the real model."""

import re

import pytest
from huggingface_hub import AsyncInferenceClient, InferenceClient
from huggingface_hub.errors import BadRequestError, ValidationError

from bench.server import MODEL

PROMPT = "The capital of France is"
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


def generate(server, inputs=PROMPT, **parameters):
    reply = server.call("/generate", {"inputs": inputs, "parameters": {"max_new_tokens": 8, **parameters}})
    assert reply.status == 200, reply.body
    return reply.json


@pytest.fixture(scope="module")
def greedy(oracle, tokenizer):
    return oracle.greedy(tokenizer.encode(PROMPT), 8)


def test_each_route_has_its_own_shape(server, greedy, tokenizer):
    body, text = {"inputs": PROMPT, "parameters": {"max_new_tokens": 8}}, tokenizer.decode(greedy)
    assert server.call("/generate", body | {"stream": True}).json == {"generated_text": text}
    for path in ("/", "/invocations"):
        assert server.call(path, body).json == [{"generated_text": PROMPT + text}]
        assert list(server.stream(path, body | {"stream": True}))[-1]["generated_text"] == PROMPT + text
    body["parameters"]["return_full_text"] = False
    assert server.call("/invocations", body).json == [{"generated_text": text}]


def test_details_agree_with_transformers(server, greedy, tokenizer, oracle):
    prompt = tokenizer.encode(PROMPT)
    details = generate(server, decoder_input_details=True, top_n_tokens=2)["details"]
    assert (details["finish_reason"], details["generated_tokens"], details["seed"]) == ("length", 8, None)
    first, *rest = details["prefill"] + details["tokens"]
    assert first == {"id": prompt[0], "text": "The", "logprob": None}
    assert [token["id"] for token in rest] == prompt[1:] + greedy
    assert [token["logprob"] for token in rest] == pytest.approx(oracle.scores(prompt + greedy), abs=1e-3)
    assert [(len(top), top[0]) for top in details["top_tokens"]] == [(2, token) for token in details["tokens"]]
    assert generate(server, details=True)["details"].keys() == details.keys() - {"top_tokens"}


def test_a_stream_is_one_event_a_token_and_ends_with_the_answer_and_its_timings(server):
    parameters = {"max_new_tokens": 8, "details": True, "seed": 3, "do_sample": True}
    reply = server.call("/generate_stream", {"inputs": PROMPT, "parameters": parameters})
    assert (reply.headers["Content-Type"], reply.headers["x-accel-buffering"]) == ("text/event-stream", "no")
    assert re.fullmatch(rb"(data: \{[^\n]*\}\n\n){8}", reply.body)
    *early, last = events = list(server.stream("/generate_stream", {"inputs": PROMPT, "parameters": parameters}))
    whole = generate(server, **parameters)
    assert [event["index"] for event in events] == list(range(1, 9))
    assert [event["token"] for event in events] == whole["details"]["tokens"]
    assert {(event["generated_text"], event["details"]) for event in early} == {(None, None)}
    assert last["generated_text"] == whole["generated_text"]
    assert last["details"] == {"finish_reason": "length", "generated_tokens": 8, "seed": 3, "input_length": 5}
    assert 0 < last["timings"]["first_token_ms"] < last["timings"]["total_ms"]


@pytest.mark.parametrize(
    ("parameters", "samples"),
    [
        ({}, False),
        ({"temperature": 1.0}, False),
        ({"top_p": 1}, False),
        ({"temperature": 0, "do_sample": True, "top_k": 5}, False),
        ({"repetition_penalty": 1.2}, False),
        ({"do_sample": True}, True),
        ({"do_sample": False, "temperature": 0.7}, True),
        ({"top_k": 5}, True),
        ({"typical_p": 0.5}, True),
    ],
    ids=str,
)
def test_when_a_request_samples(server, parameters, samples):
    assert (generate(server, details=True, max_new_tokens=1, **parameters)["details"]["seed"] is not None) == samples


def test_a_body_with_no_parameters_samples(server):
    events = server.stream("/generate_stream", {"inputs": PROMPT}, {"x-request-id": "no-parameters"})
    next(events)
    events.close()
    assert server.line_of("no-parameters")["span"]["seed"].startswith("Some(")


def test_the_reported_seed_repeats_the_answer_and_another_changes_it(server):
    first = generate(server, temperature=1.5, details=True)
    assert generate(server, temperature=1.5, details=True, seed=first["details"]["seed"]) == first
    assert generate(server, temperature=1.5, seed=1) != generate(server, temperature=1.5, seed=2**64 - 1)


def test_eos_is_a_token_but_no_text_and_wins_over_length(server, tokenizer):
    prompt = tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True, tokenize=False)
    length = generate(server, prompt, max_new_tokens=None, details=True)["details"]["generated_tokens"]
    ended = generate(server, prompt, max_new_tokens=length, details=True)
    assert ended["generated_text"] == "The capital of France is Paris."
    assert ended["details"]["finish_reason"] == "eos_token"
    assert {"id": 2, "text": "<|im_end|>", "special": True}.items() <= ended["details"]["tokens"][-1].items()
    for spelling in ("ignore_eos", "ignore_eos_token"):
        details = generate(server, prompt, max_new_tokens=length + 3, details=True, **{spelling: True})["details"]
        assert (details["finish_reason"], details["generated_tokens"]) == ("length", length + 3)
    stopped = generate(server, prompt, max_new_tokens=99, details=True, ignore_eos=True, stop=["<|im_end|>"])["details"]
    assert (stopped["finish_reason"], stopped["generated_tokens"]) == ("stop_sequence", length)


def test_a_stop_string_inside_the_last_allowed_token_is_found(server):
    reply = generate(server, max_new_tokens=1, stop=["ar"], details=True)
    assert (reply["generated_text"], reply["details"]["finish_reason"]) == (" Par", "stop_sequence")


def test_token_ids_are_a_prompt_and_truncate_keeps_the_end(server, tokenizer):
    ids = tokenizer.encode(PROMPT)
    assert generate(server, ids) == generate(server, [900, 901, *ids], truncate=5) == generate(server)
    assert generate(server, "Ignore this.\n" + PROMPT, truncate=5) == generate(server)
    assert generate(server, ids, return_full_text=True)["generated_text"].startswith(PROMPT + " Paris")


def test_timings_are_in_the_headers_and_in_what_sagemaker_forwards(server):
    headers = server.call("/invocations", {"inputs": "Café 🦊", "parameters": {"max_new_tokens": 4}}).headers
    carried = dict(pair.split("=") for pair in headers["X-Amzn-SageMaker-Custom-Attributes"].split(";"))
    for name in ("total", "validation", "queue", "inference"):
        assert int(headers[f"x-{name}-time"]) == int(float(carried[f"{name}_ms"])) >= 0
        assert f"{name};dur={carried[f'{name}_ms']}" in headers["Server-Timing"]
    parts = sum(float(carried[f"{name}_ms"]) for name in ("validation", "queue", "inference"))
    assert parts == pytest.approx(float(carried["total_ms"]), abs=0.01)
    assert float(headers["x-compute-time"]) * 1000 == pytest.approx(parts, abs=0.01)
    assert int(headers["x-time-per-token"]) == int(float(carried["time_per_token_ms"]))
    assert int(headers["x-time-to-first-token"]) == int(float(carried["first_token_ms"])) < parts
    assert (headers["x-compute-type"], headers["x-compute-characters"]) == ("1-cpu", "6")
    assert (headers["x-generated-tokens"], headers["x-prompt-tokens"]) == ("4", carried["prompt_tokens"])
    assert headers["x-request-id"] == carried["request_id"]


@pytest.mark.parametrize(
    ("header", "given", "kept"),
    [
        ("x-request-id", "order-17", True),
        ("X-Amzn-SageMaker-Inference-Id", "a.b_c", True),
        ("x-request-id", "a;total_ms=0", False),
        ("x-request-id", "x" * 2000, False),
    ],
    ids=["ours", "sagemaker's", "a separator", "too long"],
)
def test_a_caller_s_request_id_is_kept_if_it_is_plain(server, header, given, kept):
    reply = server.call("/generate", {"inputs": "a", "parameters": {"max_new_tokens": 1}}, {header: given})
    assert re.fullmatch(re.escape(given) if kept else "[0-9a-f]{16}", reply.headers["x-request-id"])


def test_the_informing_routes(server):
    assert [server.call(path)[::2] for path in ("/ping", "/health", "/")] == [(200, b"")] * 3
    assert server.call("/ping", b"").status == 200
    assert server.call("/v1/models").json["data"] == [{"id": MODEL, "object": "model", "created": 0, "owned_by": MODEL}]
    info = server.call("/info").json
    assert (info["model_id"], info["model_dtype"], len(info["model_sha"])) == (MODEL, "float32", 40)
    assert (info["max_input_tokens"], info["max_total_tokens"], info["max_concurrent_requests"]) == (8191, 8192, 128)
    status = server.idle()
    assert (status["state"], status["kv_tokens_total"], status["incidents"]) == ("ready", 30720, [])
    assert (server.call("/nowhere").status, server.call("/generate").json["error_type"]) == (404, "method_not_allowed")


def test_tokenize_counts_bytes(server, tokenizer):
    text = "Café au 🦊!"
    tokens = server.call("/tokenize", {"inputs": text}).json
    assert [token["id"] for token in tokens] == tokenizer.encode(text)
    assert all(text.encode()[token["start"] : token["stop"]].decode() == token["text"] for token in tokens)
    assert tokens[-1]["stop"] == len(text.encode())
    assert [token["text"] for token in server.call("/tokenize", {"inputs": [504]}).json] == ["The"]


def test_inference_client(server, greedy, tokenizer):
    client = InferenceClient(server.url)
    assert client.text_generation(PROMPT, max_new_tokens=8, return_full_text=False) == tokenizer.decode(greedy)
    assert [
        token.id for token in client.text_generation(PROMPT, max_new_tokens=8, details=True).details.tokens
    ] == greedy
    assert "".join(client.text_generation(PROMPT, max_new_tokens=8, stream=True)) == tokenizer.decode(greedy)
    assert "Paris" in client.chat_completion(QUESTION, temperature=0).choices[0].message.content
    with pytest.raises(ValidationError, match="top_p"):
        client.text_generation(PROMPT, top_p=2)
    with pytest.raises(ValidationError, match="top_p"):
        list(client.text_generation(PROMPT, top_p=2, stream=True))
    with pytest.raises(BadRequestError, match="top_p"):
        client.chat_completion(QUESTION, top_p=2)


@pytest.mark.anyio
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_async_inference_client(server, greedy, tokenizer, anyio_backend):
    async with AsyncInferenceClient(base_url=server.url) as client:
        pieces = [piece async for piece in await client.text_generation(PROMPT, max_new_tokens=8, stream=True)]
        assert "".join(pieces) == tokenizer.decode(greedy)
        options = {"model": "tgi", "max_tokens": 3000, "temperature": 0}
        whole = await client.chat_completion(QUESTION, **options)
        chunks = [chunk async for chunk in await client.chat_completion(QUESTION, stream=True, **options)]
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == whole.choices[0].message.content != ""
