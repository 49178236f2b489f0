"""A server with a key, allowed origins, traces and few places."""

import json
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import grpc
import openai
import pytest
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2, trace_service_pb2_grpc

from bench import free_engine
from bench.server import Server, wait_for

KEY = {"Authorization": "Bearer s3cret-Key"}
PRIVATE = ("/info", "/status", "/v1/models", "/openapi.json")
SHORT = {"inputs": "Hi", "parameters": {"max_new_tokens": 2}}


class Collector(trace_service_pb2_grpc.TraceServiceServicer):
    def __init__(self):
        self.spans = []

    def Export(self, request, context):
        for sent in request.resource_spans:
            service = {each.key: each.value.string_value for each in sent.resource.attributes}["service.name"]
            self.spans += [(service, span) for scope in sent.scope_spans for span in scope.spans]
        return trace_service_pb2.ExportTraceServiceResponse()


@pytest.fixture(scope="module")
def guarded(tiny):
    collector, listener = Collector(), grpc.server(ThreadPoolExecutor(1))
    trace_service_pb2_grpc.add_TraceServiceServicer_to_server(collector, listener)
    port = listener.add_insecure_port("127.0.0.1:0")
    listener.start()
    env = {
        "API_KEY": " s3cret-Key ",
        "CORS_ALLOW_ORIGIN": "https://a.example/, https://b.example",
        "OTLP_ENDPOINT": f"http://127.0.0.1:{port}",
        "OTLP_SERVICE_NAME": "tides",
        "OTEL_BSP_SCHEDULE_DELAY": "50",
        "MAX_CONCURRENT_REQUESTS": "3",
        "DISABLE_GRAMMAR_SUPPORT": "true",
    }
    with Server("--model-id", str(tiny), env=env) as running:
        running.spans = collector.spans
        yield running
    listener.stop(0)


@pytest.mark.parametrize(
    "given", [None, "Bearer s3cret-key", "Bearer s3cret-Ke", "Basic s3cret-Key", "Bearer é", "Bearer "]
)
def test_a_wrong_key_is_refused(guarded, given):
    for path in (
        "/",
        "/invocations",
        "/generate",
        "/generate_stream",
        "/v1/completions",
        "/v1/chat/completions",
        "/tokenize",
        "/chat_tokenize",
        *PRIVATE,
    ):
        reply = guarded.call(path, None if path in PRIVATE else SHORT, {"Authorization": given} if given else {})
        assert (reply.status, reply.json["error_type"]) == (401, "unauthorized")


def test_the_right_key_serves_health_needs_none_and_it_is_never_shown(guarded):
    client = openai.OpenAI(base_url=f"{guarded.url}/v1", api_key="s3cret-Key", max_retries=0)
    assert client.completions.create(model="any", prompt="Hi", max_tokens=2).usage.completion_tokens == 2
    assert guarded.call("/generate", SHORT, {"Authorization": "bearer  s3cret-Key"}).status == 200
    replies = [guarded.call(path) for path in ("/", "/ping", "/health", "/metrics")]
    replies += [guarded.call(path, None, KEY) for path in PRIVATE]
    assert {reply.status for reply in [*replies, guarded.call("/ping", b"")]} == {200}
    assert b"s3cret" not in b"".join([*(reply.body for reply in replies), *guarded.lines])


def test_a_key_whose_last_byte_is_a_space_in_latin_1():
    with free_engine.server("--api-key", "voilà", "--validation-workers", "1") as server:
        assert server.call("/generate", SHORT, {"Authorization": "Bearer voilà".encode()}).status == 200


def preflight(server, origin):
    asks = {
        "Origin": origin,
        "Access-Control-Request-Method": "POST",
        "Access-Control-Request-Headers": "authorization",
    }
    request = urllib.request.Request(f"{server.url}/generate", headers=asks, method="OPTIONS")
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as reply:
        return reply.headers["Access-Control-Allow-Origin"], reply.headers["Access-Control-Allow-Headers"]


def test_browsers_may_call_from_the_listed_origins(guarded):
    assert preflight(guarded, "https://a.example") == ("https://a.example", "authorization")
    assert preflight(guarded, "https://a.example.org") == preflight(guarded, "https://aXexample") == (None, None)
    reply = guarded.call("/generate", SHORT, KEY | {"Origin": "https://b.example"})
    assert "x-total-time" in reply.headers["Access-Control-Expose-Headers"]


def test_by_default_no_page_of_another_origin_reads_an_answer_or_starts_one(front):
    def form(origin, **more):
        return front.call("/generate", SHORT, {"Origin": origin, "Content-Type": "text/plain;charset=UTF-8", **more})

    assert preflight(front, "https://c.example") == (None, None)
    assert "Access-Control-Allow-Origin" not in front.call("/info", None, {"Origin": "https://c.example"}).headers
    assert [form(origin).status for origin in ("https://c.example", "null", front.url)] == [403, 403, 200]
    assert form("https://proxy.example", **{"Sec-Fetch-Site": "same-origin"}).status == 200


def test_a_star_lets_any_origin_call():
    with free_engine.server("--cors-allow-origin", "*", "--validation-workers", "1") as server:
        assert preflight(server, "https://c.example") == ("*", "authorization")
        assert server.call("/generate", SHORT, {"Origin": "null", "Content-Type": "text/plain"}).status == 200


def test_a_request_is_a_span_in_its_caller_s_trace(guarded):
    trace, parent = "ab" * 16, "cd" * 8
    guarded.call("/generate", {**SHORT, "inputs": "private words"}, KEY | {"traceparent": f"00-{trace}-{parent}-01"})

    def own():
        return {span.name: (service, span) for service, span in guarded.spans if span.trace_id.hex() == trace}

    wait_for(lambda: len(own()) == 4)
    service, whole = own()["generate"]
    assert (service, whole.parent_span_id.hex(), "private" in str(whole)) == ("tides", parent, False)
    assert {each.key: each.value.int_value for each in whole.attributes}["generated_tokens"] == 2
    for _, stage in (own()[name] for name in ("validation", "queue", "inference")):
        assert stage.parent_span_id == whole.span_id
        assert (
            whole.start_time_unix_nano
            <= stage.start_time_unix_nano
            <= stage.end_time_unix_nano
            <= whole.end_time_unix_nano
        )


def test_answers_for_which_no_place_is_free_take_turns(guarded):
    long = {"prompt": "Hi", "n": 2, "max_tokens": 30000, "ignore_eos": True}
    with closing(guarded.send("/v1/completions", long, KEY)):
        wait_for(lambda: guarded.metrics()["tgi_batch_current_size"] == 2)
        assert len(guarded.call("/v1/completions", {"prompt": "Hi", "n": 2}, KEY).json["choices"]) == 2
        assert guarded.call("/generate", SHORT, KEY).status == 200
    wait_for(lambda: guarded.metrics()["tgi_batch_current_size"] == guarded.metrics()["tgi_queue_size"] == 0)
    assert len(guarded.call("/v1/completions", {"prompt": "Hi", "n": 3}, KEY).json["choices"]) == 3


def test_grammars_can_be_turned_off(guarded):
    reply = guarded.call("/v1/completions", {"prompt": "Hi", "guided_regex": "a"}, KEY)
    assert (reply.status, "grammar is not supported" in json.dumps(reply.json)) == (400, True)
