import json
import re
import socket
from concurrent.futures import ThreadPoolExecutor

from prometheus_client.parser import text_string_to_metric_families

from bench.server import wait_for

SECRET = "my-private-words"


def test_a_request_leaves_one_line_with_tgi_s_fields_and_none_of_its_text(server):
    body = {"inputs": SECRET, "parameters": {"max_new_tokens": 3, "seed": 7, "do_sample": True, "stop": [SECRET]}}
    reply = server.call("/invocations", body, {"x-request-id": "one-line"})
    line = server.line_of("one-line")
    assert (line["level"], line["message"], line["span"]["name"]) == ("INFO", "Success", "generate")
    assert re.fullmatch(r"\d{4}-\d\d-\d\dT[\d:]{8}\.\d{6}Z", line["timestamp"])
    assert line["span"]["seed"] == "Some(7)"
    assert all(re.fullmatch(r"[\d.]+(s|ms|µs)", line["span"][name]) for name in ("total_time", "queue_time"))
    assert (line["generated_tokens"], int(line["total_ms"])) == (3, int(reply.headers["x-total-time"]))
    assert len(server.logged(request_id="one-line")) == 1
    assert not any(SECRET.encode() in each for each in server.lines)


def test_an_error_is_its_request_s_line(server):
    reply = server.call("/v1/chat/completions", {"messages": []}, {"x-request-id": "bad-line"})
    line = server.line_of("bad-line")
    assert (line["level"], line["error_type"], line["span"]["name"]) == ("ERROR", "validation", "chat_completions")
    assert (line["message"], line["status"]) == (reply.json["error"]["message"], reply.status)


def test_a_refusal_quotes_a_wrong_value_to_the_caller_and_not_to_the_log(server):
    body = {"messages": [{"role": f"it's\n{SECRET}" * 200, "content": "user"}]}
    assert SECRET in server.call("/v1/chat/completions", body, {"x-request-id": "swapped"}).json["error"]["message"]
    assert server.line_of("swapped")["message"].endswith("Invalid enum value - at `messages[0].role`")


def test_broken_http_is_refused_and_logged_as_json_without_its_bytes(server):
    head = "POST /generate HTTP/1.1\r\nHost: x\r\n"
    chunked = f'Transfer-Encoding: chunked\r\nx-request-id: chunks\r\n\r\n{{"inputs": "{SECRET}"}}\r\n'
    for rest in (chunked, f"Authorization Bearer {SECRET}\r\n\r\n"):
        with socket.create_connection(("127.0.0.1", server.port)) as sock:
            sock.sendall((head + rest).encode())
            assert sock.recv(12) == b"HTTP/1.1 400"
    assert server.line_of("chunks")["error_type"] == "validation"
    assert wait_for(lambda: any(b"Invalid HTTP Header" in line for line in server.lines))
    assert not any(SECRET.encode() in line for line in server.lines)
    assert all(json.loads(line).keys() >= {"timestamp", "level", "message"} for line in server.lines)


def test_metrics_have_tgi_s_names_and_are_summed_over_workers(server):
    server.idle()
    before = server.metrics()
    bodies = [{"inputs": [500, 501], "parameters": {"max_new_tokens": 3, "ignore_eos": True}}] * 24 + [{"inputs": ""}]
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda body: server.call("/generate", body), bodies))
    after = server.metrics()
    risen = {name: value - before.get(name, 0) for name, value in after.items()}
    assert (risen["tgi_request_count"], risen["tgi_request_success"]) == (25, 24)
    assert risen['tgi_request_failure{err="validation"}'] == 1
    assert (risen["tgi_request_input_length_sum"], risen["tgi_request_generated_tokens_sum"]) == (48, 72)
    assert risen["tgi_request_duration_count"] == risen["tgi_request_queue_duration_count"] == 24
    assert risen['tgi_batch_inference_count{method="prefill"}'] > 0
    assert after["tgi_batch_max_total_tokens"] == 30720
    kinds = {each.name: each.type for each in text_string_to_metric_families(server.call("/metrics").body.decode())}
    assert (kinds["tgi_request_count"], kinds["tgi_queue_size"]) == ("counter", "gauge")
