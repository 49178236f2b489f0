"""Each agent framework, with its default settings, completes a tool round against a checkpoint that recites one."""

import asyncio

import pytest
from strands.models.sagemaker import SageMakerAIModel

from bench import frameworks
from bench.loopback import MAINSTAY
from bench.server import Server
from tests.clients.conftest import in_mainstay_s_venv
from tests.infra.local.running import local

ANSWER = "It is 17 degrees in Brest."

both_ways = pytest.mark.parametrize("stream", [False, True], ids=["plain", "streamed"])


@pytest.fixture(scope="module")
def reciter(tmp_path_factory):
    folder = tmp_path_factory.mktemp("reciter")
    in_mainstay_s_venv("tests.clients.reciter", str(folder))
    with Server("--model-id", str(folder), command=MAINSTAY) as running, pytest.MonkeyPatch.context() as patch:
        for name, value in frameworks.base_urls(running.url).items():
            patch.setenv(name, value)
        yield running


@pytest.fixture(scope="module")
def event_loop():
    """One for all rounds, since some frameworks keep their connections."""
    with asyncio.Runner() as runner:
        yield runner


@pytest.fixture
def answer_of(reciter, event_loop):
    """Runs a round. It must be two requests, with one call between them."""

    def run(round, stream):
        frameworks.cities_asked.clear()
        before = reciter.metrics()["tgi_request_count"]
        answer = event_loop.run(asyncio.wait_for(round(stream), 300))
        assert frameworks.cities_asked == ["Brest"]
        assert reciter.metrics()["tgi_request_count"] == before + 2
        return answer

    return run


@both_ways
@pytest.mark.parametrize("name", frameworks.ROUNDS)
def test_a_round(answer_of, name, stream):
    assert answer_of(frameworks.ROUNDS[name], stream) == ANSWER


@both_ways
@pytest.mark.parametrize("name", frameworks.STRUCTURED_ROUNDS)
def test_a_round_that_ends_in_structured_output(answer_of, name, stream):
    assert answer_of(frameworks.STRUCTURED_ROUNDS[name], stream) == str(frameworks.Weather(city="Brest", degrees=17))


@both_ways
def test_strands_through_sagemaker(answer_of, reciter, monkeypatch, stream):
    with local(reciter.url, command=MAINSTAY) as url:
        monkeypatch.setenv("AWS_ENDPOINT_URL", url)
        model = SageMakerAIModel({"endpoint_name": "llm"}, {"stream": stream})
        assert answer_of(lambda stream: frameworks.strands(stream, model), stream) == ANSWER
