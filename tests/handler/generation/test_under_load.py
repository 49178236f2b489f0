"""Failures that people met on other servers, each named for the right behaviour."""

import os
import random
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from bench.server import Server, wait_for

pytestmark = pytest.mark.slow

ENDLESS = {"inputs": [500], "parameters": {"max_new_tokens": 30_000, "ignore_eos": True}}
PLACES = 6


def together(work, items, threads=64):
    with ThreadPoolExecutor(threads) as pool:
        return list(pool.map(work, items))


def random_ids(rng, count):
    return rng.choices(range(17, 49152), k=count)


@pytest.fixture(scope="module")
def roomy(tiny):
    with Server("--model-id", str(tiny), "--max-batch-total-tokens", "30720") as running:
        yield running


@pytest.fixture(scope="module")
def cramped(tiny):
    env = {
        "HF_MODEL_ID": str(tiny),
        "MAX_CONCURRENT_REQUESTS": str(PLACES),
        "MAX_BATCH_TOTAL_TOKENS": "4608",
        "MAX_TOTAL_TOKENS": "4096",
        "MAX_INPUT_LENGTH": "2048",
        "MAINSTAY_DEFAULT_MAX_NEW_TOKENS": "100",
        "MAINSTAY_LOG_TEXT": "True",
        "ATTENTION": "paged",
    }
    with Server(env=env) as running:
        yield running


def test_context_is_not_divided_among_64_clients(server):
    rng = random.Random(0)
    prompts = [random_ids(rng, 3000), *(random_ids(rng, 12) for _ in range(63))]

    def ask(prompt):
        return server.call("/v1/completions", {"prompt": prompt, "max_tokens": 12, "ignore_eos": True}).json["usage"]

    counts = [(usage["prompt_tokens"], usage["completion_tokens"]) for usage in together(ask, prompts)]
    assert counts == [(len(prompt), 12) for prompt in prompts]


def test_one_request_can_fill_the_whole_context_beside_others(cramped):
    info, rng = cramped.call("/info").json, random.Random(0)
    longest = info["max_input_tokens"], info["max_total_tokens"] - info["max_input_tokens"]

    def ask(lengths):
        body = {"prompt": random_ids(rng, lengths[0]), "max_tokens": lengths[1], "ignore_eos": True}
        return cramped.call("/v1/completions", body).json["usage"]["total_tokens"]

    assert together(ask, [longest, *[(12, 12)] * 3]) == [4096, 24, 24, 24]


def test_64_clients_who_want_more_than_the_pool_holds_all_get_whole_answers(roomy):
    rng = random.Random(0)
    prompts = [random_ids(rng, 3000), *(random_ids(rng, 470) for _ in range(63))]

    def ask(prompt):
        body = {"inputs": prompt, "parameters": {"max_new_tokens": 150, "ignore_eos": True}}
        return roomy.call("/generate", body).headers["x-generated-tokens"]

    assert together(ask, prompts) == ["150"] * 64
    assert roomy.idle()["restarts"] == 0


def test_decoded_random_ids_pass_with_truncate(cramped, tokenizer):
    rng = random.Random(0)
    prompts = [tokenizer.decode(random_ids(rng, 2048)) for _ in range(PLACES)]
    parameters = {"max_new_tokens": 2048, "do_sample": True, "temperature": 0.01, "top_p": 0.99, "stop": [" "]}

    def last_event(prompt, **more):
        return list(cramped.stream("/generate_stream", {"inputs": prompt, "parameters": parameters | more}))[-1]

    assert "must be <= 4096" in last_event(prompts[0])["error"]
    lasts = together(lambda prompt: last_event(prompt, truncate=2048, details=True), prompts)
    assert [last["details"]["input_length"] for last in lasts] == [2048] * PLACES


@pytest.mark.parametrize(
    ("tokens", "stop", "wanted"), [(1, [], ""), (3, [], "🦊"), (6, [], "🦊é"), (30, ["é숲"], "🦊é숲")]
)
def test_split_characters_stream_as_they_read(server, tokens, stop, wanted):
    prompt = "🦊é숲" * 6
    body = {"inputs": prompt, "parameters": {"max_new_tokens": tokens, "stop": stop}}
    pieces = [event["token"]["text"] for event in server.stream("/generate_stream", body)]
    assert "".join(pieces) == server.call("/generate", body).json["generated_text"] == wanted
    body = {"prompt": prompt, "max_tokens": tokens, "stop": stop, "temperature": 0}
    pieces = [chunk["choices"][0]["text"] for chunk in server.stream("/v1/completions", body | {"stream": True})]
    assert "".join(pieces) == server.call("/v1/completions", body).json["choices"][0]["text"]
    assert "".join(pieces) == wanted.removesuffix("".join(stop))


def test_unlike_requests_in_one_batch_are_each_as_if_alone(server):
    kinds = [{}, {"do_sample": True, "seed": 1}, {"top_p": 0.5, "seed": 2}, {"repetition_penalty": 1.4}]

    def ask(parameters):
        return server.call("/generate", {"inputs": "Once", "parameters": parameters | {"max_new_tokens": 10}}).json

    assert together(ask, [*kinds, {"do_sample": True}])[:4] == list(map(ask, kinds))


def test_requests_that_end_on_their_first_token_mix_with_long_ones_and_a_busy_engine_is_healthy(roomy):
    def ask(tokens):
        body = {"inputs": [500] * 900, "parameters": {"max_new_tokens": tokens, "ignore_eos": True}}
        headers = roomy.call("/generate", body).headers
        return int(headers["x-generated-tokens"]), headers["x-resumes"], roomy.call("/ping").status

    lengths = [1, 1, 1, 200] * 6
    assert together(ask, lengths, threads=8) == [(tokens, "0", 200) for tokens in lengths]
    assert roomy.idle()["restarts"] == 0


@pytest.mark.parametrize("edge", [{"temperature": 1e-40}, {"top_p": 1e-9}])
def test_a_number_at_the_edge_of_its_range_gives_the_greedy_text(roomy, edge):
    def ask(parameters):
        return roomy.call("/generate", {"inputs": "Once", "parameters": parameters | {"max_new_tokens": 8}}).json

    assert ask(edge) == ask({})


def test_the_engine_s_socket_and_the_settings_are_private_to_the_user(roomy):
    if os.geteuid():
        pytest.skip("only root can become another user")
    launch = roomy.launch()
    script = f"""
import os, socket, sys
os.setuid(int(sys.argv[1]))
engine = socket.socket(socket.AF_UNIX)
engine.connect({launch.shared_files.engine_socket!r})
print(bool(engine.recv(1)), os.access("{launch.path}", os.R_OK))
"""
    greeted_and_read = [subprocess.check_output([sys.executable, "-c", script, user]) for user in ("0", "12345")]
    assert greeted_and_read == [b"True True\n", b"False False\n"]


def test_a_prompt_that_fits_the_model_but_not_the_pool_is_refused_with_the_limit(roomy):
    reply = roomy.call("/generate", {"inputs": [500] * 31_000})
    assert reply.status == 422
    assert "must have less than 30719 tokens. Given: 31000" in reply.json["error"]


@pytest.mark.parametrize("path", ["/generate", "/generate_stream"])
def test_callers_who_leave_give_back_their_places_and_pages(roomy, path):
    holder = roomy.send(path, ENDLESS)
    wait_for(lambda: roomy.status()["running"] == 1)
    waiter = roomy.send(path, {"inputs": [501] * 30_700, "parameters": {"max_new_tokens": 5}})
    wait_for(lambda: roomy.status()["queued"] == 1)
    dropped = len(roomy.logged(error_type="dropped"))
    waiter.close()
    wait_for(lambda: roomy.status()["queued"] == 0)
    holder.close()
    roomy.idle()
    wait_for(lambda: len(roomy.logged(error_type="dropped")) == dropped + 2)


def test_the_pool_is_whole_after_300_requests_with_every_third_dropped(cramped):
    rng = random.Random(0)
    shared = random_ids(rng, 900)

    def ask(numbered):
        number, own = numbered
        leaves = number % 3 == 0
        parameters = {"max_new_tokens": 2000 if leaves else 5, "ignore_eos": True}
        with closing(cramped.stream("/generate_stream", {"inputs": shared + own, "parameters": parameters})) as events:
            return next(events)["index"] if leaves else len(list(events))

    jobs = enumerate(random_ids(rng, 200) for _ in range(300))
    assert together(ask, jobs, threads=2) == [1, 5, 5] * 100
    assert cramped.idle()["kv_tokens_used"] == 0
    whole = {"inputs": random_ids(rng, 2048), "parameters": {"max_new_tokens": 200, "ignore_eos": True}}
    assert [reply.status for reply in together(lambda _: cramped.call("/generate", whole), range(2))] == [200, 200]


def fill(server):
    body = {"inputs": [500], "parameters": {"max_new_tokens": 4000, "ignore_eos": True}}
    server.idle()
    connections = [server.send("/generate", body) for _ in range(PLACES)]
    wait_for(lambda: (now := server.status())["running"] + now["queued"] == PLACES)
    return connections


def test_overload_is_refused_on_every_worker_and_ping_still_answers(cramped):
    connections = fill(cramped)
    replies = together(lambda path: cramped.call(path, {"inputs": "a"}), ["/generate", "/generate_stream"] * 20)
    refusal = {"error": "Model is overloaded", "error_type": "overloaded"}
    assert [(reply.status, reply.json) for reply in replies] == [(429, refusal)] * 40
    assert cramped.call("/v1/completions", {"prompt": "a"}).json["error"]["code"] == 429
    assert cramped.call("/ping").status == 200
    for connection in connections:
        connection.close()


def test_killed_workers_give_back_their_places_and_pages(cramped):
    connections = fill(cramped)
    for worker in cramped.workers():
        os.kill(worker.pid, signal.SIGKILL)
    for connection in connections:
        with closing(connection), pytest.raises(ConnectionError):
            connection.getresponse()
    assert cramped.idle()["restarts"] == 0
    assert cramped.call("/generate", {"inputs": "a"}).status == 200


def test_settings_reach_the_handler(cramped):
    body = {"inputs": 'a\n"b"', "parameters": {"ignore_eos": True}}
    reply = cramped.call("/invocations", body, {"x-request-id": "with-text"})
    line = cramped.line_of("with-text")
    assert (line["generated_tokens"], line["prompt"] + line["output"]) == (100, reply.json[0]["generated_text"])
    assert cramped.line(message="These settings have no effect")["settings"] == ["ATTENTION"]
    assert cramped.call("/info").json["max_input_tokens"] == 2048
