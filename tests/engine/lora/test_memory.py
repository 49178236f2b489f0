import pytest

from mainstay.engine.lora.memory import reserved_bytes
from mainstay.engine.protocol.adapter import Adapter
from mainstay.engine.protocol.config import EngineConfig
from mainstay.engine.protocol.errors import StartError
from tests.engine.attention.ragged import shape_of

MIB = 1 << 20
# Those of Llama 3.1 8B.
UNIT_BYTES = 5 * MIB
TOKEN_BYTES = MIB // 8


@pytest.mark.parametrize(
    ("free_mib", "settings", "wanted_mib"),
    [
        (60_000, {}, 3000),
        (5000, {}, 320),  # one adapter of rank 64
        (5000, {"max_lora_rank": 16}, 250),
        (5000, {"start_adapters": dict.fromkeys("abc", Adapter(b"", "", {"weights": (0, 300 * MIB)}))}, 900),
        (800, {}, 200),
        (5000, {"lora_bytes": 2000 * MIB}, 2000),
        (5000, {"max_total_tokens": 38_400}, 136),
        (5000, {"pool_tokens": 40_000}, 0),
    ],
)
def test_the_part_of_a_gpu_that_is_set_aside(free_mib, settings, wanted_mib):
    config = EngineConfig(shape_of(1, 1, 64), [], 1, 1, 0, 1, max_loras=16, **settings)
    assert reserved_bytes(config, UNIT_BYTES, free_mib * MIB, TOKEN_BYTES) == wanted_mib * MIB


def test_a_setting_that_leaves_no_kv_cache_is_named():
    config = EngineConfig(shape_of(1, 1, 64), [], 1, 1, 0, 1, max_loras=16, lora_bytes=6000 * MIB)
    with pytest.raises(StartError, match="--lora-memory-mib is 6000, but the weights and a step leave only 5000 MiB"):
        reserved_bytes(config, UNIT_BYTES, 5000 * MIB, TOKEN_BYTES)
