"""The examples in docs/examples/, against the server's settings and a running server."""

import os
import re
import signal
import socket
import subprocess
from contextlib import suppress
from urllib.parse import urlsplit

import hcl2
import pytest
import yaml

from bench import free_engine
from bench.server import Client, Server, wait_for
from mainstay.container.config import arguments, secrets
from mainstay.container.supervisor.supervisor import CLOSING_SECONDS, WORKER_EXIT_SECONDS
from mainstay.infra.planning.instances import GPU_MACHINES
from mainstay.infra.planning.sizing import AMIS
from tests import ROOT

EXAMPLES = ROOT / "docs/examples"
KEY = 'a "key" with $pecial %s'
AFTER_THE_DRAIN_SECONDS = CLOSING_SECONDS + WORKER_EXIT_SECONDS + CLOSING_SECONDS
SAGEMAKER_STOP_SECONDS = 30

COMPOSE = yaml.safe_load((EXAMPLES / "compose.yaml").read_text())["services"]["mainstay"]
DEPLOYMENT, SERVICE = yaml.safe_load_all((EXAMPLES / "kubernetes.yaml").read_text())
POD = DEPLOYMENT["spec"]["template"]["spec"]
[CONTAINER] = POD["containers"]
POD_VARIABLES = {each["name"]: each.get("value", "secret") for each in CONTAINER["env"]}


def settings_of(flags, variables):
    read = {name for setting in arguments.SPECS for name in arguments.variables(setting)}
    assert variables.keys() <= read | set(arguments.HUB_TOKEN_VARIABLES)
    settings, without_effect = arguments.parse(flags, variables)
    assert without_effect == []
    return settings


def test_compose():
    settings = settings_of(COMPOSE["command"], COMPOSE["environment"])
    [published] = COMPOSE["ports"]
    assert int(published.rpartition(":")[2]) == urlsplit(COMPOSE["healthcheck"]["test"][-1]).port == settings.port
    assert int(COMPOSE["stop_grace_period"].removesuffix("s")) > settings.drain_seconds + AFTER_THE_DRAIN_SECONDS


def test_kubernetes():
    settings = settings_of(CONTAINER["args"], POD_VARIABLES)
    ports = {port["name"]: port["containerPort"] for port in CONTAINER["ports"]}
    named = [CONTAINER[probe]["httpGet"]["port"] for probe in ("startupProbe", "readinessProbe")]
    named += [port["targetPort"] for port in SERVICE["spec"]["ports"]]
    assert {ports[name] for name in named} == {settings.port}
    assert f":{settings.port}/" in CONTAINER["livenessProbe"]["exec"]["command"][-1]
    assert SERVICE["spec"]["selector"] == DEPLOYMENT["spec"]["template"]["metadata"]["labels"]
    _, pause = CONTAINER["lifecycle"]["preStop"]["exec"]["command"]
    assert POD["terminationGracePeriodSeconds"] > int(pause) + settings.drain_seconds + AFTER_THE_DRAIN_SECONDS


def test_terraform():
    module = hcl2.loads((EXAMPLES / "terraform/main.tf").read_text())
    defaults = {name.strip('"'): block.get("default") for each in module["variable"] for name, block in each.items()}
    [local] = module["locals"]

    def evaluated(expression):
        return re.sub(r"\$\{var\.(\w+)\}", lambda match: defaults[match[1]], expression).strip('"')

    settings = settings_of([], {name: evaluated(value) for name, value in local["settings"].items()})
    assert (settings.model_id, settings.cloudwatch_endpoint) == (evaluated(defaults["model_id"]), "chat")
    assert settings.drain_seconds + AFTER_THE_DRAIN_SECONDS <= SAGEMAKER_STOP_SECONDS
    assert f"{secrets.VARIABLE} = " in local["secrets"]
    resources = {kind.strip('"'): block['"this"'] for each in module["resource"] for kind, block in each.items()}
    [variant] = resources["aws_sagemaker_endpoint_configuration"]["production_variants"]
    assert evaluated(variant["instance_type"]) in GPU_MACHINES
    assert evaluated(variant["inference_ami_version"]) == AMIS["13"]


def passing_probes(port):
    """Run each probe as its platform would, at the test's port."""

    def passes(probe):
        if "httpGet" in probe:
            return Client(port).call(probe["httpGet"]["path"]).status == 200
        command = [word.replace(":8080/", f":{port}/") for word in probe["exec"]["command"]]
        variables = {"PATH": os.environ["PATH"], "API_KEY": KEY}
        return subprocess.run(command, env=variables, capture_output=True).returncode == 0

    probes = {name: CONTAINER[f"{name}Probe"] for name in ("startup", "readiness", "liveness")}
    probes["compose"] = {"exec": {"command": COMPOSE["healthcheck"]["test"][1:]}}
    return {name for name, probe in probes.items() if passes(probe)}


@pytest.mark.slow
def test_no_probe_kills_a_container_that_is_downloading(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]

    def answers():
        with suppress(ConnectionError):
            return Client(port).call("/ping")

    with socket.create_server(("127.0.0.1", 0)) as silent_hub:
        env = POD_VARIABLES | {"API_KEY": KEY, "HF_HOME": str(tmp_path), "HF_HUB_OFFLINE": "0"}
        env |= {"HF_ENDPOINT": f"http://127.0.0.1:{silent_hub.getsockname()[1]}", "HF_HUB_ETAG_TIMEOUT": "600"}
        server = Server(*CONTAINER["args"], "--port", str(port), env=env)
        try:
            wait_for(answers)
            assert passing_probes(port) == {"startup", "liveness"}
        finally:
            server.stop()


@pytest.mark.slow
def test_liveness_passes_in_a_heal_and_fails_for_a_frozen_supervisor():
    with free_engine.server("--validation-workers", "1", "--hang-seconds", "600", env={"API_KEY": KEY}) as server:
        assert passing_probes(server.port) == {"startup", "readiness", "liveness", "compose"}

        os.kill(server.settled()["standby_pid"], signal.SIGSTOP)  # so that the heal lasts
        server.signal_engine(signal.SIGKILL)
        server.status_when(state="healing")
        assert "liveness" in passing_probes(server.port)
        assert server.status()["state"] == "healing"

        server.process.send_signal(signal.SIGSTOP)
        try:
            server.status_when(state="unsupervised")
            assert passing_probes(server.port) == {"startup"}
        finally:
            server.process.send_signal(signal.SIGCONT)
