import pytest
from structlog.testing import capture_logs

from mainstay.engine.kv_cache.capacity import size_kv_cache
from mainstay.engine.protocol.config import EngineConfig
from mainstay.engine.protocol.errors import StartError
from mainstay.engine.protocol.model_config import ModelConfig, RopeConfig

SHAPE = ModelConfig(1, 1, 1, 1, 1, 1, 1, 8192, 1e-5, RopeConfig(1e4))


def limits(fits=100_000, device="cuda", **given):
    settings = EngineConfig(SHAPE, [], 1, 1, 0, 1, **given)
    names = {"device": device, "device_name": "", "dtype": "", "attention": ""}
    capacity = size_kv_cache(settings, free_bytes=fits << 16, token_bytes=1 << 16, page_tokens=32, **names)
    return capacity.max_input_tokens, capacity.max_total_tokens, capacity.pool_tokens


@pytest.mark.parametrize(
    ("given", "wanted"),
    [
        ({}, (8191, 8192, 100_000)),
        ({"fits": 4100}, (4095, 4096, 4096)),
        ({"device": "cpu"}, (8191, 8192, 32768)),
        ({"device": "cpu", "fits": 8192}, (4095, 4096, 4096)),
        ({"device": "cpu", "fits": 8192, "max_total_tokens": 6400}, (6399, 6400, 6400)),
        ({"pool_tokens": 1000}, (999, 1000, 1024)),
        ({"max_input_tokens": 100, "max_total_tokens": 200}, (100, 200, 100_000)),
    ],
)
def test_limits(given, wanted):
    assert limits(**given) == wanted


@pytest.mark.parametrize(("fits", "said"), [(4096, [(8192, 4096)]), (8192, [])])
def test_the_log_says_when_an_unset_context_limit_shrinks(fits, said):
    with capture_logs() as lines:
        limits(fits)
    assert [(line["model_tokens"], line["limit_tokens"]) for line in lines] == said


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"max_total_tokens": 9000}, "9000, but the model's context is 8192"),
        ({"max_total_tokens": 8000, "fits": 4096}, "8000 tokens needs 500 MiB.* enough for 4096: lower"),
        ({"pool_tokens": 200_000}, "needs 12500 MiB, but the weights and a step leave 6250 MiB"),
        ({"max_input_tokens": 5000, "fits": 4096}, "5001 tokens needs 312 MiB"),
        ({"fits": -5}, r"leave 0 MiB, enough for 0: use more GPUs \(--num-shard\)"),
        ({"max_input_tokens": 8192}, "8192, but must be below the total of 8192"),
    ],
)
def test_what_cannot_fit_is_refused_with_the_numbers(given, message):
    with pytest.raises(StartError, match=message):
        limits(**given)
