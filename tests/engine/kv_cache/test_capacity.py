import pytest
from structlog.testing import capture_logs

from mainstay.engine.kv_cache.capacity import size_kv_cache, what_fits
from mainstay.engine.protocol.config import EngineConfig
from mainstay.engine.protocol.errors import StartError
from mainstay.engine.protocol.model_config import AttentionShape, ModelConfig, RopeConfig, StateShape

SHAPE = ModelConfig(1, 1, 1, 1, 1, 1, 1, 8192, 1e-5, RopeConfig(1e4))


def capacity_of(fits=100_000, device="cuda", costs=None, **given):
    settings = EngineConfig(SHAPE, [], 1, 64, 0, 1, **given)
    names = {"device": device, "device_name": "", "dtype": "", "attention": ""}
    costs = {"token_bytes": 1 << 16} | (costs or {})
    return size_kv_cache(settings, free_bytes=fits << 16, page_tokens=32, **costs, **names)


def limits(*arguments, **given):
    capacity = capacity_of(*arguments, **given)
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


STATE = {"state_bytes": 1000 << 16}  # as much as 1,000 tokens
WINDOWS = {"windows": (0, 128, 128, 128)}


@pytest.mark.parametrize(
    ("given", "slots", "pool_tokens"),
    [
        ({"fits": 1_000_000}, 256, 742_976),  # a full batch's
        ({}, 49, 49_984),  # half each
        ({"pool_tokens": 8000}, 91, 8000),
        ({"pool_tokens": 96_000}, 3, 96_000),
        ({"fits": 14_000, "max_total_tokens": 8000}, 5, 8000),
        ({"device": "cpu", "fits": 60_000}, 19, 20_000),
        ({"fits": 20_000, "costs": STATE | {"token_bytes": 0}}, 19, 1 << 20),
    ],
)
def test_state_slots_and_pages_share_the_memory(given, slots, pool_tokens):
    capacity = capacity_of(**{"costs": STATE} | given)
    assert (capacity.state_slots, capacity.pool_tokens) == (slots, pool_tokens)


@pytest.mark.parametrize("token_bytes", [0, 1 << 16])
def test_memory_that_lacks_one_request_s_states_is_refused(token_bytes):
    with pytest.raises(StartError, match=r"with one request's recurrent states needs .* leave 249 MiB, enough for 0"):
        limits(3999, costs=STATE | {"token_bytes": token_bytes})


def test_windows_let_a_context_outgrow_the_pool_unless_its_size_was_given():
    # Of 4 * 32 pages, each window takes 4, and 5 for two steps. That leaves 101 to the full layers.
    assert limits(1024, costs=WINDOWS, step_tokens=64) == (101 * 32 - 1, 101 * 32, 1024)
    assert limits(1024, costs=WINDOWS, step_tokens=64, max_total_tokens=3000) == (2999, 3000, 1024)
    assert limits(costs=WINDOWS, step_tokens=64, pool_tokens=1024) == (1023, 1024, 1024)
    with pytest.raises(StartError, match="a KV pool of 1056 tokens needs 66 MiB"):
        limits(1024, costs=WINDOWS, step_tokens=64, max_total_tokens=101 * 32 + 1)


def test_what_fits_follows_from_the_layers_shapes():
    settings = EngineConfig(SHAPE, [], 1, 64, 0, 1)
    attention = AttentionShape(8, 4, 128)
    latent = AttentionShape(8, 1, 512, latent_size=448)
    state = StateShape("delta_rule", (16, 128, 128))

    def fits(*shapes):
        return tuple(what_fits(shapes, "bfloat16", 64 << 20, settings, "cuda"))

    assert fits(attention, attention) == (16384, 8192, 0)
    assert fits(*[latent] * 16) == (4096, 4096, 0)
    assert fits(state, attention) == (16384, 8192, 31)
    assert fits(*[state] * 17) == (0, 0, 0)


def test_a_given_pool_that_only_the_tables_padding_keeps_from_fitting_is_lowered():
    costs = WINDOWS | {"unpadded_token_bytes": 15 << 12}  # 15 layers in the room of 16
    given = {"costs": costs, "step_tokens": 64, "pool_tokens": 8192, "max_total_tokens": 8192}
    with capture_logs() as lines:
        assert limits(7680, **given) == (8191, 8192, 7680)
        assert limits(8192, **given) == (8191, 8192, 8192)
    assert [(line["asked_tokens"], line["pool_tokens"]) for line in lines] == [(8192, 7680)]
    with pytest.raises(StartError, match="a KV pool of 8192 tokens needs 512 MiB"):
        limits(7679, **given)


@pytest.mark.parametrize(("given", "said"), [({"pool_tokens": 96_000}, [(3, 1)]), ({"fits": 1_000_000}, [])])
def test_the_log_says_when_the_state_slots_limit_the_batch(given, said):
    with capture_logs() as lines:
        capacity_of(costs=STATE, **given)
    assert [(line["state_slots"], line["requests"]) for line in lines] == said
