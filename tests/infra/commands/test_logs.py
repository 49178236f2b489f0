"""The real server's log, with its metrics, goes into moto's CloudWatch Logs; the commands read it from there."""

import json
import signal
import subprocess
import sys
import time
from types import SimpleNamespace

import pytest

from bench.server import Server
from mainstay.engine.kernels.cpu import library
from mainstay.infra.commands import logs
from mainstay.infra.planning import monitoring
from mainstay.infra.planning.names import EndpointId
from mainstay.infra.planning.spec import Alerts, Spec
from tests.healing import faulty
from tests.infra.gaps import write_log

pytestmark = pytest.mark.slow

RELEASE = "chat-0123456789"
SETTINGS = {"MAINSTAY_CLOUDWATCH_ENDPOINT": "chat", "MAINSTAY_CLOUDWATCH_RELEASE": RELEASE}


@pytest.fixture(scope="module")
def written(tiny):
    """With a wrong kernel, one good request, one bad one, one that runs out of time, a killed engine and worker."""
    env = SETTINGS | {"MAINSTAY_INVOCATION_SECONDS": "0.2", "WRONG_KERNEL": "native" if library.best() else "in-place"}
    with Server("--model-id", str(tiny), command=faulty.COMMAND, env=env | {"FAULTS": str(tiny)}) as server:
        server.call("/generate", {"inputs": "Hello", "parameters": {"max_new_tokens": 3}})
        server.call("/generate", {"inputs": ""})
        server.call("/invocations", {"inputs": "Hello", "parameters": {"max_new_tokens": 30000, "ignore_eos": True}})
        server.signal_engine(signal.SIGKILL)
        server.line("Incident")
        server.workers()[0].kill()
        server.line("Incident", process="worker")
    return [line.decode().rstrip() for line in server.lines]


def extracted(lines):
    """What CloudWatch makes of them, by the specification of the embedded metric format."""
    found = {}
    for record in map(json.loads, lines):
        for directive in record.get("_aws", {}).get("CloudWatchMetrics", []):
            assert abs(record["_aws"]["Timestamp"] / 1000 - time.time()) < 3600
            for keys in directive["Dimensions"]:
                dimensions = frozenset((key, record[key]) for key in keys)
                for metric in directive["Metrics"]:
                    assert type(record[metric["Name"]]) in (int, float)
                    found.setdefault((directive["Namespace"], metric["Name"], dimensions), []).append(
                        record[metric["Name"]]
                    )
    return found


def put(lines, group="/aws/sagemaker/Endpoints/chat", stream="AllTraffic/i-1", age=0):
    write_log(group, stream, lines, time.time() - age)


def test_every_alarm_and_graph_is_fed_by_the_server(written):
    found, endpoint_id, spec = extracted(written), EndpointId("aws", "us-east-1", "1", "chat"), Spec(alerts=Alerts())
    alarms = monitoring.alarms(endpoint_id, spec) | monitoring.rollback_alarms(endpoint_id, spec, RELEASE, {})
    watched = {
        (each["Namespace"], each["MetricName"], frozenset((d["Name"], d["Value"]) for d in each["Dimensions"]))
        for each in alarms.values()
        if "Metrics" not in each  # those are of SageMaker's own counts
    }
    for widget in json.loads(monitoring.dashboard(endpoint_id, spec))["widgets"][1:]:
        watched |= {
            (space, name, frozenset([tuple(rest[:2])])) for space, name, *rest in widget["properties"]["metrics"]
        }
    assert {each for each in watched if each[0] != "AWS/SageMaker"} == set(found)

    values = {name: found[space, name, dimensions] for space, name, dimensions in found if len(dimensions) == 1}
    assert (values["Requests"], values["ServerErrors"], values["EngineRestarts"]) == ([1, 1, 1], [0, 0, 1], [1])
    assert (values["GeneratedTokens"][0], len(values["FirstTokenLatency"]), values["Degraded"][0]) == (3, 1, 1)


QUIET = """
import structlog
from mainstay.container.logs import cloudwatch, json_logs
from mainstay.container.logs.relay import Relay
from mainstay.handler import errors
from mainstay.handler.observability import request_log

relay = Relay(json_output=True)
json_logs.configure(relay.log_pipe, "warning")
cloudwatch.configure("chat", None, "warning")
structlog.get_logger().info("Loading")
request_log.write("generate", None, None, None, prompt="private")
request_log.write("generate", None, None, errors.Overloaded("Model is overloaded"))
relay.close()
"""


def test_a_quiet_log_still_has_the_metrics():
    lines = subprocess.run(
        [sys.executable, "-c", QUIET], capture_output=True, check=True, text=True
    ).stdout.splitlines()
    assert [json.loads(line)["message"] for line in lines] == ["Metrics", "Model is overloaded"]
    assert "private" not in lines[0]
    assert extracted(lines)["Mainstay", "Overloaded", frozenset([("EndpointName", "chat")])] == [0, 1]


def test_incidents_come_from_the_log(cloud, written):
    assert "has no log in us-east-1" in cloud.refused("incidents", "chat")
    put(["plain text", '["Incident"]'], stream="AllTraffic/i-0")
    assert cloud.ok("incidents", "chat").out.startswith("No incidents")
    put([*written, json.dumps({"message": "Giving up: 5 engines failed"})])
    crash, worker, end = cloud.ok("incidents", "chat", "--json").json
    assert {"cause": "crash", "instance": "i-1", "release": RELEASE}.items() <= crash.items()
    assert crash["duration_ms"] == crash["detect_ms"] + crash["recover_ms"]
    assert (end["cause"], end["detail"]) == ("gave up", "5 engines failed")
    header, first, second, third = cloud.ok("incidents", "chat").out.splitlines()
    assert first.index("crash") == third.index("gave up") == header.index("CAUSE")
    assert (worker["process"], second.index("worker")) == ("worker", header.index("PROCESS"))


def test_logs_are_laid_out_for_reading_and_text_stays_text(cloud, written):
    group = "/aws/sagemaker/InferenceComponents/chat"
    put(["an hour ago"], group, "AllTraffic/i-0", age=3600)
    put([*written, json.dumps({"level": "WARN", "message": "a\x1b[2J\nERROR forged"})], group)
    shown = cloud.ok("logs", "chat").out
    assert " i-1 INFO Success " in shown
    assert shown.endswith(" i-1 WARN a\\x1b[2J\n    ERROR forged\n")
    assert not any(noise in shown for noise in ("_aws", "ServerErrors", "an hour ago"))
    lines = cloud.ok("logs", "chat", "--since", "2h", "--json").out.splitlines()
    assert [json.loads(line)["instance"] for line in lines] == ["i-0"] + ["i-1"] * (len(written) + 1)
    assert len(cloud.ok("logs", "chat", "--filter", "Connected").out.splitlines()) == 1
    assert "must be an age" in cloud.refused("logs", "chat", "--since", "yesterday")


def test_following_prints_each_line_once_even_one_that_comes_late(cloud, monkeypatch):
    put(["first"])
    arrivals = [("late", 20), ("last", 0)]

    def meanwhile(seconds):
        if not arrivals:
            raise KeyboardInterrupt
        text, age = arrivals.pop(0)
        put([text], stream=text, age=age)

    monkeypatch.setattr(logs, "time", SimpleNamespace(time=time.time, sleep=meanwhile))
    result = cloud.run("logs", "chat", "--follow")
    assert [line.split()[-1] for line in result.out.splitlines()] == ["first", "late", "last"]
