"""What the docs and the OpenAPI description say is what the server does."""

import json
import re
import subprocess

import jsonschema
import pytest
from openapi_spec_validator import validate

from bench.server import MODEL
from tests import ROOT

EXAMPLES = [
    pytest.param(block, id=f"{page}-{number}")
    for page in ("README.md", "docs/api.md", "docs/tools.md", "docs/responses.md", "docs/messages.md")
    for number, block in enumerate(re.findall(r"```sh\n(curl .*?)```", (ROOT / page).read_text(), re.DOTALL))
]


@pytest.fixture(scope="module")
def described(server):
    return server.call("/openapi.json").json


def fits(described, path, body):
    schema = described["paths"][path]["post"]["requestBody"]["content"]["application/json"]["schema"]
    return jsonschema.Draft202012Validator(schema | {"components": described["components"]}).is_valid(body)


@pytest.mark.parametrize("example", EXAMPLES)
def test_an_example_runs_and_fits_the_description(server, described, example):
    command = example.replace("localhost:8080", server.url).replace("curl ", "curl --noproxy '*' --fail-with-body ")
    done = subprocess.run(["sh", "-c", command], capture_output=True, text=True, timeout=300)
    assert (done.returncode, '"error_type"' in done.stdout, bool(done.stdout)) == (0, False, True), done.stdout
    path, body = re.search(r"8080(\S+).* -d '(.*)'", example, re.DOTALL).groups()
    assert fits(described, path, json.loads(body))


def test_the_description_is_valid_and_every_route_in_it_answers(server, described):
    validate(described)
    for path, operations in described["paths"].items():
        for method, operation in operations.items():
            status = server.call(path.format(id=MODEL), {} if method == "post" else None).status
            assert status in ((400, 422) if "requestBody" in operation else (200,)), (method, path)
    documented = set(re.findall(r"`(?:GET|POST) (/\S*)`", (ROOT / "docs/api.md").read_text()))
    assert documented - described["paths"].keys() == {"/execution-parameters"}  # which only a batch job has
    assert not fits(described, "/v1/chat/completions", {"messages": [{"role": "robot"}]})
