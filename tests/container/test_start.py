"""Starting, and failing to."""

import json
import os
import pty
import shutil
import socket
import subprocess
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import psutil
import pytest

from bench import free_engine
from bench.server import MAINSTAY, MODEL, Client, Server, wait_for
from mainstay import VERSION

pytestmark = pytest.mark.slow


def only_line(*flags, **options):
    server = Server(*flags, **options)
    try:
        assert server.wait() != 0
    finally:
        server.stop()
    first, line = [record for record in server.logged() if "done" not in record]
    assert (first["message"], first["version"]) == ("Starting", VERSION)
    assert line["level"] == "ERROR"
    assert "\n" not in line["message"]
    return line["message"]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as sock:
        return sock.getsockname()[1]


def test_a_wrong_setting():
    assert "MAX_TOTAL_TOKENS must be a whole number" in only_line("--model-id", "m", env={"MAX_TOTAL_TOKENS": "lots"})


def test_a_port_in_use(tiny):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert f"port {port}: Address already in use" in only_line("--model-id", str(tiny), "--port", str(port))


def test_a_folder_that_is_not_there(tmp_path):
    assert "neither a folder nor a Hub id" in only_line("--model-id", str(tmp_path / "missing"))


def test_a_folder_without_its_weights(tiny, tmp_path):
    shutil.copytree(tiny, tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    assert "has no model.safetensors" in only_line("--model-id", str(tmp_path / "model"))


def test_a_limit_that_the_model_does_not_have(tiny):
    assert "the model's context is 32768" in only_line("--model-id", str(tiny), "--max-total-tokens", "40000")


def test_such_a_limit_is_refused_before_the_weights_are_needed(tiny, tmp_path):
    folder = shutil.copytree(tiny, tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    assert "the model's context is 32768" in only_line("--model-id", str(folder), "--max-total-tokens", "40000")


def test_a_model_that_the_hub_does_not_have_and_the_old_name_of_the_token(tmp_path):
    authorizations = set()

    class Hub(BaseHTTPRequestHandler):
        def do_GET(self):
            authorizations.add(self.headers["Authorization"])
            self.send_response(404)
            self.send_header("X-Error-Code", "RepoNotFound")
            self.end_headers()

    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        env = {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HOME": str(tmp_path), "HF_HUB_OFFLINE": "0"}
        message = only_line("--model-id", "a/b", env=env | {"HF_TOKEN": "", "HUGGING_FACE_HUB_TOKEN": "hf_secret"})
        hub.shutdown()
    assert "'a/b' is not a folder and was not found on the Hub" in message
    assert "Bearer hf_secret" in authorizations


def test_a_token_with_a_line_break_is_named_but_not_shown():
    message = only_line("--model-id", "a/b", env={"HF_TOKEN": "hf_secret\n# mine", "HF_HUB_OFFLINE": "1"})
    assert ("HF_TOKEN holds" in message, "hf_secret" in message) == (True, False)


def test_it_answers_while_starting_from_the_cache_offline_beside_a_user_s_own_packages(server, tmp_path):
    for name in ("engine", "container", "handler"):
        (tmp_path / f"{name}.py").write_text("raise SystemExit('the wrong package')")
    port = free_port()
    starting = Server("--model-id", MODEL, "--port", str(port), env={"HF_HUB_OFFLINE": "1"}, cwd=tmp_path)

    def status():
        with suppress(ConnectionError):
            return Client(port).status()

    try:
        early = wait_for(status), Client(port).call("/ping"), Client(port).call("/invocations", {"inputs": "a"})
    except BaseException:
        starting.stop()
        raise
    with starting:
        assert (early[0]["state"], early[0]["kv_tokens_total"]) == ("starting", 0)
        assert (early[1].status, early[1].json) == (503, {"error": "unhealthy", "error_type": "healthcheck"})
        assert (early[2].status, early[2].json["error_type"]) == (503, "unavailable")
        reply = starting.call("/generate", {"inputs": "The capital of France is", "parameters": {"max_new_tokens": 1}})
        assert reply.json == {"generated_text": " Paris"}


def test_a_terminal_gets_progress_and_lines_for_people(tiny):
    screen, terminal = pty.openpty()
    command = [*MAINSTAY, "serve", "--model-id", str(tiny), "--hostname", "127.0.0.1", "--port", "0"]
    with subprocess.Popen(command, stdout=terminal, stderr=terminal) as process:
        os.close(terminal)
        try:
            shown = b""
            while b"Connected" not in shown:
                shown += os.read(screen, 4096)
        finally:
            process.terminate()
    os.close(screen)
    assert process.returncode == 0
    assert "█ 2/2 layers" in shown.decode()
    with pytest.raises(json.JSONDecodeError):
        json.loads(shown.splitlines()[-1])


def test_the_first_line_waits_for_no_secret():
    with socket.create_server(("127.0.0.1", 0)) as silent:
        env = {
            "MAINSTAY_SECRETS_ARN": "arn:aws:secretsmanager:us-east-1:123456789012:secret:chat",
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{silent.getsockname()[1]}",
            "AWS_ACCESS_KEY_ID": "test",
            "AWS_SECRET_ACCESS_KEY": "test",
        }
        server = Server("--model-id", "m", env=env)
        try:
            assert server.line("Starting")["version"] == VERSION
            assert len(server.logged()) == 1
        finally:
            server.stop()


def test_a_standby_that_dies_while_the_model_is_fetched_is_replaced():
    server = free_engine.server()

    def standby():
        with suppress(psutil.Error):
            return next((each for each in server.family() if "standby" in each.cmdline()), None)

    try:
        first = wait_for(standby)
        first.kill()
    except BaseException:
        server.stop()
        raise
    with server:
        assert server.line("Incident", process="standby")["pid"] == first.pid
        assert server.call("/generate", {"inputs": "a", "parameters": {"max_new_tokens": 1}}).status == 200
