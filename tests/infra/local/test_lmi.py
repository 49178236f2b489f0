"""Settings and requests as the users of LMI and of vLLM's image write them, through boto3 and `mainstay local`."""

import json
import re
from contextlib import contextmanager

import pytest
from botocore.exceptions import ClientError

from bench import free_engine
from bench.server import Server
from mainstay.infra import cli
from tests.engine.lora.peft_adapters import write_adapter
from tests.engine.vision import tiny as vision
from tests.infra.local.running import local, parts, runtime

pytestmark = pytest.mark.slow

FAMILY = "idefics3"
PROMPT = "Why do tides turn?"
CHAT = {"messages": [{"role": "user", "content": PROMPT}], "max_tokens": 4, "temperature": 0, "ignore_eos": True}
PROPERTIES = """\
# As an LMI 20 endpoint would have it
engine=Python
option.async_mode=true
option.rolling_batch=disable
option.entryPoint=djl_python.lmi_vllm.vllm_async_service
option.tensor_parallel_degree=max
option.max_model_len = 512
option.dtype: fp32
option.enable_lora=true
"""


class Endpoint:
    def __init__(self, server, url):
        self.server = server
        self.url = url
        self._client = runtime(url)

    def call(self, body, **options):
        return self._client.invoke_endpoint(EndpointName="llm", Body=json.dumps(body), **options)

    def reply(self, body, **options):
        return json.load(self.call(body, **options)["Body"])

    def stream(self, body):
        call = self._client.invoke_endpoint_with_response_stream
        response = call(EndpointName="llm", Body=json.dumps(body | {"stream": True}))
        return response["ContentType"], b"".join(parts(response)).decode()

    def refusal(self, body):
        with pytest.raises(ClientError) as raised:
            self.call(body)
        return raised.value.response["OriginalStatusCode"], json.loads(raised.value.response["OriginalMessage"])

    def without_effect(self):
        [line] = self.server.logged("These settings have no effect")
        return set(line["settings"])


@contextmanager
def behind_local(starting):
    with starting as server, local(server.url, "--part-bytes", "50") as url:
        yield Endpoint(server, url)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return vision.save(tmp_path_factory.mktemp("lmi"), FAMILY)


@pytest.fixture(scope="module")
def references(folder):
    """transformers' model and peft's, by the name that a body gives under `adapters`."""
    base, tuned = (vision.Reference(folder, FAMILY) for _ in range(2))
    targets = {"target_modules": ["q_proj", "v_proj"], "exclude_modules": ".*vision.*"}
    write_adapter(folder, folder / "adapters" / "tuned", net=tuned.net, **targets)
    return {"": base, "tuned": tuned}


@pytest.fixture(scope="module")
def lmi(folder, references):
    (folder / "serving.properties").write_text(PROPERTIES)
    variables = {"HF_MODEL_ID": str(folder), "OPTION_MAX_MODEL_LEN": "1024", "OPTION_TRUST_REMOTE_CODE": "true"}
    with behind_local(Server(env=variables)) as endpoint:
        yield endpoint


@pytest.fixture(scope="module")
def rolling():
    with behind_local(free_engine.server("--validation-workers", "1", "--lmi-version", "15")) as endpoint:
        yield endpoint


def inputs(**parameters):
    return {"inputs": PROMPT, "parameters": {"ignore_eos_token": True, "do_sample": False} | parameters}


def test_the_file_wins_and_what_has_no_effect_is_logged_once(lmi):
    assert lmi.server.call("/info").json["max_total_tokens"] == 512
    assert lmi.without_effect() == {"OPTION_MAX_MODEL_LEN", "OPTION_TRUST_REMOTE_CODE", "engine", "option.entryPoint"}


def test_async_replies_streams_and_errors(lmi):
    reply = lmi.reply(inputs(details=True))
    assert (list(reply), reply["details"]["generated_tokens"]) == (["generated_text", "details"], 30)

    content_type, text = lmi.stream(inputs(details=True))
    assert (content_type, text[-3:]) == ("application/jsonlines", "}\n\n")
    lines = [json.loads(line) for line in text.split("\n")[:-2]]
    assert [line["token"]["id"] for line in lines] == [token["id"] for token in reply["details"]["tokens"]]
    assert (lines[-1]["generated_text"], lines[-1]["details"]["finish_reason"]) == (reply["generated_text"], "length")

    chunks = [json.loads(line) for line in lmi.stream(CHAT)[1].split("\n")[:-2]]
    assert {(chunk["object"], chunk["model"]) for chunk in chunks} == {("chat.completion.chunk", "lmi")}
    status, error = lmi.refusal({"text": PROMPT})
    assert (status, list(error), error["code"]) == (424, ["error", "code"], 424)


def test_an_image_under_each_adapter(lmi, references):
    content = ["What is this?", vision.noise(20, 30)]
    body = CHAT | {"messages": vision.messages(content), "logprobs": True}
    answers = {name: reference.answer(content, 4) for name, reference in references.items()}
    assert answers[""].logprobs != pytest.approx(answers["tuned"].logprobs, abs=1e-2)
    for name, answer in answers.items():
        logprobs = [logprob for id, logprob in zip(answer.ids, answer.logprobs, strict=True) if id < vision.EOS]
        [choice] = lmi.reply(body | {"adapters": [name]})["choices"]
        content_logprobs = [token["logprob"] for token in choice["logprobs"]["content"]]
        # Special tokens are no part of the content, nor is a last token that only begins a character.
        assert content_logprobs[:2] == pytest.approx(logprobs[:2], abs=5e-4)
        assert len(content_logprobs) >= 2


def test_a_session_finds_its_prefix(lmi):
    session = lmi.call({"requestType": "NEW_SESSION"}, SessionId="NEW_SESSION")["NewSessionId"].partition(";")[0]
    body = inputs(max_new_tokens=1) | {"inputs": "x" * 40}
    replies = [lmi.call(body, SessionId=each) for each in (session, session, "another")]
    assert [re.search(r"cached_tokens=(\d+)", reply["CustomAttributes"])[1] for reply in replies] == ["0", "32", "0"]
    assert list(json.load(replies[0]["Body"])) == ["generated_text"]
    assert lmi.call({"requestType": "CLOSE"}, SessionId=session)["ClosedSessionId"] == session


def test_rolling_replies_streams_and_errors(rolling):
    details = rolling.reply(inputs(details=True))["details"]
    assert (details["finish_reason"], details["generated_tokens"], details["inputs"]) == ("length", 30, PROMPT)
    content_type, text = rolling.stream(inputs(max_new_tokens=2))
    first, last = map(json.loads, text.split("\n")[:-1])
    assert (content_type, list(first["token"])) == ("application/jsonlines", ["id", "text", "log_prob"])
    assert last["generated_text"] == first["token"]["text"] + last["token"]["text"]
    assert rolling.refusal(inputs(max_new_tokens=-1))[0] == 424


@pytest.fixture
def command(capsys):
    def run(name, endpoint, *options):
        assert cli.main([name, "llm", *options, "--endpoint-url", endpoint.url, "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    return run


@pytest.mark.parametrize("chat", [(), ("--chat",)], ids=str)
def test_invoke_is_greedy_streamed_or_not(lmi, command, chat):
    options = (PROMPT, "--max-new-tokens", "8", *chat)
    streamed, whole = (command("invoke", lmi, *options, *more) for more in ((), ("--no-stream",)))
    assert streamed["text"] == whole["text"] != ""
    assert streamed["timings"]["generated_tokens"] == whole["timings"]["generated_tokens"]
    assert None not in (streamed["finish_reason"], whole["finish_reason"])


@pytest.mark.parametrize("formatter", ["json", "jsonlines", "sse"])
def test_invoke_reads_each_formatter_whichever_call_it_makes(rolling, command, tmp_path, formatter):
    body = inputs(max_new_tokens=40, output_formatter=formatter)
    (tmp_path / "body").write_text(json.dumps(body))
    for more in ((), ("--no-stream",)):
        answer = command("invoke", rolling, "--body", str(tmp_path / "body"), *more)
        assert len(answer["text"]) >= 40  # the tokens are random, and a character at least
        assert answer["finish_reason"]


@pytest.mark.parametrize("api", ["openai", "chat", "tgi"])
def test_bench_counts_the_tokens(lmi, rolling, command, api):
    load = ("--requests", "2", "--concurrency", "1", "--prompt-tokens", "8", "--output-tokens", "5")
    if api == "openai":  # the made-up ids lie past the tiny vocabulary
        load += ("--extra", json.dumps({"prompt": PROMPT}))
    for endpoint in (lmi, rolling):
        [result] = command("bench", endpoint, "--api", api, *load)["results"]
        assert (result["completed"], result["output_tokens"]) == (2, 10)


def test_vllm_s_image(tiny):
    variables = {
        "SM_VLLM_MODEL": str(tiny),
        "SM_VLLM_SERVED_MODEL_NAME": "house",
        "SM_VLLM_MAX_MODEL_LEN": "1k",
        "SM_VLLM_TENSOR_PARALLEL_SIZE": "1",
        "SM_VLLM_ENABLE_AUTO_TOOL_CHOICE": "true",
        "SM_VLLM_TOOL_CALL_PARSER": "hermes",
    }
    with behind_local(Server(env=variables)) as vllm:
        assert vllm.without_effect() == {"SM_VLLM_ENABLE_AUTO_TOOL_CHOICE"}
        reply = vllm.reply(CHAT | {"model": "house"})
        assert (reply["object"], reply["model"], reply["usage"]["completion_tokens"]) == ("chat.completion", "house", 4)
        content_type, text = vllm.stream({"prompt": PROMPT, "max_tokens": 2})
        assert (content_type, text[:7], text[-14:]) == ("text/event-stream", "data: {", "data: [DONE]\n\n")
        assert vllm.reply({"prompt": PROMPT}, CustomAttributes="route=/tokenize")["max_model_len"] == 1000
        status, error = vllm.refusal(CHAT | {"max_tokens": 1000})
        assert (status, "message" in error["error"]) == (400, True)
